//! Each exec's processes as one group, so that a timeout ends those that have detached themselves.

mod cgroups;
mod marks;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::process::{Pid, Signal, kill_process};

use self::cgroups::Cgroups;
use self::marks::Marks;

pub struct Groups {
    kind: Kind,
    /// Has an `oom_kill N` line. `None` if nothing limits the sandbox's memory.
    oom_counter: Option<File>,
}

enum Kind {
    Cgroups(Cgroups),
    Marks(Marks),
    /// A sandbox for one call ends with its program, so it needs no group within itself.
    Whole {
        cpu_counter: File,
    },
}

impl Groups {
    /// `folder` is the cgroup under which each exec gets its own.
    pub fn cgroups(folder: OwnedFd, oom_counter: File) -> Self {
        Self { kind: Kind::Cgroups(Cgroups::new(folder)), oom_counter: Some(oom_counter) }
    }

    pub fn marks() -> Self {
        Self { kind: Kind::Marks(Marks::new()), oom_counter: None }
    }

    pub fn whole(oom_counter: File, cpu_counter: File) -> Self {
        Self { kind: Kind::Whole { cpu_counter }, oom_counter: Some(oom_counter) }
    }

    /// Makes a group of the process that `fork` starts, in the cgroup that it is given.
    pub fn start(
        &self,
        fork: impl FnOnce(Option<BorrowedFd>) -> io::Result<Pid>,
    ) -> io::Result<(u64, Pid)> {
        match &self.kind {
            Kind::Cgroups(cgroups) => {
                let (number, folder) = cgroups.create()?;
                Ok((number, fork(Some(folder.as_fd()))?))
            }
            Kind::Marks(marks) => {
                let pid = fork(None)?;
                Ok((marks.mark(pid)?, pid))
            }
            Kind::Whole { .. } => Ok((0, fork(None)?)),
        }
    }

    pub fn kill(&self, group: u64) {
        match &self.kind {
            Kind::Cgroups(cgroups) => cgroups.kill(group),
            Kind::Marks(_) => marks::kill(group),
            Kind::Whole { .. } => simmer_sys::process::kill_all_others(),
        }
    }

    /// Ends a process that was started ahead and not used. `pid` is `None` once it has been reaped.
    pub fn kill_spare(&self, group: u64, pid: Option<Pid>) {
        if !matches!(self.kind, Kind::Whole { .. }) {
            self.kill(group);
        } else if let Some(pid) = pid {
            let _ = kill_process(pid, Signal::KILL);
        }
    }

    /// Forgets the groups that have no process left.
    pub fn collect(&self) {
        if let Kind::Cgroups(cgroups) = &self.kind {
            cgroups.collect();
        }
    }

    pub fn is_whole(&self) -> bool {
        matches!(self.kind, Kind::Whole { .. })
    }

    /// The processes of every other group, unless they would take long to list.
    pub fn others(&self, group: u64) -> Option<Vec<Pid>> {
        match &self.kind {
            Kind::Cgroups(cgroups) => cgroups.others(group),
            _ => Some(Vec::new()),
        }
    }

    pub fn has_limits(&self) -> bool {
        self.oom_counter.is_some()
    }

    pub fn oom_kills(&self) -> u64 {
        self.oom_counter.as_ref().and_then(|file| counter(file, "oom_kill ").ok()).unwrap_or(0)
    }

    pub fn cpu_us(&self) -> io::Result<u64> {
        match &self.kind {
            Kind::Cgroups(cgroups) => counter(&cgroups.cpu_counter()?, "usage_usec "),
            Kind::Marks(_) => Ok(marks::cpu_us()),
            Kind::Whole { cpu_counter } => counter(cpu_counter, "usage_usec "),
        }
    }
}

fn counter(file: &File, prefix: &str) -> io::Result<u64> {
    let mut buffer = [0; 512];
    let length = file.read_at(&mut buffer, 0)?;
    String::from_utf8_lossy(&buffer[..length])
        .lines()
        .find_map(|line| line.strip_prefix(prefix)?.parse().ok())
        .ok_or_else(|| io::ErrorKind::InvalidData.into())
}
