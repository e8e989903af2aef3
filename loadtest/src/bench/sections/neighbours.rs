//! One tenant's latency while another does its worst.

use std::time::Duration;

use anyhow::{Context, bail};
use reqwest::Method;
use serde_json::json;

use crate::bench::findings::Bound::AtMost;
use crate::bench::findings::{Findings, cell};
use crate::bench::gateway::Gateway;
use crate::bench::processes::RssWatch;
use crate::bench::series::{Series, p50, p99, plan, ratio, steady};
use crate::bench::settings::Settings;
use crate::bench::workload::Workload;
use crate::bench::{Bench, internet};
use crate::client;
use crate::table::Table;

const PROGRAM: &str = include_str!("neighbours_noise.py");
/// Each function of the program, and what it does.
const NOISES: [(&str, &str); 8] = [
    ("spin", "spins"),
    ("fork", "forks"),
    ("allocate", "allocates"),
    ("disk", "fills its disk"),
    ("inodes", "uses up its inodes"),
    ("output", "floods its output"),
    ("download", "downloads"),
    ("connect", "opens connections"),
];
const RATE: f64 = 100.0;

pub fn run(bench: &Bench, found: &mut Findings) -> anyhow::Result<()> {
    internet::beside(async || {
        let settings = Settings { resolver: Some(internet::RESOLVER), ..Settings::pool(0) };
        let gateway = bench.gateway(settings).await?;
        let requests = bench.args.size(800, 100);
        found.note(format!(
            "Milliseconds from request to the checked output of one tenant's `echo`, at {RATE} a \
             second. Each row has {requests} with a neighbour that keeps running into its limit, \
             and as many without, half before and half after. The neighbour's client and servers \
             share the cores."
        ));
        victim(bench, &gateway, &mut Series::default(), 10).await?;
        let memory = RssWatch::start(gateway.pid())?;
        let mut table = Table::new(["A neighbour that", "quiet p50", "p99", "noisy p50", "p99"]);
        for (noise, label) in NOISES {
            let [mut quiet, mut noisy] = [Series::default(), Series::default()];
            victim(bench, &gateway, &mut quiet, requests / 2).await?;
            let measuring = victim(bench, &gateway, &mut noisy, requests);
            beside_noise(&gateway, noise, measuring).await.context(label)?;
            bench.pace.quiet(Duration::from_secs(10)).await?;
            victim(bench, &gateway, &mut quiet, requests / 2).await?;

            let [quiet, noisy] = [quiet, noisy].map(Series::finish);
            found.keep(format!("{noise}: quiet"), &quiet);
            found.keep(format!("{noise}: noisy"), &noisy);
            let times = [p50(&quiet), p99(&quiet), p50(&noisy), p99(&noisy)];
            table.row([label.to_owned()].into_iter().chain(times.map(cell)));
            let measure = format!("p99 beside one that {label}, over quiet");
            found.target(measure, ratio(p99(&noisy), p99(&quiet)), AtMost(3.0), "×");
        }
        found.table(&table);
        found.flat_memory(&memory)
    })
}

async fn victim(
    bench: &Bench,
    gateway: &Gateway,
    series: &mut Series,
    requests: u64,
) -> anyhow::Result<()> {
    let client = gateway.client.clone();
    let echo = move |serial| {
        let (client, program) = (client.clone(), Workload::Echo.program(serial));
        async move { Ok(client.exec(&["tenants", "victim", "exec"], &program, None).await?.into()) }
    };
    let load = plan(steady(RATE), Duration::from_secs(60), requests);
    series.drive(&bench.pace, load, echo).await.map(drop)
}

/// Does `work` once the noise is at its height, and fails if that does not last.
async fn beside_noise(
    gateway: &Gateway,
    noise: &str,
    work: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<()> {
    let command = format!(r#"exec python3 -Bc "$PROGRAM" {noise}"#);
    let exec = json!({"command": command, "env": {"PROGRAM": PROGRAM}, "timeout_s": 120});
    let start = gateway.client.post(&["tenants", "noisy", "exec", "stream"]).json(&exec);
    let (mut events, mut seen) = (client::send(start).await?, String::new());
    while !seen.contains("at its height") {
        let chunk = events.chunk().await?.with_context(|| format!("the noise ended: {seen}"))?;
        seen += &String::from_utf8_lossy(&chunk);
    }
    let mut reading = tokio::spawn(async move { while let Ok(Some(_)) = events.chunk().await {} });
    tokio::select! {
        done = work => done?,
        _ = &mut reading => bail!("the noise ended early"),
    }
    reading.abort();
    Ok(client::call(gateway.client.request(Method::DELETE, &["tenants", "noisy"])).await?)
}
