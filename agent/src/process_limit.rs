//! Keeping a gVisor sandbox within its processes.
//!
//! gVisor 20240729 holds only some forks to `pids.max`, so a program that tries again gets past it.
//! The agent ends those that should not have started.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};
use simmer_sys::procfs::{Stat, pids};

/// Threads count, as they do in a cgroup. Other kernels enforce it themselves, and leave this unset.
static LIMIT: OnceLock<usize> = OnceLock::new();

pub fn set(limit: usize) {
    let _ = LIMIT.set(limit);
}

fn count() -> usize {
    rustix::system::sysinfo().procs.into()
}

/// Fails as a fork does at the limit.
pub fn check_room() -> io::Result<()> {
    match LIMIT.get() {
        Some(limit) if count() >= *limit => Err(Errno::AGAIN.into()),
        _ => Ok(()),
    }
}

/// Ends the processes that have the newest threads past the limit.
pub fn enforce() {
    let Some(&limit) = LIMIT.get().filter(|limit| count() > **limit) else { return };
    let (proc, mut threads) = (Path::new("/proc"), Vec::new());
    for pid in pids(proc) {
        // One that has ended stays listed until its parent asks, and no other should pay for that.
        if Stat::read(proc, pid).is_some_and(|stat| !stat.has_ended()) {
            let own = pids(&PathBuf::from(format!("/proc/{pid}/task")));
            threads.extend(own.into_iter().map(|thread| (thread, pid)));
        }
    }
    threads.sort_unstable();
    let late = threads.iter().skip(limit).filter_map(|(_, pid)| Pid::from_raw(*pid));
    for pid in late.filter(|pid| !pid.is_init()) {
        let _ = kill_process(pid, Signal::KILL);
    }
}
