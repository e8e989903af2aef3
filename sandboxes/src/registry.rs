//! The sandboxes and workspaces that this host holds, indexed so that a page of them is cheap.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{Excluded, Unbounded};
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use dashmap::DashMap;
use simmer_common::{Error, Result, Subject, Tasks};
use simmer_pool::{Ledger, Slot};
use tokio::time::Instant;

use crate::backlog::Backlog;
use crate::directory::{Directory, Found, Query};
use crate::disk_watch::DiskWatch;
use crate::launcher::{Launcher, connect};
use crate::lifecycle::{Event, Lifecycle, Phase};
use crate::meter;
use crate::record::{Paused, Reason, Record, WorkspaceRecord};
use crate::records::Records;
use crate::sandbox::Sandbox;
use crate::schedule::Schedule;
use crate::state::{Presence, Shared, Status};
use crate::transit::Transit;
use crate::workspace::{Locked, Workspace, WorkspaceView};

pub struct Registry {
    pub transit: Transit,
    pub workspaces_dir: PathBuf,
    pub(crate) schedule: Arc<Schedule>,
    by_id: DashMap<String, (Arc<Sandbox>, Slot)>,
    teams: DashMap<String, Team>,
    ledger: Arc<Ledger>,
    records: Arc<Records>,
    launcher: Arc<Launcher>,
    disk: Arc<DiskWatch>,
    tasks: Tasks,
}

#[derive(Default)]
struct Team {
    /// Each is under its time of creation and its id.
    sandboxes: BTreeMap<(u64, String), Arc<Sandbox>>,
    tenants: BTreeMap<String, Arc<Sandbox>>,
    by_idempotency_key: HashMap<String, Arc<Sandbox>>,
    workspaces: BTreeMap<String, Arc<Workspace>>,
}

fn exists(sandbox: &Arc<Sandbox>) -> bool {
    sandbox.check_exists().is_ok()
}

impl Registry {
    pub(crate) fn new(
        workspaces_dir: PathBuf,
        ledger: Arc<Ledger>,
        records: Arc<Records>,
        launcher: Arc<Launcher>,
        disk: Arc<DiskWatch>,
        tasks: Tasks,
    ) -> Self {
        let (transit, schedule, by_id, teams) = Default::default();
        Self {
            transit,
            workspaces_dir,
            schedule,
            by_id,
            teams,
            ledger,
            records,
            launcher,
            disk,
            tasks,
        }
    }

    fn in_team<T: Default>(&self, team_id: &str, read: impl FnOnce(&Team) -> T) -> T {
        self.teams.get(team_id).map(|team| read(&team)).unwrap_or_default()
    }

    /// Takes in a new sandbox whose record is stored.
    pub(crate) async fn add_new(
        &self,
        record: Record,
        phase: Phase,
        slot: Slot,
        workspace: Option<Arc<Workspace>>,
    ) -> Arc<Sandbox> {
        // Its events went into the store with it.
        let sandbox =
            self.make(Record { events: Vec::new(), ..record }, phase, workspace, true).await;
        sandbox.state().needs_disk_check = self.disk.was_full_lately();
        self.index(&sandbox, slot);
        sandbox
    }

    /// Takes in a sandbox that an earlier gateway, or another host, had.
    pub(crate) async fn add_existing(
        &self,
        record: Record,
        phase: Phase,
        was_shut_down: bool,
    ) -> Result<()> {
        let missing = |name| Error::no_such("workspace", name);
        let workspace = record
            .workspace
            .as_ref()
            .map(|name| self.workspace(&record.team_id, name).ok_or_else(|| missing(name)));
        let (workspace, is_archived) = (workspace.transpose()?, matches!(phase, Phase::Archived));
        let slot = self.ledger.take_slot(&record.team_id, None)?;
        self.records.ownership.register(&record.id)?;
        let sandbox = self.make(record, phase, workspace, false).await;
        {
            let mut state = sandbox.state();
            // The host's disk may have been full meanwhile.
            (state.needs_disk_check, state.was_shut_down) =
                (state.machine.is_some(), was_shut_down);
            state.meter.resume();
            if is_archived {
                state.backlog = Backlog::default();
            }
        }
        self.index(&sandbox, slot);
        Ok(())
    }

    /// Takes in a sandbox whose files are in object storage. None are fetched until it is woken.
    pub async fn add_archived(&self, mut record: Record) -> Result<()> {
        let wakes = record.has_worker();
        record.paused.get_or_insert(Paused::now(Reason::Host));
        self.add_existing(record, Phase::Archived, wakes).await
    }

    async fn make(
        &self,
        record: Record,
        phase: Phase,
        workspace: Option<Arc<Workspace>>,
        is_new: bool,
    ) -> Arc<Sandbox> {
        let dir = self.launcher.backend.dir(&record.id);
        let shared = Arc::new(Shared::new(
            record,
            &dir,
            self.records.clone(),
            self.schedule.clone(),
            self.disk.clone(),
        ));
        workspace.into_iter().for_each(|workspace| shared.set_workspace(workspace));
        if let Some(machine) = phase.machine() {
            connect(&shared, &machine, is_new).await;
        }
        let lifecycle =
            Lifecycle::new(phase, shared.clone(), self.launcher.clone(), self.tasks.clone());
        Sandbox::new(shared, lifecycle, self.tasks.clone()).into()
    }

    /// Brings its team's quota up to date with its size.
    pub(crate) fn recount(&self, sandbox: &Sandbox) {
        let resources = sandbox.read(Record::resources);
        if let Some(mut entry) = self.by_id.get_mut(&sandbox.id) {
            entry.1.set_size(&resources);
        }
    }

    fn index(&self, sandbox: &Arc<Sandbox>, slot: Slot) {
        let Record { id, created_us, tenant, idempotency, .. } = sandbox.record();
        self.by_id.insert(id.clone(), (sandbox.clone(), slot));
        self.recount(sandbox);
        let mut team = self.teams.entry(sandbox.team_id.clone()).or_default();
        team.sandboxes.insert((created_us, id), sandbox.clone());
        team.tenants.extend(tenant.map(|key| (key, sandbox.clone())));
        team.by_idempotency_key.extend(idempotency.map(|(key, _)| (key, sandbox.clone())));
        self.schedule.review(&sandbox.id);
    }

    pub(crate) fn remove(&self, sandbox: &Sandbox) {
        let Record { id, created_us, tenant, idempotency, .. } = sandbox.record();
        self.records.ownership.unregister(&id);
        self.records.usage.close(sandbox.read(meter::consumer));
        self.schedule.forget(&id);
        self.by_id.remove(&id);
        let mut team = self.teams.entry(sandbox.team_id.clone()).or_default();
        team.sandboxes.remove(&(created_us, id));
        if let Some(key) = tenant {
            team.tenants.remove(&key);
        }
        if let Some((key, _)) = idempotency {
            team.by_idempotency_key.remove(&key);
        }
    }

    /// Leaves an archived sandbox with no owner. If the write fails, the next call takes it again.
    pub(crate) async fn release(&self, sandbox: &Sandbox) -> Result<()> {
        let _transit = self.transit.begin(&sandbox.id).await;
        let _saving = sandbox.saving.lock().await;
        sandbox.check_exists()?;
        let released = self.records.store.release(&sandbox.record()).await;
        sandbox.state().leave();
        self.remove(sandbox);
        Ok(released?)
    }

    /// Ends and removes a sandbox that another host has taken over.
    pub async fn abandon(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        sandbox.state().leave();
        // A transition that waits for the frozen machine would never give up the lock.
        let machine = sandbox.state().machine.clone();
        if let Some(machine) = machine {
            machine.stop().await?;
        }
        let mut lifecycle = sandbox.lifecycle.lock().await;
        if !self.get(&sandbox.id).is_some_and(|it| Arc::ptr_eq(&it, sandbox)) {
            return Ok(());
        }
        tracing::warn!(sandbox = sandbox.id, "another host has taken a sandbox over");
        lifecycle.apply(Event::Remove).await?;
        self.discard_folder(&sandbox.id).await?;
        drop(lifecycle);
        if let Some(workspace) = sandbox.workspace() {
            self.abandon_workspace(workspace).await?;
        }
        self.remove(sandbox);
        Ok(())
    }

    /// Destroys what this host has of a sandbox that is not its own.
    pub async fn discard_folder(&self, id: &str) -> anyhow::Result<()> {
        self.records.ownership.rescue(id).await?;
        self.launcher.backend.destroy(id).await
    }

    /// This also finds a sandbox that is being deleted or moved.
    pub fn get(&self, id: &str) -> Option<Arc<Sandbox>> {
        self.by_id.get(id).map(|entry| entry.0.clone())
    }

    /// Finds a sandbox of any team, for a caller that then checks an access token.
    pub fn any_sandbox(&self, id: &str) -> Option<Arc<Sandbox>> {
        self.get(id).filter(exists)
    }

    pub fn sandbox(&self, team_id: &str, id: &str) -> Result<Arc<Sandbox>> {
        self.any_sandbox(id)
            .filter(|it| it.team_id == team_id)
            .ok_or_else(|| Error::no_such("sandbox", id))
    }

    pub fn tenant(&self, team_id: &str, key: &str) -> Result<Arc<Sandbox>> {
        self.holder_of_key(team_id, key).filter(exists).ok_or_else(|| Error::no_such("tenant", key))
    }

    pub(crate) fn holder_of_key(&self, team_id: &str, key: &str) -> Option<Arc<Sandbox>> {
        self.in_team(team_id, |team| team.tenants.get(key).cloned())
    }

    pub fn made_with(&self, team_id: &str, idempotency_key: &str) -> Option<Arc<Sandbox>> {
        self.in_team(team_id, |team| team.by_idempotency_key.get(idempotency_key).cloned())
    }

    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        self.by_id.iter().map(|entry| entry.0.clone()).collect()
    }

    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    /// Gives the sandboxes that have a machine.
    pub(crate) fn resident(&self) -> Vec<Arc<Sandbox>> {
        let ids: Vec<_> = self.schedule.resident.iter().map(|id| id.clone()).collect();
        ids.iter().filter_map(|id| self.get(id)).collect()
    }

    /// Brings a team's usage up to this moment.
    pub fn count_usage(&self, team_id: &str) {
        self.resident().iter().filter(|it| it.team_id == team_id).for_each(|it| it.count_usage());
    }

    /// Writes the events that a team's sandboxes would have written within a moment.
    pub async fn store_events(&self, team_id: &str) {
        for sandbox in self.resident().into_iter().filter(|it| it.team_id == team_id) {
            if sandbox.read(|record| !record.events.is_empty()) {
                let _ = self.tasks.spawn(async move { sandbox.store_as_it_is().await }).await;
            }
        }
    }

    /// Cuts off every call in a lasting sandbox, as a pause does.
    pub fn interrupt_calls(&self) {
        for sandbox in self.resident() {
            sandbox.interrupt_calls();
        }
    }

    pub fn add_workspace(&self, record: WorkspaceRecord) -> WorkspaceView {
        let (team_id, name, dir) =
            (record.team_id.clone(), record.name.clone(), self.workspaces_dir.join(&record.id));
        let (store, objects) = (self.records.store.clone(), self.launcher.objects.clone());
        let workspace =
            Arc::new(Workspace::new(record, dir, store, objects, self.schedule.clone()));
        self.teams.entry(team_id).or_default().workspaces.insert(name, workspace.clone());
        workspace.review_schedule();
        workspace.view()
    }

    pub(crate) fn remove_workspace(&self, workspace: Locked) {
        let WorkspaceRecord { team_id, name, .. } = workspace.record();
        self.teams.entry(team_id.clone()).or_default().workspaces.remove(&name);
        self.schedule.workspaces.remove(&(team_id, name));
        workspace.mark_gone();
    }

    pub(crate) async fn release_workspace(&self, workspace: Locked) -> Result<()> {
        let record = workspace.record();
        let _transit = self.transit.begin(&record.id).await;
        let released = self.records.store.release(&record).await;
        self.remove_workspace(workspace);
        Ok(released?)
    }

    /// Removes a workspace that another host has taken over.
    pub async fn abandon_workspace(&self, workspace: &Arc<Workspace>) -> Result<()> {
        if let Some(workspace) = workspace.lock().await {
            workspace.remove_files().await?;
            self.remove_workspace(workspace);
        }
        Ok(())
    }

    pub fn workspace(&self, team_id: &str, name: &str) -> Option<Arc<Workspace>> {
        self.in_team(team_id, |team| team.workspaces.get(name).cloned())
    }

    pub(crate) fn missing_workspace(&self, team_id: &str, name: &str) -> Error {
        let subject = Subject::Workspace(team_id.into(), name.into());
        self.records.ownership.not_here(subject, Error::no_such("workspace", name))
    }

    pub(crate) async fn lock_workspace(&self, team_id: &str, name: &str) -> Result<Locked> {
        let missing = || self.missing_workspace(team_id, name);
        let workspace = self.workspace(team_id, name).ok_or_else(missing)?;
        *workspace.last_used.lock() = Instant::now();
        self.records.ownership.check_lease().await?;
        workspace.lock().await.ok_or_else(missing)
    }

    pub(crate) async fn lock_free_workspace(&self, team_id: &str, name: &str) -> Result<Locked> {
        let workspace = self.lock_workspace(team_id, name).await?;
        match workspace.attached_to() {
            Some(id) => Err(Error::Conflict(format!(
                "the workspace {name:?} is attached to the sandbox {id}"
            ))),
            None => Ok(workspace),
        }
    }

    pub fn all_workspaces(&self) -> Vec<Arc<Workspace>> {
        self.teams
            .iter()
            .flat_map(|team| team.workspaces.values().cloned().collect::<Vec<_>>())
            .collect()
    }

    pub fn report_gauges(&self) {
        let mut counts = [[0u32; 2]; Status::ALL.len()];
        let (mut lag, mut stuck) = (None, 0);
        for entry in &self.by_id {
            let state = entry.0.state();
            lag = lag.max(state.backlog.age());
            stuck += state.stuck_bytes().unwrap_or(0);
            let [sandboxes, tenants] = &mut counts[state.status() as usize];
            *sandboxes += 1;
            *tenants += u32::from(state.record.tenant.is_some());
        }
        for (status, [sandboxes, tenants]) in Status::ALL.into_iter().zip(counts) {
            metrics::gauge!("simmer_sandboxes", "state" => status.name()).set(sandboxes);
            metrics::gauge!("simmer_tenants", "state" => status.name()).set(tenants);
        }
        metrics::gauge!("simmer_memory_bytes", "kind" => "paused").set(stuck as f64);
        if self.launcher.objects.storage.is_some() {
            metrics::gauge!("simmer_upload_lag_seconds").set(lag.unwrap_or_default());
        }
    }
}

#[async_trait]
impl Directory for Registry {
    async fn sandboxes(&self, team_id: &str, query: &Query<'_>) -> Result<Vec<Found>> {
        let matches = |sandbox: &&Arc<Sandbox>| {
            let state = sandbox.state();
            state.presence == Presence::Here && query.matches(&state.record, state.status())
        };
        let page = |all: &mut dyn Iterator<Item = &Arc<Sandbox>>| {
            let page =
                all.filter(matches).skip(query.offset).take(query.limit.unwrap_or(usize::MAX));
            page.cloned().map(Found::Here).collect()
        };
        let after = query.after.as_ref().map_or(Unbounded, Excluded);
        Ok(self.in_team(team_id, |team| match query.oldest_first {
            true => page(&mut team.sandboxes.range((after, Unbounded)).map(|(_, it)| it)),
            false => page(&mut team.sandboxes.range((Unbounded, after)).rev().map(|(_, it)| it)),
        }))
    }

    async fn tenants(
        &self,
        team_id: &str,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Vec<Found>> {
        Ok(self.in_team(team_id, |team| {
            let tenants =
                team.tenants.range::<str, _>((after.map_or(Unbounded, Excluded), Unbounded));
            tenants.map(|(_, it)| it.clone()).filter(exists).take(limit).map(Found::Here).collect()
        }))
    }

    async fn workspaces(
        &self,
        team_id: &str,
        offset: usize,
        limit: usize,
    ) -> Result<Vec<WorkspaceView>> {
        Ok(self.in_team(team_id, |team| {
            team.workspaces.values().skip(offset).take(limit).map(|it| it.view()).collect()
        }))
    }

    async fn has_sandbox_of(&self, key: &str) -> Result<bool> {
        Ok(self.by_id.iter().any(|entry| entry.0.read(|record| record.template.key == key)))
    }
}
