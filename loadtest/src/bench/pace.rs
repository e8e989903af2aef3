//! Waiting. Every wait is bounded and fails after Ctrl-C, so that the clean-up always runs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use tokio::signal::unix::{SignalKind, signal};

use super::host;
use crate::driver::Control;

/// The longest that a request or a change of state may take.
pub const LONGEST_WAIT: Duration = Duration::from_secs(120);
const QUIET_WINDOW: Duration = Duration::from_millis(100);
/// One tick of the kernel's accounting, with room for rounding.
const QUIET_CPU_S: f64 = 0.015;

#[derive(Clone, Default)]
pub struct Pace {
    pub control: Arc<Control>,
}

pub struct Wait<'a> {
    pace: &'a Pace,
    what: &'static str,
    start: Instant,
}

impl Pace {
    pub fn stopped_by_signals() -> anyhow::Result<Self> {
        let pace = Self::default();
        for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
            let (mut signals, control) = (signal(kind)?, pace.control.clone());
            tokio::spawn(async move {
                signals.recv().await;
                control.stop();
            });
        }
        Ok(pace)
    }

    pub fn check(&self) -> anyhow::Result<()> {
        ensure!(!self.control.is_stopped(), "interrupted");
        Ok(())
    }

    pub async fn sleep(&self, time: Duration) -> anyhow::Result<()> {
        tokio::time::sleep(time).await;
        self.check()
    }

    pub fn wait_for(&self, what: &'static str) -> Wait<'_> {
        Wait { pace: self, what, start: Instant::now() }
    }

    /// Waits for the whole machine to be idle, and says whether it became so.
    pub async fn quiet(&self, longest: Duration) -> anyhow::Result<bool> {
        let start = Instant::now();
        while start.elapsed() < longest {
            let before = host::busy_seconds()?;
            self.sleep(QUIET_WINDOW).await?;
            if host::busy_seconds()? - before < QUIET_CPU_S {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Wait<'_> {
    /// Sleeps before the next look: longer as time passes, to leave the CPU to what is awaited.
    pub async fn again(&mut self) -> anyhow::Result<()> {
        let waited = self.start.elapsed();
        ensure!(waited < LONGEST_WAIT, "gave up waiting for {}", self.what);
        let gap = (waited / 10).clamp(Duration::from_millis(5), Duration::from_millis(500));
        self.pace.sleep(gap).await
    }
}
