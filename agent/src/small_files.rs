//! Reading and writing files such as `/etc/passwd`, which a sandbox may have replaced with anything.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

pub fn open_regular(path: impl AsRef<Path>, options: &mut OpenOptions) -> io::Result<File> {
    let file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    require_regular(&file.metadata()?)?;
    Ok(file)
}

pub fn require_regular(metadata: &fs::Metadata) -> io::Result<()> {
    match metadata.file_type() {
        kind if kind.is_file() => Ok(()),
        kind if kind.is_dir() => Err(io::Error::other("it is a folder")),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

/// A small text file, or nothing if it cannot be read.
pub fn read_config(path: &str) -> String {
    let mut bytes = Vec::with_capacity(2048);
    let _ = open_regular(path, File::options().read(true))
        .and_then(|file| file.take(4 << 20).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into_owned()
}

pub fn write_config(path: &str, text: &str) -> io::Result<()> {
    if read_config(path) == text {
        return Ok(());
    }
    // Truncating first would make ext4 flush the file when it is closed.
    let mut file = open_regular(path, File::options().write(true).create(true))?;
    file.write_all(text.as_bytes())?;
    file.set_len(text.len() as u64)
}

/// Reads the number after `prefix` in a cgroup's file.
pub fn counter(file: &File, prefix: &str) -> io::Result<u64> {
    let mut buffer = [0; 512];
    let length = file.read_at(&mut buffer, 0)?;
    String::from_utf8_lossy(&buffer[..length])
        .lines()
        .find_map(|line| line.strip_prefix(prefix)?.parse().ok())
        .ok_or_else(|| io::ErrorKind::InvalidData.into())
}
