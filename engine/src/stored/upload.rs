//! Uploading a sandbox, with its workspace, and a workspace that is not attached.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use simmer_protocol::unix_ms;
use simmer_runtime::Scratch;
use simmer_runtime::saved::SavedFiles;
use simmer_snapshotter::storage::Upload;

use super::Stored;
use crate::lasting::Phase;
use crate::workspaces::{Held, IMAGE, Workspace};
use crate::{Engine, Result, Sandbox};

/// A sandbox's files at one instant.
pub struct Still {
    /// `None` for a stopped sandbox, whose own files are read for as long as it stays so.
    copy: Option<Scratch>,
    at: (Instant, u64),
    epoch: u64,
    was_running: bool,
}

impl Engine {
    /// The caller holds `uploading`. Calls wait only while the disks are copied.
    pub(crate) async fn upload(&self, sandbox: &Sandbox) -> Result<()> {
        let workspace = self.hold_workspace_of(sandbox).await?;
        let still = {
            let _turn = sandbox.turn.lock().await;
            self.hold_still(sandbox).await?
        };
        self.send(sandbox, workspace.as_ref(), still).await
    }

    /// Only during a turn. `None` if it has no files here.
    pub(crate) async fn hold_still(&self, sandbox: &Sandbox) -> Result<Option<Still>> {
        sandbox.check_exists()?;
        self.notice_death(sandbox).await?;
        let (machine, mut still) = {
            let state = sandbox.state.lock();
            if matches!(state.phase, Phase::Away) {
                return Ok(None);
            }
            let (at, was_running) = ((Instant::now(), unix_ms()), state.phase.place().is_none());
            (
                state.phase.machine(),
                Still { copy: None, at, epoch: state.unsent.epoch, was_running },
            )
        };
        if let Some(machine) = machine {
            let copy = self.backend.scratch();
            std::fs::create_dir(&*copy).context("cannot create a folder")?;
            machine.copy_disks(&copy).await?;
            still.copy = Some(copy);
        }
        Ok(Some(still))
    }

    pub(crate) async fn send(
        &self,
        sandbox: &Sandbox,
        workspace: Option<&Held>,
        still: Option<Still>,
    ) -> Result<()> {
        let (Some(still), storage) = (still, self.storage()?) else { return Ok(()) };
        let dir = still.copy.as_deref().map_or_else(|| self.backend.dir(&sandbox.id), Into::into);
        // A damaged manifest is for the next wake to report.
        let SavedFiles { disk, workspace: image, others, fingerprint } =
            self.backend.saved_files(&dir);
        let mut files = vec![disk];
        // A workspace that was copied from a snapshot has no name, and goes with the sandbox.
        files.extend((workspace.is_none() && image.1.exists()).then(|| image.clone()));
        files.extend(others.into_iter().filter(|_| fingerprint.is_some()));
        let base = sandbox.view().record.stored.and_then(|stored| stored.files);
        let uploads = async {
            let own = storage.upload(&sandbox.scope(), files, base.as_ref()).await?;
            let attached = match workspace {
                Some(workspace) => Some(self.upload_image(workspace, image.1).await?),
                None => None,
            };
            Result::Ok((own, attached))
        };
        let uploads = uploads.await;
        if still.copy.is_none() && sandbox.state.lock().unsent.epoch != still.epoch {
            return Ok(());
        }
        let (own, attached) = uploads?;
        let stored = Stored {
            files: Some(own.blob.clone()),
            at_ms: still.at.1,
            workspace: attached.as_ref().map(|upload| upload.blob.clone()),
            host: self.store.host_id().into(),
            fingerprint,
        };
        if let Some((workspace, upload)) = workspace.zip(attached) {
            self.record_image(workspace, upload).await?;
        }
        self.save(sandbox, |record| record.stored = Some(stored.clone())).await?;
        {
            let unsent = &mut sandbox.state.lock().unsent;
            unsent.since = (still.was_running || unsent.epoch != still.epoch).then_some(still.at.0);
            if unsent.since.is_none() {
                self.mark_uploaded(&sandbox.id);
            }
        }
        metrics::histogram!("simmer_upload_seconds").record(still.at.0.elapsed());
        Ok(storage.drop_superseded(own).await?)
    }

    pub(crate) async fn upload_image(&self, workspace: &Held, image: PathBuf) -> Result<Upload> {
        let record = workspace.record();
        let (scope, files) = (record.scope(IMAGE), vec![(IMAGE, image)]);
        Ok(self.storage()?.upload(&scope, files, record.image.as_ref()).await?)
    }

    pub(crate) async fn record_image(&self, workspace: &Held, upload: Upload) -> Result<()> {
        self.save_workspace(workspace, |record| record.image = Some(upload.blob.clone())).await?;
        Ok(self.storage()?.drop_superseded(upload).await?)
    }

    /// Sends the versions from before there was storage, and the image unless it is attached.
    pub(crate) async fn upload_workspace(&self, workspace: &Held) -> Result<()> {
        let record = workspace.record();
        for (index, version) in
            record.versions.iter().enumerate().filter(|(_, it)| it.stored.is_none())
        {
            let stored = self
                .upload_version(&record, version.number, &workspace.version_file(version.number))
                .await?;
            self.save_workspace(workspace, |record| record.versions[index].stored = stored).await?;
        }
        if !workspace.is_attached() {
            if workspace.image().exists() {
                self.record_image(
                    workspace,
                    self.upload_image(workspace, workspace.image()).await?,
                )
                .await?;
            }
            workspace.unsent.lock().since = None;
        }
        Ok(())
    }

    pub(super) async fn store_workspaces(self: Arc<Self>) {
        let settings = &self.settings.uploads;
        for workspace in self.all_workspaces() {
            let is_idle = self.is_workspace_long_idle(&workspace);
            let is_due = {
                let (is_free, has_old_versions) =
                    (!workspace.is_attached(), workspace.lacks_uploads());
                let unsent = workspace.unsent.lock();
                let has_changed = is_free && unsent.age().is_some_and(|age| age >= settings.every);
                (is_idle || has_changed || has_old_versions) && unsent.may_retry(settings)
            };
            let is_due = is_due && !self.closing.is_cancelled();
            let Some(held) = is_due.then(|| workspace.try_hold()).flatten() else { continue };
            let outcome = if is_idle {
                self.evict_workspace(held).await
            } else {
                self.upload_workspace(&held).await
            };
            workspace.unsent.lock().note(&workspace.record().id, &outcome);
        }
    }

    /// A failure is left to the background to try again.
    pub(crate) async fn upload_workspace_if_changed(&self, workspace: Arc<Workspace>) {
        let has_changed = self.storage.is_some() && workspace.unsent.lock().since.is_some();
        if has_changed && let Some(held) = workspace.clone().hold().await {
            let outcome = self.upload_workspace(&held).await;
            workspace.unsent.lock().note(&workspace.record().id, &outcome);
        }
    }

    /// So that a host that never returns loses nothing of it. A failure is logged too.
    pub(crate) async fn upload_if_changed(&self, sandbox: &Sandbox) -> Result<()> {
        let _uploading = sandbox.uploading.lock().await;
        if sandbox.state.lock().unsent.since.is_none() {
            return Ok(());
        }
        let outcome = self.upload(sandbox).await;
        sandbox.state.lock().unsent.note(&sandbox.id, &outcome);
        outcome
    }
}
