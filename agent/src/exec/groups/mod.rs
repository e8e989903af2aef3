//! Each exec's processes as one group, so that a timeout ends those that have detached themselves.

mod cgroups;
mod marks;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::process::Pid;

use self::cgroups::Cgroups;
use self::marks::Marks;
use crate::boot::OwnCgroup;

pub enum Groups {
    Cgroups(Cgroups),
    Marks(Marks),
}

impl Groups {
    pub fn new(cgroup: Option<OwnCgroup>) -> Self {
        match cgroup {
            Some(OwnCgroup { folder, oom_counter }) => {
                Self::Cgroups(Cgroups::new(folder, oom_counter))
            }
            None => Self::Marks(Marks::new()),
        }
    }

    /// Makes a group of the process that `fork` starts, in the cgroup that it is given.
    pub fn start(
        &self,
        fork: impl FnOnce(Option<BorrowedFd>) -> io::Result<Pid>,
    ) -> io::Result<(u64, Pid)> {
        match self {
            Self::Cgroups(cgroups) => {
                let (number, folder) = cgroups.create()?;
                Ok((number, fork(Some(folder.as_fd()))?))
            }
            Self::Marks(marks) => {
                let pid = fork(None)?;
                Ok((marks.mark(pid)?, pid))
            }
        }
    }

    pub fn kill(&self, group: u64) {
        match self {
            Self::Cgroups(cgroups) => cgroups.kill(group),
            Self::Marks(_) => marks::kill(group),
        }
    }

    /// Forgets the groups that have no process left.
    pub fn collect(&self) {
        if let Self::Cgroups(cgroups) = self {
            cgroups.collect();
        }
    }

    pub fn oom_kills(&self) -> u64 {
        match self {
            Self::Cgroups(cgroups) => cgroups.oom_kills(),
            Self::Marks(_) => 0,
        }
    }

    pub fn cpu_us(&self) -> io::Result<u64> {
        match self {
            Self::Cgroups(cgroups) => cgroups.cpu_us(),
            Self::Marks(_) => Ok(marks::cpu_us()),
        }
    }
}
