//! The results of a load test, and the file that holds them.

mod html;
mod text;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use crate::measurement::Measurement;

/// Raised when a result file changes in a way that older readers would misread.
pub const FORMAT: u64 = 1;

/// Samples of each template's pool.
pub type Pools = BTreeMap<String, Vec<PoolDepth>>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub format: u64,
    pub version: String,
    pub started_at: String,
    pub url: String,
    pub scenario: String,
    pub load: String,
    pub interrupted: bool,
    /// Why the test failed; empty if it passed.
    pub violations: Vec<String>,
    /// The size of each transfer, in the `files` scenario.
    pub file_bytes: Option<usize>,
    pub search: Option<SearchResult>,
    /// The CPU time of the gateway's host, for each correct answer.
    #[serde(default)]
    pub cpu_ms_each: Option<f64>,
    pub measurement: Measurement,
    pub pools: Pools,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PoolDepth {
    pub at_s: f64,
    pub ready: u64,
    pub target: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SearchResult {
    pub best_rate: Option<f64>,
    /// The best rate is the highest that the search was allowed to try.
    pub at_ceiling: bool,
    pub trials: Vec<Trial>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Trial {
    pub rate: f64,
    pub goodput: f64,
    pub p50_ms: Option<f64>,
    pub p99_ms: Option<f64>,
    #[serde(default)]
    pub cpu_ms_each: Option<f64>,
    pub errors: u64,
    pub violations: Vec<String>,
}

impl Trial {
    pub fn of(rate: f64, report: &Report) -> Self {
        let run = &report.measurement;
        Self {
            rate,
            goodput: run.goodput(),
            p50_ms: run.latency.as_ref().map(|latency| latency.p50_ms),
            p99_ms: run.latency.as_ref().map(|latency| latency.p99_ms),
            cpu_ms_each: report.cpu_ms_each,
            errors: run.failed(),
            violations: report.violations.clone(),
        }
    }
}

impl Report {
    pub fn to_json(&self) -> anyhow::Result<String> {
        Ok(serde_json::to_string_pretty(self)? + "\n")
    }

    pub fn load(path: &Path) -> anyhow::Result<Self> {
        std::fs::read_to_string(path)
            .map_err(anyhow::Error::from)
            .and_then(|text| Self::from_json(text.trim_start_matches('\u{feff}')))
            .with_context(|| format!("cannot read {path:?}"))
    }

    fn from_json(text: &str) -> anyhow::Result<Self> {
        let value: serde_json::Value = serde_json::from_str(text).context("it is not JSON")?;
        let format = value["format"]
            .as_u64()
            .context("it is not a result file of `simmer loadtest --json`")?;
        ensure!(format == FORMAT, "it has format {format}, and this version reads format {FORMAT}");
        Ok(serde_json::from_str(text)?)
    }
}

pub fn save(path: &Path, content: &str) -> anyhow::Result<()> {
    std::fs::write(path, content).with_context(|| format!("cannot write {path:?}"))
}
