//! Each exec's processes as one group, so that a timeout ends those that have detached themselves.

mod accounts;
mod cgroups;
mod marks;
mod tally;
mod whole;

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::process::{Pid, Signal, kill_process};
use rustix::time::{ClockId, clock_gettime};

use self::accounts::Accounts;
use self::cgroups::Cgroups;
use self::marks::Marks;
pub use self::tally::Tally;
use self::whole::Whole;
use crate::small_files::counter;

/// This bound stops a program that forks as fast as it is killed from holding the agent's one
/// thread.
const MAX_KILL_ROUNDS: usize = 64;

pub struct Groups {
    kind: Kind,
    /// Has an `oom_kill N` line. `None` if nothing limits the sandbox's memory.
    oom_counter: Option<File>,
    /// A microVM's `/proc/stat`, which says how much time the host has stolen.
    proc_stat: Option<File>,
}

enum Kind {
    Accounts(Accounts),
    Cgroups(Cgroups),
    Marks(Marks),
    Whole(Whole),
}

impl Groups {
    fn new(kind: Kind, oom_counter: Option<File>) -> Self {
        Self { kind, oom_counter, proc_stat: None }
    }

    /// `folder` is the cgroup under which each exec gets its own.
    pub fn cgroups(folder: OwnedFd, oom_counter: File) -> Self {
        Self::new(Kind::Cgroups(Cgroups::new(folder)), Some(oom_counter))
    }

    pub fn in_microvm(folder: OwnedFd, oom_counter: File, proc_stat: File) -> Self {
        Self { proc_stat: Some(proc_stat), ..Self::cgroups(folder, oom_counter) }
    }

    pub fn accounts(folder: OwnedFd, oom_counter: File) -> Self {
        Self::new(Kind::Accounts(Accounts::new(folder)), Some(oom_counter))
    }

    pub fn marks() -> Self {
        Self::new(Kind::Marks(Marks::new()), None)
    }

    pub fn whole(oom_counter: File, cpu_counter: File) -> Self {
        Self::new(Kind::Whole(Whole::new(cpu_counter)), Some(oom_counter))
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
            Kind::Accounts(accounts) => {
                let pid = fork(None)?;
                Ok((accounts.add(pid)?, pid))
            }
            Kind::Marks(marks) => {
                let pid = fork(None)?;
                Ok((marks.mark(pid)?, pid))
            }
            Kind::Whole(_) => Ok((0, fork(None)?)),
        }
    }

    pub fn kill(&self, group: u64) {
        match &self.kind {
            Kind::Cgroups(cgroups) => cgroups.kill(group),
            Kind::Accounts(_) | Kind::Marks(_) => self.kill_each(group),
            Kind::Whole(_) => simmer_sys::process::kill_all_others(),
        }
    }

    fn kill_each(&self, group: u64) {
        let mut killed = BTreeSet::new();
        // Another round finds what was forked during the last.
        for _ in 0..MAX_KILL_ROUNDS {
            let before = killed.len();
            for pid in self.members(group).into_iter().filter(|it| killed.insert(it.as_raw_pid())) {
                let _ = kill_process(pid, Signal::KILL);
            }
            if killed.len() == before {
                return;
            }
        }
    }

    /// Ends a process that was started ahead and not used. `pid` is `None` once it has been reaped.
    pub fn kill_spare(&self, group: u64, pid: Option<Pid>) {
        if !matches!(self.kind, Kind::Whole(_)) {
            self.kill(group);
        } else if let Some(pid) = pid {
            let _ = kill_process(pid, Signal::KILL);
        }
    }

    /// Forgets the groups that have no process left.
    pub fn collect(&self) {
        match &self.kind {
            Kind::Accounts(accounts) => accounts.collect(),
            Kind::Cgroups(cgroups) => cgroups.collect(),
            Kind::Marks(_) | Kind::Whole(_) => {}
        }
    }

    pub fn is_whole(&self) -> bool {
        matches!(self.kind, Kind::Whole(_))
    }

    /// The processes of every other group, unless they would take long to list.
    pub fn others(&self, group: u64) -> Option<Vec<Pid>> {
        match &self.kind {
            Kind::Accounts(accounts) => accounts.others(group),
            Kind::Cgroups(cgroups) => cgroups.others(group),
            _ => Some(Vec::new()),
        }
    }

    /// In a sandbox that is one group, these include the processes that wait for an exec.
    pub fn members(&self, group: u64) -> Vec<Pid> {
        match &self.kind {
            Kind::Accounts(accounts) => accounts.members(group),
            Kind::Cgroups(cgroups) => cgroups.members(group).unwrap_or_default(),
            Kind::Marks(_) => marks::members(group).into_iter().filter_map(Pid::from_raw).collect(),
            Kind::Whole(whole) => whole.members(),
        }
    }

    /// Keeps what runs now from being counted as the next group's.
    pub fn note_services(&self, is_spare: impl Fn(Pid) -> bool) {
        if let Kind::Whole(whole) = &self.kind {
            whole.note_services(is_spare);
        }
    }

    /// Reads a counter that grows by the group's CPU time. `None` is the group that is started next.
    pub fn cpu_us_of(&self, group: Option<u64>) -> u64 {
        let counted = match (&self.kind, group) {
            (Kind::Whole(whole), _) => {
                // Reading our own clock brings the cgroup's counter up to date, so it comes first.
                let others = whole.services_cpu_us() + own_cpu_us();
                self.cpu_us().map(|all| all.wrapping_sub(others))
            }
            (Kind::Cgroups(cgroups), Some(group)) => {
                cgroups.cpu_counter_of(group).and_then(|file| counter(&file, "usage_usec "))
            }
            (Kind::Accounts(accounts), Some(group)) => Ok(accounts.cpu_us_of(group)),
            (Kind::Marks(_), Some(mark)) => Ok(marks::cpu_us(Some(mark))),
            (_, None) => Ok(0),
        };
        counted.unwrap_or(0)
    }

    /// Gives a tally where the kernel's counts include the wait for a core.
    pub fn tally(&self) -> Option<Tally> {
        match (&self.kind, &self.proc_stat) {
            (Kind::Accounts(accounts), _) => Tally::in_gvisor(|| accounts.cpu_us()),
            (_, Some(proc_stat)) => Tally::in_microvm(self.cpu_us().ok()?, proc_stat),
            _ => None,
        }
    }

    /// Whether `cpu_us_of` loses the time of a process once the agent has reaped it.
    pub fn forgets_the_dead(&self) -> bool {
        matches!(self.kind, Kind::Marks(_))
    }

    pub fn has_limits(&self) -> bool {
        self.oom_counter.is_some()
    }

    pub fn oom_kills(&self) -> u64 {
        self.oom_counter.as_ref().and_then(|file| counter(file, "oom_kill ").ok()).unwrap_or(0)
    }

    pub fn cpu_us(&self) -> io::Result<u64> {
        match &self.kind {
            Kind::Accounts(accounts) => Ok(accounts.cpu_us()),
            Kind::Cgroups(cgroups) => counter(&cgroups.cpu_counter()?, "usage_usec "),
            Kind::Marks(_) => Ok(marks::cpu_us(None)),
            Kind::Whole(whole) => counter(&whole.cpu_counter, "usage_usec "),
        }
    }
}

pub fn own_cpu_us() -> u64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    (time.tv_sec * 1_000_000 + time.tv_nsec / 1000) as u64
}
