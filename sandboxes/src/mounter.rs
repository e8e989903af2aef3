//! Giving sandboxes workspaces, and read-only versions of workspaces.

use std::sync::Arc;

use simmer_common::{Error, Result, Tasks};
use simmer_protocol::services::{Entry, EntryKind, FileCall, Service};
use simmer_runtime::{Machine, Volume};
use simmer_store::{Key, Store};

use crate::launcher::Launcher;
use crate::lifecycle::{Event, Lifecycle};
use crate::record::{Mounts, NewMount, Record, VersionMount, WorkspaceRecord};
use crate::registry::Registry;
use crate::sandbox::Sandbox;
use crate::state::Stage;
use crate::workspace::Locked;

pub struct Mounter {
    pub(crate) registry: Arc<Registry>,
    pub(crate) launcher: Arc<Launcher>,
    pub(crate) store: Store,
    pub(crate) tasks: Tasks,
}

/// Mounts that have been checked, and whose versions are on this host.
#[derive(Default)]
pub struct Plan {
    pub(crate) workspace: Option<String>,
    pub(crate) mounts: Mounts,
    volumes: Vec<Volume>,
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        self.workspace.is_none() && self.volumes.is_empty()
    }

    /// Mounts the versions in a sandbox that has none.
    pub async fn attach_versions(&self, machine: &dyn Machine) -> Result<()> {
        for volume in &self.volumes {
            attach(machine, volume).await?;
        }
        Ok(())
    }
}

/// The agent refuses a path that cannot be a folder, which is the caller's fault.
pub(crate) async fn attach(machine: &dyn Machine, volume: &Volume) -> Result<()> {
    let refused = |error: anyhow::Error| error.downcast::<simmer_runtime::agent::AgentError>();
    machine
        .attach(volume)
        .await
        .map_err(|error| refused(error).map_or_else(Error::from, Error::from))
}

/// A mount on a file would be refused at each start, and keep the sandbox from running.
async fn check_paths(machine: &dyn Machine, plan: &Plan) -> Result<()> {
    let writable = plan.workspace.as_ref().map(|_| plan.mounts.workspace_path());
    for path in plan.mounts.versions.iter().map(|it| &*it.path).chain(writable) {
        let stat = Service::Files { user: "root".into(), path: path.into(), call: FileCall::Stat };
        match machine.agent().ask::<Entry>(stat, None).await.map_err(Error::from) {
            Ok(Entry { kind: Some(EntryKind::Folder), .. }) | Err(Error::NotFound(_)) => {}
            Ok(_) | Err(Error::Invalid(_)) => {
                return Err(Error::Invalid(format!("mounts: {path:?} is a file, or is under one")));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

impl Mounter {
    pub async fn plan(&self, team_id: &str, wanted: &[NewMount]) -> Result<Plan> {
        let mut plan = Plan::default();
        if wanted.len() > simmer_protocol::SLOTS + 1 {
            return Err(Error::Invalid(
                "mounts: a sandbox may have one writable, and 4 that are read-only".into(),
            ));
        }
        for mount in wanted {
            self.launcher.backend.check_takes_workspaces()?;
            let (workspace, path) = (mount.workspace.clone(), mount.path()?);
            if let Some(version) = mount.version {
                let workspace_id = self.find_version(team_id, &workspace, version).await?;
                plan.mounts.versions.push(VersionMount { workspace_id, workspace, version, path });
            } else if plan.workspace.replace(workspace).is_some() {
                return Err(Error::Invalid(
                    "mounts: only one may be writable; give the others a version".into(),
                ));
            } else {
                plan.mounts.workspace_path =
                    Some(path).filter(|it| it != simmer_protocol::WORKSPACE);
            }
        }
        plan.mounts.check(plan.workspace.is_some())?;
        for (slot, mount) in plan.mounts.versions.iter().enumerate() {
            plan.volumes.push(self.launcher.versions.volume(slot, mount).await?);
        }
        Ok(plan)
    }

    /// Gives the workspace's id. It need not be on this host.
    async fn find_version(&self, team_id: &str, name: &str, number: u32) -> Result<String> {
        let record: Option<WorkspaceRecord> = match self.registry.workspace(team_id, name) {
            Some(workspace) => Some(workspace.record()),
            None if self.store.is_shared() => {
                self.store.locate(Key::Name(team_id, name)).await?.map(|it| it.document)
            }
            None => None,
        };
        let record = record.ok_or_else(|| Error::no_such("workspace", name))?;
        let is_there = record.versions.iter().any(|it| it.number == number);
        is_there
            .then_some(record.id)
            .ok_or_else(|| Error::no_such("version", &format!("{name} {number}")))
    }

    /// Refuses what [`Self::set`] would, as far as that can be told without waking the sandbox.
    pub async fn check(&self, sandbox: &Arc<Sandbox>, plan: &Plan) -> Result<()> {
        if sandbox.read(|record| Self::wanted(record, plan))?.is_none() {
            return Ok(());
        }
        drop(self.lock_new_workspace(sandbox, plan).await?);
        let lifecycle = sandbox.lock().await?;
        match lifecycle.machine().filter(|_| lifecycle.stage() == Stage::Active) {
            Some(machine) => check_paths(&*machine, plan).await,
            None => Ok(()),
        }
    }

    async fn lock_new_workspace(&self, sandbox: &Sandbox, plan: &Plan) -> Result<Option<Locked>> {
        let Some(name) = plan.workspace.as_ref().filter(|_| sandbox.workspace().is_none()) else {
            return Ok(None);
        };
        self.registry.lock_free_workspace(&sandbox.team_id, name).await.map(Some)
    }

    /// Replaces an existing sandbox's mounts, but never takes its workspace away. What is only added is mounted
    /// at once, and any other change waits for a start from files.
    pub async fn set(self: &Arc<Self>, sandbox: &Arc<Sandbox>, plan: Plan) -> Result<()> {
        let (this, sandbox) = (self.clone(), sandbox.clone());
        let set = async move {
            if sandbox.read(|record| Self::wanted(record, &plan).is_ok_and(|it| it.is_none())) {
                return Ok(());
            }
            let _uploading = sandbox.uploading.lock().await;
            let new = this.lock_new_workspace(&sandbox, &plan).await?;
            this.change(&sandbox, &mut *sandbox.lock().await?, &plan, new).await
        };
        self.tasks.finish(set).await
    }

    /// Gives `None` if the record has them already. Those that it has keep their slots.
    fn wanted(record: &Record, plan: &Plan) -> Result<Option<Mounts>> {
        let mut wanted = plan.mounts.clone();
        match (&record.workspace, &plan.workspace) {
            (Some(own), Some(other)) if own != other => {
                return Err(Error::Conflict(format!(
                    "it keeps its workspace {own:?} until it is deleted"
                )));
            }
            (_, None) => wanted.workspace_path.clone_from(&record.wanted_mounts().workspace_path),
            _ => {}
        }
        let slot = |mount: &VersionMount| record.mounts.versions.iter().position(|it| it == mount);
        wanted
            .versions
            .sort_by_key(|mount| (slot(mount).unwrap_or(usize::MAX), mount.path.clone()));
        wanted.check(record.workspace.is_some() || plan.workspace.is_some())?;
        let gains_workspace = record.workspace.is_none() && plan.workspace.is_some();
        Ok((gains_workspace || wanted != *record.wanted_mounts()).then_some(wanted))
    }

    async fn change(
        &self,
        sandbox: &Sandbox,
        lifecycle: &mut Lifecycle,
        plan: &Plan,
        new: Option<Locked>,
    ) -> Result<()> {
        let launcher = &self.launcher;
        lifecycle.apply(Event::NeedFiles).await?;
        let (record, link) = (sandbox.record(), launcher.workspace_link(&sandbox.id));
        let Some(wanted) = Self::wanted(&record, plan)? else { return Ok(()) };
        if let Some(workspace) = &new {
            if link.exists() {
                return Err(Error::Conflict(
                    "it has a copy of a workspace, from its snapshot or its parent".into(),
                ));
            }
            workspace.fetch_image().await?;
        }
        let is_addition = wanted.versions.starts_with(&record.mounts.versions)
            && (new.is_some() || wanted.workspace_path == record.mounts.workspace_path);
        let has_processes = lifecycle.machine().is_some() || launcher.has_saved_memory(&sandbox.id);
        if is_addition
            && has_processes
            && lifecycle.apply(Event::Wake).await?
            && let Some(machine) = lifecycle.machine()
        {
            check_paths(&*machine, plan).await?;
        }
        // It is stored as waiting first, so that a crash cannot leave a mount that the record does not know.
        let wait = |record: &mut Record| {
            record.next_mounts =
                Some(wanted.clone()).filter(|it| new.is_some() || *it != record.mounts);
            record.workspace = record.workspace.take().or(plan.workspace.clone());
        };
        sandbox.save(wait).await?;
        if let Some(locked) = &new {
            sandbox.set_workspace(locked.workspace.clone());
            launcher.link_workspace(sandbox)?;
            sandbox.state().backlog.mark();
        }
        let machine =
            lifecycle.machine().filter(|_| is_addition && lifecycle.stage() == Stage::Active);
        let Some(machine) = machine else {
            return if has_processes { Ok(()) } else { launcher.catch_up(sandbox).await };
        };
        if !machine.agent().usage().await?.has_services {
            return Ok(());
        }
        if new.is_some() {
            attach(
                &*machine,
                &Volume { image: link, path: wanted.workspace_path().into(), slot: None },
            )
            .await?;
            machine.make_durable().await?;
        }
        for (slot, mount) in wanted.versions.iter().enumerate().skip(record.mounts.versions.len()) {
            attach(&*machine, &launcher.versions.volume(slot, mount).await?).await?;
        }
        let apply = |record: &mut Record| {
            (record.mounts, record.next_mounts) = (wanted.clone(), None);
            record.generation += 1;
        };
        sandbox.save(apply).await
    }
}
