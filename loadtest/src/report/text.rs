//! The report's words and tables, which the terminal and the web page share.

use std::collections::BTreeMap;

use super::{Report, SearchResult};
use crate::stats::{Summary, figure};
use crate::table::{Table, printable};

impl Report {
    pub fn to_text(&self) -> String {
        let facts = self.facts().into_iter().map(|(name, value)| format!("{name:<13}{value}"));
        let mut blocks = vec![lines(facts)];
        blocks.extend(self.tables().iter().map(Table::to_string));
        blocks.push(lines(self.error_examples()));
        blocks.push(lines(self.verdict()));
        blocks.retain(|block| !block.is_empty());
        blocks.join("\n")
    }

    pub(super) fn facts(&self) -> Vec<(&'static str, String)> {
        let run = &self.measurement;
        let (requests, seconds) = (run.requests, figure(run.elapsed_s));
        let mut facts = vec![
            ("Gateway", self.url.clone()),
            ("Scenario", self.scenario.clone()),
            ("Load", self.load.clone()),
            (
                "Requests",
                format!("{requests} in {seconds} s: {} ok, {} failed", run.ok, run.failed()),
            ),
            ("Goodput", format!("{}/s", figure(run.goodput()))),
        ];
        if let Some(ms) = self.cpu_ms_each {
            facts.push((
                "CPU",
                format!("{} ms for each request, on the gateway's host", figure(ms)),
            ));
        }
        if let (Some(bytes), Some(up), Some(down)) =
            (self.file_bytes, run.steps.get("upload"), run.steps.get("download"))
        {
            let [up, down] = [up, down].map(|times| figure(bytes as f64 / 1e3 / times.mean_ms));
            facts.push(("Transfer", format!("{up} MB/s up, {down} MB/s down")));
        }
        if let Some(delay) = &run.send_delay {
            let (p50, p99) = (figure(delay.p50_ms), figure(delay.p99_ms));
            facts.push(("Send delay", format!("p50 {p50} ms, p99 {p99} ms (included in latency)")));
        }
        if let Some(search) = &self.search {
            let best = search.best_rate.map_or("none held".into(), |rate| figure(rate) + "/s");
            let limit = if search.at_ceiling { " (the limit set by --max-rate)" } else { "" };
            facts.push(("Highest rate", best + limit));
        }
        facts
    }

    pub(super) fn tables(&self) -> Vec<Table> {
        let run = &self.measurement;
        let all = run.latency.iter().map(|latency| ("all", latency));
        let errors = run.errors.iter().map(|(kind, errors)| (kind.as_str(), &errors.latency));
        let mut tables = vec![
            Table::of_summaries("Latency (ms)", all.chain(named(&run.latency_by_source))),
            Table::of_summaries("Activation (ms)", named(&run.activation_by_source)),
            Table::of_summaries("Steps (ms)", named(&run.steps)),
            Table::of_summaries("Errors (ms)", errors),
        ];
        tables.extend(self.search.as_ref().map(trials));
        tables.retain(|table| !table.is_empty());
        tables
    }

    pub(super) fn error_examples(&self) -> Vec<String> {
        let errors = self.measurement.errors.iter();
        errors.map(|(kind, errors)| format!("{kind}: {}", errors.example)).collect()
    }

    pub(super) fn verdict(&self) -> Vec<String> {
        let mut verdict: Vec<_> =
            self.violations.iter().map(|why| format!("FAILED: {why}")).collect();
        if self.interrupted {
            verdict.push("INTERRUPTED: the figures cover part of the run".into());
        } else if verdict.is_empty() {
            verdict.push("PASSED".into());
        }
        verdict
    }
}

fn trials(search: &SearchResult) -> Table {
    let mut table =
        Table::new(["Rate tried", "goodput", "p50 (ms)", "p99 (ms)", "CPU (ms)", "errors", "held"]);
    for trial in &search.trials {
        let [p50, p99, cpu] =
            [trial.p50_ms, trial.p99_ms, trial.cpu_ms_each].map(|ms| ms.map_or("-".into(), figure));
        let held = if trial.violations.is_empty() { "yes" } else { "no" };
        let errors = trial.errors.to_string();
        table.row([figure(trial.rate), figure(trial.goodput), p50, p99, cpu, errors, held.into()]);
    }
    table
}

fn named(summaries: &BTreeMap<String, Summary>) -> impl Iterator<Item = (&str, &Summary)> {
    summaries.iter().map(|(name, summary)| (name.as_str(), summary))
}

fn lines(lines: impl IntoIterator<Item = String>) -> String {
    lines.into_iter().map(|line| printable(&line) + "\n").collect()
}
