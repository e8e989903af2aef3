//! The phases of a lasting sandbox, and what each event does in each.
//!
//! ```text
//!             Idle, Pause           Offload              Archive
//!    Active ──────────────▶ Frozen ─────────▶ Reclaimed ─────────┐
//!     ▲  │                    │                   │              ▼
//!     │  │                    │ Offload, if the   │ Died,     Archived
//!     │  │ Died, Stop         │ memory is saved   │ Stop       ▲   │
//!     │  │                    ▼ or holds nothing  │    Archive │   │ NeedFiles
//!     │  └───────────────▶ Stopped ◀──────────────┘            │   │
//!     │                     ▲   └──────────────────────────────┘   │
//!     │                     └──────────────────────────────────────┘
//!     └── Wake, from any phase
//! ```
//!
//! [`decide`] is the whole table. A [`Lifecycle`] sits in a fair lock and carries out its steps.
//! A call on an active sandbox takes no lock: it reads what the lifecycle has published.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use simmer_common::{Result, Tasks};
use simmer_pool::{Activation, Claimant, Place, Source, Ticket};
use simmer_runtime::{CannotSave, Machine, Resources, blocking, disk};
use tokio::time::Instant;
use tokio_util::sync::DropGuard;
use tokio_util::task::AbortOnDropHandle;

use crate::clock::unix_ms;
use crate::launcher::Launcher;
use crate::record::{EventKind, Paused, Reason, Record};
use crate::state::{Shared, Stage, Status};
use crate::supervisor;

/// After an idle pause, the next call waits this long at most for a remote database.
const IDLE_WRITE: Duration = Duration::from_millis(250);

pub enum Phase {
    /// Its programs run, and the ticket is its share of the memory budget.
    Active { machine: Arc<dyn Machine>, _ticket: Ticket },
    /// Its processes are frozen in memory.
    Frozen(Arc<dyn Machine>),
    /// Its processes are frozen, and the kernel has taken back what memory it could.
    Reclaimed(Arc<dyn Machine>),
    /// It is only a folder, which has its memory too if the backend saves that.
    Stopped,
    /// Its files are only in object storage.
    Archived,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Event {
    Wake,
    /// Cuts off calls, and puts on disk all that the backend can.
    Pause(Reason),
    /// Freezes the sandbox, unless it has been used since this time.
    Idle(Instant),
    /// Frees a frozen sandbox's memory, and loses nothing.
    Offload,
    /// The agent, the VMM or the disk has failed.
    Died,
    /// Ends the processes at once, so that the files can be replaced.
    Stop,
    /// Ends the processes, those saved to disk too, and keeps all that they wrote.
    EndProcesses,
    NeedFiles,
    /// Takes the files off this host. Object storage must have them all.
    Archive,
    /// The sandbox is deleted, or is another host's.
    Remove,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Step {
    /// Keeps new calls waiting until the last step is done, and shows this status meanwhile.
    Close(Status),
    Admit,
    Download,
    /// Thaws the machine, or starts one.
    Run,
    Interrupt,
    /// Ends waiting interpreters, and fetches the last lines of the services' logs.
    DropSpares,
    StopServices,
    Flush,
    Freeze,
    /// This skips the remaining steps if a call has come.
    FreezeIfIdle(Instant),
    /// This skips the remaining steps if it stops the machine.
    KillIfBare,
    Hibernate,
    RecordPause(Reason),
    /// Notes that the sandbox is about to lose its processes.
    RecordStop,
    Kill,
    ForgetMemory,
    RemoveFiles,
}

pub fn decide(stage: Stage, event: Event, saves_memory: bool) -> Vec<Step> {
    use Stage::{Active, Archived, Frozen, Reclaimed, Stopped};
    use Status::{Pausing, Resuming};
    use Step::*;
    let mut steps = match (event, stage) {
        (Event::Wake, Frozen | Reclaimed | Stopped) => vec![Close(Resuming), Admit, Run],
        (Event::Wake, Archived) => vec![Close(Resuming), Admit, Download, Run],
        (Event::Pause(_), Active) if saves_memory => {
            vec![Close(Pausing), Interrupt, DropSpares, Hibernate]
        }
        (Event::Pause(_), Active) => vec![Close(Pausing), Interrupt, DropSpares, Freeze],
        (Event::Pause(_) | Event::Offload, Frozen) if saves_memory => vec![Hibernate],
        (Event::Pause(_), Frozen | Reclaimed) => vec![Flush],
        // Calls are still let in during the slow part. The second flush is for what was written meanwhile.
        (Event::Idle(since), Active) => vec![
            DropSpares,
            Flush,
            Close(Pausing),
            FreezeIfIdle(since),
            RecordPause(Reason::Idle),
            Flush,
        ],
        (Event::Offload, Frozen) => vec![KillIfBare, Hibernate],
        (Event::Died, Active | Frozen | Reclaimed) => vec![RecordStop, Kill],
        (Event::Stop, Archived) => vec![Download, RecordStop],
        (Event::Stop, _) => vec![Interrupt, RecordStop, Kill],
        (Event::EndProcesses, Archived) => vec![Download, RecordStop, ForgetMemory],
        (Event::EndProcesses, Active) => {
            vec![Interrupt, StopServices, Flush, RecordStop, Kill, ForgetMemory]
        }
        (Event::EndProcesses, _) => vec![Flush, Interrupt, RecordStop, Kill, ForgetMemory],
        (Event::NeedFiles, Archived) => vec![Download],
        (Event::Archive, Frozen | Reclaimed | Stopped) => vec![Kill, RemoveFiles],
        (Event::Remove, _) => vec![Interrupt, Kill],
        _ => Vec::new(),
    };
    // A pause that the gateway chooses must not hide why the sandbox was paused before.
    if let Event::Pause(reason) = event
        && (stage == Active || reason == Reason::Asked)
    {
        steps.push(RecordPause(reason));
    }
    steps
}

impl Phase {
    fn stage(&self) -> Stage {
        match self {
            Self::Active { .. } => Stage::Active,
            Self::Frozen(_) => Stage::Frozen,
            Self::Reclaimed(_) => Stage::Reclaimed,
            Self::Stopped => Stage::Stopped,
            Self::Archived => Stage::Archived,
        }
    }

    pub fn machine(&self) -> Option<Arc<dyn Machine>> {
        match self {
            Self::Active { machine, .. } | Self::Frozen(machine) | Self::Reclaimed(machine) => {
                Some(machine.clone())
            }
            Self::Stopped | Self::Archived => None,
        }
    }
}

/// Keeps new calls waiting until it is dropped.
pub struct Closed(Arc<Shared>, Option<Status>);

impl Drop for Closed {
    fn drop(&mut self) {
        self.0.state().transition = self.1;
        self.0.schedule.review(&self.0.id);
    }
}

/// What the steps of one event pass on to each other.
struct Progress {
    began: Instant,
    from: Option<Place>,
    ticket: Option<Ticket>,
    _closed: Option<Closed>,
}

pub struct Lifecycle {
    phase: Phase,
    shared: Arc<Shared>,
    launcher: Arc<Launcher>,
    tasks: Tasks,
    /// This task runs the timers when an active machine dies.
    _death_watch: Option<AbortOnDropHandle<()>>,
    /// This keeps the task that follows an active machine's services.
    _supervising: Option<DropGuard>,
    /// The next pause is put down to this, and not to its reason.
    pub cause: Option<&'static str>,
    /// The next wake reports that the sandbox went back to the upload of this time.
    recovered_from_ms: Option<u64>,
}

impl Lifecycle {
    pub fn new(phase: Phase, shared: Arc<Shared>, launcher: Arc<Launcher>, tasks: Tasks) -> Self {
        let mut this = Self {
            phase: Phase::Stopped,
            shared,
            launcher,
            tasks,
            _death_watch: None,
            _supervising: None,
            cause: None,
            recovered_from_ms: None,
        };
        this.enter(phase);
        this
    }

    pub fn stage(&self) -> Stage {
        self.phase.stage()
    }

    pub fn machine(&self) -> Option<Arc<dyn Machine>> {
        self.phase.machine()
    }

    pub fn close_as(&self, status: Status) -> Closed {
        Closed(self.shared.clone(), self.shared.state().transition.replace(status))
    }

    /// Returns whether the event changed anything. After a failure the phase is still true.
    pub async fn apply(&mut self, event: Event) -> Result<bool> {
        let steps = decide(self.stage(), event, self.launcher.backend.saves_memory());
        let from = self.shared.state().place();
        let mut progress = Progress { began: Instant::now(), from, ticket: None, _closed: None };
        let mut outcome = Ok(Continue(()));
        for step in &steps {
            outcome = self.take(*step, &mut progress).await;
            if !matches!(outcome, Ok(Continue(()))) {
                break;
            }
        }
        self.cause = None;
        Ok(outcome?.break_value().unwrap_or(!steps.is_empty()))
    }

    /// Pauses it for its owner, with only its files.
    pub async fn shut_off(&mut self) -> Result<()> {
        let (_closed, cause) = (self.close_as(Status::Pausing), self.cause);
        self.apply(Event::EndProcesses).await?;
        (self.shared.state().record.was_shut_off, self.cause) = (true, cause);
        self.apply(Event::Pause(Reason::Asked)).await.map(drop)
    }

    /// Gives the ticket for [`Self::resize`], if it needs a new one.
    pub async fn admit_resized(&self, wanted: &Resources) -> Result<Option<Ticket>> {
        let (Launcher { backend, admission, .. }, shared) = (&*self.launcher, &self.shared);
        if self.stage() != Stage::Active || !backend.resizes_at_once() {
            return Ok(None);
        }
        let now = shared.read(|record| record.template.resources);
        admission.admit_resized(&now, wanted, &shared.team_id).await.map(Some)
    }

    /// Gives its machine the CPUs and the memory that the record wants, if that can be done while it runs.
    pub async fn resize(&mut self, ticket: Option<Ticket>) -> Result<()> {
        let (now, wanted) =
            self.shared.read(|record| (record.template.resources, record.resources()));
        let resized = Resources { disk_mib: now.disk_mib, ..wanted };
        let Some(machine) = self.machine().filter(|_| resized != now) else { return Ok(()) };
        self.shared.count_usage();
        if !machine.resize(&resized).await? {
            return Ok(());
        }
        if let Phase::Active { _ticket, .. } = &mut self.phase {
            *_ticket = ticket.unwrap_or_else(|| {
                self.launcher.admission.admit_anyway(&resized, &self.shared.team_id)
            });
            // A waiting interpreter has counted the CPUs.
            machine.agent().drop_spares().await;
        }
        self.shared.save(|record| record.template.resources = resized).await
    }

    /// Stops a machine that has died or lost a write. The sandbox starts from its files when called.
    pub async fn check_health(&mut self) -> Result<()> {
        let (shared, machine) = (self.shared.clone(), self.machine());
        let is_in_doubt = shared.state().is_disk_in_doubt(&shared.disk);
        let Some(machine) = machine else { return Ok(()) };
        // While there is no room, the probe's own write would be the one that is lost.
        let probes = is_in_doubt && !shared.disk.is_full();
        shared.state().needs_disk_check &= !probes;
        let reason = if machine.has_ended() {
            tracing::warn!(sandbox = shared.id, "a sandbox has died");
            "died"
        } else if probes && machine.has_failed_disk().await {
            shared.warn(
                "its processes were ended, because the host's disk lost a write of theirs".into(),
            );
            "disk_failed"
        } else {
            return Ok(());
        };
        shared.add_event(EventKind::Paused, json!({"reason": reason}));
        self.apply(Event::Died).await.map(drop)
    }

    /// This is the only place where the phase changes.
    fn enter(&mut self, phase: Phase) {
        let (shared, stage, machine) = (&self.shared, phase.stage(), phase.machine());
        self._death_watch = machine.clone().filter(|_| stage == Stage::Active).map(|machine| {
            let shared = shared.clone();
            AbortOnDropHandle::new(tokio::spawn(async move {
                machine.ended().await;
                shared.schedule.review(&shared.id);
            }))
        });
        let active = machine.clone().filter(|_| stage == Stage::Active);
        self._supervising = active.clone().map(|machine| {
            let inactive = self.tasks.closing().child_token();
            self.tasks.spawn(supervisor::follow(shared.clone(), machine, inactive.clone()));
            inactive.drop_guard()
        });
        shared.count_usage();
        match machine {
            Some(_) => drop(shared.schedule.resident.insert(shared.id.clone())),
            None => drop(shared.schedule.resident.remove(&shared.id)),
        }
        let resident =
            machine.as_ref().filter(|_| stage == Stage::Reclaimed).and_then(|it| it.memory());
        {
            let mut state = shared.state();
            (state.stage, state.since, state.machine) = (stage, Instant::now(), machine);
            match active {
                Some(machine) => state.meter.start(&*machine),
                None if state.meter.next().is_some() => state.meter.stop(),
                None => {}
            }
            state.resident_bytes = resident.map_or(0, |(used, _)| used);
        }
        self.phase = phase;
        shared.schedule.review(&shared.id);
    }

    async fn take(&mut self, step: Step, progress: &mut Progress) -> Result<ControlFlow<bool>> {
        let (shared, launcher, began) =
            (self.shared.clone(), self.launcher.clone(), progress.began);
        let paused_to = |place: Place| {
            metrics::histogram!("simmer_pause_seconds", "to" => place.name())
                .record(began.elapsed());
        };
        if matches!(step, Step::Hibernate | Step::Kill) {
            // Its counters go with its machine.
            shared.count_usage();
        }
        match (step, self.machine()) {
            (Step::Close(status), _) => progress._closed = Some(self.close_as(status)),
            (Step::Admit, machine) => {
                let (resources, team_id) = (shared.running_record().resources(), &shared.team_id);
                progress.ticket = Some(match machine {
                    Some(machine) => {
                        launcher.admission.admit_frozen(&*machine, &resources, team_id).await?
                    }
                    None => launcher.admission.admit(&resources, Claimant::Team(team_id)).await?,
                });
            }
            (Step::Download, _) => {
                self.recovered_from_ms = launcher.download(&shared).await?;
                self.enter(Phase::Stopped);
            }
            (Step::Run, _) => self.run(progress).await?,
            (Step::Interrupt, _) => shared.interrupt_calls(),
            (Step::DropSpares, Some(machine)) => {
                machine.agent().drop_spares().await;
                supervisor::collect_last_words(&shared, machine.agent(), false).await;
            }
            (Step::StopServices, Some(machine)) => {
                supervisor::collect_last_words(&shared, machine.agent(), true).await
            }
            (Step::Flush, Some(machine)) => machine.flush().await?,
            (Step::Freeze, Some(machine)) => {
                machine.set_frozen(true)?;
                if let Err(error) = machine.flush().await {
                    machine.set_frozen(false)?;
                    return Err(error.into());
                }
                self.enter(Phase::Frozen(machine));
                paused_to(Place::Memory);
            }
            (Step::FreezeIfIdle(since), Some(machine)) => {
                if shared.calls() > 0 || shared.state().last_active != since {
                    return Ok(Break(false));
                }
                machine.set_frozen(true)?;
                self.enter(Phase::Frozen(machine));
                paused_to(Place::Memory);
            }
            (Step::KillIfBare, Some(machine)) => {
                if machine.is_bare().await {
                    machine.flush().await?;
                    machine.stop().await?;
                    shared.state().record.was_bare = true;
                    self.enter(Phase::Stopped);
                    paused_to(Place::Disk);
                    shared.store_as_it_is().await;
                    return Ok(Break(true));
                }
            }
            (Step::Hibernate, Some(machine)) => {
                if let Err(error) = machine.hibernate().await {
                    shared.warn(format!("it stays in memory: {}", error.downcast::<CannotSave>()?));
                    machine.set_frozen(true)?;
                    self.enter(Phase::Reclaimed(machine.clone()));
                    machine.flush().await?;
                    return Ok(Continue(()));
                }
                if launcher.backend.saves_memory() {
                    // Saved memory keeps a failure of the disk, so the wake must look for one.
                    shared.state().is_disk_in_doubt(&shared.disk);
                    shared.state().backlog.mark();
                    self.enter(Phase::Stopped);
                } else {
                    self.enter(Phase::Reclaimed(machine));
                }
                paused_to(Place::Disk);
            }
            (Step::RecordPause(reason), _) => self.record_pause(reason).await,
            (Step::RecordStop, _) => {
                let mut state = shared.state();
                state.record.paused.get_or_insert(Paused::now(Reason::Host));
                state.record.was_bare = false;
                state.backlog.mark();
            }
            (Step::Kill, machine) => {
                if let Some(machine) = machine {
                    machine.stop().await?;
                }
                self.enter(Phase::Stopped);
            }
            (Step::ForgetMemory, _) => {
                let files = launcher.backend.saved_files(&launcher.backend.dir(&shared.id)).others;
                // The manifest is last, and must go first.
                blocking(move || files.iter().rev().try_for_each(|(_, file)| disk::remove(file)))
                    .await?;
            }
            (Step::RemoveFiles, _) => {
                // This comes before the write, which may have happened even if it fails.
                shared.state().record.is_archived = true;
                self.enter(Phase::Archived);
                shared.save(|_| {}).await?;
                launcher.backend.destroy(&shared.id).await?;
            }
            // The remaining steps act on a machine, and there is none.
            (_, None) => {}
        }
        Ok(Continue(()))
    }

    async fn run(&mut self, progress: &mut Progress) -> Result<()> {
        let shared = self.shared.clone();
        let (_ticket, from) =
            progress.ticket.take().zip(progress.from).expect("`Admit` comes first, when paused");
        let (paused, has_deadline) = shared.read(|it| {
            (it.paused, it.timers.auto_delete_seconds.is_some() || it.held_expiry().is_some())
        });
        // After a crash, a stale deadline in the store could get a sandbox in use deleted.
        if has_deadline {
            let unpause = |record: &mut Record| {
                let is_held = record.is_held();
                if let Some(expiry) = record.timers.expiry.as_mut().filter(|_| is_held) {
                    expiry.renew();
                }
                record.paused = None;
            };
            shared.save(unpause).await?;
        }
        let running = async {
            shared.state().backlog.mark();
            self.launcher.ownership.set_uploaded(&shared.id, false)?;
            let Some(machine) = self.machine() else {
                // Every call has this future inside its own, and few need it.
                return Box::pin(self.launcher.start(&shared)).await;
            };
            machine.set_frozen(false)?;
            Ok((machine, true))
        };
        let running = running.await;
        if running.is_err() && has_deadline {
            shared.save(|record| record.paused = paused).await?;
        }
        let (machine, memory_preserved) = running?;
        metrics::histogram!("simmer_wake_seconds", "from" => from.name())
            .record(progress.began.elapsed());
        self.enter(Phase::Active { machine, _ticket });
        {
            let mut state = shared.state();
            state.note_activity();
            (state.record.paused, state.record.was_bare) = (None, false);
            (state.record.was_shut_off, state.record.woke_ms) = (false, Some(unix_ms()));
            let data = json!({"from": from.name(), "memory_preserved": memory_preserved});
            state.record.add_event(EventKind::Resumed, data);
            (state.was_shut_down, state.is_wake_unreported) = (false, false);
            state.last_wake = Activation {
                woken_from: Some(from),
                memory_preserved: Some(memory_preserved),
                recovered_from_ms: self.recovered_from_ms.take(),
                ..Activation::new(Source::Resume)
            };
        }
        self.tasks.spawn(async move {
            // The call that woke the sandbox goes first.
            tokio::time::sleep(Duration::from_millis(100)).await;
            shared.store_as_it_is().await;
        });
        Ok(())
    }

    /// The pause holds even if this write fails, since the next gateway believes the sandbox itself.
    async fn record_pause(&self, reason: Reason) {
        let shared = self.shared.clone();
        shared.state().record.paused = Some(Paused::now(reason));
        shared.add_event(EventKind::Paused, json!({"reason": self.cause.unwrap_or(reason.name())}));
        let is_hurried = reason == Reason::Idle && shared.records.store.address().is_some();
        let write = self.tasks.spawn(async move { shared.store_as_it_is().await });
        let _ =
            tokio::time::timeout(if is_hurried { IDLE_WRITE } else { Duration::MAX }, write).await;
    }
}
