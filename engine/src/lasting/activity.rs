//! Telling whether a sandbox that nobody is calling is at work.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use simmer_protocol::{Reply, Request};

use super::Sandbox;

/// The share of a core above which background processes count as work.
const NOTABLE_CPU: f64 = 0.02;
/// CPU time that a look at the counters can itself account for.
const OWN_CPU: Duration = Duration::from_millis(2);
/// Bytes a second. These are above what keep-alives, and a line in a log now and then, come to.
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

/// Cleared by every call.
#[derive(Default)]
pub struct Activity {
    last: Option<Reading>,
    /// Whether the last two readings showed no work between them.
    pub was_quiet: bool,
}

impl Activity {
    pub fn last_look(&self) -> Option<Instant> {
        self.last.map(|reading| reading.at)
    }
}

/// A sandbox's processes that were killed for memory.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct OomKills {
    /// Before it last started from its files, which sets its own count back.
    earlier: u64,
    counted: u64,
}

impl OomKills {
    pub fn total(self) -> u64 {
        self.earlier.saturating_add(self.counted)
    }

    pub(crate) fn note(&mut self, count: u64) {
        self.counted = self.counted.max(count);
    }

    pub(super) fn start_again(&mut self) {
        *self = Self { earlier: self.total(), counted: 0 };
    }
}

impl Sandbox {
    /// Reads its counters, and counts notable use since the last reading as activity.
    pub(super) async fn watch_activity(&self) {
        let Some(machine) = self.state.lock().phase.machine() else { return };
        let reply = machine.agent().call(&Request::Usage, Duration::from_secs(5)).await;
        let (state, at) = (&mut *self.state.lock(), Instant::now());
        // An agent that cannot answer is most likely starved by its own programs.
        let Ok(Reply::Usage(usage)) = reply else {
            (state.last_active, state.activity) = (at, Activity::default());
            return;
        };
        state.record.oom_kills.note(usage.oom_kills);
        let (disk, network) = (usage.disk_traffic, self.gate.traffic());
        let reading = Reading { at, cpu_us: usage.cpu_us, disk, network };
        if let Some(before) = state.activity.last.replace(reading) {
            state.activity.was_quiet = !reading.shows_work_since(before);
            if !state.activity.was_quiet {
                state.last_active = at;
            }
        }
    }
}
