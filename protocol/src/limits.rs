//! What one exec may use, and what it has used.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Each is over all of the exec's processes, and applies within the sandbox's own limits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    pub cpu_us: Option<u64>,
    pub memory_kib: Option<u64>,
    /// Threads count too.
    pub processes: Option<u64>,
    /// This is for both streams together.
    pub output_bytes: Option<u64>,
    /// The last two are the kernel's own limits, for each file and each process.
    pub file_bytes: Option<u64>,
    pub stack_bytes: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    Timeout,
    Cpu,
    Memory,
    Processes,
    Output,
    File,
    /// The program got so little of the host that its timeout could not be judged.
    Starved,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Cost {
    pub cpu_us: u64,
    pub wall_us: u64,
    pub peak_memory_kib: u64,
}

/// How long an exec may take in all, if its timeout leaves out the time that it waits for a core.
pub fn starved_after(timeout: Duration) -> Duration {
    timeout * 20 + Duration::from_secs(60)
}
