//! `nfmend bundle`.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;

use crate::config::Options;
use crate::report::summary::count;

mod parts;

const MAX_PART_BYTES: usize = 32 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The file to create, or - for standard output [default: nfmend-bundle-TIME.tar.gz]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let now = SystemTime::now().max(UNIX_EPOCH);
    let stamp = humantime::format_rfc3339_seconds(now).to_string().replace(['-', ':'], "");
    let folder = format!("nfmend-bundle-{stamp}");
    let path = args.output.unwrap_or_else(|| format!("{folder}.tar.gz").into());
    let time = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let failures = if path == Path::new("-") {
        ensure!(
            !io::stdout().is_terminal(),
            "a terminal would garble the archive; redirect it, and run `kubectl exec` without -t"
        );
        write(io::stdout().lock(), &folder, time, &args.options)?
    } else {
        let name = path.display();
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
        let file = file.with_context(|| format!("cannot create {name}; name another with -o"))?;
        let written = write(file, &folder, time, &args.options);
        // Half an archive would pass for a whole one, and block the next try.
        let failures = written.inspect_err(|_| drop(std::fs::remove_file(&path)));
        let failures = failures.with_context(|| format!("cannot write {name}"))?;
        writeln!(io::stdout(), "{name}")?;
        failures
    };
    if failures > 0 {
        super::remark(&format!("{} incomplete; see errors.txt inside", count(failures, "part")));
    }
    Ok(ExitCode::SUCCESS)
}

/// Says how many parts are missing or cut short.
fn write(out: impl Write, folder: &str, time: u64, options: &Options) -> io::Result<usize> {
    let mut archive = tar::Builder::new(GzEncoder::new(out, Compression::default()));
    let mut add = |name: &str, bytes: &[u8]| {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(time);
        archive.append_data(&mut header, format!("{folder}/{name}"), bytes)
    };
    let (source, mut errors) = (parts::Source::new(options), Vec::new());
    for (name, collect) in parts::ALL {
        match collect(&source) {
            Ok(mut text) => {
                if !text.is_empty() && !text.ends_with('\n') {
                    text.push('\n');
                }
                if text.len() > MAX_PART_BYTES {
                    errors.push(format!("{name}: cut short at {} MiB\n", MAX_PART_BYTES >> 20));
                }
                add(name, &text.as_bytes()[..text.len().min(MAX_PART_BYTES)])?;
            }
            Err(error) => errors.push(format!("{name}: {error:#}\n")),
        }
    }
    add("errors.txt", errors.concat().as_bytes())?;
    archive.into_inner()?.finish()?.flush()?;
    Ok(errors.len())
}
