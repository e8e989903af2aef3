//! Calls an operation as a plan says, and records every outcome.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, oneshot};
use tokio::task::JoinSet;

use crate::measurement::{Measurement, Recorder};
use crate::outcome::{Failure, Outcome};
use crate::schedule::Load;

/// How soon a pacer that is waiting for a distant arrival notices that it should stop.
const LONGEST_SLEEP: Duration = Duration::from_millis(50);
/// An idle core wakes late, so the end of each wait is spun: at most a twentieth of it, which
/// leaves the CPU to a gateway on the same host.
const LONGEST_SPIN: Duration = Duration::from_micros(200);

/// Sending ends at `duration` or `max_requests`, whichever comes first.
#[derive(Debug, Clone, Copy)]
pub struct Plan {
    pub load: Load,
    pub duration: Duration,
    pub max_requests: u64,
    /// A scheduled request that finds this many unanswered is a failure.
    pub max_in_flight: u32,
    pub timeout: Duration,
}

/// Lets another task follow a run and end it early.
#[derive(Debug, Default)]
pub struct Control {
    stopped: AtomicBool,
    finished: AtomicU64,
    failed: AtomicU64,
}

impl Control {
    /// Sends nothing more. Requests in flight are still awaited.
    pub fn stop(&self) {
        self.stopped.store(true, Relaxed);
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.load(Relaxed)
    }

    /// Requests finished in the current run, and how many of them failed.
    pub fn progress(&self) -> (u64, u64) {
        (self.finished.load(Relaxed), self.failed.load(Relaxed))
    }
}

/// Runs `operation(0)`, `operation(1)` and so on, and returns once all have ended.
///
/// Latency counts from when a request was due, so a stall on either side shows in every request
/// that it delayed.
pub async fn drive<F, Fut>(
    plan: Plan,
    control: Arc<Control>,
    operation: F,
) -> anyhow::Result<Measurement>
where
    F: Fn(u64) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Outcome> + Send + 'static,
{
    let mut recorder = Recorder::default();
    let elapsed = drive_into(&mut recorder, plan, control, operation).await?;
    Ok(recorder.finish(elapsed))
}

/// Like [`drive`], but adds to what `total` holds, and returns how long the run took.
pub async fn drive_into<F, Fut>(
    total: &mut Recorder,
    plan: Plan,
    control: Arc<Control>,
    operation: F,
) -> anyhow::Result<Duration>
where
    F: Fn(u64) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Outcome> + Send + 'static,
{
    control.finished.store(0, Relaxed);
    control.failed.store(0, Relaxed);
    let recorder = Mutex::new(std::mem::take(total));
    let run = Arc::new(Run { plan, control, operation, recorder, start: Instant::now() });
    let window = match plan.load {
        Load::Closed { clients } => run.closed_loop(clients).await.map(|()| Duration::ZERO)?,
        Load::Burst { .. } => run.open_loop().await.map(|_| Duration::ZERO)?,
        Load::Open { .. } => run.open_loop().await?,
    };
    *total = std::mem::take(&mut *run.recorder());
    Ok(window.max(run.start.elapsed()))
}

struct Run<F> {
    plan: Plan,
    control: Arc<Control>,
    operation: F,
    recorder: Mutex<Recorder>,
    start: Instant,
}

impl<F, Fut> Run<F>
where
    F: Fn(u64) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Outcome> + Send + 'static,
{
    async fn closed_loop(self: &Arc<Self>, clients: u32) -> anyhow::Result<()> {
        let serials = Arc::new(AtomicU64::new(0));
        let mut tasks = JoinSet::new();
        for _ in 0..clients {
            let (run, serials) = (self.clone(), serials.clone());
            tasks.spawn(async move {
                loop {
                    let (serial, now) = (serials.fetch_add(1, Relaxed), run.start.elapsed());
                    if run.is_over(serial, now) || run.control.is_stopped() {
                        break;
                    }
                    run.request(serial, now).await;
                    // An operation that fails without ever waiting would hog the worker.
                    tokio::task::coop::consume_budget().await;
                }
            });
        }
        while let Some(result) = tasks.join_next().await {
            result.context("a client task failed")?;
        }
        Ok(())
    }

    /// Returns the length of the schedule that was sent, which ends after its last arrival.
    async fn open_loop(self: &Arc<Self>) -> anyhow::Result<Duration> {
        let slots = Arc::new(Semaphore::new(self.plan.max_in_flight as usize));
        let (done, paced) = oneshot::channel();
        let (run, pacer_slots, runtime) = (self.clone(), slots.clone(), Handle::current());
        // Tokio's timers tick once a millisecond, which is as long as a whole reply takes.
        std::thread::Builder::new()
            .name("pacer".into())
            .spawn(move || {
                let window = run.pace(&runtime, &pacer_slots, || done.is_closed());
                let _ = done.send(window);
            })
            .context("cannot start the pacing thread")?;
        let window = paced.await.context("the pacing thread failed")?;
        let _all_answered = slots.acquire_many(self.plan.max_in_flight).await?;
        Ok(window)
    }

    fn pace(
        self: &Arc<Self>,
        runtime: &Handle,
        slots: &Arc<Semaphore>,
        abandoned: impl Fn() -> bool,
    ) -> Duration {
        // By default the kernel ends a sleep up to 50 µs late. Any remaining delay is reported.
        let _ = rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(1));
        for (serial, due) in (0..).zip(self.plan.load.schedule(rand::rng())) {
            if self.is_over(serial, due) {
                return due.min(self.plan.duration);
            }
            let idle = due.saturating_sub(self.start.elapsed());
            let spin = LONGEST_SPIN.min(idle / 20);
            loop {
                if self.control.is_stopped() || abandoned() {
                    return self.start.elapsed();
                }
                match due.checked_sub(self.start.elapsed()) {
                    Some(wait) if wait > spin => {
                        std::thread::sleep((wait - spin).min(LONGEST_SLEEP))
                    }
                    Some(_) => std::hint::spin_loop(),
                    None => break,
                }
            }
            let Ok(slot) = slots.clone().try_acquire_owned() else {
                let detail = format!("{} requests were already in flight", self.plan.max_in_flight);
                self.record(due, None, Err(Failure::new(Failure::NOT_SENT, detail)));
                continue;
            };
            let run = self.clone();
            runtime.spawn(async move {
                run.request(serial, due).await;
                drop(slot);
            });
        }
        self.plan.duration
    }

    fn is_over(&self, serial: u64, due: Duration) -> bool {
        serial >= self.plan.max_requests || due >= self.plan.duration
    }

    async fn request(&self, serial: u64, due: Duration) {
        let delay = self.start.elapsed().saturating_sub(due);
        let timeout = self.plan.timeout;
        let outcome = tokio::time::timeout(timeout, (self.operation)(serial)).await;
        let late = |_| Err(Failure::new(Failure::TIMEOUT, format!("no answer in {timeout:?}")));
        let scheduled = !matches!(self.plan.load, Load::Closed { .. });
        self.record(due, scheduled.then_some(delay), outcome.unwrap_or_else(late));
    }

    fn record(&self, due: Duration, send_delay: Option<Duration>, outcome: Outcome) {
        let latency = self.start.elapsed().saturating_sub(due);
        self.control.finished.fetch_add(1, Relaxed);
        self.control.failed.fetch_add(outcome.is_err().into(), Relaxed);
        self.recorder().record(due, send_delay, latency, outcome);
    }

    fn recorder(&self) -> MutexGuard<'_, Recorder> {
        self.recorder.lock().expect("recording does not panic")
    }
}
