//! Correcting a guest kernel's count of CPU time, which includes the wait for a core of the host.

use std::fs::File;
use std::os::unix::fs::FileExt;

use simmer_sys::procfs::CpuTimes;

use crate::host_cpu::Reading;

/// `/proc/stat` counts in steps of this, so less than one may show as one.
const TICK_US: u64 = 10_000;

/// What the whole sandbox has used at one instant.
#[derive(Clone, Copy)]
pub struct Tally {
    charged_us: u64,
    source: Source,
}

#[derive(Clone, Copy)]
enum Source {
    Gvisor { host: Reading, memory_kib: u64 },
    MicroVm(CpuTimes),
}

fn used_memory_kib() -> u64 {
    let info = rustix::system::sysinfo();
    ((info.totalram - info.freeram) * u64::from(info.mem_unit)) >> 10
}

impl Tally {
    pub(super) fn in_gvisor(charged_us: impl FnOnce() -> u64) -> Option<Self> {
        let source = Source::Gvisor { host: Reading::take().ok()?, memory_kib: used_memory_kib() };
        Some(Self { charged_us: charged_us(), source })
    }

    pub(super) fn in_microvm(charged_us: u64, proc_stat: &File) -> Option<Self> {
        let mut start = [0; 256];
        let length = proc_stat.read_at(&mut start, 0).ok()?;
        let times = CpuTimes::parse(str::from_utf8(&start[..length]).ok()?)?;
        Some(Self { charged_us, source: Source::MicroVm(times) })
    }

    /// gVisor does not say which pages processes share, but together they hold no more than this.
    pub fn memory_gained_kib(self) -> Option<u64> {
        let Source::Gvisor { memory_kib, .. } = self.source else { return None };
        Some(used_memory_kib().saturating_sub(memory_kib))
    }

    /// Takes the wait for a core out of time that was charged since `earlier`.
    pub fn without_waiting(self, earlier: Self, charged_us: u64) -> u64 {
        let all = self.charged_us.saturating_sub(earlier.charged_us).max(charged_us);
        let real = match (self.source, earlier.source) {
            (Source::Gvisor { host: now, .. }, Source::Gvisor { host: then, .. }) => {
                now.since(then)
            }
            (Source::MicroVm(now), Source::MicroVm(then)) => {
                let stolen = now.stolen_us.saturating_sub(then.stolen_us + TICK_US);
                // Time is also stolen from a core that is idle, and that was charged to nobody.
                Some(all.saturating_sub(stolen).max(now.busy_us.saturating_sub(then.busy_us)))
            }
            _ => None,
        };
        match real {
            Some(real) if real < all => (charged_us as f64 * real as f64 / all as f64) as u64,
            _ => charged_us,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// All figures are in milliseconds, and `all` is what the whole guest was charged.
    fn corrected(charged: u64, all: u64, busy: u64, stolen: u64) -> u64 {
        let tally = |all: u64, busy: u64, stolen: u64| Tally {
            charged_us: all * 1000,
            source: Source::MicroVm(CpuTimes { busy_us: busy * 1000, stolen_us: stolen * 1000 }),
        };
        tally(all, busy, stolen).without_waiting(tally(0, 0, 0), charged * 1000) / 1000
    }

    #[test]
    fn stolen_time_is_shared_out_among_execs() {
        assert_eq!(corrected(1000, 1000, 240, 760), 250);
        assert_eq!(corrected(400, 1000, 240, 760), 100);
    }

    #[test]
    fn a_short_exec_keeps_its_exact_count() {
        assert_eq!(corrected(7, 7, 0, 10), 7);
        assert_eq!(corrected(7, 7, 20, 0), 7);
    }

    #[test]
    fn time_that_was_stolen_while_a_program_slept_earns_it_nothing() {
        assert_eq!(corrected(500, 500, 500, 5000), 500);
    }
}
