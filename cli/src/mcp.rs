//! `simmer mcp`

use std::sync::Arc;

use anyhow::Result;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Method;

use crate::client;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    client: client::Args,
    /// Whose sandbox the tools work in
    #[arg(long, env = "SIMMER_TENANT", value_name = "KEY", default_value = "mcp")]
    tenant: String,
    /// What that sandbox is made from, if it does not exist yet
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
}

pub async fn run(Args { client, tenant, template }: Args) -> Result<()> {
    let encode = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
    let query = template.map(|name| format!("?template={}", encode(&name))).unwrap_or_default();
    let target = Arc::new((client, format!("/tenants/{}/mcp{query}", encode(&tenant))));
    simmer_gateway::serve_mcp_stdio(move |request| {
        let target = target.clone();
        async move { Ok(target.0.call(Method::POST, &target.1, Some(request)).await?.json().await?) }
    })
    .await
}
