//! What callers do to a sandbox that also concerns its uploads or its place in the registry.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use simmer_common::{Error, Result, Tasks};
use simmer_pool::{Activation, Session};
use simmer_runtime::{Backend, cores};

use crate::lifecycle::{Event, Lifecycle};
use crate::ownership::Ownership;
use crate::record::{Changes, EventKind, Expiry, ExpiryChange, Reason, Record};
use crate::registry::Registry;
use crate::sandbox::{Keep, Sandbox};
use crate::snapshots::Snapshots;
use crate::state::{Presence, State};
use crate::upgrader::Upgrader;
use crate::uploader::{Uploader, upload_lanes};

/// A sandbox whose expiry paused it gets at least this long when a call wakes it.
const AFTER_CALL_SECONDS: u64 = 300;
/// A shutdown goes on uploading for this long.
const LAST_UPLOADS: Duration = Duration::from_secs(45);

pub struct Sandboxes {
    pub(crate) registry: Arc<Registry>,
    pub(crate) uploader: Arc<Uploader>,
    pub(crate) upgrader: Arc<Upgrader>,
    pub(crate) snapshots: Arc<Snapshots>,
    pub(crate) ownership: Arc<dyn Ownership>,
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) tasks: Tasks,
}

impl Sandboxes {
    /// Lets a call in, and wakes the sandbox if need be.
    pub async fn enter(&self, sandbox: &Arc<Sandbox>, arrived: Instant) -> Result<Session> {
        let mut session = self.enter_unmeasured(sandbox, arrived).await?;
        session.activation = session.activation.finish(&session.template, arrived);
        Ok(session)
    }

    pub(crate) async fn enter_unmeasured(
        &self,
        sandbox: &Arc<Sandbox>,
        arrived: Instant,
    ) -> Result<Session> {
        self.ownership.check_lease().await?;
        self.uploader.check_loss(sandbox).await?;
        self.before_wake(sandbox).await?;
        sandbox.enter(arrived).await
    }

    async fn before_wake(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        self.snapshots.finish_going_back(sandbox).await?;
        self.upgrader.before_wake(sandbox).await
    }

    /// This is `enter` for a caller that only looks, and must leave a paused sandbox as it is.
    pub async fn enter_if_awake(
        &self,
        sandbox: &Arc<Sandbox>,
        arrived: Instant,
    ) -> Result<Session> {
        self.ownership.check_lease().await?;
        if let Some(session) = sandbox.try_enter(arrived)? {
            return Ok(session);
        }
        // A transition that is under way may leave it awake.
        let _settled = sandbox.lifecycle.lock().await;
        sandbox.try_enter(arrived)?.ok_or_else(|| Error::Conflict("the sandbox is paused".into()))
    }

    /// Fails with a conflict unless the sandbox is paused.
    pub async fn resume(&self, sandbox: &Arc<Sandbox>, arrived: Instant) -> Result<Activation> {
        self.before_wake(sandbox).await?;
        sandbox.resume(arrived).await
    }

    /// Ends its processes, and starts it from its files. If that is refused, it is left paused.
    pub async fn restart(&self, sandbox: &Arc<Sandbox>, arrived: Instant) -> Result<Activation> {
        self.snapshots.finish_going_back(sandbox).await?;
        sandbox.restart(arrived).await
    }

    /// This is `enter` for calls that may wake a paused sandbox only if its expiry says so.
    pub async fn enter_if_allowed(
        &self,
        sandbox: &Arc<Sandbox>,
        arrived: Instant,
    ) -> Result<Session> {
        match sandbox.read(Record::held_expiry) {
            None => self.enter(sandbox, arrived).await,
            Some(Expiry { wakes_on_call: true, seconds, .. }) => {
                self.enter_for(sandbox, seconds.max(AFTER_CALL_SECONDS), arrived).await
            }
            Some(_) => Err(Error::Conflict("the sandbox is paused until it is resumed".into())),
        }
    }

    /// This is `enter`, after which the sandbox does not expire for at least `seconds`.
    pub async fn enter_for(
        &self,
        sandbox: &Arc<Sandbox>,
        seconds: u64,
        arrived: Instant,
    ) -> Result<Session> {
        sandbox
            .update(Changes { expiry: Some(ExpiryChange::Extend(seconds)), ..Changes::default() })
            .await?;
        self.enter(sandbox, arrived).await
    }

    pub async fn pause(&self, sandbox: &Arc<Sandbox>, keep: Keep) -> Result<()> {
        let paused = sandbox.pause(keep).await;
        // A caller whose first pause failed at the upload tries again, and finds it paused.
        if matches!(paused, Ok(()) | Err(Error::Conflict(_))) {
            self.await_upload(sandbox).await?;
        }
        paused
    }

    /// Where another host could take the sandbox over, returns once that would get its present files.
    pub async fn await_upload(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        if !self.uploader.settings.waits_for_upload {
            return Ok(());
        }
        let (uploader, sandbox) = (self.uploader.clone(), sandbox.clone());
        self.tasks.finish(async move { uploader.upload_if_changed(&sandbox).await }).await.map(drop)
    }

    /// This never wakes the sandbox. Transitions that are waiting for it fail.
    pub async fn delete(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        self.delete_if(sandbox, |_| true).await
    }

    pub(crate) async fn delete_if(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        is_due: fn(&State) -> bool,
    ) -> Result<()> {
        let (this, sandbox) = (self.clone(), sandbox.clone());
        let delete = async move {
            sandbox.check_exists()?;
            {
                let mut state = sandbox.state();
                if state.presence != Presence::Here || !is_due(&state) {
                    return Err(Error::no_such("sandbox", &sandbox.id));
                }
                state.presence = Presence::Deleting;
                state.interrupt_calls();
            }
            this.destroy(&sandbox, &mut *sandbox.lifecycle.lock().await).await?;
            // No later call would tell its owner if the last writes were lost with this host.
            if let Some(workspace) =
                sandbox.workspace().filter(|_| this.uploader.settings.waits_for_upload)
            {
                this.uploader.upload_workspace_if_changed(workspace).await;
            }
            Ok(())
        };
        self.tasks.finish(delete).await
    }

    async fn destroy(&self, sandbox: &Sandbox, lifecycle: &mut Lifecycle) -> Result<()> {
        if let Some(machine) = lifecycle.machine().filter(|_| sandbox.workspace().is_some())
            && let Err(error) = machine.flush().await
        {
            tracing::warn!(
                sandbox = sandbox.id,
                error = format!("{error:#}"),
                "cannot flush a workspace"
            );
        }
        // Once the record is gone, a crash leaves the rest to the next start's sweep.
        let saving = sandbox.saving.lock().await;
        let mut record = sandbox.record();
        record.add_event(
            EventKind::Deleted,
            serde_json::json!({"was_paused": record.paused.is_some()}),
        );
        let forgotten = sandbox.records.store.remove(&record).await;
        drop(saving);
        if let Err(error) = forgotten {
            let mut state = sandbox.state();
            if state.presence == Presence::Deleting {
                state.presence = Presence::Here;
            }
            sandbox.schedule.review(&sandbox.id);
            return Err(error.into());
        }
        sandbox.state().leave();
        self.uploader.objects.discard(sandbox.scope(), sandbox.uploading.clone().lock_owned());
        self.snapshots.delete_automatic(sandbox, None);
        let stopped = lifecycle.apply(Event::Remove).await;
        if let Some(workspace) = sandbox.workspace().filter(|_| stopped.is_ok()) {
            workspace.detach();
        }
        self.registry.remove(sandbox);
        stopped?;
        Ok(self.backend.destroy(&sandbox.id).await?)
    }

    /// Leaves every sandbox paused and uploaded, for the next start to resume.
    pub async fn pause_all(&self) {
        // Without the lease they are frozen already, and may be another host's.
        if !self.ownership.holds_lease() {
            return;
        }
        let pause = |sandbox: Arc<Sandbox>| async move {
            let paused = async { sandbox.lock().await?.apply(Event::Pause(Reason::Host)).await };
            if let Some(error) = paused.await.err().filter(|error| !error.is_gone()) {
                tracing::error!(sandbox = sandbox.id, %error, "cannot pause a sandbox");
            }
        };
        stream::iter(self.registry.all()).for_each_concurrent(2 * cores(), pause).await;
        let uploads = async {
            let upload = |sandbox: Arc<Sandbox>| async move {
                drop(self.uploader.upload_if_changed(&sandbox).await)
            };
            stream::iter(self.registry.all()).for_each_concurrent(upload_lanes(), upload).await;
            for workspace in self.registry.all_workspaces() {
                self.uploader.upload_workspace_if_changed(&workspace).await;
            }
        };
        let _ = tokio::time::timeout(LAST_UPLOADS, uploads).await;
    }
}
