//! A workspace is a named ext4 image that outlives the sandboxes it is mounted in.
//!
//! The host only ever copies an image. Whatever must look inside one runs in a sandbox.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use simmer_common::{Error, Result};
use simmer_runtime::saved::Damaged;
use simmer_runtime::{Scratch, blocking, disk};
use simmer_snapshotter::Blob;
use simmer_snapshotter::storage::Upload;
use simmer_store::Store;
use tokio::sync::OwnedMutexGuard;
use tokio::time::Instant;

use crate::backlog::Backlog;
use crate::clock::unix_ms;
use crate::objects::Objects;
use crate::record::{IMAGE, Version, WorkspaceRecord, version_file};
use crate::schedule::Schedule;

pub struct Workspace {
    pub(crate) dir: PathBuf,
    /// This is about the image. While it is attached, that is uploaded with its sandbox.
    pub(crate) backlog: Mutex<Backlog>,
    pub(crate) last_used: Mutex<Instant>,
    record: Mutex<WorkspaceRecord>,
    attached_to: Mutex<Option<String>>,
    /// This is taken before a sandbox's lifecycle, never after. It holds whether the workspace is gone.
    lock: Arc<tokio::sync::Mutex<bool>>,
    fetching: tokio::sync::Mutex<()>,
    store: Store,
    objects: Arc<Objects>,
    schedule: Arc<Schedule>,
}

pub struct WorkspaceView {
    pub record: WorkspaceRecord,
    pub attached_to: Option<String>,
}

/// Moves a file into a workspace's folder, which eviction may have removed.
fn commit_file(draft: &Path, dir: &Path, path: &Path) -> anyhow::Result<()> {
    std::fs::create_dir_all(dir)?;
    disk::sync(&dir.join(".."))?;
    disk::commit(draft, path)
}

impl Workspace {
    pub(crate) fn new(
        record: WorkspaceRecord,
        dir: PathBuf,
        store: Store,
        objects: Arc<Objects>,
        schedule: Arc<Schedule>,
    ) -> Self {
        let mut backlog = Backlog::default();
        if dir.exists() {
            backlog.mark();
        }
        let (attached_to, lock, fetching) = Default::default();
        let (backlog, last_used, record) = (backlog.into(), Instant::now().into(), record.into());
        Self {
            dir,
            backlog,
            last_used,
            record,
            attached_to,
            lock,
            fetching,
            store,
            objects,
            schedule,
        }
    }

    pub fn view(&self) -> WorkspaceView {
        WorkspaceView { record: self.record(), attached_to: self.attached_to() }
    }

    pub fn record(&self) -> WorkspaceRecord {
        self.record.lock().clone()
    }

    pub fn attached_to(&self) -> Option<String> {
        self.attached_to.lock().clone()
    }

    pub(crate) fn image(&self) -> PathBuf {
        self.dir.join(IMAGE)
    }

    pub(crate) fn attach(&self, sandbox_id: &str) {
        *self.attached_to.lock() = Some(sandbox_id.into());
    }

    pub(crate) fn detach(&self) {
        *self.last_used.lock() = Instant::now();
        self.backlog.lock().mark();
        *self.attached_to.lock() = None;
        self.review_schedule();
    }

    pub(crate) fn review_schedule(&self) {
        let record = self.record.lock();
        self.schedule
            .workspaces
            .set(&(record.team_id.clone(), record.name.clone()), Instant::now());
    }

    /// Whether it has files from before there was object storage.
    pub(crate) fn lacks_uploads(&self) -> bool {
        let (is_free, record) = (self.attached_to().is_none(), self.record.lock());
        (record.image.is_none() && is_free) || record.versions.iter().any(|it| it.stored.is_none())
    }

    /// Gives `None` once it has left this host.
    pub async fn lock(self: &Arc<Self>) -> Option<Locked> {
        self.locked_by(self.lock.clone().lock_owned().await)
    }

    pub(crate) fn try_lock(self: &Arc<Self>) -> Option<Locked> {
        self.locked_by(self.lock.clone().try_lock_owned().ok()?)
    }

    fn locked_by(self: &Arc<Self>, is_gone: OwnedMutexGuard<bool>) -> Option<Locked> {
        (!*is_gone).then(|| Locked { workspace: self.clone(), is_gone })
    }

    /// Makes sure that the image is on this host.
    pub(crate) async fn fetch_image(&self) -> Result<()> {
        self.fetch(self.image(), self.record().image).await
    }

    async fn fetch(&self, path: PathBuf, stored: Option<Blob>) -> Result<()> {
        let _fetching = self.fetching.lock().await;
        let Some(stored) = stored.filter(|_| !path.exists()) else { return Ok(()) };
        let (draft, dir) = (self.objects.download(&stored).await?, self.dir.clone());
        Ok(blocking(move || commit_file(&draft.join(IMAGE), &dir, &path)).await?)
    }
}

/// A workspace that nothing else can change or attach meanwhile.
pub struct Locked {
    pub(crate) workspace: Arc<Workspace>,
    is_gone: OwnedMutexGuard<bool>,
}

impl std::ops::Deref for Locked {
    type Target = Workspace;

    fn deref(&self) -> &Workspace {
        &self.workspace
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        if !*self.is_gone {
            self.review_schedule();
        }
    }
}

impl Locked {
    pub(crate) fn mark_gone(mut self) {
        *self.is_gone = true;
    }

    async fn save(&self, change: impl FnOnce(&mut WorkspaceRecord)) -> Result<()> {
        let mut record = self.record();
        change(&mut record);
        self.store.save(&record).await?;
        *self.record.lock() = record;
        Ok(())
    }

    fn version(&self, number: u32) -> Result<Version> {
        let found = self.record().versions.into_iter().find(|version| version.number == number);
        found.ok_or_else(|| Error::no_such("version", &number.to_string()))
    }

    /// Gives a private copy of a version.
    pub(crate) async fn copy_version(&self, number: u32) -> Result<Scratch> {
        let (version, file) = (self.version(number)?, self.dir.join(version_file(number)));
        self.fetch(file.clone(), version.stored).await?;
        let copy = self.objects.backend.scratch();
        let verify_and_copy = move || {
            anyhow::ensure!(
                disk::checksum(&file)? == version.checksum,
                Damaged(version_file(number))
            );
            disk::copy(&file, &copy).map(|()| copy)
        };
        Ok(blocking(verify_and_copy).await?)
    }

    pub(crate) async fn add_version(
        &self,
        copy: Scratch,
        label: Option<String>,
    ) -> Result<Version> {
        let number = self.record.lock().last_version + 1;
        let (stored, dir) = (self.upload_version(number, &copy).await?, self.dir.clone());
        let commit = move || {
            std::fs::create_dir_all(&dir)?;
            let (checksum, size_bytes) = (disk::checksum(&copy)?, disk::allocated_bytes(&copy));
            Ok((checksum, size_bytes, copy.commit(dir.join(version_file(number)))?))
        };
        let (checksum, size_bytes, file) = blocking(commit).await?;
        let version =
            Version { number, label, size_bytes, created_ms: unix_ms(), checksum, stored };
        let add = |record: &mut WorkspaceRecord| {
            record.last_version = number;
            record.versions.push(version.clone());
        };
        self.save(add).await?;
        file.keep();
        Ok(version)
    }

    pub(crate) async fn delete_version(&self, number: u32) -> Result<()> {
        self.version(number)?;
        self.save(|record| record.versions.retain(|it| it.number != number)).await?;
        self.objects.discard(self.record().scope(&version_file(number)), async {});
        let file = self.dir.join(version_file(number));
        Ok(blocking(move || disk::remove(&file)).await?)
    }

    /// Makes `image` the workspace's contents, in object storage too. It must not be attached.
    pub(crate) async fn replace_image(&self, image: Scratch) -> Result<()> {
        let upload = match self.objects.storage {
            Some(_) => Some(self.upload_image(image.to_path_buf()).await?),
            None => None,
        };
        self.backlog.lock().mark();
        let (dir, path) = (self.dir.clone(), self.image());
        blocking(move || commit_file(&image, &dir, &path)).await?;
        let Some(upload) = upload else { return Ok(()) };
        self.record_image(upload).await
    }

    async fn upload_version(&self, number: u32, file: &Path) -> Result<Option<Blob>> {
        self.objects
            .keep(&self.record().scope(&version_file(number)), vec![(IMAGE, file.into())])
            .await
    }

    pub(crate) async fn upload_image(&self, image: PathBuf) -> Result<Upload> {
        let (record, files) = (self.record(), vec![(IMAGE, image)]);
        Ok(self
            .objects
            .required()?
            .upload(&record.scope(IMAGE), files, record.image.as_ref())
            .await?)
    }

    pub(crate) async fn record_image(&self, upload: Upload) -> Result<()> {
        self.save(|record| record.image = Some(upload.blob.clone())).await?;
        Ok(self.objects.required()?.drop_superseded(upload).await?)
    }

    /// Sends the versions from before there was storage, and the image unless it is attached.
    pub(crate) async fn upload(&self) -> Result<()> {
        for (index, version) in self.record().versions.into_iter().enumerate() {
            if version.stored.is_none() {
                let file = self.dir.join(version_file(version.number));
                let stored = self.upload_version(version.number, &file).await?;
                self.save(|record| record.versions[index].stored = stored).await?;
            }
        }
        if self.attached_to().is_none() {
            if self.image().exists() {
                self.record_image(self.upload_image(self.image()).await?).await?;
            }
            self.backlog.lock().since = None;
        }
        Ok(())
    }

    /// The folder goes in one step, so that a crash cannot leave a part of it.
    pub(crate) async fn remove_files(&self) -> Result<()> {
        let (dir, doomed) = (self.dir.clone(), self.objects.backend.scratch());
        Ok(blocking(move || if dir.exists() { disk::commit(&dir, &doomed) } else { Ok(()) })
            .await?)
    }
}
