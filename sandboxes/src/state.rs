//! What calls and timers may know of a sandbox without waiting for its lifecycle's lock.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};
use simmer_common::{Error, Result, Subject};
use simmer_egress::Gate;
use simmer_pool::{Activation, Place, Source};
use simmer_runtime::Machine;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::activity::Activity;
use crate::backlog::Backlog;
use crate::disk_watch::DiskWatch;
use crate::journal::Journal;
use crate::meter::{Meter, consumer};
use crate::record::{EventKind, Port, Reason, Record, TemplateRef};
use crate::records::Records;
use crate::schedule::Schedule;
use crate::usage::History;
use crate::workspace::Workspace;

/// This is more than an agent and the kernel hold for a sandbox that runs next to nothing.
const AGENTS_OWN: u64 = 8 << 20;

/// What the API shows of a sandbox's phase.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Status {
    Active,
    Pausing,
    Paused,
    Resuming,
}

impl Status {
    pub const ALL: [Self; 4] = [Self::Active, Self::Pausing, Self::Paused, Self::Resuming];

    pub fn name(self) -> &'static str {
        match self {
            Self::Active => "active",
            Self::Pausing => "pausing",
            Self::Paused => "paused",
            Self::Resuming => "resuming",
        }
    }
}

/// A phase of the lifecycle, without its resources.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stage {
    Active,
    Frozen,
    Reclaimed,
    Stopped,
    Archived,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Presence {
    Here,
    /// A delete has begun. If the store refuses it, the sandbox is here again.
    Deleting,
    Deleted,
    /// It has another owner, or none.
    Moved,
}

pub struct State {
    pub record: Record,
    pub presence: Presence,
    /// The lifecycle alone sets these five, from its phase.
    pub stage: Stage,
    pub since: Instant,
    pub machine: Option<Arc<dyn Machine>>,
    pub resident_bytes: u64,
    /// The status to show during a transition that keeps calls out.
    pub transition: Option<Status>,
    pub calls: usize,
    pub interrupt: CancellationToken,
    pub last_active: Instant,
    pub activity: Activity,
    pub usage: History,
    pub meter: Meter,
    /// During an upgrade it runs on this, though its record keeps the old one until that has worked.
    pub trial: Option<TemplateRef>,
    pub running_schedules: Vec<String>,
    pub backlog: Backlog,
    /// The host's disk may have lost one of its writes, which the next transition checks.
    pub needs_disk_check: bool,
    disk_seen: Instant,
    /// Whether a shutdown paused it, so that this start resumes it.
    pub was_shut_down: bool,
    /// Whether the gateway woke it unasked, which its next call is then told of.
    pub is_wake_unreported: bool,
    /// Callers who waited for the last wake are told this.
    pub last_wake: Activation,
    pub is_timer_running: bool,
    /// A timer that has failed is not run again before this.
    pub timer_retry_at: Instant,
    /// The same, for schedules and events alone.
    pub chores_wait_until: Instant,
}

impl State {
    pub fn place(&self) -> Option<Place> {
        match self.stage {
            Stage::Active => None,
            Stage::Frozen => Some(Place::Memory),
            Stage::Reclaimed if self.stuck_bytes().is_some() => Some(Place::Memory),
            Stage::Reclaimed | Stage::Stopped => Some(Place::Disk),
            Stage::Archived => Some(Place::Storage),
        }
    }

    /// Gives the bytes that only ending its processes would free, unless they are few.
    pub fn stuck_bytes(&self) -> Option<u64> {
        Some(self.resident_bytes)
            .filter(|bytes| self.stage == Stage::Reclaimed && *bytes > AGENTS_OWN)
    }

    pub fn status(&self) -> Status {
        self.transition.unwrap_or(if self.stage == Stage::Active {
            Status::Active
        } else {
            Status::Paused
        })
    }

    /// Whether it was active until the gateway paused it, for a shutdown or a move.
    pub fn awaits_wake(&self) -> bool {
        let is_by_host = self.record.paused.is_some_and(|paused| paused.reason == Reason::Host);
        self.record.was_moved() || (self.was_shut_down && is_by_host)
    }

    /// Cuts off the calls in progress. Their processes go on.
    pub fn interrupt_calls(&mut self) {
        std::mem::take(&mut self.interrupt).cancel();
    }

    pub fn note_activity(&mut self) {
        (self.last_active, self.activity) = (Instant::now(), Activity::default());
    }

    /// From here on, whoever has the sandbox in hand must look for it again.
    pub fn leave(&mut self) {
        self.presence = match self.presence {
            Presence::Here | Presence::Moved => Presence::Moved,
            Presence::Deleting | Presence::Deleted => Presence::Deleted,
        };
        self.interrupt_calls();
    }

    /// Brings `needs_disk_check` up to date, and returns it.
    pub fn is_disk_in_doubt(&mut self, disk: &DiskWatch) -> bool {
        let since = std::mem::replace(&mut self.disk_seen, Instant::now());
        if let Some(machine) = &self.machine {
            self.needs_disk_check |=
                machine.agent().take_disk_doubt() || disk.was_full_since(since);
        }
        self.needs_disk_check
    }
}

#[derive(Debug, Clone)]
pub enum Holder {
    This,
    /// This has the host's id, unless none owns the sandbox.
    Other(Option<String>),
}

#[derive(Clone)]
pub struct View {
    pub holder: Holder,
    pub record: Record,
    pub status: Status,
    pub paused_in: Option<Place>,
}

/// The part of a sandbox that its lifecycle shares with its callers.
pub struct Shared {
    pub id: String,
    pub team_id: String,
    workspace: OnceLock<Arc<Workspace>>,
    pub(crate) journal: Journal,
    pub(crate) gate: Arc<Gate>,
    pub(crate) records: Arc<Records>,
    pub(crate) schedule: Arc<Schedule>,
    pub(crate) disk: Arc<DiskWatch>,
    /// This orders writes of the record, which do not all hold the lifecycle.
    pub(crate) saving: tokio::sync::Mutex<()>,
    /// This orders what its agent is told about services.
    pub(crate) supervising: tokio::sync::Mutex<()>,
    state: Mutex<State>,
    saved: watch::Sender<()>,
}

impl Shared {
    pub(crate) fn new(
        record: Record,
        dir: &Path,
        records: Arc<Records>,
        schedule: Arc<Schedule>,
        disk: Arc<DiskWatch>,
    ) -> Self {
        let gate = Gate::new(&records.egress, &record.id, record.network.clone(), true);
        let (id, team_id, now) = (record.id.clone(), record.team_id.clone(), Instant::now());
        let state = State {
            backlog: Backlog::since_upload(&record),
            record,
            presence: Presence::Here,
            stage: Stage::Stopped,
            since: now,
            machine: None,
            resident_bytes: 0,
            transition: None,
            calls: 0,
            interrupt: CancellationToken::new(),
            last_active: now,
            activity: Activity::default(),
            usage: History::new(),
            meter: Meter::new(dir),
            trial: None,
            running_schedules: Vec::new(),
            needs_disk_check: false,
            disk_seen: now,
            was_shut_down: false,
            is_wake_unreported: false,
            last_wake: Activation::new(Source::Active),
            is_timer_running: false,
            timer_retry_at: now,
            chores_wait_until: now,
        };
        let journal = Journal::new(records.store.clone(), id.clone());
        let (saving, supervising, saved) = Default::default();
        Self {
            id,
            team_id,
            workspace: OnceLock::new(),
            journal,
            gate,
            records,
            schedule,
            disk,
            saving,
            supervising,
            state: state.into(),
            saved,
        }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// This is cheaper than `view`, since it copies nothing.
    pub fn read<T>(&self, read: impl FnOnce(&Record) -> T) -> T {
        read(&self.state().record)
    }

    pub fn record(&self) -> Record {
        self.read(Record::clone)
    }

    /// Gives the record with the template that its machine has.
    pub(crate) fn running_record(&self) -> Record {
        let state = self.state();
        let template = state.trial.as_ref().unwrap_or(&state.record.template).clone();
        Record { template, ..state.record.clone() }
    }

    pub(crate) fn has_services(&self) -> bool {
        let State { record, trial, .. } = &*self.state();
        record.services.has_had_any
            || trial.as_ref().unwrap_or(&record.template).start_cmd.is_some()
    }

    /// Once it has one, it keeps it.
    pub(crate) fn workspace(&self) -> Option<&Arc<Workspace>> {
        self.workspace.get()
    }

    pub(crate) fn set_workspace(&self, workspace: Arc<Workspace>) {
        workspace.attach(&self.id);
        let _ = self.workspace.set(workspace);
    }

    /// The receiver hears of each write of the record.
    pub(crate) fn watch(&self) -> watch::Receiver<()> {
        self.saved.subscribe()
    }

    /// A timer stores it, unless the record is written sooner.
    pub(crate) fn add_event(&self, kind: EventKind, data: serde_json::Value) {
        self.state().record.add_event(kind, data);
        self.schedule.review(&self.id);
    }

    pub(crate) fn note_oom_kills(&self, count: u64) {
        if self.state().record.note_oom_kills(count) {
            self.schedule.review(&self.id);
        }
    }

    /// Adds what it has used since the last count to its team's usage.
    pub fn count_usage(&self) {
        let State { record, machine, meter, presence, .. } = &mut *self.state();
        let memory_mib = record.template.resources.memory_mib;
        // One that another host has taken was frozen for that host's sake, and is counted there.
        let machine = machine.as_deref().filter(|_| *presence != Presence::Moved);
        if let Some(used) = machine.and_then(|it| meter.count(it, memory_mib, self.gate.traffic()))
        {
            self.records.usage.add(consumer(record), used);
        }
    }

    pub fn view(&self) -> View {
        let state = self.state();
        let status = state.status();
        let paused_in = state.place().filter(|_| status == Status::Paused);
        View { record: state.record.clone(), status, paused_in, holder: Holder::This }
    }

    pub fn port(&self, number: u16) -> Option<Port> {
        self.read(|record| record.port(number))
    }

    /// Resolves once the port is no longer published as `was`.
    pub async fn port_changed(&self, number: u16, was: Port) {
        let _ = self.saved.subscribe().wait_for(|()| self.port(number) != Some(was)).await;
    }

    /// Whether it stays paused until it is resumed, whatever calls come.
    pub fn ignores_calls(&self) -> bool {
        self.read(Record::held_expiry).is_some_and(|expiry| !expiry.wakes_on_call)
    }

    pub fn calls(&self) -> usize {
        self.state().calls
    }

    pub fn interrupt_calls(&self) {
        self.state().interrupt_calls();
    }

    /// Says where its uploads go.
    pub(crate) fn scope(&self) -> String {
        format!("sandboxes/{}", self.id)
    }

    pub fn check_exists(&self) -> Result<()> {
        match self.state().presence {
            Presence::Here => Ok(()),
            Presence::Moved => Err(Error::Moved(Subject::Sandbox(self.id.clone()))),
            Presence::Deleting | Presence::Deleted => Err(Error::no_such("sandbox", &self.id)),
        }
    }

    /// Logs the warning, and keeps it for the sandbox's owner.
    pub(crate) fn warn(&self, warning: String) {
        tracing::warn!(sandbox = self.id, warning, "a sandbox has a warning");
        self.state().record.warning = Some(warning);
    }

    /// Changes the record, in the store first.
    pub(crate) async fn save(&self, change: impl Fn(&mut Record)) -> Result<()> {
        let _saving = self.saving.lock().await;
        self.check_exists()?;
        let mut record = self.record();
        change(&mut record);
        record.check(&self.records.egress)?;
        self.records.seal(&self.team_id, &mut record.env_vars).await?;
        self.records.store.save(&record).await?;
        {
            let own = &mut self.state().record;
            change(own);
            own.env_vars = record.env_vars;
            own.events.retain(|event| !record.events.contains(event));
        }
        self.gate.set_rules(&record.network);
        self.saved.send_replace(());
        self.schedule.review(&self.id);
        Ok(())
    }

    /// Stores a record that has changed in memory, for a caller that cannot undo the change.
    pub(crate) async fn store_as_it_is(&self) {
        if let Some(error) = self.save(|_| {}).await.err().filter(|error| !error.is_gone()) {
            tracing::error!(sandbox = self.id, %error, "cannot update a record");
        }
    }
}
