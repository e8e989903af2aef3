//! A sandbox in a slot, as a [`Machine`].

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};
use async_trait::async_trait;
use parking_lot::Mutex;

use super::Slots;
use super::slot::Slot;
use crate::process::InProcess;
use crate::{Agent, Machine, Process, Volume};

const CANNOT_LAST: &str = "a sandbox for one call cannot be kept";

pub struct OneCall {
    process: Process,
    agent: Arc<Agent>,
    /// `None` once it has been given back.
    slot: Mutex<Option<Slot>>,
    slots: Arc<Slots>,
}

impl OneCall {
    pub fn new(process: Process, agent: Arc<Agent>, slot: Slot, slots: Arc<Slots>) -> Self {
        Self { process, agent, slot: Mutex::new(Some(slot)), slots }
    }
}

#[async_trait]
impl InProcess for OneCall {
    fn process(&self) -> &Process {
        &self.process
    }

    async fn release(&self, _: bool) -> Result<()> {
        let Some(mut slot) = self.slot.lock().take() else { return Ok(()) };
        // Not by `cgroup.kill`, after which some kernels kill whatever is born into that cgroup.
        let (killed, is_emptied) = tokio::join!(self.process.kill(), slot.is_emptied());
        if is_emptied {
            // Only now can nothing more enter it.
            slot.was_wired = self.process.was_network_entered();
            self.slots.give_back(slot);
        }
        killed
    }
}

#[async_trait]
impl Machine for OneCall {
    fn agent(&self) -> &Arc<Agent> {
        &self.agent
    }

    async fn make_durable(&self) -> Result<()> {
        bail!(CANNOT_LAST)
    }

    async fn attach(&self, _: &Volume) -> Result<()> {
        bail!(CANNOT_LAST)
    }

    async fn flush(&self) -> Result<()> {
        self.agent.flush().await
    }

    async fn hibernate(&self) -> Result<()> {
        bail!(CANNOT_LAST)
    }

    async fn snapshot(&self, _: &Path) -> Result<()> {
        bail!(CANNOT_LAST)
    }

    async fn copy_disks(&self, _: &Path) -> Result<()> {
        bail!(CANNOT_LAST)
    }

    async fn copy_workspace(&self, _: &Path) -> Result<()> {
        bail!(CANNOT_LAST)
    }
}
