# For scripts/release: turns `cargo tree` lines of "NAME vVERSION |LICENCE" into a CycloneDX SBOM.
[
  inputs
  | capture("^(?<name>\\S+) v(?<version>\\S+) .*\\|(?<licence>.*)$")
  | {
    type: "library",
    name,
    version,
    purl: "pkg:cargo/\(.name)@\(.version | @uri)",
    # Old crates write "MIT/Apache-2.0".
    licenses: [{expression: (.licence | gsub(" */ *"; " OR "))}]
  }
]
| {
  bomFormat: "CycloneDX",
  specVersion: "1.5",
  version: 1,
  metadata: {component: (.[0] | .type = "application" | del(.purl))},
  components: (.[1:] | unique)
}
