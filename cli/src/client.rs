//! Calling a gateway.

use std::path::Path;

use anyhow::{Context, Result, bail};
use reqwest::{Body, Method, RequestBuilder, Response, StatusCode, Upgraded};
use serde_json::Value;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;

use crate::config::Location;

/// These files are in the data folder.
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
    #[arg(long, global = true, env = "SIMMER_URL")]
    pub url: Option<String>,
    /// [default: the data folder's admin.key]
    #[arg(long, global = true, env = "SIMMER_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
}

impl Args {
    /// Gives the gateway's URL, and the key.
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
        // The MCP route insists on both.
        let request =
            self.request(method, path)?.header("accept", "application/json, text/event-stream");
        answer(match body {
            Some(body) => request.header("content-type", "application/json").body(body),
            None => request,
        })
        .await
    }

    /// The connection, once it has switched to `protocol`.
    pub async fn upgrade(&self, path: &str, protocol: &str) -> Result<Upgraded> {
        let request = self
            .request(Method::GET, path)?
            .header("connection", "upgrade")
            .header("upgrade", protocol);
        let request = request
            .header("sec-websocket-version", "13")
            .header("sec-websocket-key", generate_key());
        Ok(answer(request).await?.upgrade().await?)
    }

    fn request(&self, method: Method, path: &str) -> Result<RequestBuilder> {
        let (url, key) = self.gateway()?;
        let mut client =
            reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        if url.starts_with("http://") {
            // Loading the system's authorities takes longer than the call.
            client = client.tls_certs_only([]);
        }
        Ok(client.build()?.request(method, format!("{url}{path}")).header("x-api-key", key))
    }
}

async fn answer(request: RequestBuilder) -> Result<Response> {
    let response = request.send().await.map_err(|error| {
        let url = error.url().map(|url| url.origin().ascii_serialization()).unwrap_or_default();
        let advice =
            format!("cannot reach {url}; is `simmer serve` running, or should SIMMER_URL be set?");
        anyhow::Error::new(error.without_url()).context(advice)
    })?;
    let status = response.status();
    if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
        return Ok(response);
    }
    let reply: Value = response.json().await.unwrap_or_default();
    let advice = match reply["error"]["code"].as_str() {
        Some("auth_failed" | "forbidden") => {
            "; set SIMMER_API_KEY, or run with sudo on the gateway's host"
        }
        Some("overloaded") => "; try again, and see `simmer top`",
        Some("too_many_sandboxes") => "; see `simmer sandbox list`, and delete some",
        Some("template_building") => "; `simmer template logs NAME` follows it",
        _ => "",
    };
    let message = reply["error"]["message"].as_str().unwrap_or(status.as_str());
    Err(Refusal { status, message: format!("{message}{advice}") }.into())
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Refusal {
    status: StatusCode,
    message: String,
}

pub fn is_not_found(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|it: &Refusal| it.status == StatusCode::NOT_FOUND)
}

/// Escapes one part of a path or a query.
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
