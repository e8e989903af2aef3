//! Taking memory back from the sandboxes that were used least recently.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use simmer_common::{Result, Tasks};
use simmer_pool::{Admission, Reclaim};
use simmer_runtime::Machine;
use tokio::time::Instant;

use crate::lifecycle::{Event, Lifecycle};
use crate::registry::Registry;
use crate::sandbox::Sandbox;
use crate::state::{Presence, Stage, State};

const SAMPLE_EVERY: Duration = Duration::from_secs(1);
/// This many sandboxes are tried before the caller is told that nothing can be freed.
const TRIES: usize = 16;

pub struct Pressure {
    pub registry: Arc<Registry>,
    pub admission: Arc<Admission>,
    pub idle_pause: Option<Duration>,
    /// Whether a paused sandbox's processes may be ended.
    pub ends_paused: bool,
    pub tasks: Tasks,
}

impl Pressure {
    pub async fn run(self: Arc<Self>) {
        let mut relief = self.tasks.spawn(async {});
        loop {
            simmer_runtime::ticks::rest(SAMPLE_EVERY).await;
            self.admission.sample();
            if self.admission.is_under_pressure() && relief.is_finished() {
                relief = self.tasks.spawn(self.clone().relieve());
            }
        }
    }

    async fn relieve(self: Arc<Self>) {
        while self.admission.is_under_pressure() && self.free_some().await {
            self.admission.sample();
        }
    }

    fn can_give_way(&self, state: &State, is_short: bool) -> bool {
        let can = match state.stage {
            // An early pause must not bring a deletion forward.
            Stage::Active => {
                state.calls == 0
                    && state.record.timers.auto_delete_seconds.is_none()
                    && state.record.idle_limit(self.idle_pause).is_some()
            }
            Stage::Frozen => is_short,
            Stage::Reclaimed => is_short && self.ends_paused && state.stuck_bytes().is_some(),
            Stage::Stopped | Stage::Archived => false,
        };
        can && state.presence == Presence::Here
    }

    async fn step_down(
        &self,
        sandbox: &Sandbox,
        lifecycle: &mut Lifecycle,
        idle_since: Instant,
    ) -> Result<bool> {
        if self.ends_paused && sandbox.state().stuck_bytes().is_some() {
            lifecycle.apply(Event::EndProcesses).await?;
            sandbox
                .warn("its processes were ended while it was paused, to free their memory".into());
            return Ok(true);
        } else if lifecycle.stage() != Stage::Active {
            return lifecycle.apply(Event::Offload).await;
        }
        if !sandbox.state().activity.was_quiet {
            sandbox.check_activity().await;
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        sandbox.check_activity().await;
        lifecycle.cause = Some("memory_pressure");
        lifecycle.apply(Event::Idle(idle_since)).await
    }
}

#[async_trait]
impl Reclaim for Pressure {
    async fn free_some(&self) -> bool {
        let (is_short, mut candidates) = (self.admission.is_under_pressure(), Vec::new());
        for sandbox in self.registry.resident() {
            let state = sandbox.state();
            if self.can_give_way(&state, is_short) {
                candidates.push((state.last_active, sandbox.clone()));
            }
        }
        candidates.sort_by_key(|(last_active, _)| *last_active);
        for (idle_since, sandbox) in candidates.iter().take(TRIES) {
            // If this waited for the lock, two waking sandboxes could wait for each other.
            let Ok(mut lifecycle) = sandbox.lifecycle.try_lock() else { continue };
            match self.step_down(sandbox, &mut lifecycle, *idle_since).await {
                Ok(true) => return true,
                Ok(false) => {}
                Err(error) => {
                    tracing::warn!(sandbox = sandbox.id, %error, "cannot free a sandbox's memory")
                }
            }
        }
        false
    }

    fn kept_for_teams(&self) -> Vec<(String, Arc<dyn Machine>)> {
        let with_team = |sandbox: Arc<Sandbox>| {
            Some((sandbox.team_id.clone(), sandbox.state().machine.clone()?))
        };
        self.registry.resident().into_iter().filter_map(with_team).collect()
    }
}
