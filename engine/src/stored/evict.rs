//! Taking sandboxes and workspaces off the local disk.

use std::sync::Arc;
use std::time::Duration;

use simmer_protocol::unix_ms;
use simmer_runtime::{blocking, disk};

use crate::lasting::{Phase, Reason, State};
use crate::workspaces::{Held, Workspace};
use crate::{Engine, Result, Sandbox};

/// A host gives up what it took only to describe it after this long at most.
const LINGER: Duration = Duration::from_secs(60);

impl Engine {
    /// `None` on a single host, which has nobody to give anything up to.
    fn linger(&self) -> Option<Duration> {
        self.cluster
            .as_ref()
            .map(|_| self.settings.uploads.evict_after.unwrap_or(LINGER).min(LINGER))
    }

    pub(super) fn is_long_idle(&self, state: &State) -> bool {
        let Some(paused) = state.record.paused.filter(|it| it.reason != Reason::Moved) else {
            return false;
        };
        match state.phase {
            Phase::Active { .. } => false,
            Phase::Away => {
                !state.record.is_bound()
                    && self.linger().is_some_and(|linger| state.last_active.elapsed() >= linger)
            }
            _ => self.settings.uploads.evict_after.is_some_and(|after| {
                Duration::from_millis(unix_ms().saturating_sub(paused.since_ms)) >= after
            }),
        }
    }

    /// The caller holds `uploading`. It gives way to any call.
    pub(super) async fn evict_idle(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        // Even if nothing has changed, since this also makes sure that the bucket has it all.
        self.upload(sandbox).await?;
        let Ok(_alone) = sandbox.presence.try_write() else { return Ok(()) };
        let workspace = self.hold_workspace_of(sandbox).await?;
        let _turn = sandbox.turn.lock().await;
        sandbox.check_exists()?;
        let is_still_idle = {
            let state = sandbox.state.lock();
            state.unsent.since.is_none() && self.is_long_idle(&state)
        };
        if is_still_idle { self.leave(sandbox, workspace).await } else { Ok(()) }
    }

    /// Only during a turn, and with all uploaded. In a cluster the sandbox then has no owner.
    pub(crate) async fn leave(&self, sandbox: &Sandbox, workspace: Option<Held>) -> Result<()> {
        if let Some(workspace) = &workspace {
            self.upload_workspace(workspace).await?;
        }
        if !matches!(sandbox.state.lock().phase, Phase::Away) {
            self.stop(sandbox).await?;
            {
                // Before the write, which may have happened even if it fails.
                let mut state = sandbox.state.lock();
                (state.phase, state.record.is_away) = (Phase::Away, true);
            }
            self.save(sandbox, |_| {}).await?;
            self.backend.destroy(&sandbox.id).await?;
        }
        let is_bound = self.cluster.is_none() || sandbox.view().record.is_bound();
        if let Some(workspace) = workspace {
            self.empty_workspace(workspace, !is_bound).await?;
        }
        if is_bound { Ok(()) } else { self.release(sandbox).await }
    }

    pub(super) fn is_workspace_long_idle(&self, workspace: &Workspace) -> bool {
        let (is_due, idle) = (!workspace.is_attached(), workspace.idle_for());
        let after = || {
            if workspace.dir.exists() { self.settings.uploads.evict_after } else { self.linger() }
        };
        is_due && after().is_some_and(|after| idle >= after)
    }

    pub(crate) async fn evict_workspace(&self, workspace: Held) -> Result<()> {
        if workspace.is_attached() {
            return Ok(());
        }
        self.upload_workspace(&workspace).await?;
        self.empty_workspace(workspace, self.cluster.is_some()).await
    }

    async fn empty_workspace(&self, workspace: Held, give_up: bool) -> Result<()> {
        let (dir, doomed) = (workspace.dir.clone(), self.backend.scratch());
        blocking(move || if dir.exists() { disk::commit(&dir, &doomed) } else { Ok(()) }).await?;
        if give_up { self.release_workspace(workspace).await } else { Ok(()) }
    }
}
