//! One lasting sandbox: letting calls in, and queueing the transitions of its lifecycle.

use std::sync::Arc;
use std::time::{Duration, Instant};

use simmer_common::{Error, Result, Tasks};
use simmer_pool::{Activation, Session, Source, Tenure};
use simmer_protocol::services::{Measure, Service};
use simmer_protocol::{Reply, Request};
use tokio::sync::{Mutex, OwnedMutexGuard, RwLock, Semaphore};

use crate::lifecycle::{Event, Lifecycle};
use crate::record::{Changes, Reason, Record};
use crate::state::{Presence, Shared, Stage, Status};
use crate::usage::Sample;

const MAX_CALLS: usize = 128;
const MAX_WAITING: usize = 1024;

pub type LifecycleGuard = OwnedMutexGuard<Lifecycle>;

/// What a pause or a snapshot keeps.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Keep {
    /// It keeps processes too, where the backend can.
    All,
    Files,
}

pub struct Sandbox {
    shared: Arc<Shared>,
    pub(crate) lifecycle: Arc<Mutex<Lifecycle>>,
    /// This is taken before its workspace's lock, and that before its lifecycle.
    pub(crate) uploading: Arc<Mutex<()>>,
    /// A call that is routed here holds this for reading, and a move holds it for writing.
    pub residence: Arc<RwLock<()>>,
    waiting: Arc<Semaphore>,
    tasks: Tasks,
}

impl std::ops::Deref for Sandbox {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.shared
    }
}

/// Keeps a sandbox from going idle.
struct Call(Arc<Shared>);

impl Tenure for Call {
    fn is_lasting(&self) -> bool {
        true
    }

    fn note_oom_kills(&self, count: u64) {
        self.0.note_oom_kills(count);
    }

    fn note_exec(&self) {
        self.0.state().meter.runs += 1;
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.calls -= 1;
        state.note_activity();
    }
}

impl Sandbox {
    pub(crate) fn new(shared: Arc<Shared>, lifecycle: Lifecycle, tasks: Tasks) -> Self {
        let ((uploading, residence), waiting) =
            (Default::default(), Semaphore::new(MAX_WAITING).into());
        Self {
            shared,
            lifecycle: Mutex::new(lifecycle).into(),
            uploading,
            residence,
            waiting,
            tasks,
        }
    }

    /// Waits for the lifecycle. Fails if the sandbox is gone by then.
    pub(crate) async fn lock(&self) -> Result<LifecycleGuard> {
        let mut lifecycle = self.lifecycle.clone().lock_owned().await;
        self.check_exists()?;
        lifecycle.check_health().await?;
        Ok(lifecycle)
    }

    /// Runs `work` to its end with the lifecycle locked, even if the caller is cancelled.
    pub(crate) async fn transition<T, F>(
        self: &Arc<Self>,
        work: impl FnOnce(Arc<Self>, LifecycleGuard) -> F + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.records.ownership.check_lease().await?;
        let crowded =
            |_| Error::Overloaded("1,024 calls are waiting for the sandbox").refused("queue");
        let (this, waiting) =
            (self.clone(), self.waiting.clone().try_acquire_owned().map_err(crowded)?);
        let locked = async move {
            let lifecycle = this.lock().await?;
            drop(waiting);
            work(this, lifecycle).await
        };
        self.tasks.finish(locked).await
    }

    /// Gives `None` unless the sandbox is ready for a call now.
    pub(crate) fn try_enter(&self, arrived: Instant) -> Result<Option<Session>> {
        let state = &mut *self.state();
        let is_open = state.presence == Presence::Here
            && state.stage == Stage::Active
            && state.transition.is_none();
        let Some(machine) = state.machine.clone().filter(|it| is_open && !it.has_ended()) else {
            return Ok(None);
        };
        if state.calls >= MAX_CALLS {
            return Err(Error::Overloaded("the sandbox has 128 calls in progress").refused("queue"));
        }
        let defaults = state.record.context(&self.records.egress)?;
        state.calls += 1;
        let is_unreported = std::mem::take(&mut state.is_wake_unreported);
        Ok(Some(Session {
            activation: if is_unreported {
                state.last_wake
            } else {
                Activation::new(Source::Active)
            },
            resources: state.record.template.resources,
            template: state.record.template.key.clone(),
            defaults,
            machine,
            interrupt: state.interrupt.clone(),
            arrived,
            tenure: Box::new(Call(self.shared.clone())),
        }))
    }

    /// Wakes the sandbox if need be. Callers that arrive during a wake share it.
    pub(crate) async fn enter(self: &Arc<Self>, arrived: Instant) -> Result<Session> {
        let is_in_doubt = self.state().is_disk_in_doubt(&self.disk);
        if !is_in_doubt && let Some(session) = self.try_enter(arrived)? {
            return Ok(session);
        }
        let was_awake = self.state().status() == Status::Active;
        self.transition(move |this, mut lifecycle| async move {
            let woke = lifecycle.apply(Event::Wake).await?;
            // The host's disk may have filled for a moment while it was saved or restored.
            if woke && this.state().is_disk_in_doubt(&this.disk) {
                lifecycle.check_health().await?;
                lifecycle.apply(Event::Wake).await?;
            }
            let Some(mut session) = this.try_enter(arrived)? else {
                this.check_exists()?;
                return Err(Error::SandboxFailed("the sandbox died as it woke".into()));
            };
            if woke || !was_awake {
                session.activation = this.state().last_wake;
            }
            Ok(session)
        })
        .await
    }

    /// Fails with a conflict unless the sandbox is paused.
    pub(crate) async fn resume(self: &Arc<Self>, arrived: Instant) -> Result<Activation> {
        self.transition(move |this, mut lifecycle| async move {
            // The caller may have seen it paused, and cannot know that a start got there first.
            let is_unreported = std::mem::take(&mut this.state().is_wake_unreported);
            if !lifecycle.apply(Event::Wake).await? && !is_unreported {
                return Err(Error::Conflict("the sandbox is not paused".into()));
            }
            Ok(this.report_wake(arrived))
        })
        .await
    }

    pub(crate) async fn restart(self: &Arc<Self>, arrived: Instant) -> Result<Activation> {
        self.transition(move |this, mut lifecycle| async move {
            let _closed = lifecycle.close_as(Status::Resuming);
            lifecycle.apply(Event::EndProcesses).await?;
            lifecycle.apply(Event::Wake).await?;
            Ok(this.report_wake(arrived))
        })
        .await
    }

    pub(crate) async fn pause(self: &Arc<Self>, keep: Keep) -> Result<()> {
        self.transition(move |this, mut lifecycle| async move {
            // Its owner cannot know of a pause that the gateway chose.
            if this.read(Record::is_held) {
                return Err(Error::Conflict("the sandbox is already paused".into()));
            }
            match keep {
                Keep::All => lifecycle.apply(Event::Pause(Reason::Asked)).await.map(drop),
                Keep::Files => lifecycle.shut_off().await,
            }
        })
        .await
    }

    pub async fn update(&self, changes: Changes) -> Result<()> {
        let shared = self.shared.clone();
        self.tasks.finish(async move { shared.save(|record| changes.apply(record)).await }).await
    }

    pub(crate) fn report_wake(&self, arrived: Instant) -> Activation {
        let state = self.state();
        state.last_wake.finish(&state.record.template.key, arrived)
    }

    /// Reads its counters, and counts notable use since the last reading as activity.
    pub(crate) async fn check_activity(&self) {
        let Some(machine) = self.state().machine.clone() else { return };
        let reply = machine.agent().call(&Request::Usage, Duration::from_secs(5)).await;
        // An agent that cannot answer is most likely starved by its own programs.
        let Ok(Reply::Usage(usage)) = reply else { return self.state().note_activity() };
        self.note_oom_kills(usage.oom_kills);
        let mut state = self.state();
        if state.activity.note(&usage, self.gate.traffic()) {
            state.last_active = tokio::time::Instant::now();
        }
    }

    /// Gives the samples, oldest first. This neither wakes the sandbox nor keeps it awake.
    pub async fn usage(&self) -> Vec<Sample> {
        self.sample().await;
        self.state().usage.samples.iter().copied().collect()
    }

    pub(crate) async fn sample(&self) {
        let machine = {
            let state = self.state();
            state.machine.clone().filter(|_| state.stage == Stage::Active)
        };
        let Some(machine) = machine else { return };
        let asking = machine.agent().ask::<Measure>(Service::Measure, None);
        if let Ok(Ok(measure)) = tokio::time::timeout(Duration::from_secs(2), asking).await
            && let Some(memory) = measure.memory.or_else(|| machine.memory())
        {
            let state = &mut *self.state();
            state.usage.add(&state.record, &measure, memory);
        }
    }
}
