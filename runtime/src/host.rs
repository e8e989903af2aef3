//! What one data folder's sandboxes hold on the host, and giving it back.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::io::ErrorKind;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use parking_lot::Mutex;
use simmer_protocol::launch::{DISK_FOLDERS, Placement};

use crate::cgroup::Cgroup;
use crate::group::Group;
use crate::ids::Ids;
use crate::machine::and_stopped;
use crate::rootless::tree::{self, Tree};
use crate::rootless::{self, NeedsRoot};
use crate::shared_images::SharedImages;
use crate::space::Space;
use crate::{Resources, Sandboxes, Scratch, blocking, disk, machine_file, repair, saved};

pub const SOCKET: &str = "agent.sock";
pub const JAIL: &str = "jail";
/// Starts the id of a launcher or a zygote, which holds a folder and a cgroup as a sandbox does.
pub const RESIDENT_PREFIX: &str = "resident-";

/// The few blocks of an empty disk that are not zero.
type Blank = Arc<Vec<(u64, Vec<u8>)>>;

pub struct Host {
    /// Where the agent is installed, to be run as a helper.
    pub(crate) agent: PathBuf,
    pub(crate) agent_binary: &'static [u8],
    pub(crate) space: Arc<Space>,
    pub(crate) shared_images: SharedImages,
    sandboxes: PathBuf,
    residents: PathBuf,
    scratch: PathBuf,
    privileges: Privileges,
    blanks: Mutex<HashMap<u32, Blank>>,
}

enum Privileges {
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
    pub fn open(
        data_dir: &Path,
        cgroup_parent: Option<&Path>,
        agent_binary: &'static [u8],
    ) -> Result<Arc<Self>> {
        rootless::check_data_dir(data_dir)?;
        let [sandboxes, residents, scratch] =
            ["sandboxes", "residents", "scratch"].map(|name| data_dir.join(name));
        disk::remove(&scratch)?;
        for folder in [&sandboxes, &residents, &scratch] {
            fs::create_dir_all(folder).with_context(|| format!("cannot create {folder:?}"))?;
        }
        let agent = data_dir.join("simmer-agent");
        if !fs::read(&agent).is_ok_and(|installed| installed == agent_binary) {
            disk::write_atomically(&agent, agent_binary)?;
        }
        fs::set_permissions(&agent, fs::Permissions::from_mode(0o700))?;
        let (agent, privileges) = if rootless::is_entered() {
            let mount = rootless::read_only(&agent)?;
            (
                format!("/proc/self/fd/{}", mount.as_raw_fd()).into(),
                Privileges::Rootless { _agent: mount },
            )
        } else {
            let (cgroups, ids) = (Cgroup::open_root(data_dir, cgroup_parent)?, Ids::open()?);
            (agent, Privileges::Root { cgroups, ids })
        };
        let (space, blanks) = (Space::new(data_dir)?, Mutex::default());
        Ok(Arc::new(Self {
            agent,
            agent_binary,
            space,
            shared_images: SharedImages::default(),
            sandboxes,
            residents,
            scratch,
            privileges,
            blanks,
        }))
    }

    /// The parent of every sandbox's cgroup. `None` without root.
    pub(crate) fn cgroups(&self) -> Option<&Cgroup> {
        match &self.privileges {
            Privileges::Root { cgroups, .. } => Some(cgroups),
            Privileges::Rootless { .. } => None,
        }
    }

    pub(crate) fn group(self: &Arc<Self>, id: &str) -> Group {
        match self.cgroups() {
            Some(cgroups) => Group::Cgroup(cgroups.child(id)),
            None => Group::Tree(Tree { dir: self.dir(id) }),
        }
    }

    /// The first id of each of `count` ranges, which are `id`'s until it is cleared.
    pub(crate) fn lease_ids(self: &Arc<Self>, id: &str, count: usize) -> Result<Vec<u32>> {
        let Privileges::Root { ids, .. } = &self.privileges else {
            bail!(NeedsRoot("this backend"))
        };
        (0..count).map(|index| ids.reserve(&self.dir(id), index)).collect()
    }

    pub(crate) fn create_cgroup(
        &self,
        id: &str,
        limits: &Resources,
        background: bool,
    ) -> Result<Placement> {
        self.cgroups().ok_or(NeedsRoot("this backend"))?.child(id).create(limits, background)
    }

    /// Leases user ids, and makes the cgroup.
    pub(crate) fn reserve(
        self: &Arc<Self>,
        id: &str,
        limits: &Resources,
        background: bool,
    ) -> Result<(u32, Placement)> {
        Ok((self.lease_ids(id, 1)?[0], self.create_cgroup(id, limits, background)?))
    }

    pub(crate) fn create_folder(self: &Arc<Self>, id: &str) -> Result<()> {
        ensure!(!disk::Room::of(&self.sandboxes)?.is_critical(), disk::Full);
        fs::create_dir(self.dir(id)).context("cannot create the sandbox's folder")
    }

    /// Makes a sandbox's folder, with an empty disk.
    pub(crate) fn create(self: &Arc<Self>, id: &str, disk_mib: u32) -> Result<()> {
        let blank = self.blank(disk_mib)?;
        self.create_folder(id)?;
        let file = disk::create(&self.dir(id).join(saved::DISK))?;
        file.set_len(u64::from(disk_mib) << 20)?;
        let written = blank.iter().try_for_each(|(offset, data)| file.write_all_at(data, *offset));
        written.context("cannot write the sandbox's disk")
    }

    pub(crate) fn blank(self: &Arc<Self>, disk_mib: u32) -> Result<Blank> {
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

    /// Runs a start of the new sandbox `id`, and leaves nothing of it if that fails.
    pub(crate) async fn start_new<T>(
        self: &Arc<Self>,
        id: &str,
        start: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        match start.await {
            Ok(started) => Ok(started),
            Err(cause) => Err(and_stopped(cause, self.destroy(id).await)),
        }
    }
}

/// Gives a backend its side of [`Sandboxes`].
pub trait OnHost: Send + Sync {
    fn host(&self) -> &Arc<Host>;
}

impl OnHost for Arc<Host> {
    fn host(&self) -> &Arc<Host> {
        self
    }
}

#[async_trait]
impl<T: OnHost> Sandboxes for T {
    fn dir(&self, id: &str) -> PathBuf {
        let host = self.host();
        (if id.starts_with(RESIDENT_PREFIX) { &host.residents } else { &host.sandboxes }).join(id)
    }

    fn scratch(&self) -> Scratch {
        Scratch::within(&self.host().scratch)
    }

    fn list(&self) -> Result<BTreeSet<String>> {
        let host = self.host();
        let folders = fs::read_dir(&host.sandboxes)?.chain(fs::read_dir(&host.residents)?);
        let folders = folders.flatten().filter_map(|entry| entry.file_name().into_string().ok());
        Ok(folders.chain(host.cgroups().into_iter().flat_map(Cgroup::children)).collect())
    }

    fn memory_used(&self) -> u64 {
        let host = self.host();
        match host.cgroups() {
            Some(cgroups) => cgroups.memory_used().unwrap_or(0),
            None => tree::all_in(&host.sandboxes).filter_map(|it| Some(it.memory()?.0)).sum(),
        }
    }

    fn limit_memory(&self, bytes: u64) -> Result<()> {
        self.host().cgroups().map_or(Ok(()), |cgroups| cgroups.limit_memory(bytes))
    }

    async fn grow_disk(&self, id: &str, size_mib: u32) -> Result<()> {
        let (image, draft) = (self.dir(id).join(saved::DISK), self.scratch());
        if self.host().cgroups().is_none() {
            return Ok(());
        }
        blocking(move || repair::grow(&image, size_mib, &draft)).await
    }

    async fn clear(&self, id: &str) -> Result<()> {
        let (host, id) = (self.host().clone(), id.to_owned());
        blocking(move || clear(&host, &id)).await
    }

    async fn destroy(&self, id: &str) -> Result<()> {
        let (host, id) = (self.host().clone(), id.to_owned());
        blocking(move || clear(&host, &id).and_then(|()| disk::remove(&host.dir(&id)))).await
    }

    fn close(&self) {
        if let Some(cgroups) = self.host().cgroups() {
            cgroups.remove_if_empty();
        }
    }
}

fn clear(host: &Arc<Host>, id: &str) -> Result<()> {
    let (dir, group) = (host.dir(id), host.group(id));
    let mut patience = 0..15_000;
    while let Err(error) = group.remove() {
        if error.kind() != ErrorKind::ResourceBusy || patience.next().is_none() {
            return Err(error).context("cannot end the sandbox's processes");
        }
        machine_file::thaw_disks(&dir);
        let _ = group.set_background(false);
        group.kill();
        std::thread::sleep(Duration::from_millis(2));
    }
    if let Privileges::Root { ids, .. } = &host.privileges {
        ids.release(&dir);
    }
    [machine_file::MACHINE_FILE, SOCKET, JAIL]
        .iter()
        .try_for_each(|name| disk::remove(&dir.join(name)))
}
