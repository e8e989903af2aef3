//! This host's one copy of each version of a workspace that its sandboxes mount.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use simmer_common::{Error, KeyedLocks, Result};
use simmer_runtime::saved::Damaged;
use simmer_runtime::{Volume, blocking, disk, repair};
use simmer_store::Store;

use crate::objects::Objects;
use crate::record::{IMAGE, VersionMount, WorkspaceRecord, version_file};

const TIDY_EVERY: Duration = Duration::from_secs(3600);
/// A sandbox that still has it keeps it open.
const UNUSED_FOR: Duration = Duration::from_secs(24 * 3600);

pub struct VersionCache {
    dir: PathBuf,
    workspaces_dir: PathBuf,
    filling: KeyedLocks,
    store: Store,
    objects: Arc<Objects>,
}

fn idle_time(file: &Path) -> Option<Duration> {
    Some(file.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default())
}

impl VersionCache {
    pub fn new(data_dir: &Path, store: Store, objects: Arc<Objects>) -> Self {
        let (dir, workspaces_dir) = (data_dir.join("mounts"), data_dir.join("workspaces"));
        Self { dir, workspaces_dir, filling: KeyedLocks::default(), store, objects }
    }

    fn path(&self, workspace_id: &str, number: u32) -> PathBuf {
        self.dir.join(format!("{workspace_id}-{number}"))
    }

    pub async fn volume(&self, slot: usize, mount: &VersionMount) -> Result<Volume> {
        let image = self.path(&mount.workspace_id, mount.version);
        let _filling = self.filling.lock(&image.to_string_lossy()).await;
        match idle_time(&image) {
            None => self.fill(mount, image.clone()).await?,
            // The file's time says when it was last used.
            Some(idle) if idle > TIDY_EVERY => {
                _ = File::open(&image).map(|it| it.set_modified(SystemTime::now()))
            }
            Some(_) => {}
        }
        Ok(Volume { image, path: mount.path.clone(), slot: Some(slot) })
    }

    async fn fill(&self, mount: &VersionMount, image: PathBuf) -> Result<()> {
        let (id, number) = (&mount.workspace_id, mount.version);
        let versions =
            self.store.get::<WorkspaceRecord>(id).await?.into_iter().flat_map(|it| it.versions);
        let missing = || Error::no_such("version", &format!("{} {number}", mount.workspace));
        let version = versions.into_iter().find(|it| it.number == number).ok_or_else(missing)?;
        let (mut source, mut _downloaded) =
            (self.workspaces_dir.join(id).join(version_file(number)), None);
        if let Some(stored) = version.stored.filter(|_| !source.exists()) {
            source = _downloaded.insert(self.objects.download(&stored).await?).join(IMAGE);
        }
        let (draft, dir) = (self.objects.backend.scratch(), self.dir.clone());
        let fill = move || {
            anyhow::ensure!(
                disk::checksum(&source)? == version.checksum,
                Damaged(version_file(number))
            );
            repair::settle(&source, &draft)?;
            // Every VMM reads it.
            fs::set_permissions(&*draft, fs::Permissions::from_mode(0o444))?;
            File::open(&*draft)?.set_modified(SystemTime::now())?;
            fs::create_dir_all(dir)?;
            disk::commit(&draft, &image)
        };
        Ok(blocking(fill).await?)
    }

    pub async fn forget(&self, workspace_id: &str, number: u32) -> Result<()> {
        let image = self.path(workspace_id, number);
        Ok(blocking(move || disk::remove(&image)).await?)
    }

    pub async fn keep_tidy(self: Arc<Self>) {
        loop {
            tokio::time::sleep(TIDY_EVERY).await;
            let files = fs::read_dir(&self.dir).into_iter().flatten().flatten().map(|it| it.path());
            for file in files.filter(|file| idle_time(file) > Some(UNUSED_FOR)).collect::<Vec<_>>()
            {
                let _filling = self.filling.lock(&file.to_string_lossy()).await;
                // The next round tries again.
                let _ = blocking(move || disk::remove(&file)).await;
            }
        }
    }
}
