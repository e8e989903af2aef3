//! Calling a gateway.

use std::path::Path;

use anyhow::{Context, Result, bail};
use reqwest::{Body, Method, Response};
use serde_json::Value;

use crate::config::Location;

/// In the data folder.
pub const URL_FILE: &str = "url";
pub const KEY_FILE: &str = "admin.key";

pub fn stored(data_dir: &Path, file: &str) -> Option<String> {
    let text = crate::config::read_text(&data_dir.join(file)).ok()?;
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    pub location: Location,
    /// The gateway [default: the data folder's, else http://127.0.0.1:8787]
    #[arg(long, env = "SIMMER_URL")]
    pub url: Option<String>,
    /// [default: the data folder's admin.key]
    #[arg(long, env = "SIMMER_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
}

impl Args {
    /// Its URL, and the key.
    pub fn gateway(&self) -> Result<(String, String)> {
        let data_dir = self.location.load()?.data_dir;
        let url = self.url.clone().or_else(|| stored(&data_dir, URL_FILE));
        let url = url.as_deref().unwrap_or("http://127.0.0.1:8787").trim_end_matches('/');
        let key =
            self.api_key.clone().or_else(|| stored(&data_dir, KEY_FILE)).with_context(|| {
                format!(
                    "no API key: set SIMMER_API_KEY, or run where {:?} is readable",
                    data_dir.join(KEY_FILE)
                )
            })?;
        Ok((url.into(), key.trim().into()))
    }

    pub async fn call(&self, method: Method, path: &str, body: Option<Value>) -> Result<Response> {
        self.send(method, path, body.map(|body| body.to_string().into())).await
    }

    pub async fn send(&self, method: Method, path: &str, body: Option<Body>) -> Result<Response> {
        let (url, key) = self.gateway()?;
        let mut client =
            reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        if url.starts_with("http://") {
            // Loading the system's authorities takes longer than the call.
            client = client.tls_certs_only([]);
        }
        let mut request =
            client.build()?.request(method, format!("{url}{path}")).header("x-api-key", key);
        // The MCP route insists on both.
        request = request.header("accept", "application/json, text/event-stream");
        if let Some(body) = body {
            request = request.header("content-type", "application/json").body(body);
        }
        let response = request
            .send()
            .await
            .with_context(|| format!("cannot reach {url}; is `simmer serve` running?"))?;
        let status = response.status();
        if !status.is_success() {
            let reply: Value = response.json().await.unwrap_or_default();
            bail!("{}", reply["error"]["message"].as_str().unwrap_or(status.as_str()));
        }
        Ok(response)
    }
}

/// For one part of a path or a query.
pub fn escaped(text: &str) -> String {
    percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC).to_string()
}

/// Hands each server-sent event to `take`, until that returns something.
pub async fn events<T>(
    mut response: Response,
    mut take: impl FnMut(Value) -> Result<Option<T>>,
) -> Result<T> {
    let mut pending = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        pending.extend(chunk);
        while let Some(end) = pending.iter().position(|byte| *byte == b'\n') {
            let line: Vec<_> = pending.drain(..=end).collect();
            let Some(event) = line.strip_prefix(b"data:") else { continue };
            if let Some(result) = take(serde_json::from_slice(event)?)? {
                return Ok(result);
            }
        }
    }
    bail!("the gateway closed the connection before the end")
}
