//! What one section found: tables, raw figures, plots, and verdicts on its targets.

use std::collections::BTreeMap;

use serde::Serialize;

use super::host::MIB;
use super::processes::RssWatch;
use crate::measurement::Measurement;
use crate::plot::Plot;
use crate::stats::figure;
use crate::table::{Table, printable};

/// Growth up to this counts as flat: a third of the file that `files` moves.
const FLAT_MIB: f64 = 32.0;

#[derive(Debug, Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
    Above(f64),
    Below(f64),
}

#[derive(Serialize)]
struct Target {
    measure: String,
    value: Option<f64>,
    unit: &'static str,
    bound: Bound,
    met: bool,
}

#[derive(Default, Serialize)]
pub struct Findings {
    targets: Vec<Target>,
    figures: BTreeMap<String, f64>,
    measurements: BTreeMap<String, Measurement>,
    /// Why the section ended early.
    pub error: Option<String>,
    #[serde(skip)]
    failures: Vec<(u64, String)>,
    #[serde(skip)]
    blocks: Vec<String>,
    #[serde(skip)]
    pub plots: Vec<(String, Plot)>,
}

impl Bound {
    fn admits(self, value: f64) -> bool {
        match self {
            Self::AtLeast(limit) => value >= limit,
            Self::AtMost(limit) => value <= limit,
            Self::Above(limit) => value > limit,
            Self::Below(limit) => value < limit,
        }
    }

    fn text(self) -> String {
        match self {
            Self::AtLeast(limit) => format!("≥ {}", short(limit)),
            Self::AtMost(limit) => format!("≤ {}", short(limit)),
            Self::Above(limit) => format!("> {}", short(limit)),
            Self::Below(limit) => format!("< {}", short(limit)),
        }
    }
}

impl Findings {
    pub fn note(&mut self, text: impl Into<String>) {
        self.blocks.push(text.into() + "\n");
    }

    pub fn table(&mut self, table: &Table) {
        self.blocks.push(table.to_markdown());
    }

    /// Keeps a figure for the JSON, and returns it as a cell.
    pub fn figure(&mut self, name: impl Into<String>, value: f64) -> String {
        self.figures.insert(name.into(), value);
        figure(value)
    }

    /// Keeps a measurement for the JSON, and counts its failures against the section.
    pub fn keep(&mut self, name: impl Into<String>, run: &Measurement) {
        self.keep_expecting(name, run, None);
    }

    /// This is like [`Findings::keep`], for a run that is meant to provoke one kind of failure.
    pub fn keep_expecting(
        &mut self,
        name: impl Into<String>,
        run: &Measurement,
        kind: Option<&str>,
    ) {
        let name = name.into();
        for (found, errors) in run.errors.iter().filter(|(found, _)| Some(found.as_str()) != kind) {
            let text = format!("{name}: {found}: {}", printable(&errors.example));
            self.failures.push((errors.latency.count, text));
        }
        self.measurements.insert(name, run.clone());
    }

    /// A target whose figure could not be measured is missed.
    pub fn target(
        &mut self,
        measure: impl Into<String>,
        value: Option<f64>,
        bound: Bound,
        unit: &'static str,
    ) {
        let met = value.is_some_and(|value| bound.admits(value));
        self.targets.push(Target { measure: measure.into(), value, unit, bound, met });
    }

    /// Reports the gateway's memory since `watch` began, which should be flat.
    pub fn flat_memory(&mut self, watch: &RssWatch) -> anyhow::Result<()> {
        let (before, peak) = (watch.before / MIB, watch.peak()? / MIB);
        let from = self.figure("gateway RSS before, MiB", before);
        let to = self.figure("gateway RSS at its peak, MiB", peak);
        self.note(format!("The gateway's RSS was {from} MiB before, and {to} MiB at its peak."));
        let growth = Some(peak - before);
        self.target("Growth of the gateway's RSS", growth, Bound::AtMost(FLAT_MIB), " MiB");
        Ok(())
    }

    /// Adds the target that every section has.
    pub fn close(&mut self) {
        let failed = self.failures.iter().map(|(count, _)| count).sum::<u64>() as f64;
        let complete = self.error.is_none();
        self.target("Failed requests", complete.then_some(failed), Bound::AtMost(0.0), "");
    }

    pub fn missed(&self) -> usize {
        self.targets.iter().filter(|target| !target.met).count()
    }

    pub fn to_markdown(&self) -> String {
        let mut table = Table::new(["Measure", "Measured", "Target", "Result"]);
        for Target { measure, value, unit, bound, met } in &self.targets {
            table.row([
                measure.clone(),
                value.map_or("not measured".into(), |value| figure(value) + unit),
                bound.text() + unit,
                if *met { "met" } else { "MISSED" }.into(),
            ]);
        }
        let failures = self.failures.iter().map(|(count, text)| format!("- {count} × {text}\n"));
        let error =
            self.error.iter().map(|error| format!("**Ended early:** {}\n", printable(error)));
        let blocks = self.blocks.iter().cloned().chain([table.to_markdown(), failures.collect()]);
        blocks.chain(error).filter(|block| !block.is_empty()).map(|block| block + "\n").collect()
    }
}

pub fn cell(value: Option<f64>) -> String {
    value.map_or("-".into(), figure)
}

fn short(limit: f64) -> f64 {
    (limit * 10.0).round() / 10.0
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::bench::series::Series;
    use crate::outcome::Failure;

    #[test]
    fn what_was_not_measured_is_missed() {
        let mut findings = Findings::default();
        findings.target("fast", Some(3.0), Bound::AtLeast(3.0), "×");
        assert_eq!(findings.missed(), 0);
        findings.target("tied", Some(1.0), Bound::Above(1.0), "×");
        findings.target("absent", None, Bound::AtMost(1.0), "×");
        assert_eq!(findings.missed(), 2);
        assert_eq!(findings.to_markdown().matches("MISSED").count(), 2);
    }

    #[test]
    fn only_the_expected_kind_of_failure_is_excused() {
        let missed = |status| {
            let mut series = Series::default();
            series.add([(Duration::ZERO, Err(Failure::http(status, "")))], Duration::ZERO);
            let mut findings = Findings::default();
            findings.keep_expecting("run", &series.finish(), Some("HTTP 429"));
            findings.close();
            findings.missed()
        };
        assert_eq!((missed(429), missed(500)), (0, 1));
    }
}
