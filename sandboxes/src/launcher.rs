//! Giving a sandbox a machine, from its files on this host or from its last upload.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Context;
use serde_json::json;
use simmer_common::{Error, Result, new_id};
use simmer_pool::{Admission, Claimant, Ticket};
use simmer_protocol::supervision::START_CMD;
use simmer_runtime::agent::service::RESTART;
use simmer_runtime::saved::{self, SavedFiles};
use simmer_runtime::{Agent, Backend, Image, Machine, Started, Volume, blocking, disk};
use simmer_snapshotter::Builder;
use simmer_store::AuditLog;

use crate::objects::Objects;
use crate::ownership::Ownership;
use crate::record::{EventKind, Record, Size, TemplateRef};
use crate::state::Shared;
use crate::supervisor;
use crate::version_cache::VersionCache;

pub struct Launcher {
    pub backend: Arc<dyn Backend>,
    pub admission: Arc<Admission>,
    pub builder: Arc<Builder>,
    pub objects: Arc<Objects>,
    pub ownership: Arc<dyn Ownership>,
    pub versions: Arc<VersionCache>,
    pub audit: AuditLog,
}

impl Launcher {
    pub async fn image(&self, template: &TemplateRef) -> Result<Image> {
        self.builder.image(&template.key, &template.version, template.resources).await
    }

    pub fn check_size(&self, size: Size) -> Result<()> {
        if size == Size::default() {
            return Ok(());
        }
        self.backend.check_takes_sizes()?;
        let budget_mib = self.admission.memory().1 >> 20;
        match size.check()?.memory_mib.is_some_and(|mib| u64::from(mib) > budget_mib) {
            true => Err(Error::Invalid(format!(
                "memory_mib: the host has {budget_mib} MiB for all sandboxes"
            ))),
            false => Ok(()),
        }
    }

    pub fn has_saved_memory(&self, id: &str) -> bool {
        self.backend.saved_files(&self.backend.dir(id)).fingerprint.is_some()
    }

    /// Gives the name that a workspace's image has, or would have, in a sandbox's folder.
    pub fn workspace_link(&self, id: &str) -> PathBuf {
        self.backend.saved_files(&self.backend.dir(id)).workspace.1
    }

    /// Gives the sandbox's folder the workspace that its record names, unless it has that.
    pub fn link_workspace(&self, sandbox: &Shared) -> Result<()> {
        let Some(workspace) = sandbox.workspace() else { return Ok(()) };
        let link = self.workspace_link(&sandbox.id);
        if !link.exists() && self.backend.dir(&sandbox.id).exists() {
            fs::hard_link(workspace.image(), link).context("cannot attach the workspace")?;
        }
        Ok(())
    }

    /// Gives the image with all that this sandbox mounts, and without a `start_cmd` that its owner has replaced.
    async fn image_for(&self, record: &Record) -> Result<Image> {
        let (mut image, link) =
            (self.image(&record.template).await?, self.workspace_link(&record.id));
        let path = record.mounts.workspace_path().into();
        image.volumes.extend(link.exists().then_some(Volume { image: link, path, slot: None }));
        for (slot, mount) in record.mounts.versions.iter().enumerate() {
            image.volumes.push(self.versions.volume(slot, mount).await?);
        }
        // A bare sandbox's owner has seen no stop, so its commands must not run a second time.
        image.service.is_skipped = record.was_bare || record.services.all.contains_key(START_CMD);
        Ok(image)
    }

    /// Gives a stopped sandbox that has no saved memory the size and the mounts that waited for this.
    pub async fn catch_up(&self, sandbox: &Shared) -> Result<()> {
        let record = sandbox.running_record();
        let mut resources = record.resources();
        // An upload may also be from before its disk grew.
        if let Err(error) = self.backend.grow_disk(&sandbox.id, resources.disk_mib).await {
            // An upgrade would take a warning for the new version's fault.
            if sandbox.state().trial.is_some() {
                return Err(error.into());
            }
            sandbox.warn(format!("its disk could not grow: {}", Error::from(error)));
            resources.disk_mib = record.template.resources.disk_mib;
        }
        if resources == record.template.resources && record.next_mounts.is_none() {
            return Ok(());
        }
        let apply = |own: &mut Record| {
            // During an upgrade the size is the trial's, and comes with it.
            if own.falls_back_to.is_none() {
                own.template.resources = resources;
            }
            own.mounts = own.next_mounts.take().unwrap_or(own.mounts.clone());
            own.generation += 1;
        };
        sandbox.save(apply).await?;
        sandbox.state().backlog.mark();
        Ok(())
    }

    /// Starts a stopped sandbox with none of its programs, to work on its files. The caller stops it.
    pub async fn start_for_files(
        &self,
        sandbox: &Shared,
        template: &TemplateRef,
    ) -> Result<Arc<dyn Machine>> {
        let mut image = self.image(template).await?;
        image.service.is_skipped = true;
        Ok(self.restore(sandbox, &image).await?.machine)
    }

    async fn restore(&self, sandbox: &Shared, image: &Image) -> Result<Started> {
        let _permit = self.admission.permit_to_start(&sandbox.team_id).await?;
        self.ownership.check_lease().await?;
        match self.backend.restore(&sandbox.id, image).await {
            Ok(started) => Ok(started),
            Err(error) => {
                self.backend.clear(&sandbox.id).await?;
                Err(Error::starting(error))
            }
        }
    }

    /// Starts a stopped sandbox. Also returns whether its processes are as they were.
    pub async fn start(&self, sandbox: &Shared) -> Result<(Arc<dyn Machine>, bool)> {
        if sandbox.read(|record| record.falls_back_to.is_some()) && sandbox.state().trial.is_none()
        {
            return Err(Error::Conflict(
                "it has yet to go back to a snapshot: try again, or roll it back to another".into(),
            ));
        }
        self.link_workspace(sandbox)?;
        if !self.has_saved_memory(&sandbox.id) {
            self.catch_up(sandbox).await?;
        }
        let record = sandbox.running_record();
        let (image, was_bare) = (self.image_for(&record).await?, record.was_bare);
        let Started { machine, memory_preserved, warning } = self.restore(sandbox, &image).await?;
        if !memory_preserved {
            let mut state = sandbox.state();
            state.record.oom_kills.start_again();
            // A record from before services does not name the command.
            if state.trial.is_none() && image.service.start_cmd.is_some() {
                state.record.template.start_cmd = image.service.start_cmd;
            }
        }
        if let Some(warning) = warning {
            sandbox.warn(warning);
        }
        connect(sandbox, &machine, !was_bare).await;
        if !memory_preserved && !was_bare {
            self.await_service(sandbox, &record, &*machine).await;
        }
        Ok((machine, memory_preserved || was_bare))
    }

    /// The backend has not waited for a `start_cmd` that the sandbox's owner has replaced.
    async fn await_service(&self, sandbox: &Shared, record: &Record, machine: &dyn Machine) {
        if record.services.all.contains_key(START_CMD)
            && let Ok(Image { service, prestart, .. }) = self.image(&record.template).await
            && let Err(failure) =
                machine.agent().await_started(&service, &prestart.context, RESTART).await
        {
            sandbox.warn(failure.to_string());
        }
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
        let image = self.image_for(record).await?;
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
        let SavedFiles { workspace: (_, link), others, .. } = self.backend.saved_files(&draft);
        let mut fits = stored.generation == record.generation;
        if let Some(workspace) = sandbox.workspace() {
            // A host can be lost between recording the one upload and the other.
            fits &= workspace.record().image == stored.workspace;
            workspace.fetch_image().await?;
            fs::hard_link(workspace.image(), link).context("cannot attach the workspace")?;
        }
        if !fits {
            blocking(move || others.iter().try_for_each(|(_, memory)| disk::remove(memory)))
                .await?;
        }
        if let Some(at_ms) = recovered {
            // Until the folder is in place, a failure only leads here again.
            let from = humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(at_ms))
                .to_string();
            sandbox.add_event(EventKind::Recovered, json!({"from": from}));
            sandbox.save(|record| record.recovered_from_ms = recovered).await?;
            self.report_recovery(sandbox, &from).await;
        }
        let dir = self.backend.dir(&sandbox.id);
        blocking(move || disk::commit(&draft, &dir)).await?;
        // No upload is made during an upgrade or a rollback, so these files are from before any that was cut short.
        sandbox
            .save(|it| (it.is_archived, it.was_bare, it.falls_back_to) = (false, false, None))
            .await?;
        Ok(recovered)
    }

    async fn report_recovery(&self, sandbox: &Shared, from: &str) {
        tracing::warn!(sandbox = sandbox.id, %from, "a sandbox has come back from its last upload");
        metrics::counter!("simmer_recoveries_total").increment(1);
        let action = format!("RECOVER /sandboxes/{{id}} from {from}");
        let entry = sandbox.state().record.gateway_entry(action, 200);
        self.audit.append(entry).await;
        // The record says so too, and a failure is logged where it happens.
        let _ = self.audit.flush().await;
    }

    /// Gives the new folder `to` the disk that a sandbox of this image begins with.
    async fn make_first_disk(&self, image: &Image, to: &Path) -> anyhow::Result<()> {
        fs::create_dir(to).context("cannot create a folder")?;
        let machine = self.backend.start_blank(&new_id(), image).await?;
        machine.copy_disks(to).await.and(machine.destroy().await)?;
        let (_, copied) = self.backend.saved_files(to).disk;
        blocking(move || disk::sync(&copied)).await
    }
}

/// Opens the machine's network. If this is a claim, it also runs the template's `claim_cmd`, and starts the services.
///
/// A failure is only a warning, since it must not keep the owner from the sandbox's files.
pub async fn connect(sandbox: &Shared, machine: &Arc<dyn Machine>, is_claim: bool) {
    if let Err(error) = simmer_egress::serve(&sandbox.gate, machine).await {
        sandbox.warn(format!("it has no network: {error:#}"));
    }
    if is_claim && let Err(failure) = claim(sandbox, machine.agent()).await {
        sandbox.warn(failure.to_string());
    }
}

async fn claim(sandbox: &Shared, agent: &Arc<Agent>) -> anyhow::Result<()> {
    let record = sandbox.running_record();
    let claimed = match &record.template.claim_cmd {
        Some(script) => {
            agent.run_claim_cmd(script, &record.context(&sandbox.records.egress)?).await
        }
        None => Ok(()),
    };
    supervisor::apply(sandbox, agent).await?;
    Ok(claimed?)
}
