//! A short history of what each leased sandbox uses. It is kept in memory only.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use simmer_protocol::services::{Measure, Service};
use simmer_protocol::unix_ms;

use super::{Phase, Sandbox};
use crate::Engine;

const EVERY: Duration = Duration::from_secs(5);
/// An hour's worth.
const KEPT: usize = 720;
const PATIENCE: Duration = Duration::from_secs(2);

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

#[derive(Default)]
pub struct History {
    samples: VecDeque<Sample>,
    cpu_us: u64,
}

impl Sandbox {
    /// Oldest first, and up to now if the sandbox is awake. It neither wakes nor keeps awake.
    pub async fn usage(&self) -> Vec<Sample> {
        self.sample().await;
        self.state.lock().usage.samples.iter().copied().collect()
    }

    async fn sample(&self) -> Option<()> {
        let machine = match &self.state.lock().phase {
            Phase::Active { machine, .. } => machine.clone(),
            _ => return None,
        };
        let asking = machine.agent().ask(Service::Measure, None);
        let Measure { cpu_us, memory, disk_used, disk_total } =
            tokio::time::timeout(PATIENCE, asking).await.ok()?.ok()?;
        let (memory_used, memory_cached) = memory.or_else(|| machine.memory())?;
        let (state, at_ms) = (&mut *self.state.lock(), unix_ms());
        let History { samples, cpu_us: before } = &mut state.usage;
        let since_ms = samples.back().map_or(state.record.created_us / 1000, |last| last.at_ms);
        // A caller that polls fast must not push the hour out.
        if samples.is_empty() || at_ms >= since_ms + 1000 {
            let used_us = cpu_us.saturating_sub(std::mem::replace(before, cpu_us));
            let cores = used_us as f64 / 1000.0 / at_ms.saturating_sub(since_ms).max(1) as f64;
            let cores = cores.min(state.record.pin.resources.vcpu.into());
            samples.drain(..(samples.len() + 1).saturating_sub(KEPT));
            samples.push_back(Sample {
                at_ms,
                cores,
                memory_used,
                memory_cached,
                disk_used,
                disk_total,
            });
        }
        Some(())
    }
}

pub async fn keep_history(engine: Arc<Engine>) {
    let rounds = async {
        loop {
            tokio::time::sleep(EVERY).await;
            let sample = |sandbox: Arc<Sandbox>| async move {
                sandbox.sample().await;
            };
            stream::iter(engine.leased_sandboxes()).for_each_concurrent(16, sample).await;
        }
    };
    engine.closing.run_until_cancelled::<_>(rounds).await.unwrap_or(())
}
