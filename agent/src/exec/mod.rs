//! Running programs.
//!
//! A [`child`] is forked first and told what to become later, so the fork, and for [`spares`]
//! an interpreter's whole start, can happen before the request arrives.

mod archive;
mod build;
mod child;
mod groups;
mod jobs;
mod kernels;
mod launch;
mod reaper;
mod relay;
mod script;
mod spares;
mod start;
mod zygote;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use simmer_protocol::{
    Exec, Exit, Failure, FailureKind, Language, Prestart, Program, Reply, Usage,
};

use self::child::Child;
pub use self::groups::Groups;
pub use self::launch::Launch;
use self::reaper::Reaper;
use self::script::Scripts;
pub use self::spares::Shortcuts;
use self::spares::Spares;
use self::start::{Started, gather_input};
pub use self::zygote::Zygote;
use crate::connection::{Reader, Writer};
use crate::disks;
use crate::failure::{Explain, Result};

const TIMED_OUT: i32 = 124;
const KILLED: i32 = 128 + libc::SIGKILL;
/// Has Python's driver flush its output and end. Nothing else sends it.
const TIME_IS_UP: Signal = Signal::STKFLT;
const TIME_TO_FLUSH: Duration = Duration::from_millis(200);

struct Limit {
    ms: Option<u64>,
    /// A process that is told first.
    warned: Option<Pid>,
}

/// One that has been killed lets go of its memory first, and may take a while to be reaped.
fn has_ended(pid: Pid) -> bool {
    let status = crate::small_files::read_config(&format!("/proc/{pid}/status"));
    let mut pending = status.lines().filter_map(|line| line.strip_prefix("ShdPnd:"));
    let is_killed =
        |mask: &str| u64::from_str_radix(mask.trim(), 16).is_ok_and(|it| it & 1 << 8 != 0);
    !status.contains("VmRSS:") || pending.any(is_killed)
}

pub struct Processes {
    groups: Groups,
    reaper: Rc<Reaper>,
    spares: Spares,
    scripts: Scripts,
    /// Whether no process has been started yet.
    is_unused: Cell<bool>,
    /// Execs that have no process yet. Killing one takes it out.
    starting: RefCell<BTreeSet<u64>>,
    /// The process and group of each running exec.
    running: RefCell<BTreeMap<u64, (Pid, u64)>>,
    jobs: RefCell<Vec<Rc<jobs::Job>>>,
    kernels: kernels::Kernels,
    pub watches: crate::watch::Watches,
}

impl Processes {
    pub fn new(groups: Groups, shortcuts: Option<Shortcuts>) -> io::Result<Rc<Self>> {
        Ok(Rc::new(Self {
            groups,
            reaper: Reaper::start()?,
            spares: Spares::new(shortcuts),
            scripts: Scripts::default(),
            is_unused: true.into(),
            starting: RefCell::default(),
            running: RefCell::default(),
            jobs: RefCell::default(),
            kernels: Default::default(),
            watches: Default::default(),
        }))
    }

    pub async fn run(
        self: &Rc<Self>,
        exec: Exec,
        reader: &mut Reader,
        writer: &mut Writer,
    ) -> Result<Exit> {
        let kills_before = self.groups.oom_kills();
        self.starting.borrow_mut().insert(exec.id);
        let started = async { self.start(&exec, gather_input(&exec, reader).await?).await }.await;
        let was_killed = !self.starting.borrow_mut().remove(&exec.id);
        let Started { mut child, was_waiting, script: _script } = started?;
        self.running.borrow_mut().insert(exec.id, (child.pid, child.group));
        if was_killed {
            self.kill(exec.id);
        }
        // A lost host is no reason to end the program: a pause looks the same from here.
        let _ = writer.message(&Reply::Started { prestarted: was_waiting }).await;

        let is_python = matches!(exec.program, Program::Code { language: Language::Python, .. });
        let limit = Limit { ms: exec.timeout_ms, warned: is_python.then_some(child.pid) };
        let (group, relaying) = (child.group, relay::run(&mut child, reader, writer));
        let exit = self.supervise(group, limit, kills_before, relaying).await;
        self.running.borrow_mut().remove(&exec.id);
        self.tidy_later(child);
        Ok(exit)
    }

    /// Waits for an exit code, enforcing the timeout, and says what lay behind it.
    async fn supervise(
        &self,
        group: u64,
        limit: Limit,
        kills_before: u64,
        exit_code: impl Future<Output = i32>,
    ) -> Exit {
        let (mut is_late, others) = (false, self.groups.others(group));
        let watchdog = async {
            if let Some(ms) = limit.ms {
                tokio::time::sleep(Duration::from_millis(ms)).await;
                is_late = true;
                if limit.warned.is_some_and(|pid| kill_process(pid, TIME_IS_UP).is_ok()) {
                    tokio::time::sleep(TIME_TO_FLUSH).await;
                }
                self.groups.kill(group);
            }
            std::future::pending().await
        };
        let code = tokio::select! {
            biased;
            code = exit_code => code,
            code = watchdog => code,
        };
        let timed_out = is_late && [KILLED, 128 + TIME_IS_UP.as_raw()].contains(&code);
        if timed_out {
            self.groups.kill(group);
        }
        let kills = self.groups.oom_kills();
        // The kernel does not say whom it has killed, so a kill is ours unless another's process is gone.
        let is_ours = |count| {
            let gone = |all: Vec<Pid>| all.into_iter().filter(|pid| has_ended(*pid)).count() as u64;
            (code == KILLED && !timed_out) || others.is_some_and(|all| gone(all) < count)
        };
        Exit {
            code: if timed_out { TIMED_OUT } else { code },
            timed_out,
            out_of_memory: kills > kills_before && is_ours(kills - kills_before),
            oom_kills: (kills_before, kills),
        }
    }

    /// Leaves the CPU to the reply first.
    fn tidy_later(self: &Rc<Self>, child: Child) {
        let this = self.clone();
        let Child { stdout, stderr, channel, .. } = child;
        relay::discard(stdout, stderr);
        tokio::task::spawn_local(async move {
            tokio::time::sleep(Duration::from_millis(20)).await;
            // An interpreter that reported its own exit waits for this to tear itself down.
            drop(channel);
            this.spares.drop_stale(&this.groups).await;
            this.groups.collect();
        });
    }

    pub async fn prestart(self: &Rc<Self>, prestart: Prestart) -> Result<()> {
        self.is_unused.set(false);
        if prestart.languages.contains(&Language::Ipython) {
            self.prestart_kernel(&prestart).await?;
        }
        self.spares.fill(&prestart, &self.groups, &self.reaper).await
    }

    pub async fn drop_spares(&self) {
        self.kernels.drop_spare(self);
        self.spares.drop_all(&self.groups).await;
        self.groups.collect();
    }

    /// Whether it keeps nothing for a later call: no exec, job, context or watcher.
    pub fn is_empty(&self) -> bool {
        let is_idle = self.starting.borrow().is_empty() && self.running.borrow().is_empty();
        is_idle
            && self.jobs.borrow().is_empty()
            && self.kernels.is_empty()
            && self.watches.is_empty()
    }

    pub fn file_changed(&self, path: &str) {
        self.spares.file_changed(path);
    }

    pub fn signal(&self, exec: u64, number: i32) -> Result<()> {
        let signal = Signal::from_named_raw(number)
            .ok_or_else(|| Failure::invalid(format!("no signal has the number {number}")))?;
        let &(pid, _) = self.running.borrow().get(&exec).ok_or_else(|| Failure {
            kind: FailureKind::NotFound,
            message: "the command has ended".into(),
        })?;
        rustix::process::kill_process_group(pid, signal).or_cannot("send the signal")
    }

    pub fn kill(&self, exec: u64) {
        self.starting.borrow_mut().remove(&exec);
        if let Some((_, group)) = self.running.borrow().get(&exec) {
            self.groups.kill(*group);
        }
    }

    pub fn usage(&self) -> Result<Usage> {
        // Without limits there is no disk of its own either, and the host's changes all the time.
        let used = if self.groups.has_limits() { disks::used_bytes() } else { 0 };
        let disk_traffic = used.wrapping_add(disks::moved_by_processes());
        Ok(Usage { cpu_us: self.cpu_us()?, disk_traffic, oom_kills: self.groups.oom_kills() })
    }

    pub fn cpu_us(&self) -> Result<u64> {
        self.groups.cpu_us().or_cannot("read the CPU time")
    }
}
