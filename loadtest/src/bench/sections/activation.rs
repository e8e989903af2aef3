//! The time to a ready sandbox and to its output, for each place that it can come from.

use std::time::Duration;

use crate::bench::Bench;
use crate::bench::args::Backend;
use crate::bench::findings::Bound::{AtLeast, AtMost, Below};
use crate::bench::findings::{Findings, cell};
use crate::bench::gateway::Gateway;
use crate::bench::series::{Series, p50, p99, ratio};
use crate::bench::settings::Settings;
use crate::bench::tenant::{FROM_DISK, Tenant, active_and_woken, exec_from};
use crate::bench::workload::Workload;
use crate::measurement::Measurement;
use crate::plot::{Plot, Scale};
use crate::stats::Summary;
use crate::table::Table;

/// On the namespace backend, going to disk takes a wait, which this many tenants share.
const SLEEPERS: u64 = 20;

struct Runs {
    warm: Measurement,
    cold: Measurement,
    active: Measurement,
    memory: Measurement,
    disk: Measurement,
    boot: Option<Measurement>,
}

pub async fn run(bench: &Bench, found: &mut Findings) -> anyhow::Result<()> {
    let count = if bench.args.emulated { 7 } else { bench.args.size(100, 20) };
    let firecracker = bench.args.backend == Backend::Firecracker;
    let unpooled = bench.gateway(Settings::pool(0)).await?;
    let [warm, cold] = warm_and_cold(bench, &unpooled, count).await?;
    let disk = if bench.args.backend != Backend::Namespace {
        paused_to_disk(bench, &unpooled, count).await?
    } else {
        idled_to_disk(bench, count).await?
    };
    let [active, memory] = active_and_woken(bench, &unpooled, count.max(20)).await?;
    let boots = bench.args.size(10, 3);
    let boot = if firecracker { Some(booted(bench, &unpooled, boots).await?) } else { None };

    let runs = Runs { warm, cold, active, memory, disk, boot };
    show(found, &runs, bench.args.emulated);
    if firecracker {
        judge_ratios(found, &runs);
    }
    if !bench.args.emulated {
        judge_times(found, &runs, firecracker);
    }
    Ok(())
}

async fn warm_and_cold(
    bench: &Bench,
    unpooled: &Gateway,
    count: u64,
) -> anyhow::Result<[Measurement; 2]> {
    let pooled = bench.gateway(Settings::pool(2)).await?;
    let mut series = [Series::default(), Series::default()];
    for serial in 0..count {
        for (series, (gateway, source)) in
            series.iter_mut().zip([(&pooled, "warm"), (unpooled, "cold")])
        {
            // Tearing a kernel down is slow enough to spoil the next time.
            if bench.args.backend != Backend::Namespace {
                pooled.settle(&bench.pace).await?;
            } else {
                pooled.refilled(&bench.pace).await?;
                bench.pace.sleep(Duration::from_millis(20)).await?;
            }
            let program = Workload::Echo.program(serial);
            series.time(exec_from(&gateway.client, &["run"], &program, source)).await;
        }
    }
    Ok(series.map(Series::finish))
}

async fn paused_to_disk(
    bench: &Bench,
    gateway: &Gateway,
    count: u64,
) -> anyhow::Result<Measurement> {
    let tenant = Tenant::create(bench, gateway, 0.0, &Workload::Echo.program(0)).await?;
    let mut series = Series::default();
    for serial in 0..count {
        tenant.put_on_disk().await?;
        gateway.settle(&bench.pace).await?;
        series.time(tenant.exec(&Workload::Echo.program(serial), FROM_DISK)).await;
    }
    Ok(series.finish())
}

async fn idled_to_disk(bench: &Bench, count: u64) -> anyhow::Result<Measurement> {
    let gateway = bench.gateway(Settings { idle_to_disk: "1s", ..Settings::pool(0) }).await?;
    let mut tenants = Vec::new();
    for serial in 0..SLEEPERS {
        tenants.push(Tenant::create(bench, &gateway, 0.5, &Workload::Echo.program(serial)).await?);
    }
    let mut series = Series::default();
    for round in 0..count.div_ceil(SLEEPERS) {
        for tenant in &tenants {
            tenant.put_on_disk().await?;
        }
        for tenant in &tenants {
            series.time(tenant.exec(&Workload::Echo.program(round), FROM_DISK)).await;
        }
    }
    Ok(series.finish())
}

async fn booted(bench: &Bench, gateway: &Gateway, count: u64) -> anyhow::Result<Measurement> {
    let tenant = Tenant::create(bench, gateway, 0.0, &Workload::Echo.program(0)).await?;
    let mut series = Series::default();
    for serial in 0..count {
        tenant.crash().await?;
        gateway.settle(&bench.pace).await?;
        series.time(tenant.exec_after_crash(&Workload::Echo.program(serial))).await;
    }
    Ok(series.finish())
}

fn show(found: &mut Findings, runs: &Runs, emulated: bool) {
    let (unit, scale) = match emulated {
        true => ("× a restore", p50(&runs.cold)),
        false => ("ms", Some(1.0)),
    };
    found.note(
        "`echo`, one request at a time. Ready is the gateway's own `activation.ms`; output is from \
         request to checked answer. The host's page cache is not emptied before a wake from disk.",
    );
    if emulated {
        found.note("Emulated: every time is a multiple of the median output time of a cold start.");
    } else if runs.boot.is_some() {
        found.note("A cold start restores the template's snapshot.");
    }
    let columns = ["requests", "failed", "ready p50", "ready p99", "output p50", "output p99"];
    let mut table = Table::new(std::iter::once(unit).chain(columns));
    let mut plot = Plot::new(("request to output", Scale::Percentile), (unit, Scale::Log));
    let boot = runs.boot.iter().map(|run| ("Boot", run));
    for (name, run) in runs.promised().into_iter().chain([("Active", &runs.active)]).chain(boot) {
        found.keep(name, run);
        let ready = ready(run);
        let times = [ready.map(|t| t.p50_ms), ready.map(|t| t.p99_ms), p50(run), p99(run)];
        let head = [name.into(), run.requests.to_string(), run.failed().to_string()];
        table.row(head.into_iter().chain(times.map(|ms| cell(ratio(ms, scale)))));
        let curve = run.latency.iter().flat_map(|times| &times.curve);
        plot.line(name, curve.filter_map(|&(at, ms)| Some((at, ratio(Some(ms), scale)?))));
    }
    found.table(&table);
    found.plots.push(("activation".into(), plot));
}

fn judge_ratios(found: &mut Findings, runs: &Runs) {
    let [warm, cold, active, memory, disk] =
        [&runs.warm, &runs.cold, &runs.active, &runs.memory, &runs.disk].map(p50);
    let boot = runs.boot.as_ref().and_then(p50);
    for (measure, value, bound) in [
        ("A warm claim, faster than a restore", ratio(cold, warm), AtLeast(3.0)),
        ("A warm claim, faster than a boot", ratio(boot, warm), AtLeast(30.0)),
        ("A wake from disk over a restore", ratio(disk, cold), AtMost(2.0)),
        ("A wake from memory over an active exec", ratio(memory, active), AtMost(1.5)),
    ] {
        found.target(format!("{measure}: output p50"), value, bound, "×");
    }
}

fn judge_times(found: &mut Findings, runs: &Runs, firecracker: bool) {
    let mut target = |name, run, bound| {
        found.target(format!("{name}: ready p99"), ready(run).map(|t| t.p99_ms), bound, " ms");
    };
    let promised @ [warm, .., disk] = runs.promised();
    promised.into_iter().for_each(|(name, run)| target(name, run, Below(1000.0)));
    if firecracker {
        target(warm.0, warm.1, AtMost(10.0));
        target(disk.0, disk.1, AtMost(100.0));
    }
}

/// Each run here admits a single source.
fn ready(run: &Measurement) -> Option<&Summary> {
    run.activation_by_source.values().next()
}

impl Runs {
    /// Those that must be ready within a second.
    fn promised(&self) -> [(&'static str, &Measurement); 4] {
        [
            ("Warm", &self.warm),
            ("Cold", &self.cold),
            ("Woken from memory", &self.memory),
            ("Woken from disk", &self.disk),
        ]
    }
}
