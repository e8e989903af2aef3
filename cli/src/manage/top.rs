//! `simmer top`

use std::io::{IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;
use reqwest::Method;
use serde_json::{Value, json};

use super::{Output, table};

const WINDOW_SECONDS: u32 = 60;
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
        "Sandboxes  {}\nTenants    {}\nMiB        {}\n\nIn the last minute, with {} requests refused:\n\n{}\n{}",
        counts("sandboxes", 1),
        counts("tenants", 1),
        counts("memory", 1 << 20),
        overview["refused"],
        table(&sources, "source count p50_ms p90_ms p99_ms"),
        table(&overview["pools"], "template ready target min max warm cold error"),
    )
}

/// Goes on only in a terminal.
pub async fn run(Output { json, gateway }: Output) -> Result<()> {
    let (path, is_live) = (
        format!("/console/overview?seconds={WINDOW_SECONDS}"),
        !json && std::io::stdout().is_terminal(),
    );
    loop {
        let overview: Value = gateway.call(Method::GET, &path, None).await?.json().await?;
        let text = if json { format!("{overview}\n") } else { page(&overview) };
        write!(std::io::stdout(), "{}{text}", if is_live { CLEAR_SCREEN } else { "" })?;
        if !is_live {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}
