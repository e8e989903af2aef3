//! The last quarter of an hour of the metrics, so that the overview opens with its charts drawn.
//!
//! It reads what Prometheus would, and so adds nothing to a request's path.

use std::collections::{HashMap, VecDeque};
use std::sync::Weak;
use std::time::Duration;

use simmer_protocol::unix_ms;
use tokio::time::MissedTickBehavior;

use crate::App;
use crate::telemetry::BUCKETS;

pub const STEP_SECONDS: usize = 2;
pub const KEPT_SECONDS: usize = 900;

/// How many fell in each of [`BUCKETS`], and then beyond them.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Histogram(pub [u64; BUCKETS.len() + 1]);

impl Histogram {
    pub fn count(&self) -> u64 {
        self.0.iter().sum()
    }

    /// Estimated as Prometheus does, so that the console and the dashboards agree.
    pub fn quantile_ms(&self, quantile: f64) -> Option<f64> {
        let mut rank = quantile * self.count() as f64;
        for (at, count) in self.0.map(|count| count as f64).into_iter().enumerate() {
            if count > 0.0 && rank <= count {
                let low = at.checked_sub(1).map_or(0.0, |below| BUCKETS[below]);
                let high = BUCKETS.get(at).unwrap_or(&low);
                return Some((low + (high - low) * rank / count) * 1000.0);
            }
            rank -= count;
        }
        None
    }
}

/// A metric's lines, each as its labels and its value.
pub fn series<'a>(metrics: &'a str, name: &'a str) -> impl Iterator<Item = (Labels<'a>, u64)> {
    metrics.lines().filter_map(move |line| {
        let (labels, value) = line.strip_prefix(name)?.strip_prefix('{')?.rsplit_once("} ")?;
        Some((Labels(labels), value.parse::<f64>().ok()? as u64))
    })
}

/// No value of ours holds a comma or a quote.
pub struct Labels<'a>(&'a str);

impl<'a> Labels<'a> {
    pub fn get(&self, name: &str) -> &'a str {
        let value = self.0.split(',').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        value.unwrap_or_default().trim_matches('"')
    }
}

/// What happened in one step, and how the pools stood at its end.
#[derive(Default)]
pub struct Sample {
    pub number: usize,
    pub at_ms: u64,
    pub ready: usize,
    pub target: usize,
    pub refused: u64,
    /// They are kept by template and source.
    activations: Vec<((String, String), Histogram)>,
}

/// The activations whose template and source are `wanted`.
pub fn sum(samples: &[Sample], wanted: impl Fn(&str, &str) -> bool) -> Histogram {
    let mut sum = Histogram::default();
    for ((template, source), part) in samples.iter().flat_map(|sample| &sample.activations) {
        if wanted(template, source) {
            sum.0.iter_mut().zip(part.0).for_each(|(sum, count)| *sum += count);
        }
    }
    sum
}

#[derive(Default)]
pub struct History {
    samples: VecDeque<Sample>,
    /// These are the totals since the gateway started, as of the last sample.
    activations: HashMap<(String, String), Histogram>,
    refused: u64,
}

impl History {
    fn add(&mut self, metrics: &str, mut sample: Sample) {
        let (mut totals, mut below) = (HashMap::<_, Histogram>::new(), 0);
        // A histogram's lines come together, in order, and each includes those before it.
        for (labels, up_to) in series(metrics, "simmer_activation_seconds_bucket") {
            let bound = labels.get("le").parse().unwrap_or(f64::INFINITY);
            let at = BUCKETS.partition_point(|other| *other < bound);
            let key = (labels.get("template").to_owned(), labels.get("source").to_owned());
            totals.entry(key).or_default().0[at] = up_to.saturating_sub(below);
            below = if at == BUCKETS.len() { 0 } else { up_to };
        }
        for (key, total) in &totals {
            let before = self.activations.get(key).copied().unwrap_or_default();
            let new = Histogram(std::array::from_fn(|at| total.0[at].saturating_sub(before.0[at])));
            sample.activations.extend((new.count() > 0).then(|| (key.clone(), new)));
        }
        // A team that is over its own quota says nothing of the host.
        let refusals = series(metrics, "simmer_refused_total")
            .filter(|(labels, _)| ["memory", "queue"].contains(&labels.get("reason")));
        let refused = refusals.map(|(_, count)| count).sum::<u64>();
        sample.refused = refused.saturating_sub(self.refused);
        sample.number = self.samples.back().map_or(0, |last| last.number + 1);
        (self.activations, self.refused) = (totals, refused);
        if self.samples.len() == KEPT_SECONDS / STEP_SECONDS {
            self.samples.pop_front();
        }
        self.samples.push_back(sample);
    }

    /// The oldest is first.
    pub fn last(&mut self, seconds: usize) -> &[Sample] {
        let all = self.samples.make_contiguous();
        &all[all.len().saturating_sub(seconds / STEP_SECONDS)..]
    }
}

pub async fn record(app: Weak<App>) {
    let mut steps = tokio::time::interval(Duration::from_secs(STEP_SECONDS as u64));
    steps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        steps.tick().await;
        let Some(app) = app.upgrade() else { return };
        let (pools, metrics) = (app.pools.list(), app.telemetry.render());
        let sample = Sample {
            at_ms: unix_ms(),
            ready: pools.iter().map(|pool| pool.ready).sum(),
            target: pools.iter().map(|pool| pool.target).sum(),
            ..Sample::default()
        };
        app.console.history.lock().add(&metrics, sample);
    }
}

#[cfg(test)]
mod tests {
    use metrics_exporter_prometheus::PrometheusBuilder;

    use super::*;

    #[test]
    fn a_period_holds_only_what_happened_in_it() {
        let recorder = PrometheusBuilder::new().set_buckets(&BUCKETS).unwrap().build_recorder();
        let mut history = History::default();
        let mut step = |activations: &[(&'static str, &'static str, f64)], reason: &'static str| {
            metrics::with_local_recorder(&recorder, || {
                for &(template, source, seconds) in activations {
                    let labels = [("template", template), ("source", source)];
                    metrics::histogram!("simmer_activation_seconds", &labels).record(seconds);
                }
                metrics::counter!("simmer_refused_total", "reason" => reason).increment(1);
            });
            history.add(&recorder.handle().render(), Sample::default());
        };
        step(&[("a", "warm", 0.0002), ("a", "cold", 99.0)], "memory");
        step(&[("a", "warm", 0.02), ("b@team", "warm", 0.02)], "rate");

        let latest = sum(history.last(STEP_SECONDS), |_, _| true);
        assert_eq!((latest.count(), latest.quantile_ms(0.5).map(f64::round)), (2, Some(18.0)));
        let all = history.last(KEPT_SECONDS);
        assert_eq!(all.iter().map(|sample| sample.refused).collect::<Vec<_>>(), [1, 0]);
        assert_eq!(sum(all, |template, _| template == "a").count(), 3);
        assert_eq!(sum(all, |_, source| source == "cold").quantile_ms(0.99), Some(30_000.0));
        assert_eq!(sum(all, |_, source| source == "resume").quantile_ms(0.5), None);
    }

    #[test]
    fn old_samples_are_dropped() {
        let mut history = History::default();
        (0..1000).for_each(|_| history.add("", Sample::default()));
        let kept = history.last(usize::MAX);
        assert_eq!((kept.len(), kept[0].number), (450, 550));
    }
}
