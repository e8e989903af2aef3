//! `simmer loadtest compare`: two result files side by side.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::report::Report;
use crate::stats::{Summary, figure};
use crate::table::{Table, printable};
use crate::units;

#[derive(Debug, clap::Args)]
pub(crate) struct CompareArgs {
    /// The baseline's result file
    before: PathBuf,

    /// The result file to judge
    after: PathBuf,

    /// Exit with code 3 if p50, p99, goodput or the highest rate is worse by more than this, or if
    /// the error rate rose
    #[arg(long, value_name = "PERCENT", value_parser = units::percentage)]
    max_regression: Option<f64>,
}

pub(crate) struct Comparison {
    pub text: String,
    pub regressions: Vec<String>,
}

/// How a figure counts towards `--max-regression`.
#[derive(Clone, Copy)]
enum Rule {
    LowerIsBetter,
    HigherIsBetter,
    MustNotRise,
    /// A single source or step can have too few samples to judge by.
    Shown,
}

struct Row {
    name: String,
    rule: Rule,
    values: [Option<f64>; 2],
}

pub(crate) fn files(args: &CompareArgs) -> anyhow::Result<Comparison> {
    let (before, after) = (Report::load(&args.before)?, Report::load(&args.after)?);
    let mut text = String::new();
    for (name, report) in [("before", &before), ("after", &after)] {
        let cut = if report.interrupted { "; interrupted" } else { "" };
        let Report { started_at, scenario, load, .. } = report;
        text += &printable(&format!("{name:<7} {started_at}; {scenario}; {load}{cut}"));
        text.push('\n');
    }
    let both_searched = before.search.is_some() && after.search.is_some();
    if before.scenario != after.scenario || (before.load != after.load && !both_searched) {
        text += "note: the two runs used different settings\n";
    }

    let mut table = Table::new(["", "before", "after", "change"]);
    let mut regressions = Vec::new();
    for row in rows([&before, &after]).into_iter().filter(|row| row.values != [None, None]) {
        let [old, new] = row.values.map(|value| value.map_or("-".into(), figure));
        if args.max_regression.is_some_and(|allowed| row.regressed(allowed)) {
            regressions.push(format!("{} went from {old} to {new}", row.name));
        }
        let change = match row.values {
            [Some(old), Some(new)] if old > 0.0 => format!("{:+.1}%", (new / old - 1.0) * 100.0),
            _ => "-".into(),
        };
        table.row([row.name, old, new, change]);
    }
    text += &format!("\n{table}");
    text.extend(regressions.iter().map(|regression| format!("FAILED: {regression}\n")));
    Ok(Comparison { text, regressions })
}

impl Row {
    fn regressed(&self, allowed: f64) -> bool {
        match (self.rule, self.values) {
            (Rule::Shown, _) | (_, [None, _]) => false,
            (_, [Some(_), None]) => true,
            (Rule::LowerIsBetter, [Some(old), Some(new)]) => new > old * (1.0 + allowed),
            (Rule::HigherIsBetter, [Some(old), Some(new)]) => new < old * (1.0 - allowed),
            (Rule::MustNotRise, [Some(old), Some(new)]) => new > old,
        }
    }
}

fn rows(reports: [&Report; 2]) -> Vec<Row> {
    let runs = reports.map(|report| &report.measurement);
    let latency = |pick: fn(&Summary) -> f64| runs.map(|run| run.latency.as_ref().map(pick));
    let best_rates = reports.map(|report| report.search.as_ref()?.best_rate);
    let headline = [
        ("highest rate (/s)", Rule::HigherIsBetter, best_rates),
        ("goodput (/s)", Rule::HigherIsBetter, runs.map(|run| Some(run.goodput()))),
        ("error rate (%)", Rule::MustNotRise, runs.map(|run| Some(run.error_rate() * 100.0))),
        ("latency p50 (ms)", Rule::LowerIsBetter, latency(|times| times.p50_ms)),
        ("latency p90 (ms)", Rule::Shown, latency(|times| times.p90_ms)),
        ("latency p99 (ms)", Rule::LowerIsBetter, latency(|times| times.p99_ms)),
        ("latency max (ms)", Rule::Shown, latency(|times| times.max_ms)),
    ];
    let mut rows: Vec<_> =
        headline.map(|(name, rule, values)| Row { name: name.into(), rule, values }).into();
    rows.extend(details("latency", runs.map(|run| &run.latency_by_source)));
    rows.extend(details("activation", runs.map(|run| &run.activation_by_source)));
    rows.extend(details("step", runs.map(|run| &run.steps)));
    rows
}

fn details(what: &str, groups: [&BTreeMap<String, Summary>; 2]) -> Vec<Row> {
    let names: std::collections::BTreeSet<_> =
        groups.iter().flat_map(|group| group.keys()).collect();
    let row = |name: &str, label: &str, pick: fn(&Summary) -> f64| Row {
        name: format!("{name} {what} {label} (ms)"),
        rule: Rule::Shown,
        values: groups.map(|group| group.get(name).map(pick)),
    };
    let pair = |name: &String| [row(name, "p50", |t| t.p50_ms), row(name, "p99", |t| t.p99_ms)];
    names.into_iter().flat_map(pair).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::measurement::Recorder;
    use crate::outcome::{Activation, Failure};

    /// A result file for one second with `ok` answers of `ms` each, and `failed` refusals.
    fn results(ms: u64, ok: usize, failed: usize) -> String {
        let mut recorder = Recorder::default();
        let warm = Activation { source: "warm".into(), ms: 0.1, ..Default::default() };
        for n in 0..ok + failed {
            let outcome =
                if n < ok { Ok(warm.clone().into()) } else { Err(Failure::http(429, "")) };
            recorder.record(Duration::ZERO, None, Duration::from_millis(ms), outcome);
        }
        let report = serde_json::json!({
            "format": 1, "version": "1", "started_at": "today", "url": "", "scenario": "run",
            "load": "open loop", "interrupted": false, "violations": [], "pools": {},
            "measurement": recorder.finish(Duration::from_secs(1)),
        });
        format!("{report:#}")
    }

    fn compare(before: &str, after: &str, limit: Option<f64>) -> anyhow::Result<Comparison> {
        let folder = tempfile::tempdir()?;
        let args = CompareArgs {
            before: folder.path().join("a.json"),
            after: folder.path().join("b.json"),
            max_regression: limit,
        };
        std::fs::write(&args.before, before)?;
        std::fs::write(&args.after, after)?;
        files(&args)
    }

    #[test]
    fn only_a_change_for_the_worse_beyond_the_limit_is_a_regression() {
        let count = |after: String, limit| {
            compare(&results(10, 100, 0), &after, limit).unwrap().regressions.len()
        };
        assert_eq!(count(results(12, 100, 0), None), 0);
        assert_eq!(count(results(12, 100, 0), Some(0.25)), 0);
        assert_eq!(count(results(12, 100, 0), Some(0.1)), 2, "p50 and p99");
        assert_eq!(count(results(5, 200, 0), Some(0.1)), 0);
        assert_eq!(count(results(10, 80, 0), Some(0.1)), 1, "goodput");
        assert_eq!(count(results(10, 100, 1), Some(0.1)), 1, "error rate");
        assert_eq!(count(results(10, 0, 100), Some(0.1)), 4, "no latency is not a low latency");
    }

    #[test]
    fn a_file_saved_on_windows_reads_as_clean() {
        let after = format!("\u{feff}{}", results(20, 10, 0).replace('\n', "\r\n"));
        let text = compare(&results(10, 10, 0), &after, None).unwrap().text;
        let row = text.lines().find(|line| line.starts_with("warm latency p50")).unwrap();
        assert_eq!(row.split_whitespace().skip(4).collect::<Vec<_>>(), ["10.0", "20.0", "+100.0%"]);
    }

    #[test]
    fn a_bad_file_is_named_with_its_fault() {
        for (content, fault) in [
            ("", "not JSON"),
            ("[1]", "not a result file"),
            (r#"{"format": 2}"#, "format 2"),
            (r#"{"format": 1}"#, "missing field"),
        ] {
            let error = format!("{:#}", compare(&results(1, 1, 0), content, None).err().unwrap());
            assert!(error.contains("b.json") && error.contains(fault), "{error}");
        }
    }
}
