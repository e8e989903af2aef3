//! Request to output, for Simmer and its peers in alternating rounds.

use std::time::Duration;

use super::rate;
use crate::bench::Bench;
use crate::bench::args::name;
use crate::bench::findings::Bound::{Above, AtLeast, AtMost};
use crate::bench::findings::{Findings, cell};
use crate::bench::peers::{Batch, Peer};
use crate::bench::series::{Series, cold_percent, p50, p99, plan, ratio, steady};
use crate::bench::settings::POOL;
use crate::bench::workload::{Setup, Workload};
use crate::measurement::Measurement;
use crate::plot::{Plot, Scale};
use crate::table::Table;

const PEER_ROUND: Duration = Duration::from_millis(750);
const PEER_RUNS: u64 = 100;
/// Fast workloads go on for this long, to give their p99 more requests than the minimum.
const SHORTEST_ROUND_S: f64 = 1.0;
const LIGHT_ROUND: Duration = Duration::from_millis(1250);

#[derive(Clone, Copy, PartialEq)]
enum Subject {
    Peer(Peer),
    /// Requests come at half the sustained rate.
    Simmer(Setup),
    /// Requests come at a tenth of that rate.
    Light(Setup),
}

struct Row {
    subject: Subject,
    rate: Option<f64>,
    run: Measurement,
}

pub async fn run(bench: &mut Bench, found: &mut Findings) -> anyhow::Result<()> {
    let rounds = bench.args.size(4, 2);
    let requests = u64::from(POOL) * bench.args.size(20, 4);
    found.note(format!(
        "Milliseconds from request to checked output, untrimmed, with different code each time, in \
         {rounds} alternating rounds. Peers run one at a time on an idle machine. Simmer gets an \
         open loop at half its sustained rate, with at least {requests} requests on a pool of \
         {POOL}; light rows are at a tenth. Only pre-started rows keep an interpreter waiting."
    ));
    for workload in bench.args.workloads() {
        let rows = measure(bench, found, workload, rounds, requests).await?;
        show(found, workload, &rows);
        judge(found, workload, &rows);
    }
    Ok(())
}

async fn measure(
    bench: &mut Bench,
    found: &mut Findings,
    workload: Workload,
    rounds: u64,
    requests: u64,
) -> anyhow::Result<Vec<Row>> {
    let mut gateways = Vec::new();
    for &setup in workload.setups() {
        let gateway = bench.gateway_for(workload, setup).await?;
        let sustained = rate::sustained(bench, found, &gateway, (workload, setup)).await?;
        gateways.push((setup, gateway, sustained));
    }
    let mut loads = Vec::new();
    for (setup, gateway, sustained) in &gateways {
        let (half, tenth) = (sustained / 2.0, sustained / 10.0);
        // With no pool to use up, fewer requests tell the same story.
        let fewest = if *setup == Setup::Unpooled { requests / 4 } else { requests };
        let count = fewest.div_ceil(rounds).max((half * SHORTEST_ROUND_S) as u64);
        let round = plan(steady(half), Duration::MAX, count);
        loads.push((Subject::Simmer(*setup), gateway, half, round, Series::default()));
        let round = plan(steady(tenth), LIGHT_ROUND, u64::MAX);
        loads.push((Subject::Light(*setup), gateway, tenth, round, Series::default()));
    }
    let mut peers = Peer::ALL.map(|peer| {
        let batch = Batch { peer, workload, clients: 1, runs: PEER_RUNS, duration: PEER_ROUND };
        (batch, Series::default())
    });

    // Each gateway has had a first request, so the peers also get their files into the cache.
    for (batch, _) in &peers {
        bench.peers.run(Batch { runs: 1, ..*batch }, &mut Series::default()).await?;
    }
    for _ in 0..rounds {
        for (batch, series) in &mut peers {
            bench.peers.run(*batch, series).await?;
            bench.pace.quiet(Duration::from_millis(300)).await?;
        }
        for (_, gateway, _, round, series) in &mut loads {
            series.drive(&bench.pace, *round, gateway.fresh(workload)).await?;
            gateway.settle(&bench.pace).await?;
        }
    }

    let peers = peers.map(|(batch, series)| (Subject::Peer(batch.peer), None, series));
    let ours = loads.into_iter().map(|(subject, _, rate, _, series)| (subject, Some(rate), series));
    let row = |(subject, rate, series): (_, _, Series)| Row { subject, rate, run: series.finish() };
    Ok(peers.into_iter().chain(ours).map(row).collect())
}

fn show(found: &mut Findings, workload: Workload, rows: &[Row]) {
    let columns = ["per second", "requests", "failed", "cold %", "p50", "p99", "max"];
    let mut table = Table::new(std::iter::once(workload.label()).chain(columns));
    let mut plot = Plot::new((workload.label(), Scale::Percentile), ("milliseconds", Scale::Log));
    for Row { subject, rate, run } in rows {
        let label = match subject {
            Subject::Peer(peer) => peer.label().to_owned(),
            Subject::Simmer(setup) => setup.label().to_owned(),
            Subject::Light(setup) => format!("{}, light", setup.label()),
        };
        found.keep(format!("{}: {label}", workload.label()), run);
        if let Some(times) = &run.latency
            && !matches!(subject, Subject::Light(_))
        {
            plot.line(&label, times.curve.iter().copied());
        }
        let max = run.latency.as_ref().map(|times| times.max_ms);
        let head = [label, cell(*rate), run.requests.to_string(), run.failed().to_string()];
        table.row(head.into_iter().chain([cold_percent(run), p50(run), p99(run), max].map(cell)));
    }
    found.table(&table);
    found.plots.push((format!("latency-{}", name(&workload)), plot));
}

fn judge(found: &mut Findings, workload: Workload, rows: &[Row]) {
    let run = |subject| rows.iter().find(|row| row.subject == subject).map(|row| &row.run);
    let median = |subject| run(subject).and_then(p50);
    let ours = Subject::Simmer(workload.setups()[0]);
    let lead = |peer| ratio(median(Subject::Peer(peer)), median(ours));
    let mut target = |measure: &str, value, bound| {
        found.target(format!("{}: {measure}", workload.label()), value, bound, "×");
    };
    match workload {
        Workload::Echo => {
            let cost = lead(Peer::Unsandboxed).map(f64::recip);
            target("p50 over that of no sandbox", cost, AtMost(2.0));
            target("faster than bubblewrap, minimum", lead(Peer::Bubblewrap), AtLeast(2.0));
            target("faster than bubblewrap", lead(Peer::Bubblewrap), AtLeast(3.0));
            let cold = median(Subject::Simmer(Setup::Unpooled));
            let cold_lead = ratio(median(Subject::Peer(Peer::Runc)), cold);
            target("with no pool, faster than runc", cold_lead, Above(1.0));
        }
        Workload::Python => {
            target("faster than no sandbox, minimum", lead(Peer::Unsandboxed), AtLeast(3.0));
            target("faster than no sandbox", lead(Peer::Unsandboxed), AtLeast(5.0));
            target("faster than runc", lead(Peer::Runc), AtLeast(20.0));
        }
        Workload::Numpy => target("faster than no sandbox", lead(Peer::Unsandboxed), AtLeast(20.0)),
        Workload::Node => {}
    }
    target("p99 over p50", ratio(run(ours).and_then(p99), median(ours)), AtMost(4.0));
}
