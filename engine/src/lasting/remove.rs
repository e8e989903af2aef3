//! Deleting a lasting sandbox.

use std::sync::Arc;

use super::{Sandbox, State};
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
            let turn = sandbox.turn.lock().await;
            if let Err(error) = engine.forget(&sandbox).await {
                let mut state = sandbox.state.lock();
                state.deleted = state.slot.is_none();
                return Err(error);
            }
            engine.unindex(&sandbox);
            engine.discard(sandbox.scope(), sandbox.uploading.clone().lock_owned());
            engine.destroy(&sandbox).await?;
            drop(turn);
            // No later call would tell its owner if the last writes were lost with this host.
            let name = sandbox.view().record.workspace.filter(|_| engine.cluster.is_some());
            if let Some(Ok(workspace)) = name.map(|name| engine.workspace(&sandbox.team_id, &name))
            {
                engine.upload_workspace_if_changed(workspace).await;
            }
            Ok(())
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
        Ok(self.store.remove(&sandbox.view().record).await?)
    }

    async fn destroy(&self, sandbox: &Sandbox) -> Result<()> {
        sandbox.state.lock().slot = None;
        self.stop(sandbox).await?;
        if let Some(name) = sandbox.view().record.workspace {
            self.workspace(&sandbox.team_id, &name)?.detach();
        }
        Ok(self.backend.destroy(&sandbox.id).await?)
    }
}
