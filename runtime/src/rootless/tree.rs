//! The processes of a sandbox that has no cgroup: all those in its agent's PID namespace.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use simmer_sys::procfs::{self, Stat, birth_mark};

/// This file in the sandbox's folder identifies the agent's process.
pub const BIRTH: &str = "agent.pid";
/// Exists while the sandbox is frozen, and lists the processes that were stopped before that.
pub const FROZEN: &str = "frozen";

/// This bound stops a program that forks as fast as it is stopped from holding our thread.
const MAX_ROUNDS: usize = 16;

#[derive(Debug, Clone)]
pub struct Tree {
    /// The sandbox's folder.
    pub dir: PathBuf,
}

impl Tree {
    /// `None` unless it runs.
    fn agent(&self) -> Option<(i32, OwnedFd)> {
        let mark = fs::read_to_string(self.dir.join(BIRTH)).ok()?;
        let pid = mark.split(' ').next()?.parse().ok()?;
        let pidfd = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
        // Checked after opening, so that a recycled process id cannot slip in between.
        (birth_mark(pid)? == mark && !has_ended(&pidfd)).then_some((pid, pidfd))
    }

    /// Opens something in the agent's folder of `/proc`.
    pub fn open(&self, name: &str) -> Option<File> {
        let (pid, pidfd) = self.agent()?;
        File::open(format!("/proc/{pid}/{name}")).ok().filter(|_| !has_ended(&pidfd))
    }

    fn members(&self) -> Option<Members> {
        let device = |metadata: io::Result<fs::Metadata>| metadata.ok().map(|it| it.dev());
        let own = self.open("root/proc")?;
        // Until the agent has entered its root, that path leads to the host's processes.
        (device(own.metadata())? != device(fs::metadata("/proc"))?).then_some(Members(own))
    }

    pub fn holds(&self, pid: i32) -> bool {
        self.agent().is_some_and(|(agent, _)| agent == pid)
    }

    pub fn is_frozen(&self) -> bool {
        self.dir.join(FROZEN).exists()
    }

    /// Parents stop first and go on last, so a shell does not see that its job was stopped.
    pub fn set_frozen(&self, frozen: bool) -> Result<()> {
        if !frozen && !self.is_frozen() {
            return Ok(());
        }
        let (members, note) =
            (self.members().context("the sandbox has ended")?, self.dir.join(FROZEN));
        if !frozen {
            let stay: Vec<i32> = serde_json::from_slice(&fs::read(&note)?).unwrap_or_default();
            for pid in members.pids().into_iter().rev().filter(|pid| !stay.contains(pid)) {
                members.signal(pid, Signal::CONT);
            }
            return Ok(fs::remove_file(note)?);
        }
        if !self.is_frozen() {
            let mut stopped = members.pids();
            stopped.retain(|pid| Stat::read(&members.path(), *pid).is_some_and(|s| s.is_stopped()));
            fs::write(note, serde_json::to_vec(&stopped)?).context("cannot note the freeze")?;
        }
        let mut seen = BTreeSet::new();
        // Another round finds what was forked during the last.
        for _ in 0..MAX_ROUNDS {
            let new: Vec<_> = members.pids().into_iter().filter(|pid| seen.insert(*pid)).collect();
            if new.is_empty() {
                break;
            }
            new.into_iter().for_each(|pid| members.signal(pid, Signal::STOP));
        }
        Ok(())
    }

    /// Resident bytes that no file backs, and those that one does.
    pub fn memory(&self) -> Option<(u64, u64)> {
        let (members, page) = (self.members()?, rustix::param::page_size() as u64);
        let each = members.pids().into_iter().filter_map(|pid| {
            let text = fs::read_to_string(members.path().join(format!("{pid}/statm"))).ok()?;
            let mut pages = text.split(' ').skip(1).flat_map(str::parse::<u64>);
            let (resident, shared) = (pages.next()?, pages.next()?);
            Some((resident.saturating_sub(shared) * page, shared * page))
        });
        Some(each.fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1)))
    }

    /// A process's count includes the children that it has reaped, so none is lost.
    pub fn cpu_time(&self) -> std::time::Duration {
        let Some(members) = self.members() else { return Default::default() };
        let all = members.pids().into_iter().filter_map(|pid| Stat::read(&members.path(), pid));
        std::time::Duration::from_micros(all.map(|it| it.cpu_us()).sum())
    }

    /// The kernel ends a PID namespace with its first process.
    pub fn kill(&self) {
        let _ = self.agent().map(|(_, pidfd)| pidfd_send_signal(pidfd, Signal::KILL));
    }

    /// Fails with `ResourceBusy` while a process remains.
    pub fn remove(&self) -> io::Result<()> {
        if self.agent().is_some() {
            return Err(ErrorKind::ResourceBusy.into());
        }
        [FROZEN, BIRTH].iter().try_for_each(|name| match fs::remove_file(self.dir.join(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            other => other,
        })
    }
}

/// The tree of every folder in `sandboxes`.
pub fn all_in(sandboxes: &Path) -> impl Iterator<Item = Tree> + use<> {
    fs::read_dir(sandboxes).into_iter().flatten().flatten().map(|entry| Tree { dir: entry.path() })
}

fn has_ended(pidfd: &OwnedFd) -> bool {
    poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Default::default())).is_ok_and(|n| n > 0)
}

/// The sandbox's own `/proc`, a mount that its programs can neither move nor cover.
struct Members(File);

impl Members {
    fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }

    fn pids(&self) -> Vec<i32> {
        procfs::pids(&self.path())
    }

    /// A process's folder serves as a pidfd. It fails only if the process has ended.
    fn signal(&self, pid: i32, signal: Signal) {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let _ = rustix::fs::openat(&self.0, pid.to_string(), flags, Mode::empty())
            .and_then(|process| pidfd_send_signal(process, signal));
    }
}
