//! Requests that only a microVM's agent gets.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};

use crate::{drives, mounts};

/// Once the agent has booted, this shows the cgroup of every process but itself.
pub const CGROUPS: &str = "/sys/fs/cgroup";

pub fn hold_programs(held: bool) -> std::io::Result<()> {
    fs::write(format!("{CGROUPS}/cgroup.freeze"), if held { "1" } else { "0" })
}

pub async fn mount_workspace() -> Result<()> {
    let device = Path::new("/dev/vdc");
    // The kernel learns of the swap from an interrupt, which can arrive after this request.
    for _ in 0..5000 {
        if File::open(device)?.seek(SeekFrom::End(0))? > 4096 {
            mounts::place_workspace(mounts::open_workspace(device)?)?;
            return Ok(drives::hold_workspace()?);
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    bail!("the workspace drive did not appear")
}
