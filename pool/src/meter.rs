//! Counting, on the host, what an awake sandbox uses.

use std::time::Duration;

use simmer_protocol::unix_ms;
use simmer_runtime::Machine;
use simmer_store::Amounts;

/// Where a machine's counters stood at one time.
#[derive(Debug, Clone, Copy)]
pub struct Reading {
    pub at_ms: u64,
    pub cpu: Duration,
}

impl Reading {
    pub fn of(machine: &dyn Machine) -> Self {
        Self { at_ms: unix_ms(), cpu: machine.cpu_time() }
    }

    /// Moves on to now, and gives what was used meanwhile. Memory counts as what was promised.
    pub fn advance(&mut self, machine: &dyn Machine, memory_mib: u32) -> Amounts {
        let now = Self::of(machine);
        // The counter is gone with the machine, and the clock can be set back.
        let later = Self { at_ms: now.at_ms.max(self.at_ms), cpu: now.cpu.max(self.cpu) };
        let before = std::mem::replace(self, later);
        let active_ms = later.at_ms - before.at_ms;
        Amounts {
            cpu_us: (later.cpu - before.cpu).as_micros() as u64,
            active_ms,
            memory_mib_ms: active_ms * u64::from(memory_mib),
            ..Amounts::default()
        }
    }
}
