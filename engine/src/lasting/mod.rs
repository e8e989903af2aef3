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
//! With object storage, one that stays paused goes on to Away, and in a cluster then has no owner.
//!
//! Transitions take turns on the sandbox's `turn`, first come first served. A call on an active
//! sandbox takes no turn. Delete marks the sandbox at once, and transitions that were queued
//! before it then fail.

mod activity;
mod create;
mod full_disk;
mod housekeeping;
mod lease;
mod lookup;
mod pause;
mod ports;
mod record;
mod remove;
mod restart;
mod state;
mod usage;
mod wake;

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use simmer_cluster::Subject;
use simmer_egress::{Egress, Gate};
use simmer_runtime::Machine;
use tokio::sync::{RwLock, watch};

pub use self::create::{Created, NewSandbox, Origin};
pub use self::housekeeping::keep_house;
pub use self::lease::{Lease, LeaseChange};
pub use self::lookup::Filter;
pub(crate) use self::pause::drop_spares;
pub use self::ports::{Port, PortChange, Ports};
pub(crate) use self::record::version_tag;
pub use self::record::{Changes, Paused, Pin, Reason, Record, Timers, check_secrets};
pub use self::state::{Holder, Place, Status, View};
pub(crate) use self::state::{Phase, State};
pub use self::usage::Sample;
use crate::team::Slot;
use crate::{Destination, Engine, Error, Result};

pub struct Sandbox {
    pub id: String,
    pub team_id: String,
    pub(crate) turn: tokio::sync::Mutex<()>,
    /// Orders writes of the record, which do not all wait for a turn.
    pub(crate) saving: tokio::sync::Mutex<()>,
    pub(crate) uploading: Arc<tokio::sync::Mutex<()>>,
    /// Read for each call that is routed here, and written to move the sandbox.
    pub(crate) presence: Arc<RwLock<()>>,
    pub(crate) state: Mutex<State>,
    gate: Arc<Gate>,
    saved: watch::Sender<()>,
}

/// Keeps a sandbox from going idle.
pub(crate) struct Call(Arc<Sandbox>);

impl Call {
    pub fn note_oom_kills(&self, count: u64) {
        self.0.state.lock().record.oom_kills.note(count);
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.calls -= 1;
        state.last_active = Instant::now();
        state.activity = Default::default();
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
        let state = State::new(record, phase, slot);
        Arc::new(Self {
            id,
            team_id,
            turn: Default::default(),
            saving: Default::default(),
            uploading: Default::default(),
            presence: Default::default(),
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
        View { record: state.record.clone(), status, paused_in, holder: Holder::This }
    }

    /// Where its uploads go.
    pub(crate) fn scope(&self) -> String {
        format!("sandboxes/{}", self.id)
    }

    pub fn token_version(&self) -> u32 {
        self.state.lock().record.token_version
    }

    pub(crate) fn check_exists(&self) -> Result<()> {
        match *self.state.lock() {
            State { has_left: true, .. } => {
                Err(Error::Elsewhere(Destination::Owner(Subject::Sandbox(self.id.clone()))))
            }
            State { deleted: true, .. } => Err(Error::no_such("sandbox", &self.id)),
            _ => Ok(()),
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
        let failure = match record.context(&self.egress) {
            Ok(context) => {
                machine.agent().run_claim_cmd(script, &context).await.err().map(|it| it.to_string())
            }
            Err(error) => Some(error.to_string()),
        };
        if failure.is_some() {
            sandbox.state.lock().record.warning = failure;
        }
    }

    /// Takes in a sandbox whose record is stored. One that is not new has been adopted.
    pub(crate) async fn enrol(
        &self,
        record: Record,
        phase: Phase,
        slot: Slot,
        workspace: Option<&crate::workspaces::Workspace>,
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
        workspace.inspect(|workspace| workspace.attach(&sandbox));
        self.index(&sandbox);
        if self.was_disk_full_lately() {
            sandbox.state.lock().doubt_disk();
        }
        sandbox
    }

    /// Before any of its owner's code runs on this host.
    pub(crate) fn guard(&self, id: &str) -> anyhow::Result<()> {
        self.cluster().map_or(Ok(()), |cluster| cluster.watchdog.guard(id))
    }

    pub(crate) fn dismiss(&self, id: &str) {
        self.cluster().inspect(|cluster| cluster.watchdog.dismiss(id));
    }

    /// Only during a turn. Ends its processes, and keeps its files.
    pub(crate) async fn stop(&self, sandbox: &Sandbox) -> Result<()> {
        let phase = {
            let mut state = sandbox.state.lock();
            state.interrupt();
            std::mem::replace(&mut state.phase, Phase::Stopped)
        };
        match phase.machine() {
            Some(machine) => Ok(machine.stop().await?),
            None => Ok(()),
        }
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
        self.check_lease().await?;
        self.finish(|engine| async move {
            let _turn = sandbox.turn.lock().await;
            sandbox.check_exists()?;
            engine.notice_death(&sandbox).await?;
            work(engine, sandbox.clone()).await
        })
        .await
    }

    /// A sandbox whose agent, VMM or disk has died keeps its files, and starts from them when called.
    pub(crate) async fn notice_death(&self, sandbox: &Sandbox) -> Result<()> {
        let Some(machine) = sandbox.state.lock().phase.machine() else { return Ok(()) };
        // While there is no room, the probe's own write would be the one that is lost.
        let doubts_disk = sandbox.state.lock().is_disk_in_doubt() && !self.is_disk_full();
        sandbox.state.lock().doubts_disk &= !doubts_disk;
        if machine.has_ended() {
            tracing::warn!(sandbox = sandbox.id, "a sandbox has died");
        } else if doubts_disk && machine.has_failed_disk().await {
            let warning =
                "its processes were ended, because the host's disk lost a write of theirs";
            tracing::warn!(sandbox = sandbox.id, warning, "a sandbox's disk has failed");
            sandbox.state.lock().record.warning = Some(warning.into());
        } else {
            return Ok(());
        }
        machine.stop().await?;
        let mut state = sandbox.state.lock();
        state.phase = Phase::Stopped;
        state.unsent.mark();
        state.record.paused.get_or_insert(Paused::now(Reason::Host));
        Ok(())
    }

    /// Changes the record, on disk first.
    pub(crate) async fn save(&self, sandbox: &Sandbox, change: impl Fn(&mut Record)) -> Result<()> {
        let _saving = sandbox.saving.lock().await;
        sandbox.check_exists()?;
        let mut record = sandbox.state.lock().record.clone();
        change(&mut record);
        record.check(&self.egress)?;
        self.seal(&record.team_id, &mut record.env_vars).await?;
        self.store.save(&record).await?;
        {
            let own = &mut sandbox.state.lock().record;
            change(own);
            own.env_vars = record.env_vars;
        }
        sandbox.gate.set_rules(&record.network);
        sandbox.saved.send_replace(());
        Ok(())
    }

    /// Stores a record that has changed in memory, for a caller that cannot undo the change.
    async fn catch_up(&self, sandbox: &Sandbox) {
        match self.save(sandbox, |_| {}).await {
            Ok(()) | Err(Error::NotFound(_) | Error::Elsewhere(_)) => {}
            Err(error) => tracing::error!(sandbox = sandbox.id, %error, "cannot update a record"),
        }
    }

    pub async fn update(self: &Arc<Self>, sandbox: &Arc<Sandbox>, changes: Changes) -> Result<()> {
        let sandbox = sandbox.clone();
        self.finish(
            |engine| async move { engine.save(&sandbox, |record| changes.apply(record)).await },
        )
        .await
    }
}
