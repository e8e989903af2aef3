//! What `/proc` says of one process's memory and threads.

use std::path::Path;

use rustix::process::Pid;
use simmer_sys::procfs::{Stat, pids};

use crate::account::as_user;
use crate::small_files::read_config;

/// Sizes are in KiB. They are zero for a process that has ended.
pub struct Footprint {
    pid: Pid,
    owner: (u32, u32),
    pub peak: u64,
    pub resident: u64,
    /// This is the part of `resident` that maps files.
    pub files: u64,
    pub threads: u64,
}

fn field(table: &str, name: &str) -> Option<u64> {
    table.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

impl Footprint {
    pub fn of(pid: Pid) -> Self {
        let status = read_config(&format!("/proc/{pid}/status"));
        let [uid, gid, peak, resident, files, threads] =
            ["Uid:", "Gid:", "VmHWM:", "VmRSS:", "RssFile:", "Threads:"]
                .map(|name| field(&status, name).unwrap_or(0));
        Self {
            pid,
            owner: (uid as u32, gid as u32),
            peak: peak.max(resident),
            resident,
            files,
            threads,
        }
    }

    /// Gives its memory that maps no file, with each page divided among the processes that share it.
    pub fn share(&self) -> u64 {
        let path = format!("/proc/{}/smaps_rollup", self.pid);
        let table = as_user(self.owner.0, self.owner.1, || read_config(&path));
        let own = field(&table, "Pss_Anon:").zip(field(&table, "Pss_Shmem:"));
        // A process that hides its pages pays for all of them.
        let whole = self.resident.saturating_sub(self.files);
        own.map_or(whole, |(private, shared)| private + shared)
    }
}

pub fn threads(pid: Pid) -> impl Iterator<Item = Stat> {
    let folder = Path::new("/proc").join(format!("{pid}/task"));
    pids(&folder).into_iter().filter_map(move |thread| Stat::read(&folder, thread))
}
