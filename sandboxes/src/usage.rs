//! A short history of what a sandbox uses. It is kept in memory only.

use std::collections::VecDeque;
use std::time::Duration;

use simmer_protocol::services::Measure;
use tokio::time::Instant;

use crate::clock::unix_ms;
use crate::record::Record;

pub const EVERY: Duration = Duration::from_secs(5);
/// This many samples cover an hour.
const KEPT: usize = 720;

#[derive(Debug, Clone, Copy)]
pub struct Sample {
    pub at_ms: u64,
    /// The cores that were busy, on average since the sample before.
    pub cores: f64,
    pub memory_used: u64,
    pub memory_cached: u64,
    pub disk_used: u64,
    pub disk_total: u64,
}

pub struct History {
    pub samples: VecDeque<Sample>,
    /// When the timer takes the next sample.
    pub next: Instant,
    cpu_us: u64,
}

impl History {
    pub fn new() -> Self {
        Self { samples: VecDeque::new(), next: Instant::now() + EVERY, cpu_us: 0 }
    }

    pub fn add(
        &mut self,
        record: &Record,
        measure: &Measure,
        (memory_used, memory_cached): (u64, u64),
    ) {
        let (at_ms, &Measure { cpu_us, disk_used, disk_total, .. }) = (unix_ms(), measure);
        let since_ms = self.samples.back().map_or(record.created_us / 1000, |last| last.at_ms);
        // A caller that polls fast must not push the hour out.
        if !self.samples.is_empty() && at_ms < since_ms + 1000 {
            return;
        }
        let used_us = cpu_us.saturating_sub(std::mem::replace(&mut self.cpu_us, cpu_us));
        let cores = used_us as f64 / 1000.0 / at_ms.saturating_sub(since_ms).max(1) as f64;
        let cores = cores.min(record.template.resources.vcpu.into());
        if self.samples.len() == KEPT {
            self.samples.pop_front();
        }
        self.samples.push_back(Sample {
            at_ms,
            cores,
            memory_used,
            memory_cached,
            disk_used,
            disk_total,
        });
    }
}
