//! Running programs.
//!
//! A [`child`] is forked first and told what to become later, so the fork, and for [`spares`]
//! an interpreter's whole start, can happen before the request arrives.

mod archive;
mod attachments;
mod build;
mod child;
mod contents;
mod daemons;
mod footprint;
mod groups;
mod jobs;
mod kernels;
mod launch;
mod meter;
mod reaper;
mod relay;
mod script;
mod spares;
mod start;
mod supervise;
mod zygote;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use rustix::process::{Pid, Signal};
use simmer_protocol::{
    Exec, Exit, Failure, FailureKind, Language, Prestart, Program, Reply, Usage,
};

use self::child::Child;
pub use self::footprint::Footprint;
pub use self::groups::Groups;
pub use self::launch::Launch;
use self::meter::Meter;
use self::reaper::Reaper;
use self::script::Scripts;
pub use self::spares::Shortcuts;
use self::spares::Spares;
use self::start::Started;
use self::supervise::Supervisor;
pub use self::zygote::Zygote;
use crate::connection::{Reader, Writer};
use crate::disks;
use crate::failure::{Explain, Result};

pub struct Processes {
    groups: Groups,
    reaper: Rc<Reaper>,
    spares: Spares,
    scripts: Scripts,
    /// Whether no process has been started yet.
    is_unused: Cell<bool>,
    /// Whether the last exec was one of the gateway's own, which may have left a service.
    was_internal: Cell<bool>,
    /// Execs that have no process yet. Killing one takes it out.
    starting: RefCell<BTreeSet<u64>>,
    /// The process and group of each running exec.
    running: RefCell<BTreeMap<u64, (Pid, u64)>>,
    jobs: RefCell<Vec<Rc<jobs::Job>>>,
    daemons: daemons::Daemons,
    /// The groups of execs that keep the sandbox awake.
    awake: RefCell<Vec<u64>>,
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
            was_internal: false.into(),
            starting: RefCell::default(),
            running: RefCell::default(),
            jobs: RefCell::default(),
            daemons: Default::default(),
            awake: RefCell::default(),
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
        if self.was_internal.replace(exec.is_internal) && !exec.is_internal {
            self.groups.note_services(|pid| self.spares.holds(pid));
        }
        self.starting.borrow_mut().insert(exec.id);
        let started = self.start(&exec, Some(reader)).await;
        let was_killed = !self.starting.borrow_mut().remove(&exec.id);
        let Started { mut child, was_waiting, baseline, files: _files } = started?;
        self.running.borrow_mut().insert(exec.id, (child.pid, child.group));
        self.awake.borrow_mut().extend(exec.manner.keeps_awake.then_some(child.group));
        if was_killed {
            self.kill(exec.id);
        }
        // A lost host is no reason to end the program: a pause looks the same from here.
        let _ = writer.message(&Reply::Started { prestarted: was_waiting }).await;

        let is_python = matches!(exec.program, Program::Code { language: Language::Python, .. });
        let (groups, group, warned) = (&self.groups, child.group, is_python.then_some(child.pid));
        let meter = Meter::new(groups, &self.spares, &exec, (child.pid, group), baseline);
        let relaying = relay::run(&mut child, reader, writer, |size| meter.admit(size));
        let supervisor = Supervisor { groups, group, warned, kills_before };
        let (exit, ended) = supervisor.run(meter.breach(), relaying).await;
        let (cost, passed) = meter.finish(ended);
        if meter.is_strict() {
            // Nothing would hold its background children to the limits.
            groups.kill(group);
        }
        self.running.borrow_mut().remove(&exec.id);
        self.tidy_later(child);
        Ok(Exit { cost: Some(cost), limit: exit.limit.or(passed), ..exit })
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

    /// Whether it keeps nothing for a later call: no exec, job, service, context or watcher.
    pub fn is_empty(&self) -> bool {
        let is_idle = self.starting.borrow().is_empty() && self.running.borrow().is_empty();
        is_idle
            && self.jobs.borrow().is_empty()
            && self.daemons.is_empty()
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
        self.awake.borrow_mut().retain(|group| !self.groups.members(*group).is_empty());
        Ok(Usage {
            cpu_us: self.cpu_us()?,
            disk_traffic,
            oom_kills: self.groups.oom_kills(),
            has_meter: true,
            has_services: true,
            is_kept_awake: self.daemons.keep_awake() || !self.awake.borrow().is_empty(),
        })
    }

    pub fn cpu_us(&self) -> Result<u64> {
        self.groups.cpu_us().or_cannot("read the CPU time")
    }
}
