//! Asking an agent about its disks.

use std::time::Duration;

use anyhow::anyhow;
use rustix::event::{PollFd, PollFlags, poll};
use simmer_protocol::{FailureKind, MAX_FREE_RANGES, Reply, Request};
use tokio::io::{AsyncReadExt, BufReader};
use tokio::net::unix::OwnedReadHalf;

use super::connection::{Connection, Writer};
use super::{Agent, AgentError, Result, unexpected_reply, within};
use crate::disk::LostWrite;

/// A guest that takes longer to flush is saved as a power cut would leave it.
const FLUSH_PATIENCE: Duration = Duration::from_secs(20);

/// Ranges that the guest does not use, and will not for as long as this is held and it lives.
pub struct FreeBlocks {
    /// Each range is a disk, a start and a length.
    pub ranges: Vec<[u64; 3]>,
    connection: (OwnedReadHalf, Writer),
}

impl FreeBlocks {
    pub fn is_still_lent(&self) -> bool {
        let mut closed = [PollFd::new(self.connection.0.as_ref(), PollFlags::RDHUP)];
        poll(&mut closed, Some(&Default::default())) == Ok(0)
    }
}

impl Agent {
    /// Fails only if a write was lost. An agent that does not answer harms only its own sandbox.
    pub(crate) async fn flush(&self) -> anyhow::Result<()> {
        match self.call(&Request::Sync, FLUSH_PATIENCE).await {
            Err(AgentError::Refused(failure))
                if matches!(failure.kind, FailureKind::DiskFailed | FailureKind::DiskFull) =>
            {
                self.note_lost_write();
                return Err(anyhow!(failure.message).context(LostWrite));
            }
            Err(error) => tracing::warn!(%error, "a sandbox did not flush its disks"),
            Ok(_) => {}
        }
        Ok(())
    }

    pub(crate) async fn has_failed_disk(&self) -> bool {
        let probe = self.call(&Request::ProbeDisks, FLUSH_PATIENCE);
        self.has_lost_write() || matches!(probe.await, Err(AgentError::Refused(_)))
    }

    /// Gives the bytes that the guest says it uses.
    pub(crate) async fn limit_disks(&self, growth: Option<u64>) -> Result<u64> {
        match self.call(&Request::LimitDisks { growth }, FLUSH_PATIENCE).await? {
            Reply::Used { bytes } => Ok(bytes),
            _ => Err(unexpected_reply()),
        }
    }

    pub(crate) async fn borrow_free_blocks(&self) -> Result<FreeBlocks> {
        within(FLUSH_PATIENCE, async {
            let Connection { reader, writer, .. } = self.open(&Request::LendFreeBlocks).await?;
            let mut answer = BufReader::new(reader.into_inner());
            let count = answer.read_u64().await?;
            if count > MAX_FREE_RANGES as u64 {
                return Err(unexpected_reply());
            }
            let mut ranges = vec![[0; 3]; count as usize];
            for number in ranges.as_flattened_mut() {
                *number = answer.read_u64().await?;
            }
            Ok(FreeBlocks { ranges, connection: (answer.into_inner(), writer) })
        })
        .await
    }
}
