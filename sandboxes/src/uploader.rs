//! Copying sandboxes and workspaces to object storage, and taking them off the local disk.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use simmer_common::{Error, Result, Tasks};
use simmer_runtime::saved::SavedFiles;
use simmer_runtime::{Scratch, cores};
use tokio::time::Instant;

use crate::clock::unix_ms;
use crate::lifecycle::{Event, Lifecycle};
use crate::objects::Objects;
use crate::record::{Reason, Record, Stored};
use crate::registry::Registry;
use crate::sandbox::Sandbox;
use crate::state::Stage;
use crate::workspace::{Locked, Workspace};

/// `None` means no bound, or never.
#[derive(Debug, Clone, Default)]
pub struct UploadSettings {
    pub every: Duration,
    /// A sandbox whose upload is further behind than this takes no calls.
    pub max_loss: Option<Duration>,
    pub evict_after: Option<Duration>,
    /// Whether a pause and a delete wait until object storage has the last writes.
    pub waits_for_upload: bool,
    /// If this is set, what has no files here is given up to other hosts, after this long unused.
    pub release_after: Option<Duration>,
}

/// This many uploads run at once.
pub fn upload_lanes() -> usize {
    cores().clamp(2, 16)
}

/// A sandbox's files at one instant.
struct DiskCopy {
    /// This is `None` for a stopped sandbox, whose own files are read for as long as it stays so.
    folder: Option<Scratch>,
    at: Instant,
    at_ms: u64,
    epoch: u64,
    generation: u32,
    was_running: bool,
}

pub struct Uploader {
    pub(crate) settings: UploadSettings,
    pub(crate) registry: Arc<Registry>,
    pub(crate) objects: Arc<Objects>,
    pub(crate) tasks: Tasks,
}

async fn lock_workspace_of(sandbox: &Sandbox) -> Result<Option<Locked>> {
    let Some(workspace) = sandbox.workspace() else { return Ok(None) };
    sandbox.records.ownership.check_lease().await?;
    let gone = || sandbox.check_exists().err().unwrap_or(Error::Interrupted);
    workspace.lock().await.ok_or_else(gone).map(Some)
}

impl Uploader {
    /// The caller holds `uploading`. Calls wait only while the disks are copied.
    pub(crate) async fn upload(&self, sandbox: &Sandbox) -> Result<()> {
        let workspace = lock_workspace_of(sandbox).await?;
        let copy = self.copy_disks(sandbox, &*sandbox.lock().await?).await?;
        self.send(sandbox, workspace.as_ref(), copy).await
    }

    /// Gives `None` if it has no files here.
    async fn copy_disks(
        &self,
        sandbox: &Sandbox,
        lifecycle: &Lifecycle,
    ) -> Result<Option<DiskCopy>> {
        if lifecycle.stage() == Stage::Archived {
            return Ok(None);
        }
        if sandbox.read(|record| record.falls_back_to.is_some()) {
            return Err(Error::Unavailable("the sandbox has yet to go back to a snapshot".into()));
        }
        let (epoch, was_running) =
            (sandbox.state().backlog.epoch, lifecycle.stage() == Stage::Active);
        let generation = sandbox.read(|record| record.generation);
        let mut copy = DiskCopy {
            folder: None,
            at: Instant::now(),
            at_ms: unix_ms(),
            epoch,
            generation,
            was_running,
        };
        if let Some(machine) = lifecycle.machine() {
            let folder = copy.folder.insert(self.objects.backend.scratch());
            std::fs::create_dir(&**folder).context("cannot create a folder")?;
            machine.copy_disks(folder).await?;
        }
        Ok(Some(copy))
    }

    async fn send(
        &self,
        sandbox: &Sandbox,
        workspace: Option<&Locked>,
        copy: Option<DiskCopy>,
    ) -> Result<()> {
        let (Some(copy), storage) = (copy, self.objects.required()?) else { return Ok(()) };
        let backend = &self.objects.backend;
        let dir = copy.folder.as_deref().map_or_else(|| backend.dir(&sandbox.id), Into::into);
        // A damaged manifest is for the next wake to report.
        let SavedFiles { disk, workspace: image, others, fingerprint } = backend.saved_files(&dir);
        let mut files = vec![disk];
        // A workspace that was copied from a snapshot has no name, and goes with the sandbox.
        files.extend((workspace.is_none() && image.1.exists()).then(|| image.clone()));
        files.extend(others.into_iter().filter(|_| fingerprint.is_some()));
        let base = sandbox.record().stored.and_then(|stored| stored.files);
        let uploads = async {
            let own = storage.upload(&sandbox.scope(), files, base.as_ref()).await?;
            let attached = match workspace {
                Some(workspace) => Some(workspace.upload_image(image.1).await?),
                None => None,
            };
            Result::Ok((own, attached))
        };
        let uploads = uploads.await;
        if copy.folder.is_none() && sandbox.state().backlog.epoch != copy.epoch {
            return Ok(());
        }
        let (own, attached) = uploads?;
        let stored = Stored {
            files: Some(own.blob.clone()),
            at_ms: copy.at_ms,
            workspace: attached.as_ref().map(|upload| upload.blob.clone()),
            host: sandbox.records.store.host_id().into(),
            generation: copy.generation,
            fingerprint,
        };
        if let Some((workspace, upload)) = workspace.zip(attached) {
            workspace.record_image(upload).await?;
        }
        sandbox.save(|record| record.stored = Some(stored.clone())).await?;
        {
            let backlog = &mut sandbox.state().backlog;
            backlog.since = (copy.was_running || backlog.epoch != copy.epoch).then_some(copy.at);
            if backlog.since.is_none() {
                // Without the mark, its files are only kept when they need not be.
                let _ = sandbox.records.ownership.set_uploaded(&sandbox.id, true);
            }
        }
        metrics::histogram!("simmer_upload_seconds").record(copy.at.elapsed());
        Ok(storage.drop_superseded(own).await?)
    }

    /// A failure is logged too.
    pub async fn upload_if_changed(&self, sandbox: &Sandbox) -> Result<()> {
        let _uploading = sandbox.uploading.lock().await;
        if self.objects.storage.is_none() || sandbox.state().backlog.since.is_none() {
            return Ok(());
        }
        let outcome = self.upload(sandbox).await;
        sandbox.state().backlog.note(&sandbox.id, &outcome);
        outcome
    }

    /// A failure is left to the background to try again.
    pub(crate) async fn upload_workspace_if_changed(&self, workspace: &Arc<Workspace>) {
        let has_changed =
            self.objects.storage.is_some() && workspace.backlog.lock().since.is_some();
        if has_changed && let Some(locked) = workspace.lock().await {
            let outcome = locked.upload().await;
            workspace.backlog.lock().note(&workspace.record().id, &outcome);
        }
    }

    /// Keeps what the loss of this host would take within its bound.
    pub(crate) async fn check_loss(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        let Some(bound) = self.settings.max_loss else { return Ok(()) };
        // This gives `Ok(true)` if the upload is only waiting for a lane.
        let is_behind = move |sandbox: &Sandbox| {
            let state = sandbox.state();
            let is_late =
                state.backlog.age().is_some_and(|age| age > bound) && !state.record.is_bound();
            if is_late && state.backlog.has_failed {
                return Err(Error::Unavailable(
                    "the sandbox takes no calls until its changes can be uploaded".into(),
                ));
            }
            Ok(is_late)
        };
        if !is_behind(sandbox)? {
            return Ok(());
        }
        let (this, sandbox) = (self.clone(), sandbox.clone());
        let catch_up = async move {
            let _uploading = sandbox.uploading.lock().await;
            if !is_behind(&sandbox)? {
                return Ok(());
            }
            let outcome = this.upload(&sandbox).await;
            sandbox.state().backlog.note(&sandbox.id, &outcome);
            outcome
        };
        self.tasks.finish(catch_up).await
    }

    /// The caller holds `uploading`. This gives way to any call, and if `is_idle` no longer holds.
    pub(crate) async fn evict(&self, sandbox: &Sandbox, is_idle: impl Fn() -> bool) -> Result<()> {
        // This also makes sure that the bucket has it all, so it is done even if nothing has changed.
        self.upload(sandbox).await?;
        let Ok(_alone) = sandbox.residence.try_write() else { return Ok(()) };
        let workspace = lock_workspace_of(sandbox).await?;
        let mut lifecycle = sandbox.lock().await?;
        if sandbox.state().backlog.since.is_some() || !is_idle() {
            return Ok(());
        }
        self.archive(sandbox, &mut lifecycle, workspace).await
    }

    /// Pauses a sandbox, uploads it, and leaves it for another host, which wakes it if it was active.
    pub async fn hand_over(&self, sandbox: &Sandbox) -> Result<()> {
        let _uploading = sandbox.uploading.lock().await;
        let workspace = lock_workspace_of(sandbox).await?;
        let mut lifecycle = sandbox.lock().await?;
        lifecycle.apply(Event::Pause(Reason::Moved)).await?;
        self.send(sandbox, workspace.as_ref(), self.copy_disks(sandbox, &lifecycle).await?).await?;
        self.archive(sandbox, &mut lifecycle, workspace).await
    }

    async fn archive(
        &self,
        sandbox: &Sandbox,
        lifecycle: &mut Lifecycle,
        workspace: Option<Locked>,
    ) -> Result<()> {
        if let Some(workspace) = &workspace {
            workspace.upload().await?;
        }
        lifecycle.apply(Event::Archive).await?;
        let releases = self.settings.release_after.is_some() && !sandbox.read(Record::is_bound);
        if let Some(workspace) = workspace {
            self.empty_workspace(workspace, releases).await?;
        }
        if releases { self.registry.release(sandbox).await } else { Ok(()) }
    }

    pub async fn evict_workspace(&self, workspace: Locked) -> Result<()> {
        if workspace.attached_to().is_some() {
            return Ok(());
        }
        workspace.upload().await?;
        self.empty_workspace(workspace, self.settings.release_after.is_some()).await
    }

    async fn empty_workspace(&self, workspace: Locked, releases: bool) -> Result<()> {
        workspace.remove_files().await?;
        if releases { self.registry.release_workspace(workspace).await } else { Ok(()) }
    }
}
