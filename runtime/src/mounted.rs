//! A sandbox whose disks the host's kernel mounts, and so can flush, probe and copy.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use rustix::fs::CWD;
use rustix::io::Errno;
use rustix::mount::{self, FsPickFlags, MoveMountFlags};
use rustix::thread::ThreadNameSpaceType;
use simmer_protocol::launch::{Job, Placement, Sandbox};
use simmer_sys::mount::{map_ids, probe, set_frozen};
use simmer_sys::upper;

use crate::agent::{Agent, Endpoint, hostname};
use crate::disk::LostWrite;
use crate::host::SOCKET;
use crate::loop_disk::open_mounted;
use crate::saved::{self, DISK, NamedFile};
use crate::{Host, Image, Process, Sandboxes, Volume, blocking, helper};

/// What the helper needs to know of the sandbox `id`.
pub fn describe(
    host: &Arc<Host>,
    id: &str,
    image: &Image,
    id_base: u32,
    cgroup: Placement,
) -> Sandbox {
    Sandbox {
        dir: host.dir(id),
        disk: DISK.into(),
        socket: SOCKET.into(),
        layers: image.layers.clone(),
        hostname: hostname(id),
        id_base,
        vcpu: image.resources.vcpu,
        memory_mib: image.resources.memory_mib,
        cgroup,
    }
}

pub struct Mounted {
    pub process: Process,
    pub agent: Arc<Agent>,
}

impl Mounted {
    pub fn new(process: Process) -> Self {
        Self { agent: Agent::new(Endpoint::Unix(process.dir.join(SOCKET))), process }
    }

    /// Takes over one that an earlier gateway left running.
    pub fn adopt(host: &Arc<Host>, id: &str) -> Option<Self> {
        let process = Process::adopt(host, id)?;
        crate::machine_file::thaw_disks(&process.dir);
        process.limit_loop_disks();
        // The last gateway may have ended while it made this one wait for its disk.
        if let Some(cgroup) = process.group.cgroup() {
            cgroup.set_slowed(false);
        }
        Some(Self::new(process))
    }

    /// Mounts a volume on the folder `target`, as the sandbox's first process on the host sees that.
    pub async fn mount(&self, volume: &Volume, target: String) -> Result<()> {
        let (host, pid) = (self.process.host.clone(), self.process.file.lock().pid);
        if volume.slot.is_none() {
            let job =
                Job::Attach { pid, image: self.process.link_workspace(&volume.image)?, target };
            let outcome = blocking(move || helper::run(&host.agent, &job, &[])).await?;
            self.process.file.lock().workspace = outcome.device;
            return outcome.failure.map_or(Ok(()), Err);
        }
        let (users, image) = (File::open(format!("/proc/{pid}/ns/user"))?, volume.image.clone());
        let mounted = blocking(move || host.shared_images.open(&image)).await?;
        map_ids(mounted.as_fd(), users.as_fd())?;
        let place = move || {
            let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
            mount::move_mount(mounted, "", CWD, &target, flags).context("cannot attach the volume")
        };
        self.process.in_namespace(ThreadNameSpaceType::MOUNT, place).await
    }

    /// Takes note of a volume that was mounted after the start.
    pub async fn note(&self, volume: &Volume) -> Result<()> {
        if volume.slot.is_some() {
            return Ok(());
        }
        self.process.limit_loop_disks();
        self.process.write_machine_file().await
    }

    fn open_disk(&self) -> impl FnOnce() -> Result<OwnedFd> + Send + use<> {
        let (image, device) = (self.process.dir.join(DISK), self.process.file.lock().disk.clone());
        move || open_mounted(&image, &device.context("the disk has no device")?)
    }

    pub async fn review_files(&self, dropped: Vec<String>) -> Result<Vec<String>> {
        let open = self.open_disk();
        blocking(move || Ok(upper::review(open()?.as_fd(), &dropped)?)).await
    }

    fn disks(&self) -> Vec<(PathBuf, PathBuf)> {
        self.process.file.lock().clone().loop_disks(&self.process.dir)
    }

    async fn with_each_disk(&self, work: fn(OwnedFd) -> Result<()>) -> Result<()> {
        let disks = self.disks();
        let each = move |(image, device): &(PathBuf, PathBuf)| work(open_mounted(image, device)?);
        self.on_disks(move || disks.iter().try_for_each(each)).await
    }

    /// Any failure here may be that of a disk, so the sandbox's next transition checks them.
    async fn on_disks(&self, work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        blocking(work).await.inspect_err(|error| match error.is::<LostWrite>() {
            true => self.agent.note_lost_write(),
            false => self.agent.doubt_disk(),
        })
    }

    /// Copies the named images with every file system at rest.
    pub async fn copy(&self, targets: Vec<NamedFile>) -> Result<()> {
        let (dir, disks) = (self.process.dir.clone(), self.disks());
        let copy = self.on_disks(move || {
            let roots = disks.iter().map(|(image, device)| open_mounted(image, device));
            let roots = roots.collect::<Result<Vec<_>>>()?;
            let copied = (|| {
                for root in &roots {
                    // A freeze does not report data that was lost.
                    flush(root)?;
                    set_frozen(root.as_fd(), true).map_err(explain)?;
                }
                saved::copy_to(&dir, &targets)
            })();
            for root in roots {
                let _ = set_frozen(root.as_fd(), false);
            }
            copied
        });
        self.process.with_frozen(true, copy).await
    }

    pub async fn make_durable(&self) -> Result<()> {
        let (dir, open) = (self.process.dir.clone(), self.open_disk());
        blocking(move || {
            let settings = mount::fspick(open()?, ".", FsPickFlags::FSPICK_CLOEXEC)?;
            mount::fsconfig_set_flag(&settings, "barrier")?;
            mount::fsconfig_reconfigure(&settings).context("cannot turn on write barriers")?;
            saved::sync_disks(&dir)
        })
        .await
    }

    pub async fn flush(&self) -> Result<()> {
        self.with_each_disk(|root| flush(&root)).await
    }

    pub async fn has_failed_disk(&self) -> bool {
        let _ = self.with_each_disk(|root| probe(root.as_fd()).context(LostWrite)).await;
        self.agent.has_lost_write()
    }
}

/// Keeps all such sandboxes from filling the host's disk, or taking its bandwidth and its cores.
pub async fn tend(host: &Arc<Host>) {
    let Some(cgroups) = host.cgroups() else { return };
    tokio::join!(
        host.space.watch(),
        crate::bulk_writes::watch(host),
        crate::spare_core::watch(cgroups)
    );
}

fn flush(root: &OwnedFd) -> Result<()> {
    rustix::fs::syncfs(root).map_err(|error| explain(error.into()))
}

fn explain(error: io::Error) -> anyhow::Error {
    match Errno::from_io_error(&error) {
        Some(Errno::IO | Errno::ROFS | Errno::NOSPC) => anyhow!(error).context(LostWrite),
        _ => anyhow!(error).context("cannot flush"),
    }
}
