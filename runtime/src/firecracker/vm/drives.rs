//! Limiting a guest's disks, and taking back the blocks that it has freed.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use anyhow::{Result, ensure};
use rustix::fs::{FallocateFlags, fallocate};
use tokio::sync::{Mutex, MutexGuard, watch};

use crate::agent::{Agent, FreeBlocks};
use crate::saved::{DISK, WORKSPACE};
use crate::space::Volumes;
use crate::{blocking, disk};

/// Freed bytes that are worth stopping the guest's writes for.
const WORTH: u64 = 48 << 20;

pub struct Drives {
    agent: Arc<Agent>,
    images: [PathBuf; 2],
    used: AtomicU64,
    growth: watch::Sender<Option<u64>>,
    talk: Mutex<Talk>,
}

pub struct Talk {
    may_be_limited: bool,
    /// What the images held beyond the guest's use when nothing more could be taken back.
    stubborn: u64,
}

impl Drives {
    pub fn new(agent: Arc<Agent>, dir: &Path) -> Arc<Self> {
        let (growth, changes) = watch::channel(None);
        // Its memory may have been saved with a limit.
        let talk = Talk { may_be_limited: true, stubborn: 0 }.into();
        let images = [DISK, WORKSPACE].map(|name| dir.join(name));
        let drives = Arc::new(Self { agent, images, used: 0.into(), growth, talk });
        tokio::spawn(follow(Arc::downgrade(&drives), changes));
        drives
    }

    /// Brings the drives up to date, and keeps them still. A snapshot needs that: it closes the
    /// connection over which blocks are lent, and the guest would use them while we made holes.
    pub async fn settle(&self) -> MutexGuard<'_, Talk> {
        let mut talk = self.talk.lock().await;
        if let Err(error) = self.update(&mut talk).await {
            tracing::debug!(image = ?self.images[0], %error, "cannot tend a guest's disks");
        }
        talk
    }

    fn allocated(&self) -> u64 {
        self.images.iter().map(|image| disk::allocated_bytes(image)).sum()
    }

    async fn update(&self, talk: &mut Talk) -> Result<()> {
        let growth = *self.growth.borrow();
        if growth.is_none() && !talk.may_be_limited && self.allocated() < WORTH {
            return Ok(());
        }
        talk.may_be_limited = true;
        let (before, used) = (self.allocated(), self.agent.limit_disks(growth).await?);
        talk.may_be_limited = growth.is_some();
        // A guest that lies can claim no more of the host's disk than it could have taken.
        let most = growth.map_or(u64::MAX, |growth| before.max(self.used()) + 2 * growth);
        self.used.store(used.min(most), Relaxed);

        talk.stubborn = talk.stubborn.min(before.saturating_sub(used));
        if before.saturating_sub(used) >= talk.stubborn + WORTH {
            let (images, free) = (self.images.clone(), self.agent.borrow_free_blocks().await?);
            blocking(move || make_holes(&images, &free)).await?;
            talk.stubborn = self.allocated().saturating_sub(used);
        }
        Ok(())
    }
}

async fn follow(drives: Weak<Drives>, mut changes: watch::Receiver<Option<u64>>) {
    while changes.changed().await.is_ok()
        && let Some(drives) = drives.upgrade()
    {
        drop(drives.settle().await);
    }
}

fn make_holes(images: &[PathBuf], free: &FreeBlocks) -> Result<()> {
    for (number, image) in (0..).zip(images).filter(|(_, image)| image.exists()) {
        let image = File::options().write(true).open(image)?;
        // If this VMM dies from here on, the next one waits for the lock.
        image.lock()?;
        ensure!(free.is_still_lent(), "the guest has ended");
        for [_, start, length] in free.ranges.iter().filter(|[disk, ..]| *disk == number) {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fallocate(&image, hole, *start, *length)?;
        }
    }
    Ok(())
}

impl Volumes for Drives {
    fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    fn allow(&self, growth: Option<u64>) {
        self.growth.send_replace(growth);
    }
}
