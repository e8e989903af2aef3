//! Far more requests than the gateway can serve.

use std::time::Duration;

use super::rate;
use crate::bench::Bench;
use crate::bench::findings::{Bound, Findings};
use crate::bench::processes::RssWatch;
use crate::bench::series::{Series, plan, steady};
use crate::bench::workload::{Setup, Workload};
use crate::table::Table;

const FACTOR: f64 = 5.0;
const REFUSED: &str = "HTTP 429";
/// A refusal within this is quick.
const QUICK_MS: f64 = 100.0;

pub async fn run(bench: &mut Bench, found: &mut Findings) -> anyhow::Result<()> {
    let case @ (workload, setup) = (Workload::Echo, Setup::Pooled);
    let gateway = bench.gateway_for(workload, setup).await?;
    let sustained = rate::sustained(bench, found, &gateway, case).await?;
    gateway.settle(&bench.pace).await?;

    let (offered, seconds) = (sustained * FACTOR, bench.args.size(8, 2));
    let flood = plan(steady(offered), Duration::from_secs(seconds), u64::MAX);
    let memory = RssWatch::start(gateway.pid())?;
    let mut series = Series::default();
    series.drive(&bench.pace, flood, gateway.fresh(workload)).await?;
    let run = series.finish();
    found.keep_expecting("overload", &run, Some(REFUSED));

    let peak = found.figure("sustained per second", sustained);
    let offered = found.figure("offered per second", offered);
    let goodput = found.figure("goodput per second", run.goodput());
    found.note(format!(
        "`echo` at {offered} a second for {seconds} s, {FACTOR} times the sustained {peak}. \
         Goodput was {goodput} a second. The generator shares the cores, and its own delay counts."
    ));
    let answered = run.latency.iter().map(|times| ("answered", times));
    let failed = run.errors.iter().map(|(kind, errors)| (kind.as_str(), &errors.latency));
    let delay = run.send_delay.iter().map(|times| ("generator's delay", times));
    found.table(&Table::of_summaries("ms", answered.chain(failed).chain(delay)));

    let refusal = run.errors.get(REFUSED).map(|errors| errors.latency.p99_ms);
    found.target("A 429, p99", refusal, Bound::AtMost(QUICK_MS), " ms");
    let kept = 100.0 * run.goodput() / sustained;
    found.target("Goodput over the peak", Some(kept), Bound::AtLeast(80.0), "%");
    found.flat_memory(&memory)
}
