//! What the host's kernel says about processes and folders.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal, kill_process};

pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).expect("a process id"), signal).expect("a process");
}

/// A file under `/proc/PID`; empty if the process is gone.
pub fn proc_file(pid: u32, name: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{name}")).unwrap_or_default()).into()
}

/// The first word of a field of `/proc/PID/status`.
pub fn status(pid: u32, field: &str) -> Option<String> {
    let status = proc_file(pid, "status");
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    value.split_whitespace().next().map(String::from)
}

pub fn is_alive(pid: u32) -> bool {
    status(pid, "State").is_some_and(|state| state != "Z")
}

/// The sorted names in a folder; none if it is missing.
pub fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries.map(|e| e.file_name().to_string_lossy().into()).collect();
    names.sort();
    names
}

/// Everything below a folder, following no links.
pub fn walk(folder: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        paths.push(entry.path());
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            paths.extend(walk(&entry.path()));
        }
    }
    paths
}
