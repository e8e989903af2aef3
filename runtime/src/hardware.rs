//! What a backend that saves memory needs to know of the host.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use xxhash_rust::xxh64::xxh64;

pub fn cpu_field<'a>(info: &'a str, name: &str) -> &'a str {
    let fields = info.lines().filter_map(|line| line.split_once(':'));
    fields.into_iter().find(|(key, _)| key.trim() == name).map_or("", |(_, value)| value.trim())
}

/// Names the CPU's model and features, on which saved programs may rely.
pub fn cpu_fingerprint() -> Result<String> {
    let info = fs::read_to_string("/proc/cpuinfo")?;
    let flags = xxh64(cpu_field(&info, "flags").as_bytes(), 0);
    Ok(format!("{} ({flags:016x})", cpu_field(&info, "model name")))
}

/// Looks on `PATH`, and then in the working directory.
pub fn find_program(wanted: &Path) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let places = std::env::split_paths(&path).map(|folder| folder.join(wanted));
    places.chain([wanted.into()]).find(|program| program.is_file())
}
