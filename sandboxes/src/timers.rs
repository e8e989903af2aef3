//! What happens to a sandbox when nobody calls it: idle pauses, timeouts, schedules and deletion.

use std::sync::Arc;
use std::time::Duration;

use simmer_common::{Error, Result};
use simmer_store::AuditLog;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::clock::instant_of;
use crate::lifecycle::Event;
use crate::record::Reason;
use crate::sandbox::{LifecycleGuard, Sandbox};
use crate::sandboxes::Sandboxes;
use crate::state::{Presence, Stage, State};
use crate::{cron, usage};

/// One sandbox's timers run no more often than this.
const LEAST_WAIT: Duration = Duration::from_millis(100);
const AFTER_FAILURE: Duration = Duration::from_secs(30);
/// A sandbox that never pauses is checked this seldom, only to keep its count of OOM kills current.
const SELDOM: Duration = Duration::from_secs(10);

/// `None` means never.
#[derive(Debug, Clone, Copy, Default)]
pub struct IdleSettings {
    pub pause_after: Option<Duration>,
    pub to_disk_after: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Timer {
    Delete,
    TimeOut,
    ReapDead,
    PauseIdle,
    Wake,
    Offload,
    CheckActivity,
    Sample,
    Count,
    StoreEvents,
    Cron,
}

/// Gives the sandbox's next timer, and its time. That is `now` if the timer is due.
fn next_timer(state: &State, settings: IdleSettings, now: Instant) -> Option<(Instant, Timer)> {
    if state.presence != Presence::Here || state.transition.is_some() {
        return None;
    }
    let (record, mut next) = (&state.record, None);
    // Of the timers that are due, the one that is offered first wins.
    let mut offer = |timer, at: Option<Instant>| {
        if let Some(at) = at.map(|at| at.max(now))
            && next.is_none_or(|(first, _)| at < first)
        {
            next = Some((at, timer));
        }
    };
    let after = |since: Instant, limit: Option<Duration>| since.checked_add(limit?);
    if let Some(expiry) = record.running_expiry() {
        offer(
            if expiry.pauses { Timer::TimeOut } else { Timer::Delete },
            Some(instant_of(expiry.until_ms, now)),
        );
    }
    let chore = |unix_ms| instant_of(unix_ms, now).max(state.chores_wait_until);
    offer(Timer::Cron, cron::next(state).map(|(at, _)| chore(at)));
    // Most events are stored with the write that follows them.
    offer(Timer::StoreEvents, record.events.first().map(|it| chore(it.at_ms as u64 + 200)));
    if state.stage == Stage::Active {
        offer(Timer::ReapDead, state.machine.as_ref().filter(|it| it.has_ended()).map(|_| now));
        offer(
            Timer::TimeOut,
            after(state.since, record.timers.timeout_seconds.map(Duration::from_secs)),
        );
        let (limit, is_called) = (record.idle_limit(settings.pause_after), state.calls > 0);
        offer(
            Timer::PauseIdle,
            after(state.last_active, limit.filter(|_| !is_called && state.activity.was_quiet)),
        );
        let between =
            limit.map_or(SELDOM, |limit| (limit / 4).clamp(LEAST_WAIT, Duration::from_secs(2)));
        // During a call this never comes due, but it spares the call's end from setting a deadline.
        let last_check =
            if is_called { now } else { state.activity.last_look().unwrap_or(state.last_active) };
        offer(Timer::CheckActivity, Some(last_check + between));
        offer(Timer::Count, state.meter.next());
        offer(Timer::Sample, record.timers.expiry.map(|_| state.usage.next));
    } else {
        offer(Timer::Delete, record.auto_delete_at_ms().map(|at| instant_of(at, now)));
        offer(Timer::Wake, state.awaits_wake().then_some(now));
        offer(
            Timer::Offload,
            after(state.since, settings.to_disk_after.filter(|_| state.stage == Stage::Frozen)),
        );
    }
    next
}

fn due_timer(state: &State, settings: IdleSettings) -> Option<Timer> {
    let now = Instant::now();
    next_timer(state, settings, now).filter(|(at, _)| *at <= now).map(|(_, timer)| timer)
}

pub struct Timers {
    pub settings: IdleSettings,
    pub sandboxes: Arc<Sandboxes>,
    pub audit: AuditLog,
    /// A thousand tenants that go idle together must not all write at once.
    pub lanes: Semaphore,
}

impl Timers {
    pub async fn run(self: Arc<Self>) {
        let registry = &self.sandboxes.registry;
        loop {
            if let Some(sandbox) = registry.get(&registry.schedule.timers.next().await) {
                self.start_or_schedule(sandbox);
            }
            tokio::task::yield_now().await;
        }
    }

    fn start_or_schedule(self: &Arc<Self>, sandbox: Arc<Sandbox>) {
        let (Sandboxes { ownership, tasks, .. }, now) = (&*self.sandboxes, Instant::now());
        let mut state = sandbox.state();
        let Some((at, timer)) =
            next_timer(&state, self.settings, now).filter(|_| !state.is_timer_running)
        else {
            return;
        };
        let at = at.max(state.timer_retry_at);
        if at > now {
            sandbox.schedule.timers.set(&sandbox.id, at);
        } else if !ownership.holds_lease()
            || (matches!(timer, Timer::Wake | Timer::Cron) && ownership.is_draining())
        {
            sandbox.schedule.timers.set(&sandbox.id, now + 5 * LEAST_WAIT);
        } else {
            state.is_timer_running = true;
            tasks.spawn(self.clone().fire(sandbox.clone(), timer));
        }
    }

    async fn fire(self: Arc<Self>, sandbox: Arc<Sandbox>, timer: Timer) {
        let wait = match self.act(&sandbox, timer).await {
            // A sandbox that waits for room, or for the store, must still be counted and paused meanwhile.
            Err(_) if matches!(timer, Timer::StoreEvents | Timer::Cron) => {
                sandbox.state().chores_wait_until = Instant::now() + AFTER_FAILURE / 3;
                LEAST_WAIT
            }
            Err(error) if !error.is_gone() && !matches!(error, Error::ShuttingDown) => {
                tracing::error!(sandbox = sandbox.id, %error, "cannot pause, wake or delete a sandbox");
                AFTER_FAILURE
            }
            // An idle pause may be due right after the check that found the sandbox quiet.
            Ok(()) if matches!(timer, Timer::CheckActivity | Timer::Sample | Timer::Count) => {
                Duration::ZERO
            }
            _ => LEAST_WAIT,
        };
        let mut state = sandbox.state();
        (state.is_timer_running, state.timer_retry_at) = (false, Instant::now() + wait);
        sandbox.schedule.timers.set(&sandbox.id, state.timer_retry_at);
    }

    async fn act(&self, sandbox: &Arc<Sandbox>, timer: Timer) -> Result<()> {
        match timer {
            Timer::CheckActivity => sandbox.check_activity().await,
            Timer::Sample => {
                sandbox.state().usage.next = Instant::now() + usage::EVERY;
                sandbox.sample().await;
            }
            Timer::Count => sandbox.count_usage(),
            Timer::StoreEvents => sandbox.save(|_| {}).await?,
            Timer::Cron => cron::fire(&self.sandboxes, sandbox).await?,
            Timer::Delete => {
                let is_due = |state: &State| {
                    due_timer(state, IdleSettings::default()) == Some(Timer::Delete)
                };
                self.sandboxes.delete_if(sandbox, is_due).await?;
                let entry =
                    sandbox.read(|it| it.gateway_entry("DELETE /sandboxes/{id}".into(), 204));
                self.audit.append(entry).await;
            }
            _ => {
                let (_lane, settings) = (self.lanes.acquire().await, self.settings);
                if timer == Timer::Wake {
                    self.sandboxes.snapshots.finish_going_back(sandbox).await?;
                }
                sandbox
                    .transition(move |sandbox, lifecycle| transition(sandbox, lifecycle, settings))
                    .await?;
            }
        }
        Ok(())
    }
}

/// This decides again, since a call may have come while it waited for the lock.
async fn transition(
    sandbox: Arc<Sandbox>,
    mut lifecycle: LifecycleGuard,
    settings: IdleSettings,
) -> Result<()> {
    let (timer, idle_since, was_shut_down) = {
        let state = sandbox.state();
        (due_timer(&state, settings), state.last_active, state.was_shut_down)
    };
    let event = match timer {
        Some(Timer::TimeOut) => {
            lifecycle.cause = Some("timeout");
            if sandbox.read(|it| it.timers.expiry.is_some_and(|it| it.ends_processes)) {
                return lifecycle.shut_off().await;
            }
            Event::Pause(Reason::Asked)
        }
        Some(Timer::Offload) => Event::Offload,
        Some(Timer::Wake) => Event::Wake,
        Some(Timer::PauseIdle) => {
            sandbox.check_activity().await;
            Event::Idle(idle_since)
        }
        _ => return Ok(()),
    };
    lifecycle.apply(event).await?;
    if event == Event::Wake {
        sandbox.state().is_wake_unreported = was_shut_down;
    }
    Ok(())
}
