//! Namespace sandboxes for a gateway that has no root. The agent's `boot::rootless` builds them.
//!
//! In place of a disk, a sandbox has a [`folder`]. In place of a cgroup, it has the [`tree`] of
//! processes in its PID namespace.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};
use async_trait::async_trait;
use simmer_protocol::launch::{self, Job};

use crate::agent::{Agent, Endpoint, hostname};
use crate::backend::with_service;
use crate::folder;
use crate::host::{OnHost, SOCKET};
use crate::process::InProcess;
use crate::rootless::{NeedsRoot, tree};
use crate::saved;
use crate::{
    Backend, Host, Image, Machine, Phases, Prepared, Process, Sandboxes, Spawn, Started, Volume,
    blocking, disk,
};

pub(crate) struct Rootless(pub Arc<Host>);

impl OnHost for Rootless {
    fn host(&self) -> &Arc<Host> {
        &self.0
    }
}

#[async_trait]
impl Backend for Rootless {
    fn name(&self) -> &'static str {
        "namespace"
    }

    fn saves_memory(&self) -> bool {
        false
    }

    fn shares_host_files(&self) -> bool {
        true
    }

    fn check_takes_images(&self) -> Result<()> {
        bail!(NO_IMAGES)
    }

    fn check_takes_workspaces(&self) -> Result<()> {
        bail!(NO_WORKSPACES)
    }

    fn check_takes_sizes(&self) -> Result<()> {
        bail!(NeedsRoot("a sandbox's own size"))
    }

    async fn prepare(self: Arc<Self>, image: &Image) -> Result<Arc<dyn Prepared>> {
        Ok(Arc::new(Template { backend: self, image: image.clone() }))
    }

    async fn start_blank(&self, _: &str, _: &Image) -> Result<Arc<dyn Machine>> {
        bail!(NO_IMAGES)
    }

    async fn restore(&self, id: &str, image: &Image) -> Result<Started> {
        Ok(Started::from_files(
            self.start(id, image, |dir| folder::reopen(dir, &dir.join(saved::DISK))).await?,
            image,
        )
        .await)
    }

    async fn adopt(&self, id: &str) -> Result<Option<Arc<dyn Machine>>> {
        Ok(Process::adopt(&self.0, id).map(|process| Arc::new(Container::new(process)) as _))
    }
}

struct Template {
    backend: Arc<Rootless>,
    image: Image,
}

#[async_trait]
impl Prepared for Template {
    async fn spawn(&self, id: &str, _: Spawn) -> Result<Arc<dyn Machine>> {
        let Self { backend, image } = self;
        let start =
            async { with_service(backend.start(id, image, folder::create).await?, image).await };
        backend.0.start_new(id, start).await
    }

    fn zygote_obstacle(&self) -> Option<String> {
        Some(NeedsRoot("a zygote").to_string())
    }
}

impl Rootless {
    async fn start(
        &self,
        id: &str,
        image: &Image,
        ready_files: fn(&Path) -> Result<()>,
    ) -> Result<Arc<dyn Machine>> {
        let mut phases = Phases::new(&image.name);
        let dir = self.0.dir(id);
        blocking(move || ready_files(&dir)).await?;
        phases.finish("disk");
        let job = Job::Rootless(launch::Rootless {
            dir: self.0.dir(id),
            files: folder::FOLDER.into(),
            socket: SOCKET.into(),
            birth: tree::BIRTH.into(),
            layers: image.layers.clone(),
            hostname: hostname(id),
            memory_mib: image.resources.memory_mib,
            pids: image.resources.pids,
        });
        let container = Container::new(Process::launch(&self.0, id, 0, job, Vec::new()).await?);
        phases.finish("launch");
        if let Err(error) = container.finish_start().await {
            return Err(container.process.abandon(error).await);
        }
        phases.finish("agent");
        Ok(Arc::new(container))
    }
}

/// An image's files have many owners, and we have one id.
const NO_IMAGES: NeedsRoot = NeedsRoot("building or importing a template");
/// They are disk images, which only root can mount.
const NO_WORKSPACES: NeedsRoot = NeedsRoot("a workspace");

struct Container {
    process: Process,
    agent: Arc<Agent>,
}

impl Container {
    fn new(process: Process) -> Self {
        Self { agent: Agent::new(Endpoint::Unix(process.dir.join(SOCKET))), process }
    }

    async fn finish_start(&self) -> Result<()> {
        self.agent.renew(&self.process.id, false).await?;
        self.process.write_machine_file().await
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
        let dir = self.process.dir.clone();
        blocking(move || disk::sync(&dir.join(folder::FOLDER)).and(saved::sync_disks(&dir))).await
    }

    async fn attach(&self, _: &Volume) -> Result<()> {
        bail!(NO_WORKSPACES)
    }

    async fn review_files(&self, dropped: Vec<String>) -> Result<Vec<String>> {
        let files = File::open(self.process.dir.join(folder::FOLDER))?;
        blocking(move || Ok(simmer_sys::upper::review(files.as_fd(), &dropped)?)).await
    }

    async fn flush(&self) -> Result<()> {
        let dir = self.process.dir.clone();
        blocking(move || folder::flush(&dir)).await
    }

    async fn hibernate(&self) -> Result<()> {
        self.flush().await
    }

    async fn snapshot(&self, to: &Path) -> Result<()> {
        self.copy_disks(to).await?;
        let to = to.to_owned();
        blocking(move || saved::seal_files(&to)).await
    }

    async fn copy_disks(&self, to: &Path) -> Result<()> {
        let (dir, archive) = (self.process.dir.clone(), to.join(saved::DISK));
        self.process.with_frozen(true, blocking(move || folder::pack(&dir, &archive))).await
    }

    async fn copy_workspace(&self, _: &Path) -> Result<()> {
        bail!(NO_WORKSPACES)
    }
}
