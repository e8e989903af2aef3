//! Creating and deleting workspaces.

use std::sync::Arc;

use anyhow::Context;
use simmer_protocol::unix_ms;
use simmer_runtime::{blocking, disk};
use simmer_store::Refusal;

use super::{IMAGE, Record, WorkspaceView};
use crate::quotas::Amount;
use crate::{Engine, Error, Owner, Result, new_id};

/// The workspace, and perhaps the version of it, that a new one starts from.
pub struct Branch {
    pub workspace: String,
    pub version: Option<u32>,
}

impl Engine {
    pub async fn create_workspace(
        self: &Arc<Self>,
        owner: Owner,
        name: String,
        mut size_mib: u32,
        from: Option<Branch>,
    ) -> Result<WorkspaceView> {
        simmer_snapshotter::check_name(&name)?;
        self.finish(|engine| async move {
            engine.backend.check_takes_workspaces()?;
            let team_id = owner.team_id.clone();
            let _name = engine.names.lock(&team_id, &name).await;
            let exists = Error::Conflict(format!("the workspace {name:?} exists"));
            if engine.workspace(&team_id, &name).is_ok() {
                return Err(exists);
            }
            let image = match from {
                Some(Branch { workspace, version }) => {
                    let source = engine.hold_workspace(&team_id, &workspace).await?;
                    size_mib = source.record.lock().size_mib;
                    engine.copy_of(&source, version).await?
                }
                None => {
                    let image = engine.backend.scratch();
                    blocking(move || disk::format_journaled(&image, size_mib, None).map(|()| image))
                        .await?
                }
            };
            let _reserved =
                engine.reserve(&owner, Amount::of_file(u64::from(size_mib) << 20)).await?;
            let (id, created_ms) = (new_id(), unix_ms());
            let dir = engine.workspaces_dir().join(&id);
            let draft = engine.backend.scratch();
            let files = blocking(move || {
                std::fs::create_dir(&*draft).context("cannot create the workspace's folder")?;
                disk::commit(&image, &draft.join(IMAGE))?;
                draft.commit(dir)
            })
            .await?;
            let mut record = Record {
                id,
                team_id,
                name,
                size_mib,
                created_ms,
                versions: Vec::new(),
                last_version: 0,
                image: None,
                fence: 0,
            };
            if let Some(storage) = &engine.storage {
                record.image = Some(
                    storage
                        .upload(&record.scope(IMAGE), vec![(IMAGE, files.join(IMAGE))], None)
                        .await?
                        .blob,
                );
            }
            let _motion = engine.moving.try_begin(&record.id);
            match engine.store.insert(std::slice::from_ref(&record), None).await {
                Err(error) if error.downcast_ref() == Some(&Refusal::Taken) => return Err(exists),
                inserted => inserted?,
            }
            files.keep();
            Ok(engine.index_workspace(record))
        })
        .await
    }

    pub async fn delete_workspace(self: &Arc<Self>, team_id: String, name: String) -> Result<()> {
        self.finish(|engine| async move {
            let held = engine.hold_free_workspace(&team_id, &name).await?;
            let (record, dir) = (held.record(), held.dir.clone());
            engine.store.remove(&record).await?;
            engine.unindex_workspace(held);
            engine.discard(format!("workspaces/{}", record.id), async {});
            Ok(blocking(move || disk::remove(&dir)).await?)
        })
        .await
    }
}
