//! `simmer usage`, `events` and `webhook`

use anyhow::Result;
use reqwest::Method;
use serde_json::json;

use super::{Call, Output};
use crate::client::escaped;

const SUMS: &str = "cpu_seconds active_seconds memory_mib_seconds disk_mib_hours egress_bytes runs";

fn with_query(path: &str, pairs: &[(&str, Option<String>)]) -> String {
    let pairs = pairs
        .iter()
        .filter_map(|(name, value)| Some(format!("{name}={}", escaped(value.as_ref()?))));
    format!("{path}?{}", pairs.collect::<Vec<_>>().join("&"))
}

#[derive(clap::Args)]
pub struct Usage {
    #[arg(long, default_value = "tenant", value_parser = ["tenant", "sandbox", "template", "day"])]
    by: String,
    /// A date, or a time in RFC 3339 [default: 31 days ago]
    #[arg(long)]
    from: Option<String>,
    /// The first date or time that is left out. Both go back to a whole hour [default: none]
    #[arg(long)]
    to: Option<String>,
    #[arg(long, value_name = "KEY")]
    tenant: Option<String>,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    output: Output,
}

pub async fn usage(Usage { by, from, to, tenant, csv, output }: Usage) -> Result<()> {
    let columns = format!("{} {SUMS}", if by == "sandbox" { "sandbox_id tenant" } else { &by });
    let format = csv.then(|| "csv".into());
    let query = [
        ("group_by", Some(by)),
        ("from", from),
        ("to", to),
        ("tenant", tenant),
        ("format", format),
    ];
    if !csv {
        return output.show(Call::new(Method::GET, with_query("/usage", &query), &columns)).await;
    }
    print!(
        "{}",
        output.gateway.call(Method::GET, &with_query("/usage", &query), None).await?.text().await?
    );
    Ok(())
}

#[derive(clap::Args)]
pub struct Events {
    #[arg(long, value_name = "KEY")]
    tenant: Option<String>,
    /// Such as sandbox.paused, with commas between several
    #[arg(long = "type", value_name = "TYPES")]
    kinds: Option<String>,
    /// [default: 100]
    #[arg(long)]
    limit: Option<String>,
    #[command(flatten)]
    output: Output,
}

pub async fn events(Events { tenant, kinds, limit, output }: Events) -> Result<()> {
    let path = with_query("/events", &[("tenant", tenant), ("type", kinds), ("limit", limit)]);
    output.show(Call::new(Method::GET, path, "at type tenant sandbox_id data")).await
}

#[derive(clap::Subcommand)]
pub enum Webhook {
    /// Have events sent to a URL, and show the key that signs them
    Create {
        #[arg(value_name = "URL")]
        receiver: String,
        /// A type to send [default: all]
        #[arg(long, value_name = "TYPE")]
        event: Vec<String>,
    },
    /// List the webhooks
    List,
    /// Delete one
    Delete { id: String },
}

impl Webhook {
    pub fn call(self) -> Call {
        match self {
            Self::Create { receiver, event } => {
                Call::new(Method::POST, "/webhooks", "id url secret")
                    .with(json!({"url": receiver, "events": event}))
            }
            Self::List => Call::new(Method::GET, "/webhooks", "id url events pending last_error"),
            Self::Delete { id } => {
                Call::new(Method::DELETE, format!("/webhooks/{}", escaped(&id)), "")
            }
        }
    }
}
