//! Bringing files back from object storage.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use simmer_runtime::saved::SavedFiles;
use simmer_runtime::{Lifetime, Spawn, blocking, disk};
use simmer_snapshotter::Blob;
use simmer_store::AuditEntry;

use super::Stored;
use crate::lasting::Phase;
use crate::workspaces::{IMAGE, Workspace, commit_file};
use crate::{Engine, Error, Record, Result, Sandbox};

impl Engine {
    /// Only during a turn. Leaves a sandbox that was away stopped, with its files here.
    pub(crate) async fn bring_back(&self, sandbox: &Sandbox) -> Result<()> {
        if !matches!(sandbox.state.lock().phase, Phase::Away) {
            return Ok(());
        }
        let (record, host) = (sandbox.view().record, &self.backend);
        let never =
            || Error::Unavailable("the sandbox's host was lost before its first upload".into());
        let stored = record.stored.clone().ok_or_else(never)?;
        // Unless it was put away, it may have run since that upload.
        let recovered = Some(stored.at_ms).filter(|_| !record.is_away);
        host.destroy(&sandbox.id).await?;
        let draft = host.scratch();
        match &stored.files {
            Some(files) => self.storage()?.download(files, &draft).await?,
            None => self.make_anew(&record, &draft).await?,
        }
        if let Some(name) = &record.workspace {
            self.rejoin_workspace(&*self.workspace(&record.team_id, name)?, &stored, &draft)
                .await?;
        }
        if let Some(at_ms) = recovered {
            // Until the folder is in place, a failure only leads here again.
            self.save(sandbox, |record| record.recovered_from_ms = recovered).await?;
            self.report_recovery(sandbox, at_ms).await;
        }
        let dir = host.dir(&sandbox.id);
        blocking(move || disk::commit(&draft, &dir)).await?;
        self.save(sandbox, |record| record.is_away = false).await?;
        let mut state = sandbox.state.lock();
        (state.phase, state.untold_recovery) = (Phase::Stopped, recovered);
        Ok(())
    }

    async fn report_recovery(&self, sandbox: &Sandbox, at_ms: u64) {
        let time = std::time::UNIX_EPOCH + std::time::Duration::from_millis(at_ms);
        let from = humantime::format_rfc3339_millis(time);
        tracing::warn!(sandbox = sandbox.id, %from, "a sandbox has come back from its last upload");
        metrics::counter!("simmer_recoveries_total").increment(1);
        let action = format!("RECOVER /sandboxes/{{id}} from {from}");
        let entry = AuditEntry::new(&sandbox.team_id, "gateway", action, 200);
        self.audit.append(AuditEntry { target: Some(sandbox.id.clone()), ..entry }).await;
        // The record says so too, and a failure is logged where it happens.
        let _ = self.audit.flush().await;
    }

    /// Gives the new folder `to` the disk that a sandbox of the record's template begins with.
    async fn make_anew(&self, record: &Record, to: &Path) -> Result<()> {
        let image = self.image(&record.pin).await?;
        fs::create_dir(to).context("cannot create a folder")?;
        let copy = async {
            let how = Spawn::new(Lifetime::Lasting, false);
            let prepared = self.backend.clone().prepare(&image).await?;
            let machine = prepared.spawn(&crate::new_id(), how).await?;
            machine.copy_disks(to).await.and(machine.destroy().await)?;
            let (_, copied) = self.backend.saved_files(to).disk;
            blocking(move || disk::sync(&copied)).await
        };
        copy.await.map_err(Error::starting)
    }

    async fn rejoin_workspace(
        &self,
        workspace: &Workspace,
        stored: &Stored,
        dir: &Path,
    ) -> Result<()> {
        let image = workspace.record().image;
        let SavedFiles { workspace: (_, link), others, .. } = self.backend.saved_files(dir);
        // A host can be lost between recording the one upload and the other.
        if image != stored.workspace {
            others.iter().try_for_each(|(_, memory)| disk::remove(memory))?;
        }
        self.fetch_workspace_file(workspace, workspace.image(), image).await?;
        Ok(fs::hard_link(workspace.image(), link).context("cannot attach the workspace")?)
    }

    /// Downloads a workspace's image or one of its versions, unless that is here.
    pub(crate) async fn fetch_workspace_file(
        &self,
        workspace: &Workspace,
        path: PathBuf,
        stored: Option<Blob>,
    ) -> Result<()> {
        let _fetching = workspace.fetching.lock().await;
        let Some(stored) = stored.filter(|_| !path.exists()) else { return Ok(()) };
        let (draft, dir) = (self.backend.scratch(), workspace.dir.clone());
        self.storage()?.download(&stored, &draft).await?;
        Ok(blocking(move || commit_file(&draft.join(IMAGE), &dir, &path)).await?)
    }
}
