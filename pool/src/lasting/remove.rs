//! Deleting a lasting sandbox.

use std::sync::Arc;

use super::{Phase, Record, Sandbox, State};
use crate::{Engine, Error, Result};

impl Engine {
    /// Never wakes the sandbox.
    pub async fn delete(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        self.delete_if(sandbox, |_| true).await
    }

    pub(super) async fn delete_if(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        due: fn(&State) -> bool,
    ) -> Result<()> {
        let sandbox = sandbox.clone();
        self.finish(|engine| async move {
            {
                let mut state = sandbox.state.lock();
                if state.deleted || !due(&state) {
                    return Err(Error::no_such("sandbox", &sandbox.id));
                }
                state.deleted = true;
                state.interrupt();
            }
            let _turn = sandbox.turn.lock().await;
            if let Err(error) = engine.forget(&sandbox).await {
                sandbox.state.lock().deleted = false;
                return Err(error);
            }
            engine.unindex(&sandbox);
            engine.destroy(&sandbox).await
        })
        .await
    }

    /// Once the record is gone, a crash leaves the rest to the next start's sweep.
    async fn forget(&self, sandbox: &Sandbox) -> Result<()> {
        let (machine, has_workspace) = {
            let state = sandbox.state.lock();
            (state.phase.machine(), state.record.workspace.is_some())
        };
        if let Some(machine) = machine.filter(|_| has_workspace)
            && let Err(error) = machine.flush().await
        {
            tracing::warn!(
                sandbox = sandbox.id,
                error = format!("{error:#}"),
                "cannot flush a workspace"
            );
        }
        let _saving = sandbox.saving.lock().await;
        Ok(self.store.delete::<Record>(&sandbox.id).await?)
    }

    async fn destroy(&self, sandbox: &Sandbox) -> Result<()> {
        let (phase, workspace) = {
            let mut state = sandbox.state.lock();
            state.slot = None;
            state.interrupt();
            (std::mem::replace(&mut state.phase, Phase::Stopped), state.record.workspace.clone())
        };
        if let Some(machine) = phase.machine() {
            machine.process().stop().await?;
        }
        if let Some(name) = workspace {
            self.workspace(&sandbox.team_id, &name)?.detach();
        }
        Ok(self.backend.host().remove(&sandbox.id).await?)
    }
}
