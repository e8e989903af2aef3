//! The `gvisor` backend beside `runsc` itself, and beside no sandbox.

use std::time::Duration;

use super::holder::{HOLD, STILL_HELD};
use super::rate;
use crate::bench::findings::Bound::{AtLeast, AtMost, Below};
use crate::bench::findings::{Findings, cell};
use crate::bench::gateway::Gateway;
use crate::bench::host::{self, MIB};
use crate::bench::peers::Peer;
use crate::bench::series::{Series, p50, p99, ratio};
use crate::bench::settings::Settings;
use crate::bench::tenant::{FROM_DISK, FROM_MEMORY, Tenant, exec_from};
use crate::bench::workload::{Setup, Workload};
use crate::bench::{Bench, processes};
use crate::measurement::Measurement;
use crate::program::Program;
use crate::table::Table;

/// Each is a command that comes before `echo`.
const CHORES: [(&str, &str); 3] = [
    ("Computing", "python3 -c 'sum(range(2 * 10**7))'"),
    (
        "200,000 small reads and writes",
        "dd if=/bin/bash of=/dev/null bs=1 count=100000 2>/dev/null",
    ),
    ("Starting 100 programs", "for _ in $(seq 100); do /bin/true; done"),
];

/// The table of times, which each part adds to.
struct Times<'a>(Table, &'a mut Findings);

impl Times<'_> {
    fn add(&mut self, name: &str, series: Series) -> Measurement {
        let run = series.finish();
        self.1.keep(name, &run);
        self.0.row([name.into(), run.requests.to_string(), cell(p50(&run)), cell(p99(&run))]);
        run
    }
}

pub async fn run(bench: &mut Bench, found: &mut Findings) -> anyhow::Result<()> {
    let numpy = (Workload::Numpy, Setup::Prestarted);
    let gateway = bench.gateway_for(numpy.0, numpy.1).await?;
    let ours = rate::sustained(bench, found, &gateway, numpy).await?;
    let (theirs, run) = rate::of_peer(bench, Peer::Runsc, numpy.0).await?;
    found.keep("numpy: runsc, closed loop", &run);
    let rates = [("Simmer", ours), ("runsc run", theirs)]
        .map(|(name, rate)| found.figure(format!("numpy: {name}: per second"), rate));
    found.note(format!(
        "Python importing numpy, in a closed loop with the refill counted: {} a second, and {} by `runsc run`.",
        rates[0], rates[1]
    ));
    found.target(
        "numpy: rate over that of runsc",
        ratio(Some(ours), Some(theirs)),
        AtLeast(3.0),
        "×",
    );

    let mut times = Times(Table::new(["ms to checked output", "count", "p50", "p99"]), found);
    claims(bench, &gateway, &mut times).await?;
    drop(gateway);
    slow_start(bench, &mut times).await?;
    wakes(bench, &mut times).await?;
    let Times(table, found) = times;
    found.table(&table);
    many_on_disk(bench, found).await
}

/// Times warm claims and a peer in turn, each on a machine that has nothing else to do.
async fn beside(
    bench: &Bench,
    gateway: &Gateway,
    (peer, count): (Peer, u64),
    workload: Workload,
    program: impl Fn(u64) -> Program,
) -> anyhow::Result<[Series; 2]> {
    let [mut ours, mut theirs] = [Series::default(), Series::default()];
    for serial in 0..count {
        gateway.settle(&bench.pace).await?;
        let ((name, flag), program) = (workload.command(), program(serial));
        ours.time(exec_from(&gateway.client, &["run"], &program, "warm")).await;
        gateway.settle(&bench.pace).await?;
        let job = ([name.into(), flag.into(), program.code.clone()], program);
        let once = move |number, _| (number == 0).then(|| job.clone());
        bench.peers.run_each(peer, 1, once, &mut theirs).await?;
    }
    Ok([ours, theirs])
}

async fn claims(bench: &Bench, gateway: &Gateway, times: &mut Times<'_>) -> anyhow::Result<()> {
    for (workload, peer, lead) in
        [(Workload::Echo, Peer::Runsc, 10.0), (Workload::Numpy, Peer::Unsandboxed, 5.0)]
    {
        let (name, rounds) = (workload.label(), (peer, bench.args.size(50, 10)));
        let [ours, theirs] =
            beside(bench, gateway, rounds, workload, |serial| workload.program(serial)).await?;
        let ours = times.add(&format!("{name}: a warm claim"), ours);
        let theirs = times.add(&format!("{name}: {}", peer.label()), theirs);
        let measure = format!("{name}: faster than {}", peer.label());
        times.1.target(measure, ratio(p50(&theirs), p50(&ours)), AtLeast(lead), "×");
    }
    for (name, chore) in CHORES {
        let (rounds, chore) =
            ((Peer::Unsandboxed, bench.args.size(10, 3)), format!("{chore} || exit"));
        let program = |serial| Workload::Echo.program(serial).after(&chore);
        let [ours, theirs] = beside(bench, gateway, rounds, Workload::Echo, program).await?;
        times.add(&format!("{name}: a warm claim"), ours);
        times.add(&format!("{name}: no sandbox"), theirs);
    }
    Ok(())
}

/// A cold start is a refill and then a claim, so it would show a cost to either.
async fn slow_start(bench: &Bench, times: &mut Times<'_>) -> anyhow::Result<()> {
    let plain = bench.gateway(Settings::pool(0)).await?;
    let slow = bench.gateway(Settings { starts_slowly: true, ..Settings::pool(0) }).await?;
    let mut series = [Series::default(), Series::default()];
    for serial in 0..=bench.args.size(20, 5) {
        for (series, gateway) in series.iter_mut().zip([&plain, &slow]) {
            let program = Workload::Echo.program(serial);
            let cold = exec_from(&gateway.client, &["run"], &program, "cold");
            // The first waits for the template's snapshot.
            if serial == 0 {
                drop(cold.await?)
            } else {
                series.time(cold).await
            }
            gateway.settle(&bench.pace).await?;
        }
    }
    let [plain, slow] = series;
    let plain = times.add("A cold start", plain);
    let slow = times.add("A cold start, with a start_cmd of 5 s", slow);
    times.1.target(
        "A cold start with that start_cmd, over one without",
        ratio(p50(&slow), p50(&plain)),
        AtMost(1.1),
        "×",
    );
    Ok(())
}

async fn wakes(bench: &Bench, times: &mut Times<'_>) -> anyhow::Result<()> {
    let (gateway, count) = (bench.gateway(Settings::pool(0)).await?, bench.args.size(30, 8));
    let tenant =
        Tenant::create(bench, &gateway, 0.3, &Workload::Echo.program(0).after(HOLD)).await?;
    let [mut memory, mut disk] = [Series::default(), Series::default()];
    for serial in 0..count {
        let program = Workload::Echo.program(serial).after(STILL_HELD);
        tenant.paused_in_memory().await?;
        memory.time(tenant.exec(&program, FROM_MEMORY)).await;
        tenant.put_on_disk().await?;
        gateway.settle(&bench.pace).await?;
        disk.time(tenant.exec(&program, FROM_DISK)).await;
    }
    drop(gateway);
    let ready = |run: &Measurement| {
        run.activation_by_source.values().next().map(|it| (it.p50_ms, it.p99_ms))
    };
    let memory = times.add("Holding 50 MiB: woken from memory", memory);
    let disk = times.add("Holding 50 MiB: woken from disk", disk);
    let bare = tokio::task::block_in_place(|| bench.peers.bare_restores(count))?;
    let bare = times.add("Holding 50 MiB: a bare runsc restore, to its return", bare);
    for (from, run) in [("memory", &memory), ("disk", &disk)] {
        times.1.target(
            format!("Ready from {from}: p99"),
            ready(run).map(|it| it.1),
            Below(1000.0),
            " ms",
        );
    }
    let over = ratio(ready(&disk).map(|it| it.0), p50(&bare));
    times.1.target("Ready from disk, over a bare restore", over, AtMost(1.3), "×");
    Ok(())
}

async fn many_on_disk(bench: &Bench, found: &mut Findings) -> anyhow::Result<()> {
    let (gateway, count) = (bench.gateway(Settings::pool(0)).await?, bench.args.size(500, 50));
    let hold = Workload::Echo.program(0).after(HOLD);
    let add = async || Tenant::create(bench, &gateway, 0.0, &hold).await?.put_on_disk().await;
    let held = async || {
        bench.pace.sleep(Duration::from_secs(3)).await?;
        anyhow::Ok(processes::pss(gateway.pid()).unwrap_or(0.0) + host::unreclaimable_bytes()?)
    };
    // The first also takes the template's snapshot.
    add().await?;
    let before = held().await?;
    for _ in 0..count {
        add().await?;
    }
    let (grown, left) =
        ((held().await? - before) / MIB, processes::trees([gateway.pid()])?.len() - 1);
    found.note("Memory is the gateway's PSS, and all that the kernel cannot drop of its own.");
    found.target(format!("{count} on disk: processes"), Some(left as f64), AtMost(0.0), "");
    found.target(format!("{count} on disk: growth of memory"), Some(grown), Below(50.0), " MiB");
    Ok(())
}
