//! The whole gateway over a recent period, in one reply.

use std::collections::BTreeMap;

use axum::Json;
use serde::Serialize;
use simmer_pool::{PoolStatus, Source};
use utoipa::ToSchema;

use super::history::{Histogram, KEPT_SECONDS, STEP_SECONDS, Sample, series, sum};
use crate::call::Call;
use crate::error::{Result, require};
use crate::routes::PoolReply;
use crate::table::{Table, Who};
use crate::telemetry::BUCKETS;

const SOURCES: [Source; 4] = [Source::Warm, Source::Cold, Source::Resume, Source::Active];
const MAX_POINTS: usize = 75;

pub fn routes(table: &mut Table) {
    table
        .add("GET /console/overview", Who::Admin, "Summarise the last minutes", overview)
        .query(&["seconds", "source"])
        .gives::<Overview>("200");
}

#[derive(Serialize, ToSchema)]
struct Overview {
    seconds: usize,
    /// The upper bounds of all but the last of `buckets`.
    bounds_ms: Vec<f64>,
    activations: Spread,
    sources: Vec<SourceSpread>,
    points: Vec<Point>,
    pools: Vec<PoolClaims>,
    /// Requests that the host had no room for.
    refused: u64,
    sandboxes: BTreeMap<String, u64>,
    /// Each figure is in bytes.
    memory: BTreeMap<String, u64>,
}

#[derive(Serialize, ToSchema)]
struct Spread {
    count: u64,
    p50_ms: Option<f64>,
    p90_ms: Option<f64>,
    p99_ms: Option<f64>,
}

impl From<Histogram> for Spread {
    fn from(histogram: Histogram) -> Self {
        let [p50_ms, p90_ms, p99_ms] = [0.5, 0.9, 0.99].map(|share| histogram.quantile_ms(share));
        Self { count: histogram.count(), p50_ms, p90_ms, p99_ms }
    }
}

#[derive(Serialize, ToSchema)]
struct SourceSpread {
    source: &'static str,
    buckets: Vec<u64>,
    #[serde(flatten)]
    spread: Spread,
}

#[derive(Serialize, ToSchema)]
struct Point {
    /// When it ends.
    at_ms: u64,
    seconds: usize,
    /// The fewest that all pools held.
    ready: usize,
    target: usize,
    cold: u64,
    /// The latency of the `source` that was asked for, or of all.
    #[serde(flatten)]
    spread: Spread,
}

impl Point {
    fn new(samples: &[Sample], wanted: Option<Source>) -> Option<Self> {
        let (last, is_wanted) = (samples.last()?, |it: &str| wanted.is_none_or(|w| w.name() == it));
        Some(Self {
            at_ms: last.at_ms,
            seconds: samples.len() * STEP_SECONDS,
            ready: samples.iter().map(|sample| sample.ready).min()?,
            target: last.target,
            cold: sum(samples, |_, source| source == Source::Cold.name()).count(),
            spread: sum(samples, |_, source| is_wanted(source)).into(),
        })
    }
}

#[derive(Serialize, ToSchema)]
struct PoolClaims {
    warm: u64,
    cold: u64,
    #[serde(flatten)]
    pool: PoolReply,
}

impl PoolClaims {
    fn new(samples: &[Sample], pool: PoolStatus) -> Self {
        let name = &*pool.template.tagged_key();
        let [warm, cold] = [Source::Warm, Source::Cold].map(|wanted| {
            sum(samples, |template, source| (template, source) == (name, wanted.name())).count()
        });
        Self { warm, cold, pool: pool.into() }
    }
}

async fn overview(call: Call) -> Result<Json<Overview>> {
    let seconds = call.query("seconds")?.unwrap_or(300);
    require((STEP_SECONDS..=KEPT_SECONDS).contains(&seconds), "seconds must be 2 to 900")?;
    let wanted =
        call.query_with("source", |name| SOURCES.into_iter().find(|s| s.name() == name))?;

    call.app.report_gauges();
    let (metrics, pools) = (call.app.telemetry.render(), call.app.pools.list());
    let gauge = |name, label| -> BTreeMap<_, _> {
        series(&metrics, name).map(|(labels, value)| (labels.get(label).into(), value)).collect()
    };
    let (mut memory, (total, available)) =
        (gauge("simmer_memory_bytes", "kind"), simmer_pool::host_memory());
    memory.extend([("host_total".into(), total), ("host_available".into(), available)]);

    let mut history = call.app.console.history.lock();
    let samples = history.last(seconds);
    let of_source = |source: Source| {
        let found = sum(samples, |_, name| name == source.name());
        SourceSpread { source: source.name(), buckets: found.0.into(), spread: found.into() }
    };
    // Grouped by number, so that a point keeps its value as the period moves on.
    let each = samples.len().div_ceil(MAX_POINTS);
    let groups = samples.chunk_by(|a, b| a.number / each == b.number / each);
    Ok(Json(Overview {
        seconds,
        bounds_ms: BUCKETS.map(|bound| bound * 1000.0).into(),
        activations: sum(samples, |_, _| true).into(),
        sources: SOURCES.map(of_source).into(),
        points: groups.filter_map(|group| Point::new(group, wanted)).collect(),
        pools: pools.into_iter().map(|pool| PoolClaims::new(samples, pool)).collect(),
        refused: samples.iter().map(|sample| sample.refused).sum(),
        sandboxes: gauge("simmer_sandboxes", "state"),
        memory,
    }))
}
