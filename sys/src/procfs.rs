//! What `/proc` says of the host, and of processes that have no cgroup to ask.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

/// CPU time that all cores have spent working since boot, kernel threads included.
pub fn busy_time() -> io::Result<Duration> {
    let times = CpuTimes::parse(&fs::read_to_string("/proc/stat")?);
    Ok(Duration::from_micros(times.ok_or(io::ErrorKind::InvalidData)?.busy_us))
}

/// Counts the cores that [`busy_time`] covers, which may be more than this process may use.
pub fn cores() -> io::Result<usize> {
    let stat = fs::read_to_string("/proc/stat")?;
    Ok(stat.lines().skip(1).filter(|line| line.starts_with("cpu")).count())
}

/// What all cores together have done since boot.
#[derive(Clone, Copy)]
pub struct CpuTimes {
    pub busy_us: u64,
    /// The time for which a hypervisor kept them waiting.
    pub stolen_us: u64,
}

impl CpuTimes {
    /// It needs only the first line of `/proc/stat`.
    pub fn parse(stat: &str) -> Option<Self> {
        let columns = stat.lines().next()?.split_whitespace().skip(1);
        let ticks: Vec<u64> = columns.map(|ticks| ticks.parse().ok()).collect::<Option<_>>()?;
        let [user, nice, system, _idle, _iowait, irq, softirq, steal, ..] = ticks[..] else {
            return None;
        };
        let busy_us = microseconds(user + nice + system + irq + softirq);
        Some(Self { busy_us, stolen_us: microseconds(steal) })
    }
}

fn microseconds(ticks: u64) -> u64 {
    ticks * (1_000_000 / rustix::param::clock_ticks_per_second())
}

/// The processes that the `proc` file system in `folder` shows, in order.
pub fn pids(folder: &Path) -> Vec<i32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// A process's `stat` file, from its state on.
pub struct Stat(String);

impl Stat {
    pub fn read(folder: &Path, pid: i32) -> Option<Self> {
        Self::parse(&fs::read(folder.join(format!("{pid}/stat"))).ok()?)
    }

    /// A process chooses its own name, which may hold spaces and brackets.
    fn parse(line: &[u8]) -> Option<Self> {
        let name_end = line.iter().rposition(|byte| *byte == b')')?;
        Some(Self(str::from_utf8(&line[name_end + 1..]).ok()?.trim().into()))
    }

    /// Numbered as in proc(5).
    fn field(&self, number: usize) -> u64 {
        self.0.split(' ').nth(number - 3).and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    pub fn is_stopped(&self) -> bool {
        self.0.starts_with('T')
    }

    pub fn has_ended(&self) -> bool {
        self.0.starts_with(['Z', 'X'])
    }

    /// Whether it runs, or waits for a core.
    pub fn is_runnable(&self) -> bool {
        self.0.starts_with('R')
    }

    /// Whether it waits for a disk, or for the child of a `vfork`.
    pub fn is_blocked(&self) -> bool {
        self.0.starts_with('D')
    }

    pub fn session(&self) -> u64 {
        self.field(6)
    }

    pub fn is_kernel_thread(&self) -> bool {
        self.field(9) & libc::PF_KTHREAD as u64 != 0
    }

    /// Gives its own CPU time, and that of the children that it has waited for.
    pub fn cpu_us(&self) -> u64 {
        microseconds((14..=17).map(|number| self.field(number)).sum())
    }
}

/// A line that starts with `pid`, and that no other process before or after will have.
pub fn birth_mark(pid: i32) -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{pid} {} {boot}", Stat::read(Path::new("/proc"), pid)?.field(22)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_waiting_and_stolen_time_is_not_work() {
        let times = CpuTimes::parse("cpu  1 2 4 1000 2000 8 16 4000 0 0\ncpu0 1").unwrap();
        assert_eq!((times.busy_us, times.stolen_us), (310_000, 40_000_000));
    }

    #[test]
    fn a_name_cannot_pass_for_other_fields() {
        let stat =
            Stat::parse(b"7 (a) T \xff) S 1 7 7 0 -1 0 0 0 0 0 100 200 300 400 20\n").unwrap();
        assert!(!stat.is_stopped());
        assert_eq!(stat.cpu_us(), 10_000_000);
    }
}
