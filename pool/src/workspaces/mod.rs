//! Workspaces: named ext4 images that outlive the sandboxes they are mounted in.
//!
//! The host only ever copies an image. Whatever must look inside one runs in a sandbox.

mod archive;
mod versions;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use simmer_runtime::agent::unix_ms;
use simmer_runtime::{blocking, disk};
use tokio::sync::OwnedMutexGuard;

pub use self::versions::Version;
use crate::{Engine, Error, Result, Sandbox, new_id};

const IMAGE: &str = "image";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    team_id: String,
    pub name: String,
    pub size_mib: u32,
    pub created_ms: u64,
    /// Oldest first.
    pub versions: Vec<Version>,
    last_version: u32,
}

simmer_store::named_document!(Record, "workspaces");

pub struct Workspace {
    dir: PathBuf,
    /// Taken before a sandbox's turn, never after. Says whether the workspace has been deleted.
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
    deleted: OwnedMutexGuard<bool>,
}

/// The workspace, and perhaps the version of it, that a new one starts from.
pub struct Branch {
    pub workspace: String,
    pub version: Option<u32>,
}

impl Workspace {
    fn view(&self) -> WorkspaceView {
        let attached_to = self.writer.lock().as_ref().map(|sandbox| sandbox.id.clone());
        WorkspaceView { record: self.record.lock().clone(), attached_to }
    }

    pub fn image(&self) -> PathBuf {
        self.dir.join(IMAGE)
    }

    pub fn attach(&self, sandbox: &Arc<Sandbox>) {
        *self.writer.lock() = Some(sandbox.clone());
    }

    pub fn detach(&self) {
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
        let workspace = Workspace {
            dir,
            turn: Arc::default(),
            record: record.into(),
            writer: Mutex::default(),
        };
        let view = workspace.view();
        team.index.lock().workspaces.insert(name, Arc::new(workspace));
        view
    }

    pub(crate) fn workspace(&self, team_id: &str, name: &str) -> Result<Arc<Workspace>> {
        let found = self.team(team_id).index.lock().workspaces.get(name).cloned();
        found.ok_or_else(|| Error::no_such("workspace", name))
    }

    pub fn view_workspace(&self, team_id: &str, name: &str) -> Result<WorkspaceView> {
        Ok(self.workspace(team_id, name)?.view())
    }

    /// By name.
    pub fn workspaces(&self, team_id: &str, offset: usize, limit: usize) -> Vec<WorkspaceView> {
        let team = self.team(team_id);
        team.index.lock().workspaces.values().skip(offset).take(limit).map(|w| w.view()).collect()
    }

    async fn hold_workspace(&self, team_id: &str, name: &str) -> Result<Held> {
        let workspace = self.workspace(team_id, name)?;
        match workspace.turn.clone().lock_owned().await {
            deleted if *deleted => Err(Error::no_such("workspace", name)),
            deleted => Ok(Held { workspace, deleted }),
        }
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

    pub async fn create_workspace(
        self: &Arc<Self>,
        team_id: String,
        name: String,
        mut size_mib: u32,
        from: Option<Branch>,
    ) -> Result<WorkspaceView> {
        simmer_snapshotter::check_name(&name)?;
        self.finish(|engine| async move {
            let _name = engine.names.lock(&team_id, &name).await;
            if engine.workspace(&team_id, &name).is_ok() {
                return Err(Error::Conflict(format!("the workspace {name:?} exists")));
            }
            let image = match from {
                Some(Branch { workspace, version }) => {
                    let source = engine.hold_workspace(&team_id, &workspace).await?;
                    size_mib = source.record.lock().size_mib;
                    engine.copy_of(&source, version).await?
                }
                None => {
                    let image = engine.backend.host().scratch();
                    blocking(move || disk::format_journaled(&image, size_mib, None).map(|()| image))
                        .await?
                }
            };
            let (id, created_ms) = (new_id(), unix_ms());
            let dir = engine.workspaces_dir().join(&id);
            let draft = engine.backend.host().scratch();
            let files = blocking(move || {
                std::fs::create_dir(&*draft).context("cannot create the workspace's folder")?;
                disk::commit(&image, &draft.join(IMAGE))?;
                draft.commit(dir)
            })
            .await?;
            let record = Record {
                id,
                team_id,
                name,
                size_mib,
                created_ms,
                versions: Vec::new(),
                last_version: 0,
            };
            engine.store.put(&record).await?;
            files.keep();
            Ok(engine.index_workspace(record))
        })
        .await
    }

    pub async fn delete_workspace(self: &Arc<Self>, team_id: String, name: String) -> Result<()> {
        self.finish(|engine| async move {
            let mut held = engine.hold_free_workspace(&team_id, &name).await?;
            engine.store.delete::<Record>(&held.view().record.id).await?;
            *held.deleted = true;
            engine.team(&team_id).index.lock().workspaces.remove(&name);
            Ok(blocking(move || disk::remove(&held.dir)).await?)
        })
        .await
    }
}
