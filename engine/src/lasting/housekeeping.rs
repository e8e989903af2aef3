//! What happens to sandboxes when nobody calls: idle pauses, timers and memory pressure.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use simmer_protocol::unix_ms;
use simmer_store::AuditEntry;
use tokio::sync::Semaphore;

use super::{Phase, Reason, Sandbox, State};
use crate::admission::cores;
use crate::{Engine, Error, Result};

const TICK: Duration = Duration::from_millis(100);
const AFTER_FAILURE: Duration = Duration::from_secs(30);
/// Between looks at a sandbox that never pauses, which only keep its count of OOM kills current.
const SELDOM: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
enum Chore {
    Bury,
    TimeOut,
    Watch,
    PauseIdle,
    StepDown,
    Delete,
    Wake,
}

impl State {
    fn is_due_for_deletion(&self) -> bool {
        self.closed_as.is_none()
            && (self.record.auto_delete_at_ms().is_some_and(|at| at <= unix_ms())
                || self.record.ended_lease().is_some_and(|lease| !lease.pauses))
    }

    fn chore(&self, engine: &Engine, now: Instant) -> Option<Chore> {
        let settings = &engine.settings;
        if self.deleted || self.closed_as.is_some() {
            return None;
        }
        if let Some(lease) = self.record.ended_lease() {
            return Some(if lease.pauses { Chore::TimeOut } else { Chore::Delete });
        }
        let has_passed = |since: Instant, limit: Duration| now.duration_since(since) >= limit;
        match &self.phase {
            Phase::Active { machine, since, .. } => {
                if machine.has_ended() {
                    return Some(Chore::Bury);
                }
                let timeout = self.record.timers.timeout_seconds.map(Duration::from_secs);
                if timeout.is_some_and(|limit| has_passed(*since, limit)) {
                    return Some(Chore::TimeOut);
                }
                let limit = self.record.idle_limit(settings.idle_pause);
                let is_idle = limit.is_some_and(|limit| has_passed(self.last_active, limit));
                let between = limit.map_or(SELDOM, |limit| (limit / 4).min(Duration::from_secs(2)));
                let last_look = self.activity.last_look().unwrap_or(self.last_active);
                match self.calls {
                    0 if is_idle && self.activity.was_quiet => Some(Chore::PauseIdle),
                    0 if has_passed(last_look, between) => Some(Chore::Watch),
                    _ => None,
                }
            }
            _ if self.is_due_for_deletion() => Some(Chore::Delete),
            _ if self.awaits_wake() && !engine.is_draining() => Some(Chore::Wake),
            Phase::Frozen { since, stuck: None, .. } => {
                has_passed(*since, settings.idle_to_disk?).then_some(Chore::StepDown)
            }
            _ => None,
        }
    }
}

pub async fn keep_house(engine: Arc<Engine>) {
    // A thousand tenants that go idle together must not all write at once.
    let lanes = Arc::new(Semaphore::new(2 * cores()));
    let (mut last_sample, mut was_full) = (Instant::now(), false);
    engine.tasks.spawn(super::usage::keep_history(engine.clone()));
    while engine.closing.run_until_cancelled(tokio::time::sleep(TICK)).await.is_some() {
        let now = Instant::now();
        was_full = engine.watch_disk(was_full);
        let is_frozen = engine.cluster().is_some_and(|cluster| !cluster.holds_lease());
        for sandbox in engine.sandboxes.iter().take_while(|_| !is_frozen) {
            let mut state = sandbox.state.lock();
            if state.leave_until.is_none_or(|until| until <= now)
                && state.chore(&engine, now).is_some()
            {
                state.leave_until = Some(now + Duration::from_secs(3600));
                engine.tasks.spawn(attend(engine.clone(), sandbox.clone(), lanes.clone()));
            }
        }
        if now - last_sample >= Duration::from_secs(1) {
            last_sample = now;
            engine.admission.sample(&*engine.backend);
            if engine.admission.is_under_pressure()
                && let Ok(lane) = lanes.clone().try_acquire_owned()
            {
                engine.tasks.spawn(relieve(engine.clone()).map(|()| drop(lane)));
            }
        }
    }
}

async fn relieve(engine: Arc<Engine>) {
    while engine.admission.is_under_pressure() && engine.step_down_least_recent().await {
        engine.admission.sample(&*engine.backend);
    }
}

async fn attend(engine: Arc<Engine>, sandbox: Arc<Sandbox>, lanes: Arc<Semaphore>) {
    let chore = sandbox.state.lock().chore(&engine, Instant::now());
    let done = match chore {
        None => Ok(()),
        Some(Chore::Watch) => {
            sandbox.watch_activity().await;
            Ok(())
        }
        Some(Chore::Delete) => auto_delete(&engine, &sandbox).await,
        Some(_) => {
            let _lane = lanes.acquire().await;
            engine.transition(&sandbox, in_turn).await
        }
    };
    sandbox.state.lock().leave_until = match done {
        Ok(()) | Err(Error::NotFound(_) | Error::Elsewhere(_) | Error::ShuttingDown) => None,
        Err(error) => {
            tracing::error!(sandbox = sandbox.id, %error, "cannot pause, wake or delete a sandbox");
            Some(Instant::now() + AFTER_FAILURE)
        }
    };
}

/// Decides again, since a call may have come while this waited for its turn.
async fn in_turn(engine: Arc<Engine>, sandbox: Arc<Sandbox>) -> Result<()> {
    let (chore, idle_since, is_after_shutdown) = {
        let state = sandbox.state.lock();
        (state.chore(&engine, Instant::now()), state.last_active, state.was_shut_down)
    };
    match chore {
        Some(Chore::TimeOut) => engine.pause_now(&sandbox, Reason::Asked).await,
        Some(Chore::Wake) => {
            engine.wake(&sandbox).await?;
            sandbox.state.lock().is_wake_untold = is_after_shutdown;
            Ok(())
        }
        Some(Chore::StepDown) => engine.step_down(&sandbox).await.map(drop),
        Some(Chore::PauseIdle) => {
            sandbox.watch_activity().await;
            engine.pause_idle(&sandbox, idle_since).await.map(drop)
        }
        _ => Ok(()),
    }
}

async fn auto_delete(engine: &Arc<Engine>, sandbox: &Arc<Sandbox>) -> Result<()> {
    engine.delete_if(sandbox, State::is_due_for_deletion).await?;
    let entry = AuditEntry::new(&sandbox.team_id, "gateway", "DELETE /sandboxes/{id}".into(), 204);
    engine.audit.append(AuditEntry { target: Some(sandbox.id.clone()), ..entry }).await;
    Ok(())
}

impl Engine {
    /// Moves the least recently used sandbox that can go one step down. Returns whether one did.
    ///
    /// Boxed because waking calls this, and this takes part in transitions.
    pub(crate) fn step_down_least_recent(self: &Arc<Self>) -> BoxFuture<'_, bool> {
        let short_of_ram = self.admission.is_under_pressure();
        let candidate = |sandbox: &Arc<Sandbox>| {
            let state = sandbox.state.lock();
            let eligible = match state.phase {
                Phase::Active { .. } => {
                    // An early pause must not bring a deletion forward.
                    state.calls == 0
                        && state.record.timers.auto_delete_seconds.is_none()
                        && state.record.idle_limit(self.settings.idle_pause).is_some()
                }
                Phase::Frozen { stuck: None, .. } => short_of_ram,
                Phase::Frozen { .. } => {
                    short_of_ram
                        && self.settings.memory.end_paused
                        && state.phase.stuck_bytes().is_some()
                }
                Phase::Stopped | Phase::Away => false,
            };
            (eligible && !state.deleted).then(|| (state.last_active, sandbox.clone()))
        };
        let mut candidates: Vec<_> =
            self.sandboxes.iter().filter_map(|sandbox| candidate(&sandbox)).collect();
        candidates.sort_by_key(|(last_active, _)| *last_active);
        Box::pin(async move {
            // Never waiting for a turn keeps two waking sandboxes from waiting for each other.
            for (idle_since, sandbox) in candidates.iter().take(16) {
                let Ok(_turn) = sandbox.turn.try_lock() else { continue };
                match self.free_memory(sandbox, *idle_since).await {
                    Ok(true) => return true,
                    Ok(false) => {}
                    Err(error) => {
                        tracing::warn!(sandbox = sandbox.id, %error, "cannot free a sandbox's memory")
                    }
                }
            }
            false
        })
    }

    async fn free_memory(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        idle_since: Instant,
    ) -> Result<bool> {
        if self.settings.memory.end_paused && sandbox.state.lock().phase.stuck_bytes().is_some() {
            self.end_processes(sandbox).await?;
            let warning = "its processes were ended while it was paused, to free their memory";
            tracing::warn!(sandbox = sandbox.id, warning, "the host is short of memory");
            sandbox.state.lock().record.warning = Some(warning.into());
            return Ok(true);
        }
        if sandbox.state.lock().phase.place().is_some() {
            return self.step_down(sandbox).await;
        }
        if !sandbox.state.lock().activity.was_quiet {
            sandbox.watch_activity().await;
            tokio::time::sleep(TICK).await;
        }
        sandbox.watch_activity().await;
        self.pause_idle(sandbox, idle_since).await
    }
}
