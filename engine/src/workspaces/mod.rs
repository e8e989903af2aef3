//! Workspaces: named ext4 images that outlive the sandboxes they are mounted in.
//!
//! The host only ever copies an image. Whatever must look inside one runs in a sandbox.

mod archive;
mod changes;
mod versions;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use simmer_cluster::Subject;
use simmer_runtime::disk;
use simmer_snapshotter::Blob;
use simmer_store::{Listing, Order, Owned, Search};
use tokio::sync::OwnedMutexGuard;

pub use self::changes::Branch;
pub use self::versions::Version;
use crate::hosts::tag;
use crate::stored::Unsent;
use crate::{Destination, Engine, Error, Result, Sandbox};

pub const IMAGE: &str = "image";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub(crate) team_id: String,
    pub name: String,
    pub size_mib: u32,
    pub created_ms: u64,
    /// Oldest first.
    pub versions: Vec<Version>,
    last_version: u32,
    /// Its last upload.
    #[serde(default)]
    pub(crate) image: Option<Blob>,
    #[serde(skip)]
    fence: i64,
}

simmer_store::named_document!(Record, "workspaces");

impl Owned for Record {
    fn fence(&self) -> i64 {
        self.fence
    }

    fn set_fence(&mut self, fence: i64) {
        self.fence = fence;
    }

    fn listing(&self) -> Listing {
        Listing { created_us: self.created_ms * 1000, ..Listing::default() }
    }
}

impl Record {
    /// Where the uploads of one of its files go.
    pub(crate) fn scope(&self, file: &str) -> String {
        format!("workspaces/{}/{file}", self.id)
    }
}

pub struct Workspace {
    pub(crate) dir: PathBuf,
    /// Of its image. While it is attached, that is uploaded with its sandbox.
    pub(crate) unsent: Mutex<Unsent>,
    pub(crate) fetching: tokio::sync::Mutex<()>,
    last_used: Mutex<Instant>,
    /// Taken before a sandbox's turn, never after. Says whether the workspace has left this host.
    turn: Arc<tokio::sync::Mutex<bool>>,
    record: Mutex<Record>,
    writer: Mutex<Option<Arc<Sandbox>>>,
}

pub struct WorkspaceView {
    pub record: Record,
    pub attached_to: Option<String>,
}

/// A workspace that nothing else can change or attach meanwhile.
pub struct Held {
    workspace: Arc<Workspace>,
    is_gone: OwnedMutexGuard<bool>,
}

/// Moves a file into a workspace's folder, which eviction may have removed.
pub fn commit_file(draft: &Path, dir: &Path, path: &Path) -> anyhow::Result<()> {
    std::fs::create_dir_all(dir)?;
    disk::sync(&dir.join(".."))?;
    disk::commit(draft, path)
}

impl Workspace {
    fn view(&self) -> WorkspaceView {
        let attached_to = self.writer.lock().as_ref().map(|sandbox| sandbox.id.clone());
        WorkspaceView { record: self.record(), attached_to }
    }

    pub fn record(&self) -> Record {
        self.record.lock().clone()
    }

    pub fn is_attached(&self) -> bool {
        self.writer.lock().is_some()
    }

    pub fn idle_for(&self) -> Duration {
        self.last_used.lock().elapsed()
    }

    /// Whether it has files from before there was object storage.
    pub fn lacks_uploads(&self) -> bool {
        let (is_attached, record) = (self.is_attached(), self.record.lock());
        (record.image.is_none() && !is_attached)
            || record.versions.iter().any(|it| it.stored.is_none())
    }

    /// `None` once it has left this host.
    pub async fn hold(self: &Arc<Self>) -> Option<Held> {
        self.held_by(self.turn.clone().lock_owned().await)
    }

    pub fn try_hold(self: &Arc<Self>) -> Option<Held> {
        self.held_by(self.turn.clone().try_lock_owned().ok()?)
    }

    fn held_by(self: &Arc<Self>, is_gone: OwnedMutexGuard<bool>) -> Option<Held> {
        (!*is_gone).then(|| Held { workspace: self.clone(), is_gone })
    }

    pub fn image(&self) -> PathBuf {
        self.dir.join(IMAGE)
    }

    pub fn attach(&self, sandbox: &Arc<Sandbox>) {
        *self.writer.lock() = Some(sandbox.clone());
    }

    pub fn detach(&self) {
        *self.last_used.lock() = Instant::now();
        self.unsent.lock().mark();
        *self.writer.lock() = None;
    }
}

impl std::ops::Deref for Held {
    type Target = Workspace;

    fn deref(&self) -> &Workspace {
        &self.workspace
    }
}

impl Engine {
    pub(crate) fn workspaces_dir(&self) -> PathBuf {
        self.settings.data_dir.join("workspaces")
    }

    pub(crate) fn index_workspace(&self, record: Record) -> WorkspaceView {
        let (team, name) = (self.team(&record.team_id), record.name.clone());
        let dir = self.workspaces_dir().join(&record.id);
        let mut unsent = Unsent::default();
        if dir.exists() {
            unsent.mark();
        }
        let workspace = Workspace {
            dir,
            unsent: unsent.into(),
            fetching: Default::default(),
            last_used: Instant::now().into(),
            turn: Arc::default(),
            record: record.into(),
            writer: Mutex::default(),
        };
        let view = workspace.view();
        team.index.lock().workspaces.insert(name, Arc::new(workspace));
        view
    }

    pub(crate) fn unindex_workspace(&self, mut held: Held) {
        let Record { team_id, name, .. } = held.record();
        self.team(&team_id).index.lock().workspaces.remove(&name);
        (*held.is_gone, *held.workspace.writer.lock()) = (true, None);
    }

    pub(crate) fn all_workspaces(&self) -> Vec<Arc<Workspace>> {
        let of = |team: &crate::team::Team| {
            team.index.lock().workspaces.values().cloned().collect::<Vec<_>>()
        };
        self.teams.iter().flat_map(|team| of(&team)).collect()
    }

    /// What to tell a caller who asks for one that this host does not have.
    fn missing_workspace(&self, team_id: &str, name: &str) -> Error {
        match self.cluster {
            Some(_) => Error::Elsewhere(Destination::Owner(Subject::Workspace(
                team_id.into(),
                name.into(),
            ))),
            None => Error::no_such("workspace", name),
        }
    }

    pub(crate) fn workspace(&self, team_id: &str, name: &str) -> Result<Arc<Workspace>> {
        let found = self.team(team_id).index.lock().workspaces.get(name).cloned();
        found.ok_or_else(|| Error::no_such("workspace", name))
    }

    pub fn view_workspace(&self, team_id: &str, name: &str) -> Result<WorkspaceView> {
        Ok(self.workspace(team_id, name).map_err(|_| self.missing_workspace(team_id, name))?.view())
    }

    /// By name.
    pub async fn workspaces(
        &self,
        team_id: &str,
        offset: usize,
        limit: usize,
    ) -> Result<Vec<WorkspaceView>> {
        if self.cluster.is_none() {
            let team = self.team(team_id);
            return Ok(team
                .index
                .lock()
                .workspaces
                .values()
                .skip(offset)
                .take(limit)
                .map(|w| w.view())
                .collect());
        }
        let (team_id, order, mut views) = (Some(team_id), Order::NameAfter(""), Vec::new());
        for found in self
            .store
            .search(Search { team_id, order, offset, limit: Some(limit), ..Search::default() })
            .await?
        {
            let record: Record = found.document;
            let tags = vec![tag("workspace", &record.name)];
            let writer = self
                .search(Search { team_id, tags, order: Order::Any, ..Search::default() })
                .await?
                .pop();
            views.push(WorkspaceView { record, attached_to: writer.map(|it| it.view().record.id) });
        }
        Ok(views)
    }

    async fn hold_workspace(&self, team_id: &str, name: &str) -> Result<Held> {
        let missing = || self.missing_workspace(team_id, name);
        let workspace = self.workspace(team_id, name).map_err(|_| missing())?;
        *workspace.last_used.lock() = Instant::now();
        self.check_lease().await?;
        workspace.hold().await.ok_or_else(missing)
    }

    pub(crate) async fn hold_workspace_of(&self, sandbox: &Sandbox) -> Result<Option<Held>> {
        let Some(name) = sandbox.state.lock().record.workspace.clone() else { return Ok(None) };
        self.hold_workspace(&sandbox.team_id, &name).await.map(Some)
    }

    /// Makes sure that the image is on this host.
    pub(crate) async fn fetch_image(&self, workspace: &Workspace) -> Result<()> {
        self.fetch_workspace_file(workspace, workspace.image(), workspace.record().image).await
    }

    pub(crate) async fn hold_free_workspace(&self, team_id: &str, name: &str) -> Result<Held> {
        let held = self.hold_workspace(team_id, name).await?;
        match held.view().attached_to {
            Some(id) => Err(Error::Conflict(format!(
                "the workspace {name:?} is attached to the sandbox {id}"
            ))),
            None => Ok(held),
        }
    }
}
