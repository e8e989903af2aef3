//! One microVM: starting it, and its side of the [`Machine`] contract.
//!
//! "Stopped in memory" freezes the VMM's cgroup. Firecracker's own pause is used only around a
//! snapshot, because in 1.16.1 a plain pause and resume leaves vsock hanging.

mod save;
mod start;

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use serde_json::json;
use simmer_protocol::Request;

use super::Tools;
use super::api::Api;
use super::jail::{API_SOCKET, Jail, VSOCK};
use crate::agent::{Agent, AgentError, Endpoint};
use crate::process::InProcess;
use crate::saved::{self, NamedFile, WORKSPACE};
use crate::{Control, Machine, Process, blocking};

/// A guest that takes longer to flush is saved as a power cut would leave it.
const FLUSH_PATIENCE: Duration = Duration::from_secs(20);

pub struct Vm {
    process: Process,
    agent: Arc<Agent>,
    api: Api,
    jail: Jail,
    fingerprint: String,
    /// The first of what the VMM and the guest's console have printed.
    log: Option<File>,
}

impl Vm {
    pub fn new(process: Process, tools: &Tools) -> Self {
        let jail = Jail::at(&process.dir, &process.id, tools, process.note.lock().id_base);
        let fingerprint =
            process.note.lock().fingerprint.get_or_insert(tools.fingerprint.clone()).clone();
        Self {
            agent: Agent::new(Endpoint::Vsock(jail.root.join(VSOCK))),
            api: Api(jail.root.join(API_SOCKET)),
            fingerprint,
            log: None,
            jail,
            process,
        }
    }

    async fn copy(&self, targets: Vec<NamedFile>) -> Result<()> {
        self.flush_guest().await;
        let dir = self.process.dir.clone();
        let copy = async {
            self.process.until_still().await?;
            blocking(move || saved::copy_to(&dir, &targets)).await
        };
        self.process.with_frozen(true, copy).await
    }

    /// Has the guest write out its caches, unless it is frozen: it did so before that.
    async fn flush_guest(&self) {
        if !self.process.is_frozen()
            && let Err(error) = self.agent.call(&Request::Sync, FLUSH_PATIENCE).await
        {
            tracing::warn!(sandbox = self.process.id, %error, "the guest did not flush its disks");
        }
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

    async fn attach_workspace(&self, image: &Path) -> Result<()> {
        let own = self.process.dir.join(WORKSPACE);
        fs::hard_link(image, &own)?;
        self.jail.give(&own, WORKSPACE)?;
        let swap = json!({"drive_id": WORKSPACE, "path_on_host": WORKSPACE});
        self.api.patch(&format!("/drives/{WORKSPACE}"), swap).await?;
        Ok(self.agent.tell(&Request::MountWorkspace).await?)
    }

    async fn flush(&self) -> Result<()> {
        self.flush_guest().await;
        self.make_durable().await
    }

    async fn has_failed_disk(&self) -> bool {
        let ask = async { Ok(self.agent.call(&Request::ProbeDisks, FLUSH_PATIENCE).await) };
        matches!(self.process.with_frozen(false, ask).await, Ok(Err(AgentError::Refused(_))))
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
