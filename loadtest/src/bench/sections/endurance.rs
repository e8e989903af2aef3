//! Whether the gateway's memory stays flat over many runs.

use std::time::Duration;

use crate::bench::Bench;
use crate::bench::findings::Findings;
use crate::bench::host::cores;
use crate::bench::processes::RssWatch;
use crate::bench::series::{Series, plan};
use crate::bench::workload::{Setup, Workload};
use crate::schedule::Load;

pub async fn run(bench: &mut Bench, found: &mut Findings) -> anyhow::Result<()> {
    let (workload, runs) = (Workload::Echo, bench.args.size(100_000, 5000));
    let gateway = bench.gateway_for(workload, Setup::Pooled).await?;
    let closed =
        |runs| plan(Load::Closed { clients: 4 * cores() }, Duration::from_secs(3600), runs);
    Series::default().drive(&bench.pace, closed(runs / 50), gateway.fresh(workload)).await?;

    let (memory, mut series) = (RssWatch::start(gateway.pid())?, Series::default());
    series.drive(&bench.pace, closed(runs), gateway.fresh(workload)).await?;
    let run = series.finish();
    found.keep("echo", &run);
    let rate = found.figure("per second", run.goodput());
    found.note(format!("{runs} runs of `echo` in a closed loop, at {rate} a second."));
    found.flat_memory(&memory)
}
