//! What `/proc` says about the machine as a whole. Sizes are in bytes.

use std::fs;

use anyhow::Context;

pub const MIB: f64 = 1024.0 * 1024.0;
const KERNEL_FIELDS: [&str; 5] = ["Slab", "KernelStack", "PageTables", "Percpu", "VmallocUsed"];

#[derive(Debug, Clone, Copy)]
pub struct Memory {
    pub kernel: f64,
    pub page_cache: f64,
}

pub fn cores() -> u32 {
    std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32)
}

pub fn describe() -> anyhow::Result<String> {
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let model = field(&cpus, "model name").unwrap_or("an unnamed CPU");
    let total = bytes(&fs::read_to_string("/proc/meminfo")?, "MemTotal").context("no MemTotal")?;
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let gib = total / MIB / 1024.0;
    Ok(format!("{} cores of {model}, {gib:.0} GiB, Linux {}", cores(), kernel.trim()))
}

/// CPU time that all cores have spent working since boot, kernel threads included.
pub fn busy_seconds() -> anyhow::Result<f64> {
    Ok(simmer_sys::procfs::busy_time().context("cannot read /proc/stat")?.as_secs_f64())
}

fn sum(names: &[&str]) -> anyhow::Result<f64> {
    let text = fs::read_to_string("/proc/meminfo")?;
    Ok(names.iter().filter_map(|name| bytes(&text, name)).sum())
}

pub fn memory() -> anyhow::Result<Memory> {
    Ok(Memory { kernel: sum(&KERNEL_FIELDS)?, page_cache: sum(&["Cached", "Buffers"])? })
}

/// The kernel's own memory without its caches, and shared memory.
pub fn unreclaimable_bytes() -> anyhow::Result<f64> {
    sum(&["SUnreclaim", "KernelStack", "PageTables", "Percpu", "VmallocUsed", "Shmem"])
}

pub fn seconds(ticks: u64) -> f64 {
    ticks as f64 / rustix::param::clock_ticks_per_second() as f64
}

/// Reads a line such as `Pss:  12 kB`.
pub fn bytes(text: &str, name: &str) -> Option<f64> {
    Some(field(text, name)?.strip_suffix(" kB")?.parse::<f64>().ok()? * 1024.0)
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_found_by_its_whole_name() {
        assert_eq!(bytes("SwapCached: 1 kB\nCached:    2 kB\n", "Cached"), Some(2048.0));
        assert_eq!(bytes("Pss_Anon: 1 kB\n", "Pss"), None);
    }
}
