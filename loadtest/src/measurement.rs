//! The figures of one run, and how outcomes add up to them.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::outcome::{Failure, Outcome};
use crate::stats::{Histogram, Summary};

const MOST_INTERVALS: usize = 100;
/// With fewer requests in each interval, a timeline shows rounding rather than the rate.
const REQUESTS_PER_INTERVAL: usize = 20;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Measurement {
    pub elapsed_s: f64,
    pub requests: u64,
    pub ok: u64,
    /// The time from when a request was due to its checked answer. Failures have their own, in
    /// `errors`.
    pub latency: Option<Summary>,
    pub latency_by_source: BTreeMap<String, Summary>,
    /// The gateway's `activation.ms`.
    pub activation_by_source: BTreeMap<String, Summary>,
    pub steps: BTreeMap<String, Summary>,
    /// The part of the latency that passed before the generator began a request.
    pub send_delay: Option<Summary>,
    pub errors: BTreeMap<String, Errors>,
    pub timeline: Vec<Interval>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Errors {
    /// The detail of the first failure of this kind.
    pub example: String,
    pub latency: Summary,
}

/// The requests that were due in one stretch of the run.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Interval {
    /// The middle of the stretch.
    pub at_s: f64,
    pub ok_per_s: f64,
    pub errors_per_s: f64,
    pub p50_ms: Option<f64>,
    pub p99_ms: Option<f64>,
}

impl Measurement {
    pub fn failed(&self) -> u64 {
        self.requests.saturating_sub(self.ok)
    }

    /// The failed share of all requests, from 0 to 1.
    pub fn error_rate(&self) -> f64 {
        self.failed() as f64 / self.requests.max(1) as f64
    }

    /// Correct answers per second.
    pub fn goodput(&self) -> f64 {
        if self.elapsed_s > 0.0 { self.ok as f64 / self.elapsed_s } else { 0.0 }
    }

    pub fn wrong_answers(&self) -> u64 {
        self.errors.get(Failure::WRONG_ANSWER).map_or(0, |errors| errors.latency.count)
    }
}

#[derive(Default)]
pub struct Recorder {
    latency: Histogram,
    latency_by_source: BTreeMap<String, Histogram>,
    activation_by_source: BTreeMap<String, Histogram>,
    steps: BTreeMap<&'static str, Histogram>,
    send_delay: Histogram,
    errors: BTreeMap<String, (String, Histogram)>,
    /// Samples are kept singly, because the timeline's intervals depend on how long the run turns
    /// out to be.
    samples: Vec<Sample>,
}

struct Sample {
    due_s: f32,
    /// `None` for a failure.
    latency_ms: Option<f32>,
}

impl Recorder {
    /// `due` counts from the start of the run; `send_delay` and `latency` count from `due`.
    pub fn record(
        &mut self,
        due: Duration,
        send_delay: Option<Duration>,
        latency: Duration,
        outcome: Outcome,
    ) {
        let latency_ms = outcome.is_ok().then_some(latency.as_secs_f32() * 1e3);
        self.samples.push(Sample { due_s: due.as_secs_f32(), latency_ms });
        if let Some(delay) = send_delay {
            self.send_delay.record(delay);
        }
        let answer = match outcome {
            Ok(answer) => answer,
            Err(Failure { kind, detail }) => {
                let errors =
                    self.errors.entry(kind).or_insert_with(|| (detail, Histogram::default()));
                return errors.1.record(latency);
            }
        };
        self.latency.record(latency);
        if let Some(first) = answer.activations.first() {
            self.latency_by_source.entry(first.label()).or_default().record(latency);
        }
        for activation in answer.activations {
            self.activation_by_source
                .entry(activation.label())
                .or_default()
                .record_ms(activation.ms);
        }
        for step in answer.steps {
            self.steps.entry(step.name).or_default().record(step.time);
        }
    }

    pub fn finish(self, elapsed: Duration) -> Measurement {
        let latency = self.latency.summary();
        let errors = self.errors.into_iter().filter_map(|(kind, (example, times))| {
            Some((kind, Errors { example, latency: times.summary()? }))
        });
        Measurement {
            elapsed_s: elapsed.as_secs_f64(),
            requests: self.samples.len() as u64,
            ok: latency.as_ref().map_or(0, |summary| summary.count),
            latency,
            latency_by_source: summaries(self.latency_by_source),
            activation_by_source: summaries(self.activation_by_source),
            steps: summaries(self.steps),
            send_delay: self.send_delay.summary(),
            errors: errors.collect(),
            timeline: timeline(&self.samples, elapsed),
        }
    }
}

fn summaries(histograms: BTreeMap<impl Into<String>, Histogram>) -> BTreeMap<String, Summary> {
    histograms
        .into_iter()
        .filter_map(|(name, times)| Some((name.into(), times.summary()?)))
        .collect()
}

fn timeline(samples: &[Sample], elapsed: Duration) -> Vec<Interval> {
    if samples.is_empty() || elapsed.is_zero() {
        return Vec::new();
    }
    let count = (samples.len() / REQUESTS_PER_INTERVAL).clamp(1, MOST_INTERVALS);
    let width = elapsed.as_secs_f64() / count as f64;
    let mut intervals = vec![(Histogram::default(), 0.0, 0.0); count];
    for sample in samples {
        // The nudge keeps a request that is due on a boundary from rounding into the wrong side.
        let index = (f64::from(sample.due_s) / width + 1e-4) as usize;
        let (times, ok, failed) = &mut intervals[index.min(count - 1)];
        match sample.latency_ms {
            Some(ms) => {
                times.record_ms(ms.into());
                *ok += 1.0;
            }
            None => *failed += 1.0,
        }
    }
    let summarise = |(index, (times, ok, failed)): (usize, (Histogram, f64, f64))| Interval {
        at_s: (index as f64 + 0.5) * width,
        ok_per_s: ok / width,
        errors_per_s: failed / width,
        p50_ms: (ok > 0.0).then(|| times.quantile_ms(0.5)),
        p99_ms: (ok > 0.0).then(|| times.quantile_ms(0.99)),
    };
    intervals.into_iter().enumerate().map(summarise).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::outcome::Answer;

    #[test]
    fn an_outage_shows_where_it_happened_and_does_not_flatter_the_latency() {
        let mut recorder = Recorder::default();
        for n in 0..40 {
            let (ms, outcome) = match n {
                ..20 => (100, Ok(Answer::default())),
                _ => (1, Err(Failure::http(429, "full"))),
            };
            recorder.record(
                Duration::from_millis(n * 50),
                None,
                Duration::from_millis(ms),
                outcome,
            );
        }
        let run = recorder.finish(Duration::from_secs(2));
        assert_eq!((run.goodput(), run.error_rate()), (10.0, 0.5));
        assert!(run.latency.unwrap().min_ms > 99.0);
        let rates: Vec<_> = run.timeline.iter().map(|i| (i.ok_per_s, i.errors_per_s)).collect();
        assert_eq!(rates, [(20.0, 0.0), (0.0, 20.0)]);
        assert_eq!(run.timeline[1].p99_ms, None);
    }
}
