//! A request that has passed its guard, and the ways to read it within limits.

use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, HttpBody};
use axum::http::header;
use axum::http::request::Parts;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use simmer_judge::Share;
use simmer_pool::Owner;
use simmer_sandboxes::Sandbox;
use tokio::sync::OwnedRwLockReadGuard;
use tokio_util::sync::CancellationToken;

use crate::App;
use crate::error::{ApiError, Code, Result, require};

pub const MAX_JSON: usize = 8 << 20;
pub const MAX_UPLOAD: u64 = 4 << 30;
const MAX_PAGE: usize = 1000;
/// How long a body may keep us waiting. Each byte earns a millisecond of that back.
const ALLOWANCE: Duration = Duration::from_secs(30);

/// What a route addresses.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum About {
    /// Any host can serve it from what it has itself.
    Host,
    /// It runs code in a fresh sandbox.
    Run,
    /// A `POST` makes a lasting sandbox, and a `GET` lists them.
    NewSandbox,
    /// The first parameter is a sandbox's id.
    Sandbox,
    /// The first parameter is a tenant's key.
    Tenant,
    /// A `POST` makes a workspace, perhaps from another, and a `GET` lists them.
    NewWorkspace,
    /// The first parameter is a workspace's name.
    Workspace,
    /// The lead serves it, once it has every template.
    Templates,
    /// Every host has a copy of it, and the lead makes the changes.
    Shared,
}

pub struct Call {
    pub about: About,
    pub app: Arc<App>,
    pub owner: Owner,
    pub is_admin: bool,
    pub arrived: Instant,
    pub head: Parts,
    /// This is wrapped so that handlers can hold a reference to the call across an `await`.
    pub body: Mutex<Body>,
    /// The values of the route's `{…}` parts, in order.
    pub params: Vec<String>,
    pub query: Vec<(String, String)>,
    /// This keeps the owner's team from being deleted while the call may still make something.
    pub team_hold: Option<OwnedRwLockReadGuard<()>>,
    /// This is cancelled when the caller's key is revoked. What outlasts the reply must then end.
    pub revoked: CancellationToken,
}

impl Call {
    /// Stands for a call to `/run` that a job makes for its team.
    pub fn of_job(app: Arc<App>, owner: Owner) -> Self {
        let (head, body) = axum::extract::Request::default().into_parts();
        let (params, query, arrived) = (Vec::new(), Vec::new(), Instant::now());
        Self {
            about: About::Run,
            app,
            owner,
            is_admin: false,
            arrived,
            head,
            body: Mutex::new(body),
            params,
            query,
            team_hold: None,
            revoked: CancellationToken::new(),
        }
    }

    /// The id, key or name that the route is about.
    pub fn subject(&self) -> &str {
        self.params.first().map_or("", String::as_str)
    }

    pub fn team_id(&self) -> String {
        self.owner.team_id.clone()
    }

    pub async fn until_revoked<T, E: From<ApiError>>(
        &self,
        work: impl Future<Output = std::result::Result<T, E>>,
    ) -> std::result::Result<T, E> {
        let done = self.revoked.run_until_cancelled(work).await;
        done.unwrap_or_else(|| Err(ApiError::auth_failed("the API key has been revoked").into()))
    }

    /// An admin may ask about another team.
    pub fn team_in_query(&self) -> Result<String> {
        match self.query::<String>("team_id")? {
            Some(other) if other != self.owner.team_id && !self.is_admin => {
                Err(ApiError::forbidden())
            }
            named => Ok(named.unwrap_or_else(|| self.team_id())),
        }
    }

    pub fn sandbox(&self) -> Result<Arc<Sandbox>> {
        let (registry, team_id) = (&self.app.registry, &self.owner.team_id);
        Ok(match self.about {
            About::Tenant => registry.tenant(team_id, self.subject())?,
            _ => registry.sandbox(team_id, self.subject())?,
        })
    }

    /// Whether the call must change nothing that exists.
    pub fn is_only_for_new(&self) -> Result<bool> {
        let condition = self.head.headers.get(header::IF_NONE_MATCH);
        require(condition.is_none_or(|it| it == "*"), "If-None-Match may only be *")?;
        Ok(condition.is_some())
    }

    pub fn query<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        self.query_with(name, |value| value.parse().ok())
    }

    pub fn query_with<T>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let value = self.query.iter().rfind(|(key, _)| key == name).map(|(_, value)| value);
        let invalid = |value| ApiError::bad_request(format!("{value:?} is not a valid {name}"));
        value.map(|value| parse(value).ok_or_else(|| invalid(value))).transpose()
    }

    pub fn limit(&self, default: usize) -> Result<usize> {
        let limit = self.query("limit")?;
        require(
            limit.is_none_or(|limit| (1..=MAX_PAGE).contains(&limit)),
            "limit must be 1 to 1000",
        )?;
        Ok(limit.unwrap_or(default))
    }

    pub fn offset(&self) -> Result<usize> {
        Ok(self.query("offset")?.unwrap_or(0))
    }

    /// The `limit` items from `offset` on.
    pub fn page<T, U: From<T>>(&self, all: impl IntoIterator<Item = T>) -> Result<Vec<U>> {
        Ok(all.into_iter().skip(self.offset()?).take(self.limit(100)?).map(U::from).collect())
    }

    fn chunks(
        &mut self,
        limit: u64,
        in_words: &'static str,
    ) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
        check_declared_length(&self.head, limit, in_words)?;
        let body = std::mem::take(self.body.get_mut()).into_data_stream();
        Ok(stream::try_unfold((body, 0, ALLOWANCE), move |(mut body, size, left)| async move {
            let slow = |_| {
                let message = "the body fell 30 s behind a pace of 1,000 bytes a second";
                ApiError::new(Code::Timeout, message)
            };
            let asked = Instant::now();
            let Some(chunk) = tokio::time::timeout(left, body.next()).await.map_err(slow)? else {
                return Ok(None);
            };
            let chunk = chunk.map_err(|_| ApiError::bad_request("the body was cut off"))?;
            let earned = Duration::from_millis(chunk.len() as u64);
            let left = (left.saturating_sub(asked.elapsed()) + earned).min(ALLOWANCE);
            match size + chunk.len() as u64 {
                size if size > limit => Err(ApiError::too_large("the body", in_words)),
                size => Ok(Some((chunk, (body, size, left)))),
            }
        }))
    }

    pub fn upload(&mut self) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
        self.chunks(MAX_UPLOAD, "4 GiB")
    }

    /// An empty body reads as `{}`.
    pub async fn json<T: DeserializeOwned>(&mut self) -> Result<T> {
        parse_json(&self.bytes().await?)
    }

    /// Reads a body that may be large, and may wait long. Keep the share for as long as what it was parsed into.
    pub async fn submission(
        &mut self,
        most: u64,
        in_words: &'static str,
    ) -> Result<(Bytes, Share)> {
        let (declared, chunks) =
            (self.body.get_mut().size_hint().lower() as usize, self.chunks(most, in_words)?);
        let mut share = self.app.runner.intake.admit(&self.owner.team_id)?;
        share.cover(declared)?;
        let (mut all, mut chunks) = (Vec::with_capacity(declared), std::pin::pin!(chunks));
        while let Some(chunk) = chunks.try_next().await? {
            share.cover(all.len() + chunk.len())?;
            all.extend_from_slice(&chunk);
        }
        Ok((all.into(), share))
    }

    pub async fn bytes(&mut self) -> Result<Vec<u8>> {
        let append = |mut all: Vec<u8>, chunk: Bytes| async move {
            all.extend_from_slice(&chunk);
            Ok(all)
        };
        self.chunks(MAX_JSON as u64, "8 MiB")?.try_fold(Vec::new(), append).await
    }
}

pub fn check_declared_length(head: &Parts, limit: u64, in_words: &str) -> Result<()> {
    let declared = head.headers.get(header::CONTENT_LENGTH);
    match declared.and_then(|length| length.to_str().ok()?.parse().ok()) > Some(limit) {
        true => Err(ApiError::too_large("the body", in_words)),
        false => Ok(()),
    }
}

pub fn parse_json<T: DeserializeOwned>(text: &[u8]) -> Result<T> {
    let text = match text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text).trim_ascii() {
        [] => b"{}",
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [b'{', 0, ..] => {
            return Err(ApiError::bad_request("the body is UTF-16, and JSON must be UTF-8"));
        }
        text @ [b'{', ..] => text,
        _ => return Err(ApiError::bad_request("the body must be a JSON object")),
    };
    let mut reader = serde_json::Deserializer::from_slice(text);
    let malformed = |error| ApiError::bad_request(format!("malformed JSON: {error}"));
    let value = serde_path_to_error::deserialize(&mut reader).map_err(|error| {
        match error.inner().is_data() {
            true => ApiError::bad_request(crate::json_error::explain(&error)),
            false => malformed(error.into_inner()),
        }
    })?;
    reader.end().map_err(malformed)?;
    Ok(value)
}

/// This is `parse_json` for a text that may take long enough to hold up other requests.
pub async fn parse_large<T: DeserializeOwned + Send + 'static>(text: Bytes) -> Result<T> {
    if text.len() < 1 << 20 {
        return parse_json(&text);
    }
    simmer_runtime::blocking(move || Ok(parse_json(&text))).await?
}

/// Tells `null`, as `Some(None)`, from an absent field. Use with `#[serde(default)]`.
pub fn nullable<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    value: D,
) -> std::result::Result<Option<Option<T>>, D::Error> {
    Option::deserialize(value).map(Some)
}

pub fn check_label(field: &str, text: Option<&str>) -> Result<()> {
    require(
        text.is_none_or(|text| text.chars().count() <= 64),
        &format!("{field} is longer than 64 characters"),
    )
}

pub fn check_key(field: &str, key: &str) -> Result<()> {
    require((1..=256).contains(&key.len()), &format!("{field} must be 1 to 256 bytes"))?;
    require(!key.contains('\0'), &format!("{field} contains a NUL byte"))
}

/// Reads RFC 3339 as milliseconds since 1970. A day, or a time with no offset, is in UTC.
pub fn instant(text: &str) -> Option<i64> {
    // The plus of an offset arrives as a space if it was not escaped.
    let text = match text.rsplit_once(' ').filter(|(time, _)| time.len() > 10) {
        Some((time, offset)) => format!("{time}+{offset}"),
        None => text.into(),
    };
    let in_utc = || TimeZone::UTC.to_timestamp(text.parse().ok()?).ok();
    Some(text.parse::<Timestamp>().ok().or_else(in_utc)?.as_millisecond().max(0))
}

pub fn timestamp(unix_ms: u64) -> String {
    // The end of 9999. A guest can claim any time, and RFC 3339 has none later.
    let since = Duration::from_millis(unix_ms.min(253_402_300_799_999));
    humantime::format_rfc3339_millis(std::time::UNIX_EPOCH + since).to_string()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_time_may_have_any_offset_or_none() {
        let times = [
            "T01:00:00Z",
            "T02:00:00+01:00",
            "T02:00:00 01:00",
            "T00:30:00.000-00:30",
            " 01:00:00",
        ];
        assert_eq!(
            times.map(|time| super::instant(&format!("1970-01-01{time}"))),
            [Some(3_600_000); 5]
        );
        assert_eq!(super::instant("1970-01-02"), Some(86_400_000));
        assert_eq!(["", "yesterday", "ééééé"].map(super::instant), [None; 3]);
    }
}
