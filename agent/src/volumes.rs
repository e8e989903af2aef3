//! Mounting the workspace, and read-only versions of others.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use simmer_protocol::launch::volume_name;

use crate::guest::{Kernel, SHARED};
use crate::{disks, drives, mounts};

pub async fn mount(kernel: Kernel, slot: Option<usize>, path: &str) -> Result<()> {
    fs::create_dir_all(path)?;
    match kernel {
        Kernel::Shared => {}
        Kernel::Gvisor => {
            rustix::mount::mount_bind(format!("{SHARED}/{}", volume_name(slot)), path)?
        }
        Kernel::MicroVm => mount_drive(slot, path).await?,
    }
    if slot.is_none() {
        disks::add_workspace(path);
    }
    Ok(())
}

async fn mount_drive(slot: Option<usize>, path: &str) -> Result<()> {
    let device = format!("/dev/vd{}", char::from(slot.map_or(b'c', |slot| b'd' + slot as u8)));
    let device = Path::new(&device);
    // The kernel learns of the swap from an interrupt, which can arrive after this request.
    for _ in 0..5000 {
        if File::open(device)?.seek(SeekFrom::End(0))? <= 4096 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        } else if slot.is_some() {
            return mounts::place_volume(mounts::detached("ext4", device, &["ro"])?, path);
        } else {
            mounts::place_volume(mounts::open_workspace(device)?, path)?;
            return Ok(drives::hold_workspace(path)?);
        }
    }
    bail!("its drive did not appear")
}
