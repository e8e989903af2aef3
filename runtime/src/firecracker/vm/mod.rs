//! One microVM: starting it, and its side of the [`Machine`] contract.
//!
//! "Stopped in memory" freezes the VMM's cgroup. Firecracker's own pause is used only around a
//! snapshot, because in 1.16.1 a plain pause and resume leaves vsock hanging.

mod drives;
mod save;
mod start;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use serde_json::json;
use simmer_protocol::launch::volume_name;
use simmer_protocol::services::Service;

use self::drives::Drives;
use super::Tools;
use super::api::Api;
use super::jail::{API_SOCKET, Jail, VSOCK};
use crate::agent::{Agent, Endpoint};
use crate::process::InProcess;
use crate::saved::{self, NamedFile, WORKSPACE};
use crate::{Control, Machine, Process, Volume, blocking};

pub struct Vm {
    process: Process,
    agent: Arc<Agent>,
    drives: Arc<Drives>,
    api: Api,
    jail: Jail,
    fingerprint: String,
    /// The first of what the VMM and the guest's console have printed.
    log: Option<File>,
}

impl Vm {
    pub fn new(process: Process, tools: &Tools) -> Self {
        let jail = Jail::at(&process.dir, &process.id, tools, process.file.lock().id_base);
        let fingerprint =
            process.file.lock().fingerprint.get_or_insert(tools.fingerprint.clone()).clone();
        let agent = Agent::new(Endpoint::Vsock(jail.root.join(VSOCK)));
        Self {
            drives: Drives::new(agent.clone(), &process.dir),
            agent,
            api: Api(jail.root.join(API_SOCKET)),
            fingerprint,
            log: None,
            jail,
            process,
        }
    }

    /// Call this only once its agent answers.
    pub fn limit_writes(&self) {
        self.process.limit_writes(self.drives.clone());
    }

    async fn copy(&self, targets: Vec<NamedFile>) -> Result<()> {
        self.flush_guest().await?;
        let dir = self.process.dir.clone();
        let copy = async {
            self.process.until_still().await?;
            blocking(move || saved::copy_to(&dir, &targets)).await
        };
        self.process.with_frozen(true, copy).await
    }

    /// Has the guest write out its caches, unless it is frozen: it did so before that.
    async fn flush_guest(&self) -> Result<()> {
        if self.process.is_frozen() {
            return Ok(());
        }
        drop(self.drives.settle().await);
        self.agent.flush().await
    }
}

impl InProcess for Vm {
    fn process(&self) -> &Process {
        &self.process
    }
}

#[async_trait]
impl Machine for Vm {
    fn agent(&self) -> &Arc<Agent> {
        &self.agent
    }

    async fn make_durable(&self) -> Result<()> {
        let dir = self.process.dir.clone();
        blocking(move || saved::sync_disks(&dir)).await
    }

    async fn attach(&self, volume: &Volume) -> Result<()> {
        let (jail, name) = (self.jail.clone(), volume_name(volume.slot));
        if volume.slot.is_some() {
            jail.share(&volume.image, &name)?;
        } else {
            let own = self.process.link_workspace(&volume.image)?;
            blocking(move || jail.give(&own, WORKSPACE)).await?;
        }
        let swap = json!({"drive_id": name, "path_on_host": name});
        self.api.patch(&format!("/drives/{name}"), swap).await?;
        self.agent.mount(volume).await?;
        self.limit_writes();
        Ok(())
    }

    async fn review_files(&self, dropped: Vec<String>) -> Result<Vec<String>> {
        Ok(self.agent.ask(Service::ReviewFiles(dropped), None).await?)
    }

    async fn flush(&self) -> Result<()> {
        self.flush_guest().await?;
        self.make_durable().await
    }

    async fn has_failed_disk(&self) -> bool {
        let ask = async { Ok(self.agent.has_failed_disk().await) };
        self.process.with_frozen(false, ask).await.unwrap_or(false)
    }

    async fn hibernate(&self) -> Result<()> {
        self.process.with_frozen(false, self.save_in_place()).await?;
        self.process.stop().await
    }

    async fn snapshot(&self, to: &Path) -> Result<()> {
        self.process.with_frozen(false, self.save_copy(to)).await
    }

    async fn copy_disks(&self, to: &Path) -> Result<()> {
        self.copy(saved::disks_in(to)).await
    }

    async fn copy_workspace(&self, to: &Path) -> Result<()> {
        self.copy(vec![(WORKSPACE, to.into())]).await
    }
}
