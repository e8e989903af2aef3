//! Telling whether a sandbox that nobody is calling is at work.

use std::time::Duration;

use simmer_protocol::Usage;
use tokio::time::Instant;

/// The share of a core above which background processes count as work.
const NOTABLE_CPU: f64 = 0.02;
/// CPU time that a look at the counters can itself account for.
const OWN_CPU: Duration = Duration::from_millis(2);
/// These are bytes a second, and above what keep-alives, and a line in a log now and then, come to.
const NOTABLE_NETWORK: f64 = 1024.0;
const NOTABLE_DISK: f64 = 16384.0;

#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    cpu_us: u64,
    disk: u64,
    network: u64,
}

impl Reading {
    fn shows_work_since(self, before: Self) -> bool {
        let (time, cpu_us) = (self.at - before.at, self.cpu_us.saturating_sub(before.cpu_us));
        let exceeds = |now: u64, then, rate| now.abs_diff(then) as f64 > rate * time.as_secs_f64();
        Duration::from_micros(cpu_us) > OWN_CPU + time.mul_f64(NOTABLE_CPU)
            || exceeds(self.disk, before.disk, NOTABLE_DISK)
            || exceeds(self.network, before.network, NOTABLE_NETWORK)
    }
}

/// Every call clears this.
#[derive(Default)]
pub struct Activity {
    last: Option<Reading>,
    /// Whether the last two readings showed no work between them.
    pub was_quiet: bool,
}

impl Activity {
    /// Takes the agent's counters and the network's. Returns whether they show work since the last.
    pub fn note(&mut self, usage: &Usage, network: u64) -> bool {
        let reading =
            Reading { at: Instant::now(), cpu_us: usage.cpu_us, disk: usage.disk_traffic, network };
        let Some(before) = self.last.replace(reading) else { return false };
        self.was_quiet = !reading.shows_work_since(before) && !usage.is_kept_awake;
        !self.was_quiet
    }

    pub fn last_look(&self) -> Option<Instant> {
        self.last.map(|reading| reading.at)
    }
}
