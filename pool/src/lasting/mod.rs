//! Sandboxes that outlive a call, and the gateway.
//!
//! ```text
//!            idle                 later, or short of memory
//!   Active ────────▶ Frozen ───────────────────────────────▶ Stopped
//!     ▲  ◀──────────   │       (a backend that cannot save      │
//!     │     a call     │        memory stays Frozen, reclaimed) │
//!     └────────────────┼──────────────── a call ────────────────┘
//!                      ▼
//!            Deleted, from any of them
//! ```
//!
//! Transitions take turns on the sandbox's `turn`, first come first served. A call on an active
//! sandbox takes no turn. Delete marks the sandbox at once, and transitions that were queued
//! before it then fail.

mod create;
mod housekeeping;
mod lease;
mod lookup;
mod pause;
mod ports;
mod record;
mod remove;
mod usage;
mod wake;

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use simmer_egress::{Egress, Gate};
use simmer_runtime::Machine;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub use self::create::{Created, NewSandbox, Origin};
pub use self::housekeeping::keep_house;
pub use self::lease::{Lease, LeaseChange};
pub use self::lookup::Filter;
pub(crate) use self::pause::drop_spares;
pub use self::ports::{Port, PortChange, Ports};
pub use self::record::{Changes, Paused, Pin, Reason, Record, Timers, check_secrets};
pub use self::usage::Sample;
use crate::admission::Ticket;
use crate::team::Slot;
use crate::{Activation, Engine, Error, Result, Source};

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

/// Where a paused sandbox is kept.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Place {
    Memory,
    Disk,
}

impl Place {
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Disk => "disk",
        }
    }
}

pub struct Sandbox {
    pub id: String,
    pub team_id: String,
    pub(crate) turn: tokio::sync::Mutex<()>,
    /// Orders writes of the record, which do not all wait for a turn.
    saving: tokio::sync::Mutex<()>,
    pub(crate) state: Mutex<State>,
    gate: Arc<Gate>,
    saved: watch::Sender<()>,
}

pub(crate) struct State {
    pub record: Record,
    pub phase: Phase,
    /// The status to show during a transition that keeps calls out.
    pub closed_as: Option<Status>,
    pub deleted: bool,
    calls: usize,
    last_active: Instant,
    cpu: housekeeping::CpuWatch,
    usage: usage::History,
    /// Set while housekeeping has a job here, and for a while after one that failed.
    leave_until: Option<Instant>,
    /// What callers who waited for the last wake are told.
    last_wake: Activation,
    slot: Option<Slot>,
}

pub(crate) enum Phase {
    Active {
        machine: Arc<dyn Machine>,
        since: Instant,
        interrupt: CancellationToken,
        _ticket: Ticket,
    },
    Frozen {
        machine: Arc<dyn Machine>,
        since: Instant,
        place: Place,
    },
    Stopped,
}

impl Phase {
    pub fn active(machine: Arc<dyn Machine>, ticket: Ticket) -> Self {
        Self::Active {
            machine,
            since: Instant::now(),
            interrupt: CancellationToken::new(),
            _ticket: ticket,
        }
    }

    pub fn frozen(machine: Arc<dyn Machine>, place: Place) -> Self {
        Self::Frozen { machine, since: Instant::now(), place }
    }

    pub fn machine(&self) -> Option<Arc<dyn Machine>> {
        match self {
            Self::Active { machine, .. } | Self::Frozen { machine, .. } => Some(machine.clone()),
            Self::Stopped => None,
        }
    }

    fn place(&self) -> Option<Place> {
        match self {
            Self::Active { .. } => None,
            Self::Frozen { place, .. } => Some(*place),
            Self::Stopped => Some(Place::Disk),
        }
    }
}

impl State {
    pub fn status(&self) -> Status {
        self.closed_as.unwrap_or(self.phase.place().map_or(Status::Active, |_| Status::Paused))
    }

    /// Cuts off the calls in progress. Their processes go on.
    pub fn interrupt(&mut self) {
        if let Phase::Active { interrupt, .. } = &mut self.phase {
            std::mem::take(interrupt).cancel();
        }
    }
}

/// A sandbox at one instant.
pub struct View {
    pub record: Record,
    pub status: Status,
    pub paused_in: Option<Place>,
}

/// Keeps a sandbox from going idle.
pub(crate) struct Call(Arc<Sandbox>);

impl Drop for Call {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.calls -= 1;
        state.last_active = Instant::now();
        state.cpu = Default::default();
    }
}

/// Keeps new calls waiting until it is dropped.
pub(crate) struct Closed<'a>(&'a Sandbox);

impl Drop for Closed<'_> {
    fn drop(&mut self) {
        self.0.state.lock().closed_as = None;
    }
}

impl Sandbox {
    fn new(egress: &Arc<Egress>, record: Record, phase: Phase, slot: Slot) -> Arc<Self> {
        let gate = Gate::new(egress, &record.id, record.network.clone(), true);
        let (id, team_id) = (record.id.clone(), record.team_id.clone());
        let state = State {
            record,
            phase,
            closed_as: None,
            deleted: false,
            calls: 0,
            last_active: Instant::now(),
            cpu: Default::default(),
            usage: Default::default(),
            leave_until: None,
            last_wake: Activation::new(Source::Active),
            slot: Some(slot),
        };
        Arc::new(Self {
            id,
            team_id,
            turn: Default::default(),
            saving: Default::default(),
            state: state.into(),
            saved: Default::default(),
            gate,
        })
    }

    /// A network that cannot be set up must not keep its owner from the sandbox's files.
    async fn open_gate(&self, machine: &Arc<dyn Machine>) {
        if let Err(error) = self.gate.open(machine).await {
            let warning = format!("it has no network: {error:#}");
            tracing::error!(sandbox = self.id, warning, "a sandbox has no network");
            self.state.lock().record.warning = Some(warning);
        }
    }

    pub fn port(&self, number: u16) -> Option<Port> {
        let ports = &self.state.lock().record.ports;
        ports.published.get(&number).copied().or(ports.others)
    }

    /// Resolves once the port is no longer published as `was`.
    pub async fn port_changed(&self, number: u16, was: Port) {
        let _ = self.saved.subscribe().wait_for(|()| self.port(number) != Some(was)).await;
    }

    pub fn view(&self) -> View {
        let state = self.state.lock();
        let status = state.status();
        let paused_in = state.phase.place().filter(|_| status == Status::Paused);
        View { record: state.record.clone(), status, paused_in }
    }

    pub fn token_version(&self) -> u32 {
        self.state.lock().record.token_version
    }

    fn check_exists(&self) -> Result<()> {
        match self.state.lock().deleted {
            true => Err(Error::no_such("sandbox", &self.id)),
            false => Ok(()),
        }
    }

    /// Only during a turn.
    pub(crate) fn close_as(&self, status: Status) -> Closed<'_> {
        self.state.lock().closed_as = Some(status);
        Closed(self)
    }
}

impl Engine {
    async fn run_claim_cmd(&self, sandbox: &Sandbox, machine: &dyn Machine) {
        let record = sandbox.view().record;
        let Some(script) = &record.pin.claim_cmd else { return };
        if let Err(failure) =
            machine.agent().run_claim_cmd(script, &record.context(&self.egress)).await
        {
            sandbox.state.lock().record.warning = Some(failure.to_string());
        }
    }

    /// Takes in a sandbox whose record is stored. One that is not new has been adopted.
    pub(crate) async fn enrol(
        &self,
        record: Record,
        phase: Phase,
        slot: Slot,
        is_new: bool,
    ) -> Arc<Sandbox> {
        let machine = phase.machine();
        let sandbox = Sandbox::new(&self.egress, record, phase, slot);
        if let Some(machine) = machine {
            sandbox.open_gate(&machine).await;
            if is_new {
                self.run_claim_cmd(&sandbox, &*machine).await;
            }
        }
        self.index(&sandbox);
        sandbox
    }

    /// Runs `work` to its end in the sandbox's turn, unless the sandbox is deleted first.
    pub(crate) async fn transition<T, F>(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        work: impl FnOnce(Arc<Self>, Arc<Sandbox>) -> F + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let sandbox = sandbox.clone();
        self.finish(|engine| async move {
            let _turn = sandbox.turn.lock().await;
            sandbox.check_exists()?;
            engine.notice_death(&sandbox).await?;
            work(engine, sandbox.clone()).await
        })
        .await
    }

    /// A sandbox whose agent or VMM has died keeps its files, and starts from them when called.
    async fn notice_death(&self, sandbox: &Sandbox) -> Result<()> {
        let machine = sandbox.state.lock().phase.machine();
        let Some(machine) = machine.filter(|machine| machine.process().has_ended()) else {
            return Ok(());
        };
        tracing::warn!(sandbox = sandbox.id, "a sandbox has died");
        machine.process().stop().await?;
        let mut state = sandbox.state.lock();
        state.phase = Phase::Stopped;
        state.record.paused.get_or_insert(Paused::now(Reason::Host));
        Ok(())
    }

    /// Changes the record, on disk first.
    pub(crate) async fn save(&self, sandbox: &Sandbox, change: impl Fn(&mut Record)) -> Result<()> {
        let _saving = sandbox.saving.lock().await;
        sandbox.check_exists()?;
        let mut record = sandbox.state.lock().record.clone();
        change(&mut record);
        record.check()?;
        self.store.put(&record).await?;
        change(&mut sandbox.state.lock().record);
        sandbox.gate.set_rules(&record.network);
        sandbox.saved.send_replace(());
        Ok(())
    }

    pub async fn update(self: &Arc<Self>, sandbox: &Arc<Sandbox>, changes: Changes) -> Result<()> {
        let sandbox = sandbox.clone();
        self.finish(
            |engine| async move { engine.save(&sandbox, |record| changes.apply(record)).await },
        )
        .await
    }
}
