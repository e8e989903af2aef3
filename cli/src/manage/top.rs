//! `simmer top`

use std::collections::HashMap;
use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use reqwest::Method;
use serde_json::{Value, json};

use super::{Output, table};
use crate::client;

const WINDOW_SECONDS: u32 = 60;
const BUSIEST: usize = 20;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

fn page(overview: &Value) -> String {
    let counts = |name: &str, unit: u64| {
        let pairs = overview[name].as_object().into_iter().flatten();
        let pairs =
            pairs.map(|(kind, count)| format!("{} {kind}", count.as_u64().unwrap_or(0) / unit));
        pairs.collect::<Vec<_>>().join(", ")
    };
    let mut sources = overview["sources"].clone();
    for source in sources.as_array_mut().into_iter().flatten() {
        for field in ["p50_ms", "p90_ms", "p99_ms"] {
            source[field] = json!(source[field].as_f64().map(|ms| format!("{ms:.2}")));
        }
    }
    format!(
        "Sandboxes  {}\nMiB        {}\n\nIn the last minute, with {} requests refused:\n\n{}\n{}",
        counts("sandboxes", 1),
        counts("memory", 1 << 20),
        overview["refused"],
        table(&sources, "source count p50_ms p90_ms p99_ms"),
        table(&overview["pools"], "template ready target min max warm cold error"),
    )
}

#[derive(clap::Args)]
pub struct Args {
    /// List the tenants that use the most CPU
    #[arg(long)]
    tenants: bool,
    #[command(flatten)]
    output: Output,
}

/// Gives each tenant's use since this hour began, with the cores that it has used since `before`.
async fn busiest(
    gateway: &client::Args,
    from: &str,
    before: &mut Option<(Instant, Value)>,
) -> Result<Value> {
    let now: Value =
        gateway.call(Method::GET, &format!("/usage?from={from}"), None).await?.json().await?;
    let Some((then, before)) = before.replace((Instant::now(), now.clone())) else {
        return Ok(Value::Null);
    };
    let cpu = |row: &Value| row["cpu_seconds"].as_f64().unwrap_or(0.0);
    let rows = |all: Value| {
        all.as_array()
            .cloned()
            .unwrap_or_default()
            .into_iter()
            .filter(|it| it["tenant"].is_string())
    };
    let before: HashMap<_, _> =
        rows(before).map(|row| (row["tenant"].clone(), cpu(&row))).collect();
    let cores = |row: &Value| {
        (cpu(row) - before.get(&row["tenant"]).unwrap_or(&0.0)) / then.elapsed().as_secs_f64()
    };
    let mut all: Vec<_> =
        rows(now).map(|row| ((cores(&row) * 100.0).round() / 100.0, row)).collect();
    all.sort_by(|a, b| b.0.total_cmp(&a.0).then(cpu(&b.1).total_cmp(&cpu(&a.1))));
    let with_cores = |(cores, mut row): (f64, Value)| {
        row["cores"] = json!(cores);
        row
    };
    Ok(all.into_iter().take(BUSIEST).map(with_cores).collect())
}

/// Goes on only in a terminal.
pub async fn run(Args { tenants, output: Output { json, gateway } }: Args) -> Result<()> {
    let (path, is_live) = (
        format!("/console/overview?seconds={WINDOW_SECONDS}"),
        !json && std::io::stdout().is_terminal(),
    );
    let (from, mut before) =
        (humantime::format_rfc3339_seconds(SystemTime::now()).to_string(), None);
    loop {
        let shown = match tenants {
            true => busiest(&gateway, &from, &mut before).await?,
            false => gateway.call(Method::GET, &path, None).await?.json().await?,
        };
        let text = match (json, tenants) {
            (true, _) => format!("{shown}\n"),
            (false, true) => {
                table(&shown, "tenant cores cpu_seconds active_seconds egress_bytes runs")
                    .to_string()
            }
            (false, false) => page(&shown),
        };
        if !shown.is_null() {
            write!(std::io::stdout(), "{}{text}", if is_live { CLEAR_SCREEN } else { "" })?;
            if !is_live {
                return Ok(());
            }
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}
