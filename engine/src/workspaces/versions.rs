//! A workspace's versions: checksummed copies of its image.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use simmer_protocol::unix_ms;
use simmer_runtime::saved::Damaged;
use simmer_runtime::{Scratch, blocking, disk};

use simmer_snapshotter::Blob;

use super::{Held, IMAGE, Record};
use crate::quotas::Amount;
use crate::{Engine, Error, Owner, Result};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Version {
    pub number: u32,
    pub label: Option<String>,
    pub size_bytes: u64,
    pub created_ms: u64,
    checksum: String,
    #[serde(default)]
    pub(crate) stored: Option<Blob>,
}

fn file_name(version: u32) -> String {
    format!("version-{version}")
}

impl Record {
    /// All that belongs in the workspace's folder.
    pub(crate) fn files(&self) -> Vec<String> {
        let versions = self.versions.iter().map(|version| file_name(version.number));
        versions.chain([IMAGE.into()]).collect()
    }
}

impl Held {
    pub(crate) fn version_file(&self, number: u32) -> PathBuf {
        self.dir.join(file_name(number))
    }

    fn version(&self, number: u32) -> Result<Version> {
        let found =
            self.record.lock().versions.iter().find(|version| version.number == number).cloned();
        found.ok_or_else(|| Error::no_such("version", &number.to_string()))
    }
}

impl Engine {
    /// Makes `image` the workspace's contents, in object storage too. It must not be attached.
    pub(super) async fn replace_image(&self, workspace: Held, image: Scratch) -> Result<()> {
        let upload = match self.storage {
            Some(_) => Some(self.upload_image(&workspace, image.to_path_buf()).await?),
            None => None,
        };
        workspace.unsent.lock().mark();
        let (dir, path) = (workspace.dir.clone(), workspace.image());
        blocking(move || super::commit_file(&image, &dir, &path)).await?;
        let Some(upload) = upload else { return Ok(()) };
        self.record_image(&workspace, upload).await
    }

    /// A private copy of a version, or of the workspace as it is now, attached or not.
    pub(super) async fn copy_of(&self, workspace: &Held, version: Option<u32>) -> Result<Scratch> {
        let copy = self.backend.scratch();
        if let Some(number) = version {
            let (version, file) = (workspace.version(number)?, workspace.version_file(number));
            self.fetch_workspace_file(workspace, file.clone(), version.stored).await?;
            let verify_and_copy = move || {
                anyhow::ensure!(
                    disk::checksum(&file)? == version.checksum,
                    Damaged(file_name(number))
                );
                disk::copy(&file, &copy).map(|()| copy)
            };
            return Ok(blocking(verify_and_copy).await?);
        }
        let writer = workspace.writer.lock().clone();
        let mut _turn = None;
        if let Some(sandbox) = &writer {
            _turn = Some(sandbox.turn.lock().await);
            let machine = sandbox.state.lock().phase.machine();
            if let Some(machine) = machine.filter(|machine| !machine.has_ended()) {
                machine.copy_workspace(&copy).await?;
                return Ok(copy);
            }
        }
        self.fetch_image(workspace).await?;
        let image = workspace.image();
        Ok(blocking(move || disk::copy(&image, &copy).map(|()| copy)).await?)
    }

    /// `None` if there is no object storage.
    pub(crate) async fn upload_version(
        &self,
        record: &Record,
        number: u32,
        file: &Path,
    ) -> Result<Option<Blob>> {
        let Some(storage) = &self.storage else { return Ok(None) };
        let scope = record.scope(&file_name(number));
        Ok(Some(storage.upload(&scope, vec![(IMAGE, file.into())], None).await?.blob))
    }

    pub(crate) async fn save_workspace(
        &self,
        workspace: &Held,
        change: impl FnOnce(&mut Record),
    ) -> Result<()> {
        let mut record = workspace.view().record;
        change(&mut record);
        self.store.save(&record).await?;
        *workspace.record.lock() = record;
        Ok(())
    }

    pub async fn add_version(
        self: &Arc<Self>,
        owner: Owner,
        name: String,
        label: Option<String>,
    ) -> Result<Version> {
        self.finish(|engine| async move {
            let held = engine.hold_workspace(&owner.team_id, &name).await?;
            let copy = engine.copy_of(&held, None).await?;
            let _reserved =
                engine.reserve(&owner, Amount::of_file(disk::allocated_bytes(&copy))).await?;
            let number = held.record.lock().last_version + 1;
            let file = held.version_file(number);
            let (stored, dir) =
                (engine.upload_version(&held.record(), number, &copy).await?, held.dir.clone());
            let (version, file) = blocking(move || {
                std::fs::create_dir_all(dir)?;
                let (checksum, size_bytes) = (disk::checksum(&copy)?, disk::allocated_bytes(&copy));
                Ok((
                    Version { number, label, size_bytes, created_ms: unix_ms(), checksum, stored },
                    copy.commit(file)?,
                ))
            })
            .await?;
            let add = |record: &mut Record| {
                record.last_version = number;
                record.versions.push(version.clone());
            };
            engine.save_workspace(&held, add).await?;
            file.keep();
            Ok(version)
        })
        .await
    }

    pub async fn delete_version(
        self: &Arc<Self>,
        team_id: String,
        name: String,
        number: u32,
    ) -> Result<()> {
        self.finish(|engine| async move {
            let held = engine.hold_workspace(&team_id, &name).await?;
            held.version(number)?;
            engine
                .save_workspace(&held, |record| record.versions.retain(|v| v.number != number))
                .await?;
            engine.discard(held.record().scope(&file_name(number)), async {});
            Ok(blocking(move || disk::remove(&held.version_file(number))).await?)
        })
        .await
    }

    pub async fn restore_version(
        self: &Arc<Self>,
        team_id: String,
        name: String,
        number: u32,
    ) -> Result<()> {
        self.finish(|engine| async move {
            let held = engine.hold_free_workspace(&team_id, &name).await?;
            let copy = engine.copy_of(&held, Some(number)).await?;
            engine.replace_image(held, copy).await
        })
        .await
    }
}
