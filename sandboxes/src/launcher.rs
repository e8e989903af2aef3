//! Giving a sandbox a machine, from its files on this host or from its last upload.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Context;
use simmer_common::{Error, Result, new_id};
use simmer_pool::{Admission, Claimant, Ticket};
use simmer_runtime::saved::{self, SavedFiles};
use simmer_runtime::{Backend, Image, Lifetime, Machine, Spawn, Started, blocking, disk};
use simmer_snapshotter::Builder;
use simmer_store::{AuditEntry, AuditLog};

use crate::objects::Objects;
use crate::ownership::Ownership;
use crate::record::{Record, TemplateRef};
use crate::state::Shared;

pub struct Launcher {
    pub backend: Arc<dyn Backend>,
    pub admission: Arc<Admission>,
    pub builder: Arc<Builder>,
    pub objects: Arc<Objects>,
    pub ownership: Arc<dyn Ownership>,
    pub audit: AuditLog,
}

impl Launcher {
    async fn image(&self, template: &TemplateRef) -> Result<Image> {
        self.builder.image(&template.key, &template.version, template.resources).await
    }

    /// Starts a stopped sandbox. Also returns whether its processes are as they were.
    pub async fn start(&self, sandbox: &Shared) -> Result<(Arc<dyn Machine>, bool)> {
        let Record { template, was_bare, .. } = sandbox.record();
        let mut image = self.image(&template).await?;
        if was_bare {
            // Its owner has seen no stop, so its commands must not run a second time.
            image.service = Default::default();
        }
        let _permit = self.admission.permit_to_start(&sandbox.team_id).await?;
        self.ownership.check_lease().await?;
        let Started { machine, memory_preserved, warning } =
            match self.backend.restore(&sandbox.id, &image).await {
                Ok(started) => started,
                Err(error) => {
                    self.backend.clear(&sandbox.id).await?;
                    return Err(Error::starting(error));
                }
            };
        if !memory_preserved {
            sandbox.state().record.oom_kills.start_again();
        }
        if let Some(warning) = warning {
            sandbox.warn(warning);
        }
        connect(sandbox, &machine, !was_bare).await;
        Ok((machine, memory_preserved || was_bare))
    }

    /// Starts a new sandbox from a copy of the snapshot in a folder.
    pub async fn start_clone(&self, snapshot: &Path, record: &Record) -> Result<(Started, Ticket)> {
        let _permit = self.admission.permit_to_start(&record.team_id).await?;
        let ticket = self
            .admission
            .admit(&record.template.resources, Claimant::Team(&record.team_id))
            .await?;
        let (from, to) = (snapshot.to_owned(), self.backend.dir(&record.id));
        blocking(move || saved::instantiate(&from, &to)).await?;
        let image = self.image(&record.template).await?;
        self.ownership.register(&record.id)?;
        Ok((self.backend.restore(&record.id, &image).await.map_err(Error::starting)?, ticket))
    }

    /// Brings an archived sandbox's files here. If later writes may be lost, gives the upload's time.
    pub async fn download(&self, sandbox: &Shared) -> Result<Option<u64>> {
        let record = sandbox.record();
        let never =
            || Error::Unavailable("the sandbox's host was lost before its first upload".into());
        let stored = record.stored.as_ref().ok_or_else(never)?;
        // Unless it was archived on purpose, it may have run since that upload.
        let recovered = Some(stored.at_ms).filter(|_| !record.is_archived);
        self.backend.destroy(&sandbox.id).await?;
        let draft = match &stored.files {
            Some(files) => self.objects.download(files).await?,
            None => {
                let (image, draft) = (self.image(&record.template).await?, self.backend.scratch());
                self.make_first_disk(&image, &draft).await.map_err(Error::starting)?;
                draft
            }
        };
        if let Some(workspace) = &sandbox.workspace {
            let SavedFiles { workspace: (_, link), others, .. } = self.backend.saved_files(&draft);
            // A host can be lost between recording the one upload and the other.
            if workspace.record().image != stored.workspace {
                blocking(move || others.iter().try_for_each(|(_, memory)| disk::remove(memory)))
                    .await?;
            }
            workspace.fetch_image().await?;
            fs::hard_link(workspace.image(), link).context("cannot attach the workspace")?;
        }
        if let Some(at_ms) = recovered {
            // Until the folder is in place, a failure only leads here again.
            sandbox.save(|record| record.recovered_from_ms = recovered).await?;
            self.report_recovery(sandbox, at_ms).await;
        }
        let dir = self.backend.dir(&sandbox.id);
        blocking(move || disk::commit(&draft, &dir)).await?;
        sandbox.save(|record| (record.is_archived, record.was_bare) = (false, false)).await?;
        Ok(recovered)
    }

    async fn report_recovery(&self, sandbox: &Shared, at_ms: u64) {
        let from = humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(at_ms));
        tracing::warn!(sandbox = sandbox.id, %from, "a sandbox has come back from its last upload");
        metrics::counter!("simmer_recoveries_total").increment(1);
        let action = format!("RECOVER /sandboxes/{{id}} from {from}");
        let entry = AuditEntry::new(&sandbox.team_id, "gateway", action, 200);
        self.audit.append(AuditEntry { target: Some(sandbox.id.clone()), ..entry }).await;
        // The record says so too, and a failure is logged where it happens.
        let _ = self.audit.flush().await;
    }

    /// Gives the new folder `to` the disk that a sandbox of this image begins with.
    async fn make_first_disk(&self, image: &Image, to: &Path) -> anyhow::Result<()> {
        fs::create_dir(to).context("cannot create a folder")?;
        let prepared = self.backend.clone().prepare(image).await?;
        let machine = prepared.spawn(&new_id(), Spawn::new(Lifetime::Lasting, false)).await?;
        machine.copy_disks(to).await.and(machine.destroy().await)?;
        let (_, copied) = self.backend.saved_files(to).disk;
        blocking(move || disk::sync(&copied)).await
    }
}

/// Opens the machine's network, and runs the template's `claim_cmd` if this is a claim.
///
/// A failure is only a warning, since it must not keep the owner from the sandbox's files.
pub async fn connect(sandbox: &Shared, machine: &Arc<dyn Machine>, is_claim: bool) {
    if let Err(error) = simmer_egress::serve(&sandbox.gate, machine).await {
        sandbox.warn(format!("it has no network: {error:#}"));
    }
    let Some(script) = sandbox.read(|it| it.template.claim_cmd.clone()).filter(|_| is_claim) else {
        return;
    };
    let ran = match sandbox.read(|record| record.context(&sandbox.records.egress)) {
        Ok(context) => {
            machine.agent().run_claim_cmd(&script, &context).await.map_err(|it| it.to_string())
        }
        Err(error) => Err(error.to_string()),
    };
    if let Err(failure) = ran {
        sandbox.warn(failure);
    }
}
