//! Latency histograms and their summaries.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Anything longer is recorded as this, which bounds a histogram's memory.
const LONGEST: Duration = Duration::from_secs(30 * 24 * 3600);
const CURVE_POINTS_PER_NINE: f64 = 10.0;

/// An HDR histogram of times, exact to three significant digits.
#[derive(Debug, Clone)]
pub struct Histogram(hdrhistogram::Histogram<u64>);

impl Default for Histogram {
    fn default() -> Self {
        Self(hdrhistogram::Histogram::new(3).expect("three digits is a valid precision"))
    }
}

impl Histogram {
    pub fn record(&mut self, time: Duration) {
        self.0.record(time.min(LONGEST).as_nanos() as u64).expect("the histogram resizes itself");
    }

    pub fn record_ms(&mut self, ms: f64) {
        self.record(Duration::try_from_secs_f64(ms.max(0.0) / 1e3).unwrap_or(LONGEST));
    }

    pub fn quantile_ms(&self, quantile: f64) -> f64 {
        self.0.value_at_quantile(quantile) as f64 / 1e6
    }

    /// `None` when nothing was recorded, so that no data never reads as zero latency.
    pub fn summary(&self) -> Option<Summary> {
        let count = self.0.len();
        // The curve stops where the data does: n samples say nothing beyond 1 - 1/n.
        let steps = ((count.max(1) as f64).log10() * CURVE_POINTS_PER_NINE).ceil() as u32;
        let curve = (0..=steps)
            .map(|step| 1.0 - 10f64.powf(-f64::from(step) / CURVE_POINTS_PER_NINE))
            .map(|quantile| (quantile, self.quantile_ms(quantile)));
        (count > 0).then(|| Summary {
            count,
            mean_ms: self.0.mean() / 1e6,
            min_ms: self.0.min() as f64 / 1e6,
            p50_ms: self.quantile_ms(0.5),
            p90_ms: self.quantile_ms(0.9),
            p99_ms: self.quantile_ms(0.99),
            p999_ms: self.quantile_ms(0.999),
            max_ms: self.quantile_ms(1.0),
            curve: curve.collect(),
        })
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Summary {
    pub count: u64,
    pub mean_ms: f64,
    pub min_ms: f64,
    pub p50_ms: f64,
    pub p90_ms: f64,
    pub p99_ms: f64,
    pub p999_ms: f64,
    pub max_ms: f64,
    /// Pairs of quantile and milliseconds, for a percentile plot.
    pub curve: Vec<(f64, f64)>,
}

impl Summary {
    /// The headings of [`Summary::cells`].
    pub const COLUMNS: [&str; 7] = ["count", "mean", "p50", "p90", "p99", "p99.9", "max"];

    pub fn cells(&self) -> impl Iterator<Item = String> + use<> {
        let times =
            [self.mean_ms, self.p50_ms, self.p90_ms, self.p99_ms, self.p999_ms, self.max_ms];
        std::iter::once(self.count.to_string()).chain(times.map(figure))
    }
}

/// Formats a number with about three significant digits.
pub fn figure(value: f64) -> String {
    let decimals = match value.abs() {
        0.0 | 99.95.. => 0,
        9.995.. => 1,
        0.9995.. => 2,
        _ => 3,
    };
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_keep_three_digits_and_the_tail() {
        let mut histogram = Histogram::default();
        assert!(histogram.summary().is_none());
        (1..=999).for_each(|ms| histogram.record(Duration::from_millis(ms)));
        histogram.record(Duration::from_secs(60));
        let summary = histogram.summary().unwrap();
        assert_eq!(summary.count, 1000);
        for (got, want) in [(summary.p50_ms, 500.0), (summary.p99_ms, 990.0), (summary.max_ms, 6e4)]
        {
            assert!((got / want - 1.0).abs() < 0.002, "{got} is not {want}");
        }
    }

    #[test]
    fn absurd_times_from_a_server_are_still_counted() {
        let mut histogram = Histogram::default();
        [-1.0, 1e300, f64::NAN].into_iter().for_each(|ms| histogram.record_ms(ms));
        assert_eq!(histogram.summary().unwrap().count, 3);
    }
}
