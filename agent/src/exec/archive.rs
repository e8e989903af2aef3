//! Tar archives of the working directory, for templates that have no `tar`. Run in a child.

use std::io::{self, Write};

use rustix::stdio;
use simmer_protocol::EXIT_DISK_FULL;

pub fn pack() -> io::Result<()> {
    let output = std::fs::File::from(stdio::stdout().try_clone_to_owned()?);
    let mut archive = tar::Builder::new(io::BufWriter::with_capacity(64 << 10, output));
    archive.follow_symlinks(false);
    let mut folders = vec![std::path::PathBuf::from(".")];
    while let Some(folder) = folders.pop() {
        for entry in std::fs::read_dir(folder)? {
            let entry = entry?;
            let kind = entry.file_type()?;
            // Sockets and the like have no meaning in an archive.
            if kind.is_dir() || kind.is_file() || kind.is_symlink() {
                archive.append_path(entry.path())?;
            }
            if kind.is_dir() {
                folders.push(entry.path());
            }
        }
    }
    archive.into_inner()?.flush()
}

pub fn unpack() -> io::Result<()> {
    // Whatever links the archive holds, nothing lands outside this folder.
    rustix::process::chroot(".")?;
    let mut archive = tar::Archive::new(io::stdin().lock());
    archive.set_preserve_permissions(true);
    archive.set_preserve_ownerships(true);
    archive.unpack("/")?;
    // Success must mean that the whole upload arrived, padding included.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop)
}

/// Prints the error with its causes, and returns the exit code.
pub fn complain(error: &io::Error) -> i32 {
    let causes: Vec<_> = anyhow::Chain::new(error).map(ToString::to_string).collect();
    eprintln!("{}", causes.join(": "));
    if error.kind() == io::ErrorKind::StorageFull { EXIT_DISK_FULL } else { 1 }
}
