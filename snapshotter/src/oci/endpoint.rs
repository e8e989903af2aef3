//! Requests to one registry or mirror: logging in, redirects, and which failures may pass.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use parking_lot::Mutex;
use reqwest::header::{ACCEPT, AUTHORIZATION, LOCATION, RANGE, RETRY_AFTER, WWW_AUTHENTICATE};
use reqwest::{Response, StatusCode, Url};
use serde_json::Value;
use tokio::time::timeout;

use super::source::canonical;
use super::{Credentials, Pull, manifest};

const STALL: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 8;
const MAX_REPLY: u64 = 256 << 10;

/// A failure that another try may not meet.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Passing {
    cause: String,
    pub retry_after: Option<Duration>,
}

pub fn passing(cause: impl Into<String>) -> anyhow::Error {
    Passing { cause: cause.into(), retry_after: None }.into()
}

/// Waits for a step of a request, but not for ever.
pub async fn patiently<T>(step: impl Future<Output = reqwest::Result<T>>) -> Result<T> {
    match timeout(STALL, step).await {
        // A redirect's URL can hold a signature.
        Ok(result) => {
            result.map_err(|error| passing(format!("{:#}", anyhow!(error.without_url()))))
        }
        Err(_) => Err(passing(format!("nothing came for {STALL:?}"))),
    }
}

pub async fn read_body(mut response: Response, limit: u64) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    let read = async {
        while let Some(chunk) = patiently(response.chunk()).await? {
            body.extend_from_slice(&chunk);
            ensure!(body.len() as u64 <= limit, "the reply is larger than {} KiB", limit >> 10);
        }
        Ok(())
    };
    timeout(STALL * 4, read).await.map_err(|_| passing("the reply is too slow"))??;
    Ok(body)
}

pub struct Endpoint<'a> {
    /// Ends with `/v2/<name>/`.
    base: Url,
    name: &'a str,
    credentials: Option<&'a Credentials>,
    options: &'a Pull,
    authorization: Mutex<Option<String>>,
}

impl<'a> Endpoint<'a> {
    pub fn new(
        url: &str,
        name: &'a str,
        credentials: Option<&'a Credentials>,
        options: &'a Pull,
    ) -> Result<Self> {
        let base = Url::parse(&format!("{}/v2/{name}/", url.trim_end_matches('/')))
            .with_context(|| format!("{url:?} is not a registry's URL"))?;
        Ok(Self { base, name, credentials, options, authorization: Mutex::default() })
    }

    pub fn host(&self) -> String {
        host(&self.base)
    }

    /// Gets `path` from byte `start` on, though the registry may send all of it.
    pub async fn get(&self, path: &str, start: u64) -> Result<Response> {
        let url = self.base.join(path)?;
        let known = self.authorization.lock().clone();
        let mut response = self.follow(url.clone(), known.as_deref(), start).await?;
        // Only the registry itself may say where credentials go.
        if response.status() == StatusCode::UNAUTHORIZED && response.url().origin() == url.origin()
        {
            let fresh = self.log_in(&response).await?;
            *self.authorization.lock() = Some(fresh.clone());
            response = self.follow(url, Some(&fresh), start).await?;
        }
        self.accept(response).await
    }

    async fn follow(&self, mut url: Url, secret: Option<&str>, start: u64) -> Result<Response> {
        let origin = url.origin();
        for _ in 0..=MAX_REDIRECTS {
            let host = host(&url);
            let may_be_plain = self.base.scheme() == "http" || self.options.is_insecure(&host);
            let is_allowed = url.scheme() == "https" || url.scheme() == "http" && may_be_plain;
            ensure!(is_allowed, "{host} is not listed as insecure, and so must use https");
            let client = self.options.route.client(&url).await?;
            let mut request = client.get(url.clone()).header(ACCEPT, manifest::ACCEPT);
            if let Some(secret) = secret.filter(|_| url.origin() == origin) {
                request = request.header(AUTHORIZATION, secret);
            }
            if start > 0 {
                request = request.header(RANGE, format!("bytes={start}-"));
            }
            let response =
                patiently(request.send()).await.with_context(|| format!("cannot reach {host}"))?;
            let location = response.headers().get(LOCATION).and_then(|value| value.to_str().ok());
            match location.filter(|_| response.status().is_redirection()) {
                Some(location) => url = url.join(location).context("a redirect is damaged")?,
                None => return Ok(response),
            }
        }
        bail!("there are more than {MAX_REDIRECTS} redirects")
    }

    /// Answers a challenge with a value for `Authorization`.
    async fn log_in(&self, refusal: &Response) -> Result<String> {
        let basic = self.credentials.map(Credentials::header);
        let challenges = refusal.headers().get_all(WWW_AUTHENTICATE).iter();
        let bearer = challenges.filter_map(|value| value.to_str().ok()).find_map(bearer_challenge);
        let Some(challenge) = bearer else {
            return basic.with_context(|| format!("{} asks for credentials", self.host()));
        };
        let realm = challenge.get("realm").and_then(|realm| Url::parse(realm).ok());
        let mut realm = realm.context("the registry does not say where to get a token")?;
        let is_downgrade = self.base.scheme() == "https" && realm.scheme() != "https";
        ensure!(!is_downgrade, "the registry's token service must use https");
        if let Some(service) = challenge.get("service") {
            realm.query_pairs_mut().append_pair("service", service);
        }
        let scope = format!("repository:{}:pull", self.name);
        let scopes = challenge.get("scope").unwrap_or(&scope).split_whitespace();
        realm.query_pairs_mut().extend_pairs(scopes.map(|scope| ("scope", scope)));
        let token = async {
            let response = self.accept(self.follow(realm, basic.as_deref(), 0).await?).await?;
            let reply: Value = manifest::parse("reply", &read_body(response, MAX_REPLY).await?)?;
            let mut tokens = ["token", "access_token"].iter().filter_map(|key| reply[key].as_str());
            let token = tokens.find(|token| !token.is_empty()).context("the reply holds none")?;
            anyhow::Ok(format!("Bearer {token}"))
        };
        token.await.context("cannot get a token")
    }

    async fn accept(&self, response: Response) -> Result<Response> {
        let (status, host) = (response.status(), host(response.url()));
        if status.is_success() {
            return Ok(response);
        }
        let seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
        let retry_after = seconds.and_then(|text| text.parse().ok()).map(Duration::from_secs);
        let body = read_body(response, MAX_REPLY).await.unwrap_or_default();
        let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
        let mut cause = format!("{host} answered {status}");
        if let Some(message) = reply["errors"][0]["message"].as_str() {
            cause += &format!(": {:.200}", message.replace(char::is_control, " "));
        }
        match (status.as_u16(), self.credentials) {
            (408 | 429 | 500.., _) => Err(Passing { cause, retry_after }.into()),
            (401 | 403, None) => bail!("{cause} (the image is private, or does not exist)"),
            (401 | 403, Some(_)) => bail!("{cause} (check the credentials and the image's name)"),
            _ => bail!(cause),
        }
    }
}

fn host(url: &Url) -> String {
    let name = url.host_str().unwrap_or_default();
    canonical(&url.port().map_or_else(|| name.into(), |port| format!("{name}:{port}")))
}

/// The parameters of `Bearer realm="…",service="…"`.
fn bearer_challenge(header: &str) -> Option<HashMap<String, String>> {
    let (scheme, mut rest) = header.trim().split_once(' ')?;
    let mut parameters = HashMap::new();
    while let Some((key, after)) = rest.split_once('=') {
        let value;
        (value, rest) = match after.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => after.split_once(',').unwrap_or((after, "")),
        };
        parameters.insert(key.trim_matches([',', ' ']).to_ascii_lowercase(), value.to_owned());
    }
    scheme.eq_ignore_ascii_case("bearer").then_some(parameters)
}
