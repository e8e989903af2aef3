//! A client for the gateway's API that keeps its connections open and never retries.

use std::time::Duration;

use anyhow::{Context, ensure};
use reqwest::header::{HeaderMap, HeaderValue};
use reqwest::{Method, RequestBuilder, Response, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::outcome::{Activation, Failure};
use crate::program::Program;

pub const DEFAULT_URL: &str = "http://127.0.0.1:8787";

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    base: Url,
}

#[derive(Debug, Deserialize)]
pub struct Pool {
    pub template: String,
    pub ready: u64,
    #[serde(default)]
    pub starting: u64,
    pub target: u64,
    pub min: u64,
    pub max: u64,
    pub error: Option<String>,
}

#[derive(Deserialize)]
struct ExecResult {
    stdout: String,
    stderr: String,
    exit_code: i64,
    activation: Activation,
}

impl Client {
    pub fn new(url: &str, api_key: Option<&str>, timeout: Duration) -> anyhow::Result<Self> {
        Self::with_key_in("x-api-key", url, api_key, timeout)
    }

    pub fn with_key_in(
        header: &'static str,
        url: &str,
        api_key: Option<&str>,
        timeout: Duration,
    ) -> anyhow::Result<Self> {
        let base = Url::parse(url.trim())
            .ok()
            .filter(|base| matches!(base.scheme(), "http" | "https"))
            .with_context(|| format!("{url:?} is not a URL such as {DEFAULT_URL}"))?;
        // The URL is copied into reports, which get shared.
        ensure!(
            base.username().is_empty() && base.password().is_none() && base.query().is_none(),
            "the URL must not hold a user, a password or a query; pass the key with --api-key"
        );
        let mut headers = HeaderMap::new();
        if let Some(key) = api_key {
            let mut key = HeaderValue::from_str(key.trim_start_matches('\u{feff}').trim())
                .context("the API key holds characters that cannot be sent")?;
            key.set_sensitive(true);
            headers.insert(header, key);
        }
        let mut builder = reqwest::Client::builder()
            .no_proxy()
            .tcp_nodelay(true)
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never())
            .default_headers(headers)
            .timeout(timeout);
        if base.scheme() == "http" {
            // Loading the system's roots fails on a host that has none.
            builder = builder.tls_certs_only([]);
        }
        Ok(Self { http: builder.build().context("cannot set up the HTTP client")?, base })
    }

    pub fn url(&self) -> &str {
        self.base.as_str().trim_end_matches('/')
    }

    /// Starts a request. Each element of `path` is one segment, escaped as needed.
    pub fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(path);
        self.http.request(method, url)
    }

    pub fn get(&self, path: &[&str]) -> RequestBuilder {
        self.request(Method::GET, path)
    }

    pub fn post(&self, path: &[&str]) -> RequestBuilder {
        self.request(Method::POST, path)
    }

    /// Runs `program` through `/run` or an `exec` route, and checks its answer.
    pub async fn exec(
        &self,
        path: &[&str],
        program: &Program,
        template: Option<&str>,
    ) -> Result<Activation, Failure> {
        let result: ExecResult = json(self.post(path).json(&program.to_exec(template))).await?;
        program.check(result.exit_code, &result.stdout, &result.stderr)?;
        Ok(result.activation)
    }

    /// The value of one series, such as `name{label="value"}`. `None` if it has had no event.
    pub async fn metric(&self, series: &str) -> Result<Option<f64>, Failure> {
        let text = send(self.get(&["metrics"])).await?.text().await?;
        Ok(text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok()))
    }

    pub fn is_on_loopback(&self) -> bool {
        let host = self.base.host_str().unwrap_or_default().trim_matches(['[', ']']);
        host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|it| it.is_loopback())
    }

    pub async fn pools(&self) -> Result<Vec<Pool>, Failure> {
        json(self.get(&["pools"])).await
    }
}

/// Sends a request. Any status but 2xx is a failure.
pub async fn send(request: RequestBuilder) -> Result<Response, Failure> {
    let response = request.send().await?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let body = response.bytes().await?;
    let parsed: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
    let detail = match (parsed["error"]["code"].as_str(), parsed["error"]["message"].as_str()) {
        (Some(code), Some(message)) => format!("{code}: {message}"),
        _ => String::from_utf8_lossy(&body).into_owned(),
    };
    Err(Failure::http(status.as_u16(), detail))
}

/// Sends a request and discards the reply, reading it so that the connection can be reused.
pub async fn call(request: RequestBuilder) -> Result<(), Failure> {
    send(request).await?.bytes().await?;
    Ok(())
}

/// Sends a request and decodes the reply.
pub async fn json<T: DeserializeOwned>(request: RequestBuilder) -> Result<T, Failure> {
    let body = send(request).await?.bytes().await?;
    serde_json::from_slice(&body)
        .map_err(|error| Failure::wrong_answer(format!("cannot read the reply: {error}")))
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        let kind = if error.is_timeout() { Self::TIMEOUT } else { Self::CONNECTION };
        let mut cause: &dyn std::error::Error = &error;
        while let Some(source) = cause.source() {
            cause = source;
        }
        Self::new(kind, cause.to_string())
    }
}
