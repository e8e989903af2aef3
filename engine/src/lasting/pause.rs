//! Stepping a sandbox down: frozen in memory, then on disk. All but `pause` run during a turn.

use std::sync::Arc;
use std::time::{Duration, Instant};

use simmer_protocol::Request;
use simmer_runtime::Machine;

use super::{Paused, Phase, Place, Reason, Sandbox, State, Status};
use crate::{Engine, Error, Result};

const IDLE_WRITE: Duration = Duration::from_millis(250);

fn record_pause(to: Place, began: Instant) {
    metrics::histogram!("simmer_pause_seconds", "to" => to.name()).record(began.elapsed());
}

pub(crate) async fn drop_spares(machine: &dyn Machine) {
    // An agent that does not answer costs only the memory that it would have freed.
    let _ = machine.agent().call(&Request::DropSpares, Duration::from_secs(5)).await;
}

impl Engine {
    /// In a cluster it succeeds only once the loss of this host would cost the sandbox nothing.
    pub async fn pause(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        let paused = self.pause_here(sandbox).await;
        // A caller whose first pause failed at the upload tries again, and finds it paused.
        if self.cluster.is_some() && matches!(paused, Ok(()) | Err(Error::Conflict(_))) {
            let sandbox = sandbox.clone();
            self.finish(|engine| async move { engine.upload_if_changed(&sandbox).await }).await?;
        }
        paused
    }

    async fn pause_here(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        self.transition(sandbox, |engine, sandbox| async move {
            // Its owner cannot know of a pause that the gateway chose.
            if sandbox.view().record.paused.is_some_and(|paused| paused.reason == Reason::Asked) {
                return Err(Error::Conflict("the sandbox is already paused".into()));
            }
            engine.pause_now(&sandbox, Reason::Asked).await
        })
        .await
    }

    /// Cuts off calls, and puts on disk all that the backend can. On failure it stays as it was.
    pub(crate) async fn pause_now(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        reason: Reason,
    ) -> Result<()> {
        let began = Instant::now();
        let (status, machine) = {
            let state = sandbox.state.lock();
            (state.status(), state.phase.machine())
        };
        let was_active = status == Status::Active;
        let _closed = was_active.then(|| sandbox.close_as(Status::Pausing));
        if let Some(machine) = machine {
            if was_active {
                sandbox.state.lock().interrupt();
                drop_spares(&*machine).await;
            }
            if self.backend.saves_memory() {
                self.send_to_disk(sandbox, machine, began).await?;
            } else if !was_active {
                machine.flush().await?;
            } else {
                machine.set_frozen(true)?;
                if let Err(error) = machine.flush().await {
                    machine.set_frozen(false)?;
                    return Err(error.into());
                }
                sandbox.state.lock().phase = Phase::frozen(machine);
                record_pause(Place::Memory, began);
            }
        }
        if was_active || reason == Reason::Asked {
            self.note_pause(sandbox, reason).await;
        }
        Ok(())
    }

    /// Freezes an idle sandbox, unless a call comes first. Returns whether it did.
    pub(super) async fn pause_idle(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        idle_since: Instant,
    ) -> Result<bool> {
        let began = Instant::now();
        let still_idle = |state: &State| state.calls == 0 && state.last_active == idle_since;
        let machine = match &*sandbox.state.lock() {
            state @ State { phase: Phase::Active { machine, .. }, .. } if still_idle(state) => {
                machine.clone()
            }
            _ => return Ok(false),
        };
        // Calls are still let in during the slow part.
        drop_spares(&*machine).await;
        machine.flush().await?;
        // It shows as paused only once the next gateway would find it so.
        let _closed = sandbox.close_as(Status::Pausing);
        {
            let mut state = sandbox.state.lock();
            if !still_idle(&state) {
                return Ok(false);
            }
            machine.set_frozen(true)?;
            state.phase = Phase::frozen(machine.clone());
        }
        record_pause(Place::Memory, began);
        self.note_pause(sandbox, Reason::Idle).await;
        // For what background processes wrote in between.
        machine.flush().await?;
        Ok(true)
    }

    /// Moves a sandbox that is frozen in memory to disk.
    pub(super) async fn step_down(&self, sandbox: &Sandbox) -> Result<bool> {
        let machine = match &sandbox.state.lock().phase {
            Phase::Frozen { machine, stuck: None, .. } => machine.clone(),
            _ => return Ok(false),
        };
        self.send_to_disk(sandbox, machine, Instant::now()).await.map(|()| true)
    }

    async fn send_to_disk(
        &self,
        sandbox: &Sandbox,
        machine: Arc<dyn Machine>,
        began: Instant,
    ) -> Result<()> {
        machine.hibernate().await?;
        let stuck = Some(machine.memory().map_or(0, |(used, _)| used));
        let mut state = sandbox.state.lock();
        if self.backend.saves_memory() {
            // Its memory keeps a failure of its disk, so the wake must look for one.
            state.doubts_disk |= machine.agent().take_disk_doubt();
            state.phase = Phase::Stopped;
            state.unsent.mark();
        } else {
            state.phase = Phase::Frozen { machine, since: Instant::now(), stuck };
        }
        record_pause(Place::Disk, began);
        Ok(())
    }

    /// The pause holds even if this write fails: the next gateway believes the sandbox itself.
    async fn note_pause(self: &Arc<Self>, sandbox: &Arc<Sandbox>, reason: Reason) {
        sandbox.state.lock().record.paused = Some(Paused::now(reason));
        let (engine, sandbox) = (self.clone(), sandbox.clone());
        let write = self.tasks.spawn(async move { engine.catch_up(&sandbox).await });
        // The next call must not wait out an outage of the database.
        let is_remote = reason == Reason::Idle && self.store.address().is_some();
        let _ =
            tokio::time::timeout(if is_remote { IDLE_WRITE } else { Duration::MAX }, write).await;
    }
}
