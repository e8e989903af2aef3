//! What one data folder's sandboxes hold on the host, and giving it back.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::io::ErrorKind;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use simmer_protocol::launch::{DISK_FOLDERS, Placement};

use crate::cgroup::Cgroup;
use crate::group::Group;
use crate::ids::Ids;
use crate::rootless::tree::{self, Tree};
use crate::rootless::{self, NeedsRoot};
use crate::{Resources, Start, blocking, disk, helper, namespace, process, saved};

pub const SOCKET: &str = "agent.sock";
pub const JAIL: &str = "jail";

/// The few blocks of an empty disk that are not zero.
type Blank = Arc<Vec<(u64, Vec<u8>)>>;

pub struct Host {
    pub(crate) agent: PathBuf,
    sandboxes: PathBuf,
    scratch: PathBuf,
    powers: Powers,
    blanks: Mutex<HashMap<u32, Blank>>,
}

enum Powers {
    Root {
        cgroups: Cgroup,
        ids: Ids,
    },
    /// A sandbox's root is then the owner of the agent's binary, and finds it in `/proc`. So that
    /// is run from a read-only mount.
    Rootless {
        _agent: OwnedFd,
    },
}

impl Host {
    /// `data_dir` is absolute, and locked by the caller.
    pub fn open(data_dir: &Path, cgroup_parent: Option<&Path>) -> Result<Arc<Self>> {
        rootless::check_data_dir(data_dir)?;
        let (sandboxes, scratch) = (data_dir.join("sandboxes"), data_dir.join("scratch"));
        disk::remove(&scratch)?;
        for folder in [&sandboxes, &scratch] {
            fs::create_dir_all(folder).with_context(|| format!("cannot create {folder:?}"))?;
        }
        let agent = data_dir.join("simmer-agent");
        if !fs::read(&agent).is_ok_and(|installed| installed == helper::AGENT) {
            disk::write_atomically(&agent, helper::AGENT)?;
        }
        fs::set_permissions(&agent, fs::Permissions::from_mode(0o700))?;
        let (agent, powers) = if rootless::is_entered() {
            let mount = rootless::read_only(&agent)?;
            (
                format!("/proc/self/fd/{}", mount.as_raw_fd()).into(),
                Powers::Rootless { _agent: mount },
            )
        } else {
            let (cgroups, ids) = (Cgroup::open_root(data_dir, cgroup_parent)?, Ids::open()?);
            (agent, Powers::Root { cgroups, ids })
        };
        Ok(Arc::new(Self { agent, sandboxes, scratch, powers, blanks: Mutex::default() }))
    }

    pub fn dir(&self, id: &str) -> PathBuf {
        self.sandboxes.join(id)
    }

    /// An unused path on the data folder's file system.
    pub fn scratch(&self) -> Scratch {
        Scratch(self.scratch.join(uuid::Uuid::new_v4().to_string()))
    }

    /// The parent of every sandbox's cgroup. `None` without root.
    pub(crate) fn cgroups(&self) -> Option<&Cgroup> {
        match &self.powers {
            Powers::Root { cgroups, .. } => Some(cgroups),
            Powers::Rootless { .. } => None,
        }
    }

    pub(crate) fn group(&self, id: &str) -> Group {
        match self.cgroups() {
            Some(cgroups) => Group::Cgroup(cgroups.child(id)),
            None => Group::Tree(Tree { dir: self.dir(id) }),
        }
    }

    /// Leases user ids, and makes the cgroup.
    pub(crate) fn reserve(
        &self,
        id: &str,
        limits: &Resources,
        how: Start,
    ) -> Result<(u32, Placement)> {
        let Powers::Root { cgroups, ids } = &self.powers else {
            return Err(NeedsRoot("this backend").into());
        };
        let id_base = ids.lease(&self.dir(id))?;
        Ok((id_base, cgroups.child(id).create(limits, how == Start::Refill)?))
    }

    /// Makes a sandbox's folder, with an empty disk.
    pub(crate) fn create(&self, id: &str, disk_mib: u32) -> Result<()> {
        let blank = self.blank(disk_mib)?;
        fs::create_dir(self.dir(id)).context("cannot create the sandbox's folder")?;
        let file = disk::create(&self.dir(id).join(saved::DISK))?;
        file.set_len(u64::from(disk_mib) << 20)?;
        let written = blank.iter().try_for_each(|(offset, data)| file.write_all_at(data, *offset));
        written.context("cannot write the sandbox's disk")
    }

    pub(crate) fn blank(&self, disk_mib: u32) -> Result<Blank> {
        let mut blanks = self.blanks.lock();
        if let Some(blank) = blanks.get(&disk_mib) {
            return Ok(blank.clone());
        }
        let (contents, image) = (self.scratch(), self.scratch());
        for folder in DISK_FOLDERS.map(|name| contents.join(name)) {
            fs::create_dir_all(&folder)?;
            fs::set_permissions(folder, fs::Permissions::from_mode(0o755))?;
        }
        disk::format_journaled(&image, disk_mib, Some(&contents))?;
        let mut blocks = Vec::new();
        disk::scan(&fs::File::open(&*image)?, |offset, data| {
            blocks.push((offset, data.to_vec()));
            Ok(())
        })?;
        Ok(blanks.entry(disk_mib).or_insert(Arc::new(blocks)).clone())
    }

    /// The bytes that all sandboxes hold and the kernel cannot simply drop.
    pub fn memory_used(&self) -> u64 {
        match self.cgroups() {
            Some(cgroups) => cgroups.memory_used().unwrap_or(0),
            None => tree::all_in(&self.sandboxes).filter_map(|it| Some(it.memory()?.0)).sum(),
        }
    }

    /// Every id that has a folder or a cgroup.
    pub fn list(&self) -> Result<BTreeSet<String>> {
        let folders = fs::read_dir(&self.sandboxes)?.flatten();
        let folders = folders.filter_map(|entry| entry.file_name().into_string().ok());
        Ok(folders.chain(self.cgroups().into_iter().flat_map(Cgroup::children)).collect())
    }

    /// Ends whatever of a sandbox runs, and gives back all but its files.
    pub async fn clear(self: &Arc<Self>, id: &str) -> Result<()> {
        let (host, id) = (self.clone(), id.to_owned());
        blocking(move || {
            let (dir, group) = (host.dir(&id), host.group(&id));
            let mut patience = 0..15_000;
            while let Err(error) = group.remove() {
                if error.kind() != ErrorKind::ResourceBusy || patience.next().is_none() {
                    return Err(error).context("cannot end the sandbox's processes");
                }
                namespace::thaw_disks(&dir);
                let _ = group.set_background(false);
                group.kill();
                std::thread::sleep(Duration::from_millis(2));
            }
            if let Powers::Root { ids, .. } = &host.powers {
                ids.release(&dir);
            }
            [process::NOTE, SOCKET, JAIL].iter().try_for_each(|name| disk::remove(&dir.join(name)))
        })
        .await
    }

    /// Removes the files of a sandbox that has been stopped or cleared.
    pub async fn remove(&self, id: &str) -> Result<()> {
        let dir = self.dir(id);
        blocking(move || disk::remove(&dir)).await
    }

    pub async fn destroy(self: &Arc<Self>, id: &str) -> Result<()> {
        self.clear(id).await?;
        self.remove(id).await
    }

    /// Removes the gateway's own cgroups, unless a sandbox lives on in them.
    pub fn close(&self) {
        self.cgroups().inspect(|cgroups| cgroups.remove_if_empty());
    }
}

/// A path whose file or folder goes when this does, or at the next start.
pub struct Scratch(PathBuf);

impl Scratch {
    /// Moves it to `path`, durably. It still goes when dropped, unless it is kept.
    pub fn commit(mut self, path: PathBuf) -> Result<Self> {
        disk::commit(&self.0, &path)?;
        self.0 = path;
        Ok(self)
    }

    pub fn keep(mut self) {
        self.0.clear();
    }
}

impl std::ops::Deref for Scratch {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = disk::remove(&self.0);
    }
}
