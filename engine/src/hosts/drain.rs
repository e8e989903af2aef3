//! Moving everything off this host, with no call failing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use simmer_cluster::{Ask, Cluster, State};
use tokio::sync::{RwLockWriteGuard, Semaphore};
use tokio::time::{sleep, timeout};

use crate::lasting::{Paused, Reason};
use crate::{Engine, Error, Result, Sandbox, Status};

/// New calls wait this long for those before them to end. Then they are let in for as long.
const HOLD_BACK: Duration = Duration::from_secs(2);

pub async fn keep_draining(engine: &Arc<Engine>, cluster: &Arc<Cluster>) {
    loop {
        sleep(Duration::from_millis(100)).await;
        if !engine.is_draining() || !cluster.holds_lease() {
            continue;
        }
        let lanes = Arc::new(Semaphore::new(crate::stored::lanes()));
        let movable = engine.sandboxes.iter().filter(|it| !it.state.lock().record.is_bound());
        let movable: Vec<_> = movable.map(|sandbox| sandbox.clone()).collect();
        let mut is_empty = movable.is_empty() && !engine.is_building();
        let moves = movable.into_iter().map(|sandbox| {
            let (lanes, patience) = (lanes.clone(), cluster.settings.drain_wait);
            engine.finish(move |engine| async move {
                engine.hand_over(&sandbox, &lanes, patience).await
            })
        });
        let mut outcomes = join_all(moves).await;
        for workspace in engine.all_workspaces().into_iter().filter(|it| !it.is_attached()) {
            is_empty = false;
            let Some(held) = workspace.hold().await else { continue };
            outcomes.push(
                engine.finish(|engine| async move { engine.evict_workspace(held).await }).await,
            );
        }
        let is_fault = |error: &Error| !matches!(error, Error::NotFound(_) | Error::Elsewhere(_));
        if let Some(error) = outcomes.into_iter().filter_map(Result::err).find(is_fault) {
            tracing::error!(%error, "cannot drain yet");
            sleep(Duration::from_secs(1)).await;
        }
        if is_empty && cluster.state() == State::Draining {
            engine.update_report(cluster);
            cluster.turn(State::Drained).await;
        }
    }
}

impl Sandbox {
    /// Returns with new calls held back, and none running. Past `deadline` it cuts them off.
    async fn fall_quiet(
        &self,
        engine: &Engine,
        deadline: Instant,
    ) -> Option<Option<RwLockWriteGuard<'_, ()>>> {
        while engine.is_draining() && !engine.closing.is_cancelled() {
            let is_late = Instant::now() >= deadline;
            let quiet = async {
                let alone = self.presence.write().await;
                while self.state.lock().calls > 0 {
                    sleep(Duration::from_millis(2)).await;
                }
                alone
            };
            if is_late {
                self.state.lock().interrupt();
            }
            match timeout(HOLD_BACK, quiet).await {
                Ok(alone) => return Some(Some(alone)),
                Err(_) if is_late => return Some(None),
                Err(_) => {
                    sleep(HOLD_BACK.min(deadline.saturating_duration_since(Instant::now()))).await
                }
            }
        }
        None
    }
}

impl Engine {
    async fn hand_over(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        lanes: &Semaphore,
        patience: Duration,
    ) -> Result<()> {
        let lane = lanes.acquire().await;
        if !self.is_draining() || self.closing.is_cancelled() {
            return Ok(());
        }
        // Most of it goes while calls are still served.
        _ = self.upload_if_changed(sandbox).await;
        if sandbox.state.lock().unsent.has_failed() {
            return Err(Error::Unavailable("uploads are failing".into()));
        }
        // One that has calls to wait for leaves its lane to the next.
        let _lane = Some(lane).filter(|_| sandbox.state.lock().calls == 0);
        let Some(_alone) = sandbox.fall_quiet(self, Instant::now() + patience).await else {
            return Ok(());
        };

        let _uploading = sandbox.uploading.lock().await;
        let workspace = self.hold_workspace_of(sandbox).await?;
        let _turn = sandbox.turn.lock().await;
        sandbox.check_exists()?;
        self.notice_death(sandbox).await?;
        let was_active = sandbox.state.lock().status() == Status::Active;
        self.pause_now(sandbox, Reason::Host).await?;
        if was_active {
            sandbox.state.lock().record.paused = Some(Paused::now(Reason::Moved));
        }
        self.send(sandbox, workspace.as_ref(), self.hold_still(sandbox).await?).await?;
        self.leave(sandbox, workspace).await
    }

    pub(super) async fn set_draining(&self, cluster: &Cluster, drain: bool) -> Result<()> {
        if drain && !cluster.roster().others().any(|peer| peer.status() == "up") {
            return Err(Error::Conflict("no other host is up to take its sandboxes".into()));
        }
        if drain != self.is_draining() && cluster.state() != State::Stopped {
            cluster.turn(if drain { State::Draining } else { State::Serving }).await;
        }
        Ok(())
    }

    /// Starts or ends the drain of the host with this id.
    pub async fn drain(&self, cluster: &Cluster, id: &str, drain: bool) -> Result<()> {
        let roster = cluster.roster();
        let Some(peer) = roster.others().find(|peer| peer.id == id) else {
            return self.set_draining(cluster, drain).await;
        };
        let unreachable =
            |error| Error::Unavailable(format!("cannot reach {:?}: {error:#}", peer.name));
        let answer = cluster.link.ask(peer, &Ask::Drain(drain)).await.map_err(unreachable)?;
        answer.map(drop).map_err(Error::Conflict)
    }

    /// Forgets a host that is gone for good, and leaves what it owned for the others to take.
    pub async fn remove_host(&self, cluster: &Cluster, id: &str) -> Result<()> {
        // It is listed as down a heartbeat before this host has itself watched a whole lease pass.
        if cluster.roster().get(id).is_some_and(|peer| peer.is_down()) {
            let _ = timeout(cluster.settings.lease, cluster.loses(id)).await;
        }
        let beat = cluster.roster().get(id).filter(|peer| peer.is_lost()).map(|peer| peer.beat);
        match beat {
            Some(beat) if self.store.remove_host(id, beat).await? => {
                cluster.turn(cluster.state()).await;
                Ok(())
            }
            _ => Err(Error::Conflict(
                "only a host that has been down for a whole lease can be removed".into(),
            )),
        }
    }
}
