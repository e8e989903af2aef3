//! What a wake costs, and what many paused tenants cost while they sleep.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::bench::findings::Bound::{AtMost, Below};
use crate::bench::findings::Findings;
use crate::bench::gateway::Gateway;
use crate::bench::host::{self, MIB};
use crate::bench::series::{Series, p50, plan, ratio};
use crate::bench::settings::Settings;
use crate::bench::tenant::{FROM_MEMORY, active_and_woken, exec_from};
use crate::bench::workload::Workload;
use crate::bench::{Bench, processes};
use crate::client::{self, Client};
use crate::outcome::{Answer, Failure, Outcome};
use crate::schedule::Load;
use crate::table::Table;

const FEW: u64 = 100;
const PAGE: usize = 100;
const SAMPLES: u64 = 100;
const GAP: Duration = Duration::from_millis(10);

/// The gateway and the machine before there were any tenants.
struct Baseline {
    gateway_pss: f64,
    memory: host::Memory,
}

struct Stage {
    pss_mib: f64,
    kernel_mib: f64,
    cache_mib: f64,
    cpu_percent: f64,
    machine_cpu_percent: f64,
    wake_ms: Option<f64>,
    list_ms: Option<f64>,
}

pub async fn run(bench: &Bench, found: &mut Findings) -> anyhow::Result<()> {
    wake(bench, found).await?;
    crowd(bench, found).await
}

async fn wake(bench: &Bench, found: &mut Findings) -> anyhow::Result<()> {
    let gateway = bench.gateway(Settings::pool(0)).await?;
    let [active, woken] = active_and_woken(bench, &gateway, bench.args.size(100, 20)).await?;
    let runs = [("active", &active), ("paused in memory", &woken)];
    runs.iter().for_each(|(name, run)| found.keep(*name, run));
    let rows = runs.iter().filter_map(|(name, run)| Some((*name, run.latency.as_ref()?)));
    found.note("`echo` on two tenants in turn, each after the same silence.");
    found.table(&Table::of_summaries("ms", rows));
    let cost = ratio(p50(&woken), p50(&active));
    found.target("An exec that wakes over one that need not, p50", cost, AtMost(1.5), "×");
    Ok(())
}

async fn crowd(bench: &Bench, found: &mut Findings) -> anyhow::Result<()> {
    let many = bench.args.size(1000, 200);
    let settings = Settings { interpreters: &["python"], idle_pause: "1s", ..Settings::pool(4) };
    let gateway = bench.gateway(settings).await?;
    gateway.settle(&bench.pace).await?;
    let baseline = Baseline { gateway_pss: gateway_pss(&gateway)?, memory: host::memory()? };
    let small = stage(bench, found, &gateway, &baseline, 0..FEW).await?;
    let large = stage(bench, found, &gateway, &baseline, FEW..many).await?;

    found.note(
        "Tenants that each ran Python once, paused in memory. PSS covers their processes and the \
         gateway's growth. Kernel memory (slab, stacks, page tables, per-CPU, vmalloc) and page \
         cache are the whole machine's growth; stacks may count twice, as vmalloc too.",
    );
    type Figure = fn(&Stage) -> Option<f64>;
    let figures: [(&str, Figure); 7] = [
        ("PSS each, MiB", |stage| Some(stage.pss_mib)),
        ("Kernel memory each, MiB", |stage| Some(stage.kernel_mib)),
        ("Page cache each, MiB", |stage| Some(stage.cache_mib)),
        ("Idle CPU of gateway and tenants, % of a core", |stage| Some(stage.cpu_percent)),
        ("Idle CPU of the whole machine, % of a core", |stage| Some(stage.machine_cpu_percent)),
        ("An exec that wakes, p50 ms", |stage| stage.wake_ms),
        ("Listing a page of 100, p50 ms", |stage| stage.list_ms),
    ];
    let mut table = Table::new(["Tenants".into(), FEW.to_string(), many.to_string()]);
    for (name, read) in figures {
        let [at_few, at_many] = [(FEW, &small), (many, &large)].map(|(count, stage)| {
            read(stage).map_or("-".into(), |v| found.figure(format!("{count} tenants: {name}"), v))
        });
        table.row([name.into(), at_few, at_many]);
    }
    found.table(&table);
    found.target(format!("PSS each at {many}"), Some(large.pss_mib), AtMost(2.0), " MiB");
    found.target(format!("Idle CPU at {many}"), Some(large.cpu_percent), Below(1.0), "%");
    let (wake, list) = (ratio(large.wake_ms, small.wake_ms), ratio(large.list_ms, small.list_ms));
    found.target(format!("Wake at {many} over at {FEW}"), wake, AtMost(1.5), "×");
    found.target(format!("List at {many} over at {FEW}"), list, AtMost(1.5), "×");
    Ok(())
}

/// Adds the tenants numbered `new`, and measures all that there then are.
async fn stage(
    bench: &Bench,
    found: &mut Findings,
    gateway: &Gateway,
    baseline: &Baseline,
    new: Range<u64>,
) -> anyhow::Result<Stage> {
    let (count, added) = (new.end, new.end - new.start);
    let created = create(bench, gateway, new.clone()).await?.finish();
    found.keep(format!("{count} tenants: create"), &created);
    let roots = all_paused(bench, gateway, count).await?;
    gateway.settle(&bench.pace).await?;

    ensure!(roots.iter().all(|pid| processes::pss(*pid).is_some()), "a tenant has no process");
    let tenants = processes::trees(roots.iter().copied())?;
    let pss = processes::total_pss(&tenants) + gateway_pss(gateway)? - baseline.gateway_pss;
    let memory = host::memory()?;
    let each = |bytes: f64| bytes / MIB / count as f64;

    let everyone = processes::trees(roots.into_iter().chain([gateway.pid()]))?;
    let ours_before = processes::cpu_seconds(everyone.iter().copied());
    let (machine_before, start) = (host::busy_seconds()?, Instant::now());
    bench.pace.sleep(Duration::from_secs(bench.args.size(10, 3))).await?;
    let (machine, idle_s) = (host::busy_seconds()? - machine_before, start.elapsed().as_secs_f64());
    let ours = processes::cpu_seconds(everyone) - ours_before;

    let (mut lists, mut wakes) = (Series::default(), Series::default());
    for _ in 0..SAMPLES {
        bench.pace.sleep(GAP).await?;
        lists.time(list(&gateway.client)).await;
    }
    // Only new tenants are woken, so that every stage times first wakes.
    for number in new.step_by((added / SAMPLES) as usize) {
        bench.pace.sleep(GAP).await?;
        let (key, program) = (key(number), Workload::Echo.program(number));
        let route = ["tenants", &key, "exec"];
        wakes.time(exec_from(&gateway.client, &route, &program, FROM_MEMORY)).await;
    }
    let (lists, wakes) = (lists.finish(), wakes.finish());
    found.keep(format!("{count} tenants: list"), &lists);
    found.keep(format!("{count} tenants: wake"), &wakes);
    Ok(Stage {
        pss_mib: each(pss),
        kernel_mib: each(memory.kernel - baseline.memory.kernel),
        cache_mib: each(memory.page_cache - baseline.memory.page_cache),
        cpu_percent: 100.0 * ours / idle_s,
        machine_cpu_percent: 100.0 * machine / idle_s,
        wake_ms: p50(&wakes),
        list_ms: p50(&lists),
    })
}

pub async fn create(bench: &Bench, gateway: &Gateway, new: Range<u64>) -> anyhow::Result<Series> {
    let (client, mut series) = (gateway.client.clone(), Series::default());
    let all = plan(Load::Closed { clients: 4 }, Duration::MAX, new.end - new.start);
    let first_exec = move |serial| {
        let (client, key) = (client.clone(), key(new.start + serial));
        async move {
            let program = Workload::Python.program(serial);
            Ok(client.exec(&["tenants", &key, "exec"], &program, None).await?.into())
        }
    };
    series.drive(&bench.pace, all, first_exec).await?;
    Ok(series)
}

/// Waits until there are `count` paused tenants, and returns the first process of each.
async fn all_paused(bench: &Bench, gateway: &Gateway, count: u64) -> anyhow::Result<Vec<u32>> {
    #[derive(Deserialize)]
    struct Listed {
        id: String,
        status: String,
    }
    let mut wait = bench.pace.wait_for("every tenant to pause");
    loop {
        let all: Vec<Listed> = client::json(gateway.client.get(&["sandboxes"])).await?;
        ensure!(all.len() as u64 == count, "{} tenants exist, not {count}", all.len());
        if all.iter().all(|sandbox| sandbox.status == "paused") {
            return all.iter().map(|sandbox| gateway.sandbox_pid(&sandbox.id)).collect();
        }
        // Listing them all is heavy, and done often would itself grow the gateway.
        bench.pace.sleep(Duration::from_secs(1)).await?;
        wait.again().await?;
    }
}

async fn list(client: &Client) -> Outcome {
    #[derive(Deserialize)]
    struct Page {
        tenants: Vec<IgnoredAny>,
    }
    let page: Page = client::json(client.get(&["tenants"]).query(&[("limit", PAGE)])).await?;
    match page.tenants.len() {
        PAGE => Ok(Answer::default()),
        length => Err(Failure::wrong_answer(format!("a page of {length} tenants"))),
    }
}

fn gateway_pss(gateway: &Gateway) -> anyhow::Result<f64> {
    processes::pss(gateway.pid()).context("the gateway has ended")
}

pub fn key(number: u64) -> String {
    format!("tenant-{number:04}")
}
