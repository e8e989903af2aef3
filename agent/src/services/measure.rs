//! What the sandbox uses, as seen from inside.

use simmer_protocol::services::Measure;

use crate::exec::Processes;
use crate::failure::{Explain, Result};
use crate::guest::Kernel;
use crate::small_files::read_config;

pub fn take(processes: &Processes, kernel: Kernel) -> Result<Measure> {
    let disk = rustix::fs::statvfs("/").or_cannot("measure the disk")?;
    Ok(Measure {
        cpu_us: processes.cpu_us()?,
        memory: (kernel != Kernel::Shared).then(memory).flatten(),
        disk_used: disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize,
        disk_total: disk.f_blocks * disk.f_frsize,
    })
}

fn memory() -> Option<(u64, u64)> {
    let table = read_config("/proc/meminfo");
    let bytes = |name: &str| {
        let value = table.lines().find_map(|line| line.strip_prefix(name))?;
        Some(value.trim_end_matches("kB").trim().parse::<u64>().ok()? * 1024)
    };
    Some((bytes("MemTotal:")?.saturating_sub(bytes("MemAvailable:")?), bytes("Cached:")?))
}
