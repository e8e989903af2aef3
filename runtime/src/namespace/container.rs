//! A namespace sandbox that can last: it has a disk, a cgroup and a range of ids of its own.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use anyhow::{Context, Result, anyhow};
use async_trait::async_trait;
use rustix::io::Errno;
use rustix::mount::{self, FsPickFlags};
use simmer_protocol::launch::{Job, Placement, Sandbox};
use simmer_sys::mount::{probe, set_frozen};

use crate::agent::{Agent, Endpoint, hostname};
use crate::cgroup::Cgroup;
use crate::disk::LostWrite;
use crate::host::SOCKET;
use crate::loop_disk::open_mounted;
use crate::process::InProcess;
use crate::saved::{self, DISK, Manifest, NamedFile, WORKSPACE};
use crate::{
    Control, Host, Image, Machine, Phases, Process, Resources, Sandboxes, blocking, helper,
};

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

#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    New {
        background: bool,
    },
    /// It starts from the disks in the sandbox's folder.
    Again,
}

pub struct Container {
    process: Process,
    agent: Arc<Agent>,
}

impl Container {
    pub fn new(process: Process) -> Self {
        Self { agent: Agent::new(Endpoint::Unix(process.dir.join(SOCKET))), process }
    }

    pub async fn start(host: &Arc<Host>, id: &str, image: &Image, how: Start) -> Result<Arc<Self>> {
        let mut phases = Phases::new(&image.name);
        let (own_host, name, limits) = (host.clone(), id.to_owned(), image.resources);
        // The view's server is one more process, and is not the sandbox's to pay for.
        let limits = Resources { pids: limits.pids + 1, ..limits };
        let (id_base, cgroup) = blocking(move || {
            if how != Start::Again {
                own_host.create(&name, limits.disk_mib)?;
            }
            own_host.reserve(&name, &limits, how == Start::New { background: true })
        })
        .await?;
        phases.finish("disk");
        let job = Job::Sandbox(describe(host, id, image, id_base, cgroup));
        let container = Self::new(Process::launch(host, id, id_base, job, Vec::new()).await?);
        phases.finish("launch");
        if let Err(error) = container.finish_start(how).await {
            return Err(container.process.abandon(error).await);
        }
        phases.finish("agent");
        Ok(Arc::new(container))
    }

    async fn finish_start(&self, how: Start) -> Result<()> {
        self.agent.renew(&self.process.id, false).await?;
        if how == Start::Again {
            if self.process.dir.join(WORKSPACE).exists() {
                self.mount_workspace().await?;
            }
            self.make_durable().await?;
        }
        self.process.limit_loop_disks();
        self.process.write_machine_file().await
    }

    async fn mount_workspace(&self) -> Result<()> {
        let pid = self.process.file.lock().pid;
        let job = Job::Attach { pid, image: self.process.dir.join(WORKSPACE) };
        let agent = self.process.host.agent.clone();
        let outcome = blocking(move || helper::run(&agent, &job, &[])).await?;
        self.process.file.lock().workspace = outcome.device;
        outcome.failure.map_or(Ok(()), Err)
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
    async fn copy(&self, targets: Vec<NamedFile>) -> Result<()> {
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
}

impl InProcess for Container {
    fn process(&self) -> &Process {
        &self.process
    }
}

#[async_trait]
impl Machine for Container {
    fn agent(&self) -> &Arc<Agent> {
        &self.agent
    }

    async fn make_durable(&self) -> Result<()> {
        let (dir, device) = (self.process.dir.clone(), self.process.file.lock().disk.clone());
        blocking(move || {
            let root = open_mounted(&dir.join(DISK), &device.context("the disk has no device")?)?;
            let settings = mount::fspick(root, ".", FsPickFlags::FSPICK_CLOEXEC)?;
            mount::fsconfig_set_flag(&settings, "barrier")?;
            mount::fsconfig_reconfigure(&settings).context("cannot turn on write barriers")?;
            saved::sync_disks(&dir)
        })
        .await
    }

    async fn attach_workspace(&self, image: &Path) -> Result<()> {
        fs::hard_link(image, self.process.dir.join(WORKSPACE))?;
        self.mount_workspace().await?;
        self.process.limit_loop_disks();
        self.process.write_machine_file().await
    }

    async fn flush(&self) -> Result<()> {
        self.with_each_disk(|root| flush(&root)).await
    }

    async fn has_failed_disk(&self) -> bool {
        let _ = self.with_each_disk(|root| probe(root.as_fd()).context(LostWrite)).await;
        self.agent.has_lost_write()
    }

    async fn is_bare(&self) -> bool {
        super::bare::is_bare(&self.process, &self.agent).await.unwrap_or_else(|error| {
            tracing::debug!(error = format!("{error:#}"), "a paused sandbox keeps its namespaces");
            false
        })
    }

    async fn hibernate(&self) -> Result<()> {
        self.flush().await?;
        let group = self.process.group.clone();
        tokio::task::spawn_blocking(move || group.cgroup().map(Cgroup::reclaim)).await?;
        // The loop device keeps a second copy of what was written, charged elsewhere.
        self.process.release_disk_cache().await
    }

    async fn snapshot(&self, to: &Path) -> Result<()> {
        self.copy_disks(to).await?;
        let to = to.to_owned();
        blocking(move || saved::seal_snapshot(&to, Manifest::default())).await
    }

    async fn copy_disks(&self, to: &Path) -> Result<()> {
        self.copy(saved::disks_in(to)).await
    }

    async fn copy_workspace(&self, to: &Path) -> Result<()> {
        self.copy(vec![(WORKSPACE, to.into())]).await
    }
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
