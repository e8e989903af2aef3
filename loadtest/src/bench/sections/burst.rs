//! As many requests at once as the pool holds, against as many bubblewrap runs.

use std::time::Duration;

use crate::bench::Bench;
use crate::bench::findings::{Bound, Findings, cell};
use crate::bench::pace::LONGEST_WAIT;
use crate::bench::peers::{Batch, Peer};
use crate::bench::series::{Series, cold_percent, plan, ratio};
use crate::bench::settings::Settings;
use crate::bench::workload::Workload;
use crate::schedule::Load;
use crate::table::Table;

const SIZE: u32 = 100;

pub async fn run(bench: &Bench, found: &mut Findings) -> anyhow::Result<()> {
    let rounds = bench.args.size(5, 1);
    found.note(format!(
        "{SIZE} `echo` at once on a pool of {SIZE}, and {SIZE} bubblewrap runs at once, in turn. \
         Milliseconds until all are done; rounds: {rounds}."
    ));
    let (workload, runs) = (Workload::Echo, SIZE.into());
    let gateway = bench.gateway(Settings::pool(SIZE)).await?;
    let burst = plan(Load::Burst { size: SIZE, gap: LONGEST_WAIT }, LONGEST_WAIT, runs);
    let batch =
        Batch { peer: Peer::Bubblewrap, workload, clients: SIZE, runs, duration: LONGEST_WAIT };
    let [mut ours, mut theirs] = [(); 2].map(|()| (Series::default(), Vec::new()));
    for _ in 0..rounds {
        gateway.settle(&bench.pace).await?;
        ours.1.push(ours.0.drive(&bench.pace, burst, gateway.fresh(workload)).await?);
        gateway.settle(&bench.pace).await?;
        theirs.1.push(bench.peers.run(batch, &mut theirs.0).await?);
    }

    let mut table = Table::new(["", "requests", "failed", "cold %", "median", "slowest"]);
    let [ours, theirs] =
        [("Simmer", ours), ("bubblewrap", theirs)].map(|(name, (series, mut times))| {
            let run = series.finish();
            found.keep(name, &run);
            times.sort();
            let ms = |time: Duration| time.as_secs_f64() * 1e3;
            let (median, slowest) = (ms(times[rounds / 2]), ms(times[rounds - 1]));
            table.row([
                name.into(),
                run.requests.to_string(),
                run.failed().to_string(),
                cell(cold_percent(&run)),
                found.figure(format!("{name}: median ms"), median),
                found.figure(format!("{name}: slowest ms"), slowest),
            ]);
            (run.failed() == 0).then_some(median)
        });
    found.table(&table);
    found.target("All done sooner than bubblewrap", ratio(theirs, ours), Bound::Above(1.0), "×");
    Ok(())
}
