//! A namespace sandbox that can last: it has a disk, a cgroup and a range of ids of its own.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use simmer_protocol::launch::Job;

use crate::agent::Agent;
use crate::cgroup::Cgroup;
use crate::mounted::{Mounted, describe};
use crate::process::InProcess;
use crate::saved::{self, WORKSPACE};
use crate::{Control, Host, Image, Machine, Phases, Process, Resources, Volume, blocking};

#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    New {
        background: bool,
    },
    /// It starts from the disks in the sandbox's folder.
    Again,
}

pub struct Container(pub Mounted);

impl Container {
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
        let container =
            Self(Mounted::new(Process::launch(host, id, id_base, job, Vec::new()).await?));
        phases.finish("launch");
        if let Err(error) = container.finish_start(how, &image.volumes).await {
            return Err(container.0.process.abandon(error).await);
        }
        phases.finish("agent");
        Ok(Arc::new(container))
    }

    async fn finish_start(&self, how: Start, volumes: &[Volume]) -> Result<()> {
        self.0.agent.renew(&self.0.process.id, false).await?;
        if how == Start::Again {
            for volume in volumes {
                self.mount(volume).await?;
            }
            self.make_durable().await?;
        }
        self.0.process.limit_loop_disks();
        self.0.process.write_machine_file().await
    }

    async fn mount(&self, volume: &Volume) -> Result<()> {
        self.0.agent.mount(volume).await?;
        self.0.mount(volume, volume.path.clone()).await
    }
}

impl InProcess for Container {
    fn process(&self) -> &Process {
        &self.0.process
    }
}

#[async_trait]
impl Machine for Container {
    fn agent(&self) -> &Arc<Agent> {
        &self.0.agent
    }

    async fn make_durable(&self) -> Result<()> {
        self.0.make_durable().await
    }

    async fn attach(&self, volume: &Volume) -> Result<()> {
        self.mount(volume).await?;
        self.0.note(volume).await
    }

    async fn resize(&self, resources: &Resources) -> Result<bool> {
        let (group, resources) = (self.0.process.group.clone(), *resources);
        blocking(move || group.cgroup().map_or(Ok(false), |it| it.resize(&resources))).await
    }

    async fn review_files(&self, dropped: Vec<String>) -> Result<Vec<String>> {
        self.0.review_files(dropped).await
    }

    async fn flush(&self) -> Result<()> {
        self.0.flush().await
    }

    async fn has_failed_disk(&self) -> bool {
        self.0.has_failed_disk().await
    }

    async fn is_bare(&self) -> bool {
        super::bare::is_bare(&self.0.process, &self.0.agent).await.unwrap_or_else(|error| {
            tracing::debug!(error = format!("{error:#}"), "a paused sandbox keeps its namespaces");
            false
        })
    }

    async fn hibernate(&self) -> Result<()> {
        self.flush().await?;
        let group = self.0.process.group.clone();
        tokio::task::spawn_blocking(move || group.cgroup().map(Cgroup::reclaim)).await?;
        // The loop device keeps a second copy of what was written, charged elsewhere.
        self.0.process.release_disk_cache().await
    }

    async fn snapshot(&self, to: &Path) -> Result<()> {
        self.copy_disks(to).await?;
        let to = to.to_owned();
        blocking(move || saved::seal_files(&to)).await
    }

    async fn copy_disks(&self, to: &Path) -> Result<()> {
        self.0.copy(saved::disks_in(to)).await
    }

    async fn copy_workspace(&self, to: &Path) -> Result<()> {
        self.0.copy(vec![(WORKSPACE, to.into())]).await
    }
}
