//! Disk space kept back so that, on a full disk, a delete can still be recorded.

use std::fs::{self, File};
use std::path::Path;

use rustix::fs::FallocateFlags;

const SIZE: u64 = 8 << 20;

/// Gives the reserve up if the disk is full, and takes it again once there is room.
pub fn balance(data_dir: &Path) {
    let Ok(disk) = rustix::fs::statvfs(data_dir) else { return };
    let (path, free) = (data_dir.join("reserve"), disk.f_bavail * disk.f_frsize);
    if free < SIZE / 8 {
        let _ = fs::remove_file(path);
    } else if free > SIZE * 8
        && let Ok(file) = File::create_new(path)
    {
        let _ = rustix::fs::fallocate(file, FallocateFlags::empty(), 0, SIZE);
    }
}
