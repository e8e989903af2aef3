//! How many fresh sandboxes a second can be kept up, and the CPU time that each costs.

use std::time::{Duration, Instant};

use anyhow::ensure;

use crate::bench::findings::{Bound, Findings, cell};
use crate::bench::gateway::Gateway;
use crate::bench::peers::{Batch, Peer};
use crate::bench::series::{Series, cold_percent, plan, ratio};
use crate::bench::workload::{Setup, Workload};
use crate::bench::{Bench, host, processes};
use crate::measurement::Measurement;
use crate::schedule::Load;
use crate::table::Table;

const LEAD_IN: Duration = Duration::from_secs(1);
const LONGEST_TEARDOWN: Duration = Duration::from_secs(3);

struct Trial {
    run: Measurement,
    rate: f64,
    cpu_ms: Option<f64>,
    ended_quiet: bool,
}

/// The peers that a workload is compared with, each with the lead that Simmer must have.
fn targets(workload: Workload) -> &'static [(Peer, Option<f64>)] {
    match workload {
        Workload::Echo => {
            &[(Peer::Unsandboxed, None), (Peer::Bubblewrap, Some(1.5)), (Peer::Runc, Some(3.0))]
        }
        Workload::Python => &[(Peer::Unsandboxed, Some(3.0)), (Peer::Bubblewrap, None)],
        Workload::Numpy => &[(Peer::Unsandboxed, Some(15.0)), (Peer::Bubblewrap, None)],
        Workload::Node => &[(Peer::Unsandboxed, Some(1.0)), (Peer::Bubblewrap, None)],
    }
}

pub async fn run(bench: &mut Bench, found: &mut Findings) -> anyhow::Result<()> {
    found.note(format!(
        "{} clients in a closed loop for {} s, so no backlog can grow. Each gateway first gets a \
         second of the same load, since it makes slots and zygotes on demand. The time to refill \
         the pool afterwards counts. CPU time is the whole machine's until it is quiet again, less \
         the generator's, so it includes refill, teardown and kernel threads.",
        clients(),
        duration(bench).as_secs()
    ));
    let mut table = Table::new(["", "requests", "failed", "cold %", "per second", "CPU ms each"]);
    let mut always_quiet = true;
    let mut show = |found: &mut Findings, name: String, trial: &Trial| {
        always_quiet &= trial.ended_quiet;
        found.keep(&name, &trial.run);
        let rate = found.figure(format!("{name}: per second"), trial.rate);
        let cpu = trial.cpu_ms.map(|ms| found.figure(format!("{name}: CPU ms each"), ms));
        let [requests, failed] = [trial.run.requests, trial.run.failed()].map(|n| n.to_string());
        let cold = cell(cold_percent(&trial.run));
        table.row([name, requests, failed, cold, rate, cpu.unwrap_or_default()]);
    };
    for workload in bench.args.workloads() {
        for &setup in workload.setups().iter().rev() {
            let gateway = bench.gateway_for(workload, setup).await?;
            let trial = simmer(bench, &gateway, workload).await?;
            show(found, format!("{}: {}", workload.label(), setup.label()), &trial);
            bench.rates.insert((workload, setup), trial.rate);
        }
        let ours = bench.rates[&(workload, workload.setups()[0])];
        for &(peer, lead) in targets(workload) {
            let trial = other(bench, peer, workload).await?;
            show(found, format!("{}: {}", workload.label(), peer.label()), &trial);
            if let Some(lead) = lead {
                let name = format!("{}: rate over that of {}", workload.label(), peer.label());
                found.target(name, ratio(Some(ours), Some(trial.rate)), Bound::AtLeast(lead), "×");
            }
        }
    }
    found.table(&table);
    if !always_quiet {
        found.note("The machine did not always fall quiet, so CPU times may include other work.");
    }
    Ok(())
}

/// The rate that this section found, or else a new measurement of it on `gateway`.
pub async fn sustained(
    bench: &mut Bench,
    found: &mut Findings,
    gateway: &Gateway,
    case @ (workload, setup): (Workload, Setup),
) -> anyhow::Result<f64> {
    let name = format!("{}: {}, closed loop", workload.label(), setup.label());
    if !bench.rates.contains_key(&case) {
        let trial = simmer(bench, gateway, workload).await?;
        found.keep(&name, &trial.run);
        bench.rates.insert(case, trial.rate);
    }
    ensure!(bench.rates[&case] > 0.0, "{name}: no request succeeded");
    Ok(bench.rates[&case])
}

/// A peer's rate, measured as this section does.
pub async fn of_peer(
    bench: &Bench,
    peer: Peer,
    workload: Workload,
) -> anyhow::Result<(f64, Measurement)> {
    other(bench, peer, workload).await.map(|trial| (trial.rate, trial.run))
}

async fn simmer(bench: &Bench, gateway: &Gateway, workload: Workload) -> anyhow::Result<Trial> {
    let closed = |duration| plan(Load::Closed { clients: clients() }, duration, u64::MAX);
    Series::default().drive(&bench.pace, closed(LEAD_IN), gateway.fresh(workload)).await?;
    gateway.refilled(&bench.pace).await?;
    trial(bench, async {
        let mut series = Series::default();
        series.drive(&bench.pace, closed(duration(bench)), gateway.fresh(workload)).await?;
        // The pool was full at the start, and that head start must be paid back.
        gateway.refilled(&bench.pace).await?;
        Ok(series)
    })
    .await
}

async fn other(bench: &Bench, peer: Peer, workload: Workload) -> anyhow::Result<Trial> {
    let duration = duration(bench);
    let batch = Batch { peer, workload, clients: clients(), runs: u64::MAX, duration };
    trial(bench, async {
        let mut series = Series::default();
        bench.peers.run(batch, &mut series).await?;
        Ok(series)
    })
    .await
}

async fn trial(
    bench: &Bench,
    load: impl Future<Output = anyhow::Result<Series>>,
) -> anyhow::Result<Trial> {
    let others_cpu =
        || anyhow::Ok(host::busy_seconds()? - processes::cpu_seconds([std::process::id()]));
    bench.pace.quiet(LONGEST_TEARDOWN).await?;
    let (cpu_before, start) = (others_cpu()?, Instant::now());
    let series = load.await?;
    let elapsed = start.elapsed();
    let ended_quiet = bench.pace.quiet(LONGEST_TEARDOWN).await?;
    let cpu_ms = (others_cpu()? - cpu_before) * 1e3;
    let run = series.finish();
    let ok = run.ok as f64;
    Ok(Trial {
        run,
        rate: ok / elapsed.as_secs_f64(),
        cpu_ms: ratio(Some(cpu_ms), Some(ok)),
        ended_quiet,
    })
}

/// This is enough to keep every core busy while some wait on the kernel.
fn clients() -> u32 {
    4 * host::cores()
}

fn duration(bench: &Bench) -> Duration {
    Duration::from_secs(bench.args.size(6, 2))
}
