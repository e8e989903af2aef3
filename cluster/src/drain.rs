//! Moving everything off this host, with no call failing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use simmer_common::{Error, Result, Tasks};
use simmer_sandboxes::{Record, Registry, Sandbox, Uploader, upload_lanes};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::membership::Membership;
use crate::message::Ask;
use crate::reporter::Reporter;
use crate::roster::State;

/// New calls wait this long for those before them to end. Then they are let in for as long.
const HOLD_BACK: Duration = Duration::from_secs(2);

pub struct Drain {
    pub(crate) membership: Arc<Membership>,
    pub(crate) registry: Arc<Registry>,
    pub(crate) uploader: Arc<Uploader>,
    pub(crate) reporter: Arc<Reporter>,
    pub(crate) tasks: Tasks,
}

impl Drain {
    /// Starts or ends the drain of the host with this id.
    pub async fn set(&self, id: &str, drains: bool) -> Result<()> {
        let (membership, roster) = (&self.membership, self.membership.roster());
        if let Some(peer) = roster.others().find(|peer| peer.id == id) {
            let unreachable =
                |error| Error::Unavailable(format!("cannot reach {:?}: {error:#}", peer.name));
            let answer =
                membership.link.ask(peer, &Ask::Drain(drains)).await.map_err(unreachable)?;
            return answer.map(drop).map_err(Error::Conflict);
        }
        if drains && !roster.others().any(|peer| peer.status() == "up") {
            return Err(Error::Conflict("no other host is up to take its sandboxes".into()));
        }
        if drains != membership.is_draining() && membership.state() != State::Stopped {
            membership.announce(if drains { State::Draining } else { State::Serving }).await;
        }
        Ok(())
    }

    pub(crate) async fn run(self: Arc<Self>) {
        loop {
            sleep(Duration::from_millis(100)).await;
            if self.membership.is_draining() && self.membership.holds_lease() {
                self.round().await;
            }
        }
    }

    async fn round(self: &Arc<Self>) {
        let (mut movable, lanes) = (self.registry.all(), Arc::new(Semaphore::new(upload_lanes())));
        movable.retain(|sandbox| !sandbox.read(Record::is_bound));
        let mut is_empty = movable.is_empty() && !self.reporter.is_building();
        let moves = movable
            .into_iter()
            .map(|it| self.tasks.finish(self.clone().hand_over(it, lanes.clone())));
        let mut outcomes = join_all(moves).await;
        for workspace in
            self.registry.all_workspaces().into_iter().filter(|it| it.attached_to().is_none())
        {
            is_empty = false;
            let (Some(locked), uploader) = (workspace.lock().await, self.uploader.clone()) else {
                continue;
            };
            outcomes.push(
                self.tasks.finish(async move { uploader.evict_workspace(locked).await }).await,
            );
        }
        if let Some(error) =
            outcomes.into_iter().filter_map(Result::err).find(|error| !error.is_gone())
        {
            tracing::error!(%error, "cannot drain yet");
            sleep(Duration::from_secs(1)).await;
        }
        if is_empty && self.membership.state() == State::Draining {
            self.membership.report(|report| self.reporter.describe(report));
            self.membership.announce(State::Drained).await;
        }
    }

    fn goes_on(&self) -> bool {
        self.membership.is_draining() && !self.tasks.closing().is_cancelled()
    }

    async fn hand_over(
        self: Arc<Self>,
        sandbox: Arc<Sandbox>,
        lanes: Arc<Semaphore>,
    ) -> Result<()> {
        let lane = lanes.acquire().await;
        if !self.goes_on() {
            return Ok(());
        }
        // Most of it goes while calls are still served.
        self.uploader.upload_if_changed(&sandbox).await?;
        // One that has calls to wait for leaves its lane to the next.
        let _lane = Some(lane).filter(|_| sandbox.calls() == 0);
        let deadline = Instant::now() + self.membership.settings.drain_wait;
        while self.goes_on() {
            let is_late = Instant::now() >= deadline;
            if is_late {
                sandbox.interrupt_calls();
            }
            let quiet = async {
                let alone = sandbox.residence.write().await;
                while sandbox.calls() > 0 {
                    sleep(Duration::from_millis(2)).await;
                }
                alone
            };
            let alone = timeout(HOLD_BACK, quiet).await;
            if alone.is_ok() || is_late {
                return self.uploader.hand_over(&sandbox).await;
            }
            sleep(HOLD_BACK.min(deadline.saturating_duration_since(Instant::now()))).await;
        }
        Ok(())
    }
}
