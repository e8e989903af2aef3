//! What a gateway costs when all of its many tenants are long paused.

use std::time::{Duration, Instant};

use super::tenants;
use crate::bench::findings::Bound::Below;
use crate::bench::findings::Findings;
use crate::bench::host::{self, MIB};
use crate::bench::series::{Series, p50};
use crate::bench::settings::Settings;
use crate::bench::workload::Workload;
use crate::bench::{Bench, processes};
use crate::table::Table;

pub async fn run(bench: &Bench, found: &mut Findings) -> anyhow::Result<()> {
    let count = bench.args.size(10_000, 500);
    let settings = Settings { idle_pause: "1s", idle_to_disk: "1s", ..Settings::pool(0) };
    let gateway = bench.gateway(settings).await?;
    found.keep("create", &tenants::create(bench, &gateway, 0..count).await?.finish());
    let mut wait = bench.pace.wait_for("every tenant to give up its processes");
    while processes::trees([gateway.pid()])?.len() > 1 {
        bench.pace.sleep(Duration::from_secs(1)).await?;
        wait.again().await?;
    }
    gateway.settle(&bench.pace).await?;

    let (ours, machine) = (processes::cpu_seconds([gateway.pid()]), host::busy_seconds()?);
    let start = Instant::now();
    bench.pace.sleep(Duration::from_secs(bench.args.size(30, 5))).await?;
    let percent = |seconds: f64| 100.0 * seconds / start.elapsed().as_secs_f64();
    let ours = percent(processes::cpu_seconds([gateway.pid()]) - ours);
    let machine = percent(host::busy_seconds()? - machine);
    let memory = processes::pss(gateway.pid()).map(|bytes| bytes / MIB);

    let mut wakes = Series::default();
    for number in 0..100 {
        let (key, program) = (tenants::key(number), Workload::Echo.program(number));
        let route = ["tenants", &key, "exec"];
        wakes.time(async { Ok(gateway.client.exec(&route, &program, None).await?.into()) }).await;
    }
    let wakes = wakes.finish();
    found.keep("wake", &wakes);

    let mut table = Table::new(["Tenants".into(), count.to_string()]);
    for (name, figure) in [
        ("Idle CPU of the gateway, % of a core", Some(ours)),
        ("Idle CPU of the whole machine, % of a core", Some(machine)),
        ("The gateway's PSS, MiB", memory),
        ("An exec that wakes, p50 ms", p50(&wakes)),
    ] {
        table.row([name.into(), figure.map_or("-".into(), |value| found.figure(name, value))]);
    }
    found.note("Tenants that each ran Python once, and now have only their files.");
    found.table(&table);
    found.target(format!("Idle CPU at {count}"), Some(ours), Below(0.5), "%");
    Ok(())
}
