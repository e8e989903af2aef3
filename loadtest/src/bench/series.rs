//! One measurement, gathered over rounds that alternate with those of others.

use std::time::{Duration, Instant};

use super::findings::{Findings, cell};
use super::pace::{LONGEST_WAIT, Pace};
use crate::driver::{self, Plan};
use crate::measurement::{Measurement, Recorder};
use crate::outcome::Outcome;
use crate::schedule::{Arrivals, Load};
use crate::table::Table;

/// This is enough that a gateway refuses requests before the generator does.
const MOST_IN_FLIGHT: u32 = 8192;

#[derive(Default)]
pub struct Series {
    recorder: Recorder,
    elapsed: Duration,
}

/// A plan that ends at `duration` or after `requests`.
pub fn plan(load: Load, duration: Duration, requests: u64) -> Plan {
    Plan {
        load,
        duration,
        max_requests: requests,
        max_in_flight: MOST_IN_FLIGHT,
        timeout: LONGEST_WAIT,
    }
}

pub fn steady(rate: f64) -> Load {
    Load::Open { rate, arrivals: Arrivals::Constant }
}

impl Series {
    /// Adds a round, and returns how long it took.
    pub async fn drive<F, Fut>(
        &mut self,
        pace: &Pace,
        plan: Plan,
        op: F,
    ) -> anyhow::Result<Duration>
    where
        F: Fn(u64) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Outcome> + Send + 'static,
    {
        let elapsed =
            driver::drive_into(&mut self.recorder, plan, pace.control.clone(), op).await?;
        self.elapsed += elapsed;
        pace.check().map(|()| elapsed)
    }

    /// Adds one request.
    pub async fn time(&mut self, request: impl Future<Output = Outcome>) {
        let start = Instant::now();
        let outcome = request.await;
        let latency = start.elapsed();
        self.add([(latency, outcome)], latency);
    }

    /// Adds a round that was timed elsewhere.
    pub fn add(&mut self, runs: impl IntoIterator<Item = (Duration, Outcome)>, elapsed: Duration) {
        for (latency, outcome) in runs {
            self.recorder.record(Duration::ZERO, None, latency, outcome);
        }
        self.elapsed += elapsed;
    }

    pub fn finish(self) -> Measurement {
        // Rounds share no clock, so a timeline of them would mislead.
        Measurement { timeline: Vec::new(), ..self.recorder.finish(self.elapsed) }
    }
}

pub fn p50(run: &Measurement) -> Option<f64> {
    run.latency.as_ref().map(|times| times.p50_ms)
}

pub fn p99(run: &Measurement) -> Option<f64> {
    run.latency.as_ref().map(|times| times.p99_ms)
}

/// `None` for a run that did not go through a gateway.
pub fn cold_percent(run: &Measurement) -> Option<f64> {
    let cold = run.latency_by_source.get("cold").map_or(0, |times| times.count);
    (!run.latency_by_source.is_empty()).then(|| 100.0 * cold as f64 / run.ok as f64)
}

pub fn ratio(over: Option<f64>, under: Option<f64>) -> Option<f64> {
    Some(over? / under?).filter(|ratio| ratio.is_finite())
}

/// Adds a table, and returns the medians.
pub fn show<const N: usize>(found: &mut Findings, rows: [(String, Series); N]) -> [Option<f64>; N] {
    let mut table = Table::new(["Milliseconds", "p50", "p99"]);
    let medians = rows.map(|(label, series)| {
        let run = series.finish();
        found.keep(&label, &run);
        table.row([label, cell(p50(&run)), cell(p99(&run))]);
        p50(&run)
    });
    found.table(&table);
    medians
}
