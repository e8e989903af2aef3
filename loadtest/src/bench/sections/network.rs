//! What rules and secrets add to a claim, and what the gateway adds to traffic.

use std::time::Duration;

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use crate::bench::Bench;
use crate::bench::findings::Bound::{AtLeast, AtMost, Below};
use crate::bench::findings::{Findings, cell};
use crate::bench::gateway::Gateway;
use crate::bench::internet::{self, LARGE, SMALL, Site};
use crate::bench::series::{Series, p50, p99, ratio};
use crate::bench::settings::{POOL, Settings};
use crate::client::{self, Client};
use crate::measurement::Measurement;
use crate::outcome::{Activation, Answer, Failure, Outcome};
use crate::program::{Language, Program};
use crate::table::Table;

const CLIENT: &str = include_str!("network_client.py");
/// Lets the last sandbox's teardown finish, which no route shows.
const GAP: Duration = Duration::from_millis(40);

#[derive(serde::Deserialize)]
struct Created {
    id: String,
    activation: Activation,
}

#[derive(serde::Deserialize)]
struct Output {
    stdout: String,
    stderr: String,
    exit_code: i64,
    activation: Activation,
}

/// One way for the client to reach a site.
struct Route {
    label: &'static str,
    protocol: &'static str,
    /// Without one, the client runs beside the gateway.
    sandbox: Option<String>,
}

pub fn run(bench: &Bench, found: &mut Findings) -> anyhow::Result<()> {
    internet::beside(async || {
        let settings = Settings { resolver: Some(internet::RESOLVER), ..Settings::pool(POOL) };
        let gateway = bench.gateway(settings).await?;
        claims(bench, found, &gateway).await?;

        let open = create(&gateway.client, &json!({})).await?.id;
        let ruled = create(&gateway.client, &json!({"network": rules()})).await?.id;
        let routes = [
            ("direct", "http", None),
            ("default policy", "http", Some(open)),
            ("domain rule, HTTP", "http", Some(ruled.clone())),
            ("domain rule, TLS", "tls", Some(ruled)),
        ];
        let routes = routes.map(|(label, protocol, sandbox)| Route { label, protocol, sandbox });
        downloads(bench, found, &gateway, &routes).await?;
        connections(bench, found, &gateway, &routes).await
    })
}

fn rules() -> Value {
    json!({"allow_out": [SMALL.name, LARGE.name, "*.example.test", "1.1.1.0/24"]})
}

async fn create(client: &Client, settings: &Value) -> Result<Created, Failure> {
    client::json(client.post(&["sandboxes"]).json(settings)).await
}

async fn claims(bench: &Bench, found: &mut Findings, gateway: &Gateway) -> anyhow::Result<()> {
    let requests = bench.args.size(200, 20);
    found.note(format!(
        "Milliseconds from request to the checked output of `echo`, for {requests} warm claims of \
         each kind, one at a time and in turn."
    ));
    let client = &gateway.client;
    let auth = json!({"type": "bearer"});
    let secret = json!({"name": "key", "value": "value", "hosts": [SMALL.name], "auth": auth});
    client::call(client.post(&["secrets"]).json(&secret)).await?;
    let kinds = [json!({}), json!({"network": rules(), "secrets": {"KEY": "key"}})];

    let mut table = Table::new(["Claim", "p50", "p99", "with rules and a secret: p50", "p99"]);
    for (label, lasting) in [("/run", false), ("create and exec", true)] {
        let mut series = [Series::default(), Series::default()];
        for serial in 0..requests {
            // Each goes first as often as the other.
            for kind in if serial % 2 == 0 { [0, 1] } else { [1, 0] } {
                gateway.refilled(&bench.pace).await?;
                bench.pace.sleep(GAP).await?;
                let (program, mut made) = (Program::sum(Language::Sh, serial), None);
                let made_here = lasting.then_some(&mut made);
                series[kind].time(claim(client, &kinds[kind], &program, made_here)).await;
                if let Some(id) = made {
                    client::call(client.request(reqwest::Method::DELETE, &["sandboxes", &id]))
                        .await?;
                }
            }
        }
        let [plain, ruled] = series.map(Series::finish);
        found.keep(label, &plain);
        found.keep(format!("{label}, with rules and a secret"), &ruled);
        let times = [p50(&plain), p99(&plain), p50(&ruled), p99(&ruled)];
        table.row([label.to_owned()].into_iter().chain(times.map(cell)));
        let measure = format!("{label}: p50 with rules and a secret, over p50 without");
        found.target(measure, ratio(p50(&ruled), p50(&plain)), AtMost(1.1), "×");
    }
    found.table(&table);
    Ok(())
}

/// Runs a program through `/run`, or in a new sandbox whose id is left in `lasting`.
async fn claim(
    client: &Client,
    settings: &Value,
    program: &Program,
    lasting: Option<&mut Option<String>>,
) -> Outcome {
    let activation = if let Some(made) = lasting {
        let Created { id, activation } = create(client, settings).await?;
        client.exec(&["sandboxes", made.insert(id), "exec"], program, None).await?;
        activation
    } else {
        let mut exec = settings.clone();
        exec["command"] = program.code.clone().into();
        let output: Output = client::json(client.post(&["run"]).json(&exec)).await?;
        program.check(output.exit_code, &output.stdout, &output.stderr)?;
        output.activation
    };
    match activation.source.as_str() {
        "warm" => Ok(activation.into()),
        source => Err(Failure::wrong_answer(format!("the claim was {source}"))),
    }
}

async fn downloads(
    bench: &Bench,
    found: &mut Findings,
    gateway: &Gateway,
    routes: &[Route],
) -> anyhow::Result<()> {
    let rounds = bench.args.size(9, 2);
    found.note(format!(
        "One Python client, in a sandbox or beside the gateway, and a server across a veth pair. \
         The gateway passes TLS through, so its rows send a ClientHello and encrypt nothing. \
         Downloads are of {} MiB, in {rounds} alternating rounds.",
        LARGE.body_bytes >> 20
    ));
    let runs = alternate(bench, gateway, routes, LARGE, rounds, 1).await?;
    let speed = |run| p50(run).map(|ms| LARGE.body_bytes as f64 / 1e3 / ms);
    let mut table = Table::new(["Download", "median MB/s"]);
    for (Route { label, sandbox, .. }, run) in routes.iter().zip(&runs) {
        found.keep(format!("download: {label}"), run);
        table.row([label.to_string(), cell(speed(run))]);
        if sandbox.is_some() {
            let share = ratio(speed(run), speed(&runs[0]));
            found.target(format!("{label}: throughput over direct"), share, AtLeast(0.5), "×");
        }
    }
    found.table(&table);
    Ok(())
}

async fn connections(
    bench: &Bench,
    found: &mut Findings,
    gateway: &Gateway,
    routes: &[Route],
) -> anyhow::Result<()> {
    let (rounds, each) = bench.args.size((8, 250), (2, 50));
    found.note(format!(
        "Milliseconds from `connect` to the first byte of a reply, in {rounds} alternating rounds \
         of {each} connections. The gateway has looked the name up before."
    ));
    alternate(bench, gateway, routes, SMALL, 1, 1).await?;
    let runs = alternate(bench, gateway, routes, SMALL, rounds, each).await?;
    let mut table = Table::new(["Connection", "p50", "p99"]);
    for (Route { label, sandbox, .. }, run) in routes.iter().zip(&runs) {
        found.keep(format!("connection: {label}"), run);
        table.row([label.to_string(), cell(p50(run)), cell(p99(run))]);
        if sandbox.is_some() {
            for (name, ours, direct) in
                [("p50", p50(run), p50(&runs[0])), ("p99", p99(run), p99(&runs[0]))]
            {
                let added = ours.zip(direct).map(|(ours, direct)| ours - direct);
                found.target(format!("{label}: added to {name}"), added, Below(1.0), " ms");
            }
        }
    }
    found.table(&table);
    Ok(())
}

/// Times connections to a site along each route in turn: to the end of its body, if it has one.
async fn alternate(
    bench: &Bench,
    gateway: &Gateway,
    routes: &[Route],
    site: Site,
    rounds: u32,
    connections: usize,
) -> anyhow::Result<Vec<Measurement>> {
    let mut all: Vec<_> = routes.iter().map(|_| Series::default()).collect();
    let Site { name, address, body_bytes } = site;
    for _ in 0..rounds {
        for (route, series) in routes.iter().zip(&mut all) {
            gateway.settle(&bench.pace).await?;
            let (protocol, wanted) = (route.protocol, body_bytes.max(1));
            let arguments = format!("{protocol} {name} {address} {connections} {wanted}");
            let printed = run_client(bench, gateway, route, &arguments).await;
            let printed = printed.with_context(|| format!("{name}, {}", route.label))?;
            let times: Vec<_> =
                printed.lines().flat_map(str::parse).map(Duration::from_nanos).collect();
            ensure!(times.len() == connections, "the client printed {printed:?}");
            series.add(times.iter().map(|&time| (time, Ok(Answer::default()))), times.iter().sum());
        }
    }
    Ok(all.into_iter().map(Series::finish).collect())
}

async fn run_client(
    bench: &Bench,
    gateway: &Gateway,
    route: &Route,
    arguments: &str,
) -> anyhow::Result<String> {
    let command = format!(r#"exec python3 -Bc "$CLIENT" {arguments}"#);
    if let Some(id) = &route.sandbox {
        let exec = json!({"command": command, "env": {"CLIENT": CLIENT}});
        let output: Output =
            client::json(gateway.client.post(&["sandboxes", id, "exec"]).json(&exec)).await?;
        ensure!(output.exit_code == 0, "the client failed: {}", output.stderr);
        return Ok(output.stdout);
    }
    let mut direct = tokio::process::Command::new("chroot");
    direct.arg(&bench.peers.rootfs).args(["sh", "-c", &command]).env("CLIENT", CLIENT);
    let output = direct.output().await.context("cannot start chroot")?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "the client failed: {stderr}");
    Ok(String::from_utf8(output.stdout)?)
}
