//! Limits that decide whether a run passed.

use std::time::Duration;

use crate::measurement::Measurement;
use crate::stats::figure;
use crate::units;

#[derive(Debug, Default, clap::Args)]
#[command(next_help_heading = "Thresholds (exit code 3 when missed)")]
pub(crate) struct Thresholds {
    /// Highest median latency
    #[arg(long, value_name = "TIME", value_parser = units::positive_duration)]
    max_p50: Option<Duration>,

    /// Highest p99 latency
    #[arg(long, value_name = "TIME", value_parser = units::positive_duration)]
    max_p99: Option<Duration>,

    /// Highest p99 of the gateway's activation time, for each source
    #[arg(long, value_name = "TIME", value_parser = units::positive_duration)]
    max_activation_p99: Option<Duration>,

    /// Highest share of failed requests; a wrong answer is never allowed
    #[arg(long, value_name = "PERCENT", default_value = "0%", value_parser = units::percentage)]
    max_error_rate: f64,

    /// Fewest correct answers per second
    #[arg(long, value_name = "RATE", value_parser = units::rate)]
    min_goodput: Option<f64>,
}

impl Thresholds {
    /// One sentence for each limit that `run` missed.
    pub fn violations(&self, run: &Measurement) -> Vec<String> {
        let mut missed = Vec::new();
        match &run.latency {
            Some(latency) => {
                missed.extend(too_slow("p50", latency.p50_ms, self.max_p50));
                missed.extend(too_slow("p99", latency.p99_ms, self.max_p99));
            }
            None => missed.push("no request succeeded".into()),
        }
        for (source, times) in &run.activation_by_source {
            let name = format!("{source} activation p99");
            missed.extend(too_slow(&name, times.p99_ms, self.max_activation_p99));
        }
        if self.max_activation_p99.is_some() && run.activation_by_source.is_empty() {
            missed.push("no activation was measured".into());
        }
        if run.wrong_answers() > 0 {
            missed.push(format!("wrong answers: {}", run.wrong_answers()));
        }
        if run.error_rate() > self.max_error_rate {
            let (got, limit) =
                (figure(run.error_rate() * 100.0), figure(self.max_error_rate * 100.0));
            missed.push(format!("error rate {got}% is above {limit}%"));
        }
        if let Some(least) = self.min_goodput.filter(|least| run.goodput() < *least) {
            missed.push(format!("goodput {}/s is below {least}/s", figure(run.goodput())));
        }
        missed
    }
}

fn too_slow(name: &str, ms: f64, limit: Option<Duration>) -> Option<String> {
    let limit = limit.filter(|limit| ms > limit.as_secs_f64() * 1e3)?;
    Some(format!("{name} {} ms is above {limit:?}", figure(ms)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::measurement::Recorder;
    use crate::outcome::{Activation, Failure};

    /// One second: nine cold answers that take 10 ms each, and one failure.
    fn run_with(failure: Failure) -> Measurement {
        let mut recorder = Recorder::default();
        let cold = Activation { source: "cold".into(), ms: 8.0, ..Default::default() };
        for outcome in (0..9).map(|_| Ok(cold.clone().into())).chain([Err(failure)]) {
            recorder.record(Duration::ZERO, None, Duration::from_millis(10), outcome);
        }
        recorder.finish(Duration::from_secs(1))
    }

    fn limits(ms: u64, max_error_rate: f64, goodput: f64) -> Thresholds {
        let time = Some(Duration::from_millis(ms));
        let min_goodput = Some(goodput);
        Thresholds {
            max_p50: time,
            max_p99: time,
            max_activation_p99: time,
            max_error_rate,
            min_goodput,
        }
    }

    #[test]
    fn every_missed_limit_is_named() {
        let run = run_with(Failure::http(429, "full"));
        assert_eq!(limits(11, 0.1, 9.0).violations(&run), [""; 0]);
        assert_eq!(
            limits(7, 0.05, 10.0).violations(&run),
            [
                "p50 10.0 ms is above 7ms",
                "p99 10.0 ms is above 7ms",
                "cold activation p99 8.00 ms is above 7ms",
                "error rate 10.0% is above 5.00%",
                "goodput 9.00/s is below 10/s",
            ]
        );
    }

    #[test]
    fn no_error_budget_covers_a_wrong_answer_or_an_empty_run() {
        let run = run_with(Failure::wrong_answer("42"));
        assert_eq!(limits(11, 1.0, 1.0).violations(&run), ["wrong answers: 1"]);
        let empty = Recorder::default().finish(Duration::from_secs(1));
        assert_eq!(Thresholds::default().violations(&empty), ["no request succeeded"]);
    }
}
