//! Taking a disk that is written in bulk out of the host's page cache.
//!
//! A loop device copies what is written into that cache on kernel threads, which no sandbox's CPU
//! limit binds. Direct I/O saves the copy, but from the start it would slow every mount.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use simmer_sys::device::set_direct_io;

use crate::{Host, Sandboxes, blocking, disk, loop_disk};

const TICK: Duration = Duration::from_millis(200);
/// Devices are looked at each time that the host has written this much, so an idle one pays little.
const ROUND: u64 = 32 << 20;
/// A device's share of a round.
const BULK: u64 = 8 << 20;
/// Ext4 and XFS. Btrfs can store a wrong checksum for a page that changes during a direct write.
const SAFE_FILE_SYSTEMS: [i64; 2] = [0xef53, 0x5846_5342];

pub async fn watch(host: &Arc<Host>) {
    let (mut round_began, mut before) = (written_by_host(), written_by_loop_devices());
    loop {
        tokio::time::sleep(TICK).await;
        let written = written_by_host();
        if written.saturating_sub(round_began) < ROUND {
            continue;
        }
        let now = blocking(|| Ok(written_by_loop_devices())).await.unwrap_or_default();
        for (name, bytes) in &now {
            if bytes.saturating_sub(before.get(name).copied().unwrap_or(0)) >= BULK {
                let (host, device) = (host.clone(), Path::new("/dev").join(name));
                if let Err(error) = blocking(move || go_direct(&host, &device)).await {
                    tracing::debug!(device = name, %error, "a disk stays in the page cache");
                }
            }
        }
        (round_began, before) = (written, now);
    }
}

fn written_by_host() -> u64 {
    let counters = fs::read_to_string("/proc/vmstat").unwrap_or_default();
    let kib = counters.lines().find_map(|line| line.strip_prefix("pgpgout ")?.parse().ok());
    kib.unwrap_or(0) << 10
}

fn written_by_loop_devices() -> HashMap<String, u64> {
    let written = |line: &str| {
        let mut fields = line.split_whitespace();
        let name = fields.nth(2).filter(|name| name.starts_with("loop"))?;
        Some((name.to_owned(), 512 * fields.nth(6)?.parse::<u64>().ok()?))
    };
    fs::read_to_string("/proc/diskstats").unwrap_or_default().lines().filter_map(written).collect()
}

fn go_direct(host: &Arc<Host>, device: &Path) -> Result<()> {
    let image = || loop_disk::image_of(device).map(|image| host.dir(&image.to_string_lossy()));
    // Another program's device is not so much as opened.
    if loop_disk::attribute(device, "dio")? == "1" || disk::allocated_bytes(&image()?) < BULK {
        return Ok(());
    }
    let held = File::open(device)?;
    let image = File::open(image()?)?;
    if SAFE_FILE_SYSTEMS.contains(&rustix::fs::fstatfs(&image)?.f_type) {
        // The kernel flushes it too, but would swallow a failure that the sandbox must hear of.
        image.sync_data()?;
        set_direct_io(&held)?;
    }
    Ok(())
}
