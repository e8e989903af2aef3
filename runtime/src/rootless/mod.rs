//! Namespace sandboxes for a gateway that has no root. The agent's `boot::rootless` builds them.
//!
//! The gateway is root in a [`user_namespace`] of its own. In place of a disk, a sandbox has a
//! folder of [`files`], and in place of a cgroup, the [`tree`] of processes in its PID namespace.

pub(crate) mod files;
pub(crate) mod tree;
mod user_namespace;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};
use async_trait::async_trait;
use simmer_protocol::launch::{self, Job};

pub(crate) use self::user_namespace::{check_data_dir, read_only};
pub use self::user_namespace::{enter, is_entered};
use crate::agent::{Agent, Transport, hostname};
use crate::host::SOCKET;
use crate::saved::{self, Manifest};
use crate::{Backend, Host, Image, Machine, Phases, Process, Start, Started, blocking, disk};

/// A refusal of something that only a gateway with root can do.
#[derive(Debug, thiserror::Error)]
#[error("{0} needs a gateway that runs as root")]
pub struct NeedsRoot(pub &'static str);

pub struct Rootless(pub Arc<Host>);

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

    /// An image's files have many owners, and we have one id.
    fn check_takes_images(&self) -> Result<()> {
        bail!(NeedsRoot("building or importing a template"))
    }

    fn check_takes_workspaces(&self) -> Result<()> {
        bail!(NO_WORKSPACES)
    }

    fn host(&self) -> &Arc<Host> {
        &self.0
    }

    async fn prepare(&self, _: &Image) -> Result<()> {
        Ok(())
    }

    async fn start(&self, id: &str, image: &Image, how: Start) -> Result<Started> {
        let mut phases = Phases::new(&image.name);
        let dir = self.0.dir(id);
        blocking(
            move || if how == Start::Again { files::reopen(&dir) } else { files::create(&dir) },
        )
        .await?;
        phases.finish("disk");
        let job = Job::Rootless(launch::Rootless {
            dir: self.0.dir(id),
            files: files::FOLDER.into(),
            socket: SOCKET.into(),
            birth: tree::BIRTH.into(),
            layers: image.layers.clone(),
            hostname: hostname(id),
            memory_mib: image.resources.memory_mib,
            pids: image.resources.pids,
        });
        let container = Container::new(Process::launch(&self.0, id, 0, job).await?);
        phases.finish("launch");
        if let Err(error) = container.finish_start().await {
            return Err(container.process.abandon(error).await);
        }
        phases.finish("agent");
        Started::with_service(Arc::new(container), image, how).await
    }

    async fn adopt(&self, id: &str) -> Result<Option<Arc<dyn Machine>>> {
        Ok(Process::adopt(&self.0, id).map(|process| Arc::new(Container::new(process)) as _))
    }
}

/// They are disk images, which only root can mount.
const NO_WORKSPACES: NeedsRoot = NeedsRoot("a workspace");

struct Container {
    process: Process,
    agent: Arc<Agent>,
}

impl Container {
    fn new(process: Process) -> Self {
        Self { agent: Agent::new(process.dir.join(SOCKET), Transport::Unix), process }
    }

    async fn finish_start(&self) -> Result<()> {
        self.agent.renew(&self.process.id, false).await?;
        self.process.announce().await
    }
}

#[async_trait]
impl Machine for Container {
    fn agent(&self) -> &Arc<Agent> {
        &self.agent
    }

    fn process(&self) -> &Process {
        &self.process
    }

    async fn make_durable(&self) -> Result<()> {
        let dir = self.process.dir.clone();
        blocking(move || disk::sync(&dir.join(files::FOLDER)).and(saved::sync_disks(&dir))).await
    }

    async fn attach_workspace(&self, _: &Path) -> Result<()> {
        bail!(NO_WORKSPACES)
    }

    async fn flush(&self) -> Result<()> {
        let dir = self.process.dir.clone();
        blocking(move || files::flush(&dir)).await
    }

    async fn hibernate(&self) -> Result<()> {
        self.flush().await
    }

    async fn snapshot(&self, to: &Path) -> Result<()> {
        let (dir, folder) = (self.process.dir.clone(), to.to_owned());
        self.process.with_frozen(true, blocking(move || files::pack(&dir, &folder))).await?;
        let to = to.to_owned();
        blocking(move || saved::seal_snapshot(&to, Manifest::default())).await
    }

    async fn copy_disks(&self, _: Vec<(&'static str, std::path::PathBuf)>) -> Result<()> {
        bail!(NO_WORKSPACES)
    }
}
