fn main() -> std::process::ExitCode {
    nfmend::main()
}
