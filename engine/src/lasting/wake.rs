//! Letting calls into a sandbox, waking it if need be.

use std::sync::Arc;
use std::time::{Duration, Instant};

use simmer_egress::Egress;
use simmer_runtime::Image;

use super::{Call, NewSandbox, Phase, Pin, Sandbox, Status};
use crate::admission::Claimant;
use crate::session::Hold;
use crate::{Activation, Engine, Error, Owner, Result, Session, Source};

const MAX_CALLS: usize = 128;

impl Sandbox {
    /// `None` unless the sandbox is ready for a call now.
    fn try_enter(self: &Arc<Self>, egress: &Egress, arrived: Instant) -> Result<Option<Session>> {
        let state = &mut *self.state.lock();
        let Phase::Active { machine, interrupt, .. } = &state.phase else { return Ok(None) };
        if state.deleted || state.closed_as.is_some() || machine.has_ended() {
            return Ok(None);
        }
        if state.calls >= MAX_CALLS {
            return Err(Error::Overloaded("the sandbox has 128 calls in progress").refused("queue"));
        }
        let defaults = state.record.context(egress)?;
        state.calls += 1;
        let is_untold = std::mem::take(&mut state.is_wake_untold);
        Ok(Some(Session {
            activation: if is_untold { state.last_wake } else { Activation::new(Source::Active) },
            resources: state.record.pin.resources,
            template: state.record.pin.template.clone(),
            defaults,
            machine: machine.clone(),
            interrupt: interrupt.clone(),
            arrived,
            hold: Hold::Lasting(Call(self.clone())),
        }))
    }
}

impl Engine {
    /// Callers that arrive during a wake share it.
    pub async fn enter(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        arrived: Instant,
    ) -> Result<Session> {
        let mut session = self.admit_call(sandbox, arrived).await?;
        session.activation = session.activation.finish(&session.template, arrived);
        Ok(session)
    }

    async fn admit_call(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        arrived: Instant,
    ) -> Result<Session> {
        self.check_lease().await?;
        self.check_loss(sandbox).await?;
        let doubts_disk = sandbox.state.lock().is_disk_in_doubt();
        if !doubts_disk && let Some(session) = sandbox.try_enter(&self.egress, arrived)? {
            return Ok(session);
        }
        let was_awake = sandbox.state.lock().status() == Status::Active;
        self.transition(sandbox, move |engine, sandbox| async move {
            let woke = engine.wake(&sandbox).await?;
            // The host's disk may have filled for a moment while it was saved or restored.
            if woke && sandbox.state.lock().is_disk_in_doubt() {
                engine.notice_death(&sandbox).await?;
                engine.wake(&sandbox).await?;
            }
            let Some(mut session) = sandbox.try_enter(&engine.egress, arrived)? else {
                sandbox.check_exists()?;
                return Err(Error::SandboxFailed("the sandbox died as it woke".into()));
            };
            if woke || !was_awake {
                session.activation = sandbox.state.lock().last_wake;
            }
            Ok(session)
        })
        .await
    }

    /// Creates or wakes the one sandbox of `new.tenant`.
    pub async fn enter_tenant(
        self: &Arc<Self>,
        owner: &Owner,
        new: NewSandbox,
        arrived: Instant,
    ) -> Result<Session> {
        let key = new.tenant.as_deref().unwrap_or_default();
        // Each further round means that another caller deleted the tenant in between.
        for _ in 0..16 {
            let (sandbox, created) = match self.tenant(&owner.team_id, key) {
                Ok(sandbox) => (sandbox, None),
                Err(_) => self
                    .create(owner, new.clone(), arrived)
                    .await
                    .map(|c| (c.sandbox, c.activation))?,
            };
            let entered = match created {
                None => self.enter(&sandbox, arrived).await,
                Some(activation) => self
                    .admit_call(&sandbox, arrived)
                    .await
                    .map(|session| Session { activation, ..session }),
            };
            if !matches!(entered, Err(Error::NotFound(_))) {
                return entered;
            }
        }
        Err(Error::Interrupted)
    }

    /// Like `enter`, but only for a paused sandbox.
    pub async fn resume(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        arrived: Instant,
    ) -> Result<Activation> {
        self.transition(sandbox, move |engine, sandbox| async move {
            // Its caller may have seen it paused, and cannot know that a start got there first.
            let is_untold = std::mem::take(&mut sandbox.state.lock().is_wake_untold);
            if !engine.wake(&sandbox).await? && !is_untold {
                return Err(Error::Conflict("the sandbox is not paused".into()));
            }
            Ok(sandbox.report_wake(arrived))
        })
        .await
    }

    pub(crate) async fn image(&self, pin: &Pin) -> Result<Image> {
        self.fetch_pinned(pin).await?;
        Ok(self.catalog.pinned(&pin.template, &pin.version, pin.resources)?)
    }

    /// Only during a turn. Returns whether the sandbox needed waking.
    pub(crate) async fn wake(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<bool> {
        let began = Instant::now();
        let (place, frozen, resources, may_be_deleted) = {
            let state = sandbox.state.lock();
            let Some(place) = state.phase.place() else { return Ok(false) };
            let timers = state.record.timers;
            (
                place,
                state.phase.machine(),
                state.record.pin.resources,
                timers.auto_delete_seconds.is_some(),
            )
        };
        let _closed = sandbox.close_as(Status::Resuming);
        let ticket = match &frozen {
            Some(machine) => self.admit_frozen(&**machine, &resources, &sandbox.team_id).await?,
            None => self.admit(&resources, Claimant::Team(&sandbox.team_id)).await?,
        };
        self.bring_back(sandbox).await?;
        self.renew_held_lease(sandbox).await?;
        let paused = sandbox.state.lock().record.paused;
        // A stale time of pausing on disk could get a sandbox in use deleted after a crash.
        if may_be_deleted {
            self.save(sandbox, |record| record.paused = None).await?;
        }
        sandbox.state.lock().unsent.mark();
        self.unmark_uploaded(&sandbox.id)?;
        let woken = match frozen {
            Some(machine) => {
                machine.set_frozen(false).map(|()| (machine, true)).map_err(Error::from)
            }
            None => self.start_stopped(sandbox).await,
        };
        if woken.is_err() && may_be_deleted {
            self.save(sandbox, |record| record.paused = paused).await?;
        }
        let (machine, memory_preserved) = woken?;
        metrics::histogram!("simmer_wake_seconds", "from" => place.name()).record(began.elapsed());
        let mut state = sandbox.state.lock();
        state.phase = Phase::active(machine, ticket);
        (state.last_active, state.activity, state.record.paused) =
            (Instant::now(), Default::default(), None);
        (state.was_shut_down, state.is_wake_untold) = (false, false);
        let (woken_from, memory_preserved) = (Some(place), Some(memory_preserved));
        let recovered_from_ms = state.untold_recovery.take();
        state.last_wake = Activation {
            woken_from,
            memory_preserved,
            recovered_from_ms,
            ..Activation::new(Source::Resume)
        };

        let (engine, sandbox) = (self.clone(), sandbox.clone());
        self.tasks.spawn(async move {
            // The record only has to catch up, and the call that woke the sandbox goes first.
            tokio::time::sleep(Duration::from_millis(100)).await;
            engine.catch_up(&sandbox).await;
        });
        Ok(true)
    }

    async fn start_stopped(
        &self,
        sandbox: &Sandbox,
    ) -> Result<(Arc<dyn simmer_runtime::Machine>, bool)> {
        let image = self.image(&sandbox.view().record.pin).await?;
        let _turn = self.admission.turn_to_start(&sandbox.team_id).await?;
        self.check_lease().await?;
        let started = match self.backend.restore(&sandbox.id, &image).await {
            Ok(started) => started,
            Err(error) => {
                self.backend.clear(&sandbox.id).await?;
                return Err(Error::starting(error));
            }
        };
        if !started.memory_preserved {
            sandbox.state.lock().record.oom_kills.start_again();
        }
        if let Some(warning) = started.warning {
            tracing::warn!(sandbox = sandbox.id, warning, "a sandbox has not come back whole");
            sandbox.state.lock().record.warning = Some(warning);
        }
        sandbox.open_gate(&started.machine).await;
        self.run_claim_cmd(sandbox, &*started.machine).await;
        Ok((started.machine, started.memory_preserved))
    }
}

impl Sandbox {
    pub(crate) fn report_wake(&self, arrived: Instant) -> Activation {
        let state = self.state.lock();
        state.last_wake.finish(&state.record.pin.template, arrived)
    }
}
