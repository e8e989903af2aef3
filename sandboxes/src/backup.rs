//! Backing up a single host while it serves.
//!
//! The archive is made in parts, so that only one sandbox's copy takes room at a time. Each sandbox is copied
//! with its record of that moment. The database comes last, and is given exactly those records.

use std::collections::HashMap;
use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context, ensure};
use bytes::Bytes;
use simmer_common::{Error, Result, Tasks};
use simmer_runtime::{Scratch, blocking, disk, saved};
use simmer_snapshotter::storage::tar;
use simmer_store::{DATABASE_FILE, Store};
use tokio::sync::{Semaphore, mpsc};

use crate::launcher::Launcher;
use crate::record::{IMAGE, Record, Snapshot, WorkspaceRecord, version_file};
use crate::registry::Registry;
use crate::sandbox::Sandbox;
use crate::snapshots::Snapshots;
use crate::state::Stage;
use crate::workspace::Locked;
use crate::workspaces::Workspaces;

/// These are at the top of the data folder.
const SMALL_FILES: [&str; 4] = ["format", "admin.key", "secrets.key", "pools.json"];
/// Two empty blocks end a tar archive, and so must end only the last part.
const END: usize = 1024;

type Sink = mpsc::Sender<Result<Bytes>>;

pub struct Backups {
    pub(crate) data_dir: PathBuf,
    pub(crate) registry: Arc<Registry>,
    pub(crate) launcher: Arc<Launcher>,
    pub(crate) snapshots: Arc<Snapshots>,
    pub(crate) workspaces: Arc<Workspaces>,
    pub(crate) store: Store,
    pub(crate) turn: Arc<Semaphore>,
    pub(crate) tasks: Tasks,
}

/// The records whose files have been written. They also keep their templates' versions.
#[derive(Default)]
struct Written {
    sandboxes: Vec<Record>,
    workspaces: Vec<WorkspaceRecord>,
    /// This has the place in `workspaces` of each team's name.
    places: HashMap<(String, String), usize>,
    snapshots: Vec<Snapshot>,
}

/// Sends these paths within `folder` as an archive that has no end. Blocks.
fn send(folder: &Path, paths: &[PathBuf], sink: &Sink) -> anyhow::Result<()> {
    let mut command = tar(folder);
    command.args([
        "--create",
        "--sparse",
        "--blocking-factor=1",
        "--file=-",
        "--null",
        "--files-from=-",
    ]);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot run tar")?;
    let (mut names, mut output) = child.stdin.take().zip(child.stdout.take()).context("no pipe")?;
    let list: String = paths.iter().map(|path| format!("./{}\0", path.display())).collect();
    let copied = std::thread::scope(|scope| {
        scope.spawn(move || names.write_all(list.as_bytes()));
        let (mut held, mut output) = (Vec::new(), &mut output);
        let mut copy = || {
            while (&mut output).take(1 << 18).read_to_end(&mut held)? > 0 {
                let ready: Vec<_> = held.drain(..held.len().saturating_sub(END)).collect();
                sink.blocking_send(Ok(ready.into())).ok().context("the caller has hung up")?;
            }
            anyhow::Ok(())
        };
        copy().inspect_err(|_| drop(child.kill()))
    });
    let status = child.wait()?;
    copied?;
    // A status of 1 says that a file's times changed, as those of a layer do when a build uses it.
    ensure!(matches!(status.code(), Some(0 | 1)), "tar failed");
    Ok(())
}

fn send_whole(folder: &Path, sink: &Sink) -> anyhow::Result<()> {
    let names = fs::read_dir(folder)?.flatten().map(|entry| entry.file_name().into());
    send(folder, &names.collect::<Vec<_>>(), sink)
}

fn link_all<'a>(
    from: &Path,
    to: &Path,
    names: impl IntoIterator<Item = &'a str>,
) -> anyhow::Result<()> {
    fs::create_dir_all(to)?;
    let mut present = names.into_iter().filter(|name| from.join(name).exists());
    Ok(present.try_for_each(|name| fs::hard_link(from.join(name), to.join(name)))?)
}

impl Backups {
    /// Gives a tar archive in pieces. One that cannot be completed ends in an error.
    pub fn start(self: &Arc<Self>) -> Result<mpsc::Receiver<Result<Bytes>>> {
        if self.store.is_shared() {
            let why = "the records are in PostgreSQL: back up the database and the storage instead";
            return Err(Error::Conflict(why.into()));
        }
        let busy = |_| Error::Conflict("another backup is being made".into());
        let (this, turn) = (self.clone(), self.turn.clone().try_acquire_owned().map_err(busy)?);
        let (sink, pieces) = mpsc::channel(4);
        self.tasks.spawn(async move {
            let end = this.write(&sink).await.map(|()| vec![0; END].into());
            if let Err(error) = &end {
                tracing::error!(%error, "a backup failed");
            }
            drop(turn);
            let _ = sink.send(end).await;
        });
        Ok(pieces)
    }

    fn stage(&self) -> Result<Scratch> {
        if self.tasks.closing().is_cancelled() {
            return Err(Error::ShuttingDown);
        }
        let staged = self.launcher.backend.scratch();
        fs::create_dir(&*staged).context("cannot create a folder")?;
        Ok(staged)
    }

    async fn send_staged(&self, staged: Scratch, sink: &Sink) -> Result<()> {
        let sink = sink.clone();
        Ok(blocking(move || send_whole(&staged, &sink)).await?)
    }

    async fn write(&self, sink: &Sink) -> Result<()> {
        let mut written = Written::default();
        for sandbox in self.registry.all() {
            let staged = self.stage()?;
            match self.copy_sandbox(&sandbox, &staged, &mut written).await {
                Err(error) if error.is_gone() => continue,
                copied => copied?,
            }
            self.send_staged(staged, sink).await?;
        }
        for Snapshot { team_id, id, .. } in self.snapshots.index.filter(|_| true) {
            let Ok((snapshot, reading)) = self.snapshots.read(&team_id, &id).await else {
                continue;
            };
            let (staged, dir) = (self.stage()?, self.snapshots.dir.join(&id));
            if dir.exists() {
                let files = self.launcher.backend.saved_files(&dir).all();
                link_all(
                    &dir,
                    &staged.join("snapshots").join(id),
                    files.iter().map(|file| file.0),
                )?;
            }
            drop(reading);
            written.snapshots.push(snapshot);
            self.send_staged(staged, sink).await?;
        }
        // They come last, since a sandbox or a snapshot may mount a version that is newer than the backup's start.
        for workspace in self.registry.all_workspaces() {
            let staged = self.stage()?;
            match workspace.lock().await {
                Some(locked) if written.place_of(&locked).is_some() => {
                    written.add_versions(&locked, &staged)?
                }
                Some(locked) => {
                    let is_here = locked.image().exists();
                    let image = if is_here {
                        Some(self.workspaces.copy(&locked, None).await?)
                    } else {
                        None
                    };
                    written.add_workspace(&locked, image.as_deref(), &staged)?;
                }
                None => {}
            }
            self.send_staged(staged, sink).await?;
        }
        self.write_the_rest(&written, sink).await
    }

    /// Calls wait only while the disks are copied.
    async fn copy_sandbox(
        &self,
        sandbox: &Sandbox,
        staged: &Path,
        written: &mut Written,
    ) -> Result<()> {
        let _uploading = sandbox.uploading.lock().await;
        let workspace = match sandbox.workspace() {
            Some(workspace) => workspace.lock().await,
            None => None,
        };
        let (lifecycle, backend) = (sandbox.lock().await?, &self.launcher.backend);
        let (from, to) = (backend.dir(&sandbox.id), staged.join("sandboxes").join(&sandbox.id));
        let image = backend.saved_files(&to).workspace.1;
        if lifecycle.stage() != Stage::Archived {
            fs::create_dir_all(&to).context("cannot create a folder")?;
            match lifecycle.machine() {
                Some(machine) => machine.copy_disks(&to).await?,
                None => blocking(move || saved::copy_stopped(&from, &to)).await?,
            }
        }
        let mut record = sandbox.record();
        match workspace {
            // It or its name has changed hands since an earlier sandbox's copy, so this one keeps a copy of its own.
            Some(locked) if written.place_of(&locked).is_some() => record.workspace = None,
            Some(locked) => {
                written.add_workspace(&locked, Some(&*image).filter(|it| it.exists()), staged)?
            }
            None => {}
        }
        written.sandboxes.push(record);
        Ok(())
    }

    async fn write_the_rest(&self, written: &Written, sink: &Sink) -> Result<()> {
        let (staged, records, data_dir) = (self.stage()?, self.stage()?, self.data_dir.clone());
        let _layers = self.launcher.builder.keep_layers().await;
        let key = || fs::read(data_dir.join("secrets.key")).ok();
        let (key_before, copy) = (key(), self.store.copy_into(&records).await?);
        copy.keep_only(&written.sandboxes).await?;
        copy.keep_only(&written.workspaces).await?;
        copy.keep_only(&written.snapshots).await?;
        copy.close().await;
        let (catalog, is_key_alike, sink) =
            (self.snapshots.catalog.clone(), key() == key_before, sink.clone());
        let work = move || {
            ensure!(is_key_alike, "the key to the secrets was replaced meanwhile: try again");
            fs::rename(records.join(DATABASE_FILE), staged.join(DATABASE_FILE))?;
            link_all(&data_dir, &staged, SMALL_FILES)?;
            fs::create_dir(staged.join("builds"))?;
            for log in fs::read_dir(data_dir.join("builds"))?.flatten() {
                // An old build may just have been forgotten.
                let _ = disk::copy(&log.path(), &staged.join("builds").join(log.file_name()));
            }
            let held = catalog.hold_all(&staged)?;
            send(&data_dir, &held.paths, &sink)?;
            send_whole(&staged, &sink)
        };
        Ok(blocking(work).await?)
    }
}

impl Written {
    fn place_of(&self, workspace: &Locked) -> Option<usize> {
        let WorkspaceRecord { team_id, name, .. } = workspace.record();
        self.places.get(&(team_id, name)).copied()
    }

    /// Adds those that it has gained since its copy. A later workspace of the same name is left out.
    fn add_versions(&mut self, workspace: &Locked, staged: &Path) -> anyhow::Result<()> {
        let (now, place) = (workspace.record(), self.place_of(workspace));
        let Some(then) = place.map(|at| &mut self.workspaces[at]).filter(|it| it.id == now.id)
        else {
            return Ok(());
        };
        for version in now.versions.into_iter().filter(|it| it.number > then.last_version) {
            let to = staged.join("workspaces").join(&now.id);
            link_all(&workspace.dir, &to, [&*version_file(version.number)])?;
            then.versions.push(version);
        }
        then.last_version = now.last_version;
        Ok(())
    }

    fn add_workspace(
        &mut self,
        workspace: &Locked,
        image: Option<&Path>,
        staged: &Path,
    ) -> anyhow::Result<()> {
        let record = workspace.record();
        if let Some(image) = image {
            let (to, files) = (staged.join("workspaces").join(&record.id), record.files());
            link_all(
                &workspace.dir,
                &to,
                files.iter().map(String::as_str).filter(|name| *name != IMAGE),
            )?;
            fs::hard_link(image, to.join(IMAGE))?;
        }
        self.places.insert((record.team_id.clone(), record.name.clone()), self.workspaces.len());
        self.workspaces.push(record);
        Ok(())
    }
}
