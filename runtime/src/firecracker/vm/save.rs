//! Writing a microVM's memory to disk.
//!
//! The sandbox's memory file plus the pages that KVM has marked dirty always equal the guest's
//! memory. A save merges those pages into the file in place, so it writes only what changed.
//! That is safe because the file has no manifest, and so no worth, while the guest runs.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use firecracker_rs_sdk::models::{VM_STATE_PAUSED, VM_STATE_RESUMED};
use serde_json::json;
use simmer_protocol::Request;

use super::Vm;
use crate::saved::{self, DISK, MEMORY, Manifest, SHARED_MEMORY, STATE, WORKSPACE};
use crate::{Control, Sandboxes, blocking, disk};

/// Exists while a save is unfinished. After one that failed, the dirty marks cannot be trusted.
const UNFINISHED: &str = "memory.unfinished";

impl Vm {
    /// Leaves the guest paused with its folder complete, or else running.
    pub(super) async fn save_in_place(&self) -> Result<()> {
        let (dir, manifest) = (self.process.dir.clone(), Manifest::of_memory(&self.fingerprint));
        let _still = self.drives.settle().await;
        let save = async {
            self.save_memory().await?;
            blocking(move || saved::seal_in_place(&dir, manifest)).await
        };
        match save.await {
            Ok(()) => Ok(()),
            Err(error) => self.recover().await.and(Err(error)),
        }
    }

    pub(super) async fn save_copy(&self, to: &Path) -> Result<()> {
        let copy = |names: &'static [&str]| {
            let (from, to) = (self.process.dir.clone(), to.to_owned());
            blocking(move || saved::copy_files(&from, &to, names))
        };
        let _still = self.drives.settle().await;
        let while_paused = async {
            self.save_memory().await?;
            copy(&[DISK, WORKSPACE]).await
        };
        while_paused.await.and(self.recover().await)?;
        copy(&[STATE, MEMORY]).await?;
        let (to, manifest) = (to.to_owned(), Manifest::of_memory(&self.fingerprint));
        blocking(move || saved::seal_snapshot(&to, manifest)).await
    }

    async fn save_memory(&self) -> Result<()> {
        self.process.check_room_to_save()?;
        let (dir, jail, draft) =
            (self.process.dir.clone(), self.jail.clone(), self.process.host.scratch());
        let whole = blocking(move || {
            if !dir.join(MEMORY).exists() && dir.join(SHARED_MEMORY).exists() {
                disk::copy(&dir.join(SHARED_MEMORY), &draft)?;
                fs::rename(&*draft, dir.join(MEMORY))?;
            }
            disk::remove(&dir.join(SHARED_MEMORY))?;
            jail.give(&dir.join(MEMORY), MEMORY)?;
            let whole = dir.join(UNFINISHED).exists();
            disk::create(&dir.join(UNFINISHED))?;
            Ok(whole)
        })
        .await?;
        // The disks must do alone if this memory is never restored.
        self.agent.flush().await?;
        // Whatever is restored from this runs no program until it has its own entropy and clock.
        self.hold_programs(true).await;
        self.api.patch("/vm", VM_STATE_PAUSED).await?;
        self.process.check_room_to_save()?;
        let before = self.bytes_written();
        self.write_snapshot(if whole { "Full" } else { "Diff" }, STATE).await?;
        let written_bytes = self.bytes_written().saturating_sub(before);
        tracing::info!(sandbox = self.process.id, written_bytes, "saved memory");
        disk::remove(&self.process.dir.join(UNFINISHED))
    }

    /// A guest that does not comply harms only itself.
    async fn hold_programs(&self, held: bool) {
        let _ = self.agent.call(&Request::HoldPrograms(held), Duration::from_secs(20)).await;
    }

    async fn write_snapshot(&self, kind: &str, state: &str) -> Result<()> {
        self.agent.reset();
        let request =
            json!({"snapshot_type": kind, "snapshot_path": state, "mem_file_path": MEMORY});
        let written = self.api.put("/snapshot/create", request).await;
        written.map_err(|error| disk::blame_if_full(error, &self.process.dir))
    }

    fn bytes_written(&self) -> u64 {
        let io = fs::read_to_string(format!("/proc/{}/io", self.process.file.lock().pid));
        let count = |io: String| io.lines().find_map(|l| l.strip_prefix("wchar: ")?.parse().ok());
        io.ok().and_then(count).unwrap_or(0)
    }

    /// Sets the guest running again, wherever a save or a start left it paused.
    pub async fn recover(&self) -> Result<()> {
        if self.process.is_frozen() {
            return Ok(());
        } else if !self.api.is_paused().await? {
            self.hold_programs(false).await;
            return Ok(());
        }
        self.forget_saved().await?;
        // After a resume, vsock waits for the guest to acknowledge the reset that a snapshot
        // sends. This one sends it, then fails on its path before it has touched the memory.
        let _ = self.write_snapshot("Diff", "/").await;
        self.api.patch("/vm", VM_STATE_RESUMED).await?;
        self.reach_agent(1).await?;
        Ok(self.agent.renew(&self.process.id, true).await?)
    }
}
