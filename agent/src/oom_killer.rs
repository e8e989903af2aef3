//! Keeping a gVisor sandbox within its memory.
//!
//! gVisor enforces no limit itself, and the host's would end the whole sandbox. So the host's is
//! set higher, and the agent ends the largest program first, as Linux would.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process};
use tokio::time::sleep;

use crate::exec::Footprint;

/// No program fills memory faster than this many bytes a millisecond.
const FASTEST: u64 = 2 << 20;
/// Programs may be this far past the limit before they are seen. The host allows twice as much.
const OVERSHOOT: u64 = 64 << 20;

pub struct OomKiller {
    /// It counts the kills in the form that a cgroup does.
    counter: File,
}

fn free_bytes() -> u64 {
    let info = rustix::system::sysinfo();
    info.freeram * u64::from(info.mem_unit)
}

impl OomKiller {
    pub fn new() -> io::Result<Self> {
        Ok(Self { counter: memfd_create("oom_kills", MemfdFlags::CLOEXEC)?.into() })
    }

    pub fn counter(&self) -> io::Result<File> {
        self.counter.try_clone()
    }

    pub async fn watch(self) {
        let mut kills = 0;
        loop {
            // It shares this timer, since every wake costs an idle sandbox CPU.
            crate::process_limit::enforce();
            let free = free_bytes();
            if free > 0 {
                sleep(Duration::from_millis((free + OVERSHOOT) / FASTEST)).await;
                continue;
            }
            let all = simmer_sys::procfs::pids("/proc".as_ref()).into_iter();
            let programs = all.filter_map(Pid::from_raw).filter(|pid| !pid.is_init());
            if let Some(largest) = programs.max_by_key(|pid| Footprint::of(*pid).resident) {
                kills += 1;
                let _ = self.counter.write_all_at(format!("oom_kill {kills}\n").as_bytes(), 0);
                let _ = kill_process(largest, Signal::KILL);
            }
            // Its memory comes back a little later, and no other program should pay for that.
            for _ in (0..20).take_while(|_| free_bytes() == 0) {
                sleep(Duration::from_millis(10)).await;
            }
        }
    }
}
