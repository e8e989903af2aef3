//! Taming a loop disk that is written in bulk.
//!
//! A loop device copies what is written into the host's page cache, on kernel threads that no
//! sandbox's CPU limit binds. Direct I/O saves the copy, but from the start it would slow every mount.
//! And cgroup v1 cannot limit such writes, so a sandbox that is ahead of its pace is slowed instead.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use simmer_sys::device::set_direct_io;

use crate::bulk_throttle::Pace;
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
    let mut slowed = HashMap::<String, Pace>::new();
    let set_slowed =
        |id: &str, slowed| host.cgroups().inspect(|it| it.child(id).set_slowed(slowed));
    loop {
        crate::ticks::rest(TICK).await;
        slowed.retain(|id, pace| {
            let is_ahead = !pace.after(0).is_zero();
            if !is_ahead {
                set_slowed(id, false);
            }
            is_ahead
        });
        let written = written_by_host();
        if written.saturating_sub(round_began) < ROUND {
            continue;
        }
        let now = blocking(|| Ok(written_by_loop_devices())).await.unwrap_or_default();
        for (name, bytes) in &now {
            let bytes = bytes.saturating_sub(before.get(name).copied().unwrap_or(0));
            let device = Path::new("/dev").join(name);
            let Some((id, image)) = (bytes >= BULK).then(|| owner(host, &device)).flatten() else {
                continue;
            };
            if slowed.entry(id.clone()).or_default().after(bytes) > TICK {
                set_slowed(&id, true);
            }
            if let Err(error) = blocking(move || go_direct(&device, &image)).await {
                tracing::debug!(device = name, %error, "a disk stays in the page cache");
            }
        }
        (round_began, before) = (written, now);
    }
}

/// The sandbox and its image. Another program's device is not so much as opened.
fn owner(host: &Arc<Host>, device: &Path) -> Option<(String, PathBuf)> {
    let path = loop_disk::image_of(device).ok()?;
    let image = host.dir(path.to_str()?);
    (disk::allocated_bytes(&image) >= BULK).then_some((path.parent()?.to_str()?.into(), image))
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

fn go_direct(device: &Path, image: &Path) -> Result<()> {
    if loop_disk::attribute(device, "dio")? == "1" {
        return Ok(());
    }
    let held = File::open(device)?;
    loop_disk::check_holds(device, image)?;
    let image = File::open(image)?;
    if SAFE_FILE_SYSTEMS.contains(&rustix::fs::fstatfs(&image)?.f_type) {
        // The kernel flushes it too, but would swallow a failure that the sandbox must hear of.
        image.sync_data()?;
        set_direct_io(&held)?;
    }
    Ok(())
}
