//! Creating, copying, versioning and deleting workspaces.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use bytes::Bytes;
use futures_util::Stream;
use simmer_common::{Error, KeyedLocks, Result, Tasks, new_id};
use simmer_pool::{Amount, Execution, Owner, Pools, Run, Session};
use simmer_protocol::{Request, WORKSPACE};
use simmer_runtime::{Scratch, Volume, blocking, disk};
use simmer_snapshotter::Builder;
use simmer_store::{Refusal, Store};

use crate::clock::unix_ms;
use crate::directory::Query;
use crate::objects::Objects;
use crate::quotas::QuotaKeeper;
use crate::record::{IMAGE, Record, Version, WorkspaceRecord};
use crate::registry::Registry;
use crate::tar;
use crate::version_cache::VersionCache;
use crate::workspace::{Locked, WorkspaceView};

/// The workspace, and perhaps the version of it, that a new one starts from.
pub struct Branch {
    pub workspace: String,
    pub version: Option<u32>,
}

pub struct Workspaces {
    /// A name is locked while its workspace is made.
    pub(crate) names: KeyedLocks,
    pub(crate) registry: Arc<Registry>,
    pub(crate) store: Store,
    pub(crate) objects: Arc<Objects>,
    pub(crate) quotas: Arc<QuotaKeeper>,
    pub(crate) builder: Arc<Builder>,
    pub(crate) pools: Arc<Pools>,
    pub(crate) versions: Arc<VersionCache>,
    pub(crate) tasks: Tasks,
}

impl Workspaces {
    pub fn view(&self, team_id: &str, name: &str) -> Result<WorkspaceView> {
        let found = self.registry.workspace(team_id, name);
        Ok(found.ok_or_else(|| self.registry.missing_workspace(team_id, name))?.view())
    }

    pub async fn create(
        self: &Arc<Self>,
        owner: Owner,
        name: String,
        mut size_mib: u32,
        from: Option<Branch>,
    ) -> Result<WorkspaceView> {
        simmer_snapshotter::check_name(&name.to_ascii_lowercase())?;
        let (this, backend) = (self.clone(), self.objects.backend.clone());
        let create = async move {
            backend.check_takes_workspaces()?;
            let team_id = owner.team_id.clone();
            let _name = this.names.lock(&format!("{team_id} {name}")).await;
            let exists = Error::Conflict(format!("the workspace {name:?} exists"));
            if this.registry.workspace(&team_id, &name).is_some() {
                return Err(exists);
            }
            let image = match from {
                Some(Branch { workspace, version }) => {
                    let source = this.registry.lock_workspace(&team_id, &workspace).await?;
                    size_mib = source.record().size_mib;
                    this.copy(&source, version).await?
                }
                None => {
                    let image = backend.scratch();
                    blocking(move || disk::format_journaled(&image, size_mib, None).map(|()| image))
                        .await?
                }
            };
            let _reserved =
                this.quotas.reserve(&owner, Amount::of_file(u64::from(size_mib) << 20)).await?;
            let (id, created_ms, draft) = (new_id(), unix_ms(), backend.scratch());
            let dir = this.registry.workspaces_dir.join(&id);
            let commit = move || {
                std::fs::create_dir(&*draft).context("cannot create the workspace's folder")?;
                disk::commit(&image, &draft.join(IMAGE))?;
                draft.commit(dir)
            };
            let (files, (versions, last_version, image, fence)) =
                (blocking(commit).await?, Default::default());
            let mut record = WorkspaceRecord {
                id,
                team_id,
                name,
                size_mib,
                created_ms,
                versions,
                last_version,
                image,
                fence,
            };
            record.image =
                this.objects.keep(&record.scope(IMAGE), vec![(IMAGE, files.join(IMAGE))]).await?;
            let _transit = this.registry.transit.try_begin(&record.id);
            match this.store.insert(std::slice::from_ref(&record), None).await {
                Err(error) if error.downcast_ref() == Some(&Refusal::Taken) => return Err(exists),
                inserted => inserted?,
            }
            files.keep();
            Ok(this.registry.add_workspace(record))
        };
        self.tasks.finish(create).await
    }

    pub async fn delete(self: &Arc<Self>, team_id: String, name: String) -> Result<()> {
        let this = self.clone();
        let delete = async move {
            let workspace = this.registry.lock_free_workspace(&team_id, &name).await?;
            let (record, dir) = (workspace.record(), workspace.dir.clone());
            this.check_unmounted(&record, None).await?;
            this.store.remove(&record).await?;
            for version in &record.versions {
                this.versions.forget(&record.id, version.number).await?;
            }
            this.registry.remove_workspace(workspace);
            this.objects.discard(format!("workspaces/{}", record.id), async {});
            Ok(blocking(move || disk::remove(&dir)).await?)
        };
        self.tasks.finish(delete).await
    }

    /// Gives a private copy of a version, or of the workspace as it is now, attached or not.
    pub(crate) async fn copy(&self, workspace: &Locked, version: Option<u32>) -> Result<Scratch> {
        if let Some(number) = version {
            return workspace.copy_version(number).await;
        }
        let copy = self.objects.backend.scratch();
        let lifecycle = match workspace.attached_to().and_then(|id| self.registry.get(&id)) {
            Some(sandbox) => Some(sandbox.lifecycle.clone().lock_owned().await),
            None => None,
        };
        if let Some(machine) =
            lifecycle.as_ref().and_then(|it| it.machine()).filter(|it| !it.has_ended())
        {
            machine.copy_workspace(&copy).await?;
            return Ok(copy);
        }
        workspace.fetch_image().await?;
        let image = workspace.image();
        Ok(blocking(move || disk::copy(&image, &copy).map(|()| copy)).await?)
    }

    pub async fn add_version(
        self: &Arc<Self>,
        owner: Owner,
        name: String,
        label: Option<String>,
    ) -> Result<Version> {
        let this = self.clone();
        let add = async move {
            let workspace = this.registry.lock_workspace(&owner.team_id, &name).await?;
            let copy = this.copy(&workspace, None).await?;
            let _reserved =
                this.quotas.reserve(&owner, Amount::of_file(disk::allocated_bytes(&copy))).await?;
            workspace.add_version(copy, label).await
        };
        self.tasks.finish(add).await
    }

    /// With no number, it is about every version.
    async fn check_unmounted(
        &self,
        workspace: &WorkspaceRecord,
        number: Option<u32>,
    ) -> Result<()> {
        if workspace.versions.is_empty() {
            return Ok(());
        }
        let (id, QuotaKeeper { directory, snapshots, .. }) = (&workspace.id, &*self.quotas);
        let mounts = |it: &Record| it.mounts.has(id, number) || it.wanted_mounts().has(id, number);
        let query = Query { test: Some(&mounts), limit: Some(1), ..Query::default() };
        let sandbox = directory.sandboxes(&workspace.team_id, &query).await?.pop();
        let snapshot = || snapshots.filter(|it| it.mounts.has(id, number)).pop();
        let user = sandbox.map(|it| format!("sandbox {}", it.view().record.id));
        match user.or_else(|| Some(format!("snapshot {}", snapshot()?.id))) {
            Some(user) => Err(Error::Conflict(format!(
                "the {user} has a version of {:?} mounted",
                workspace.name
            ))),
            None => Ok(()),
        }
    }

    pub async fn delete_version(
        self: &Arc<Self>,
        team_id: String,
        name: String,
        number: u32,
    ) -> Result<()> {
        let this = self.clone();
        let delete = async move {
            let workspace = this.registry.lock_workspace(&team_id, &name).await?;
            this.check_unmounted(&workspace.record(), Some(number)).await?;
            workspace.delete_version(number).await?;
            this.versions.forget(&workspace.record().id, number).await
        };
        self.tasks.finish(delete).await
    }

    pub async fn restore_version(&self, team_id: String, name: String, number: u32) -> Result<()> {
        let registry = self.registry.clone();
        let restore = async move {
            let workspace = registry.lock_free_workspace(&team_id, &name).await?;
            workspace.replace_image(workspace.copy_version(number).await?).await
        };
        self.tasks.finish(restore).await
    }

    /// Gives a throwaway sandbox that has the image mounted.
    pub(crate) async fn mount(&self, team_id: String, image: &Path) -> Result<Session> {
        let template = self.builder.ready(&team_id, None).await?;
        // A team at its quota must still be able to get its data out.
        let owner = Owner { team_id, quotas: Default::default() };
        let run = Run {
            language: None,
            network: Default::default(),
            needs_lasting: true,
            is_internal: true,
            arrived: Instant::now(),
        };
        let session = self.pools.run(&owner, &template, run).await?;
        session
            .machine
            .attach(&Volume { image: image.into(), path: WORKSPACE.into(), slot: None })
            .await?;
        Ok(session)
    }

    /// The archive is the program's standard output.
    pub async fn export(
        self: &Arc<Self>,
        team_id: String,
        name: String,
        version: Option<u32>,
    ) -> Result<Execution> {
        let this = self.clone();
        let export = async move {
            let copy =
                this.copy(&this.registry.lock_workspace(&team_id, &name).await?, version).await?;
            tar::pack(this.mount(team_id, &copy).await?).await
        };
        self.tasks.finish(export).await
    }

    /// The workspace changes only once the whole archive has been unpacked.
    pub async fn import<E: From<Error>>(
        self: &Arc<Self>,
        team_id: String,
        name: String,
        archive: impl Stream<Item = std::result::Result<Bytes, E>>,
    ) -> std::result::Result<(), E> {
        let this = self.clone();
        let prepare = async move {
            let workspace = this.registry.lock_free_workspace(&team_id, &name).await?;
            let copy = this.copy(&workspace, None).await?;
            Ok((this.mount(team_id, &copy).await?, copy, workspace))
        };
        let (session, copy, workspace) = self.tasks.finish(prepare).await?;
        let unpacked = tar::unpack(session, archive).await?;
        let commit = async move {
            let machine = &unpacked.session.machine;
            machine.agent().call(&Request::Sync, Duration::from_secs(600)).await?;
            machine.stop().await?;
            workspace.replace_image(copy).await
        };
        Ok(self.tasks.finish(commit).await?)
    }
}
