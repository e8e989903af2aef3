//! Groups without cgroups. Each exec gets its own value of the limit on file locks, which Linux
//! does not enforce, and which every descendant inherits through `fork`, `setsid` and `execve`.

use std::cell::Cell;
use std::path::Path;
use std::{fs, io};

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
use simmer_sys::procfs::{Stat, pids};

const PROC: &str = "/proc";

/// Marks count down, since a hard limit can only be lowered.
pub struct Marks(Cell<u64>);

impl Marks {
    pub fn new() -> Self {
        Self(getrlimit(Resource::Locks).maximum.unwrap_or(u32::MAX.into()).into())
    }

    /// The process must not have forked yet.
    pub fn mark(&self, pid: Pid) -> io::Result<u64> {
        let mark = self.0.get().checked_sub(1).ok_or(io::ErrorKind::QuotaExceeded)?;
        self.0.set(mark);
        prlimit(Some(pid), Resource::Locks, Rlimit { current: Some(mark), maximum: Some(mark) })?;
        Ok(mark)
    }
}

fn mark_of(pid: i32) -> Option<u64> {
    let limits = fs::read_to_string(format!("{PROC}/{pid}/limits")).ok()?;
    let line = limits.lines().find_map(|line| line.strip_prefix("Max file locks"))?;
    line.split_whitespace().nth(1)?.parse().ok()
}

pub fn members(mark: u64) -> Vec<i32> {
    pids(Path::new(PROC)).into_iter().filter(|pid| mark_of(*pid) == Some(mark)).collect()
}

/// Adds up one group's processes, or all.
pub fn cpu_us(mark: Option<u64>) -> u64 {
    let all = mark.map_or_else(|| pids(Path::new(PROC)), members).into_iter();
    all.filter_map(|pid| Stat::read(Path::new(PROC), pid)).map(|stat| stat.cpu_us()).sum()
}
