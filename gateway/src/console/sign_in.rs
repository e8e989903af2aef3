//! Exchanging a key for a session, and deciding when a request may use one.
//!
//! Previews can be same-site with the console, so `SameSite` alone would let their pages call the
//! API. A cookie counts only beside its proof, and from the console's own origin.

use std::time::{Duration, Instant};

use axum::Json;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, header};
use axum::response::IntoResponse;
use serde::Serialize;
use utoipa::ToSchema;

use super::sessions::{Halves, LIFETIME};
use super::shared::Session;
use crate::App;
use crate::access::Key;
use crate::call::Call;
use crate::error::{ApiError, Code, Result};
use crate::headers::{header_text, offered_protocol};
use crate::preview::{host, is_secure};
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    table
        .add("POST /console/session", Who::Key, "Sign in to the console", sign_in)
        .gives::<Proof>("200");
    table
        .add("GET /console/session", Who::Anyone, "Who is signed in", describe)
        .gives::<SignedIn>("200");
    table.add("DELETE /console/session", Who::Key, "Sign out", sign_out).gives_nothing("204");
}

#[derive(Serialize, ToSchema)]
struct Proof {
    /// Send this with the cookie, as `X-Simmer-Console` or as the subprotocol `console.PROOF`.
    proof: String,
}

#[derive(Serialize, ToSchema)]
struct SignedIn {
    identity: Option<Identity>,
    /// Why the session that the request names is not open.
    ended: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Identity {
    key_id: String,
    key_name: String,
    team_id: String,
    team_name: String,
    admin: bool,
    backend: &'static str,
    version: &'static str,
}

/// With the port, or else two gateways on one host would sign each other out.
fn cookie_name(head: &Parts) -> String {
    let port = host(&head.headers).rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
    port.map_or("simmer_session".into(), |port| format!("simmer_session_{port}"))
}

fn set_cookie(call: &Call, value: &str, lifetime: Duration) -> [(&'static str, String); 2] {
    let over_https = header_text(&call.head, "origin").is_some_and(|it| it.starts_with("https:"));
    let (name, secure) = (cookie_name(&call.head), if over_https { "; Secure" } else { "" });
    let seconds = lifetime.as_secs();
    let cookie =
        format!("{name}={value}; Path=/; Max-Age={seconds}; HttpOnly; SameSite=Strict{secure}");
    [("set-cookie", cookie), ("cache-control", "no-store".into())]
}

fn check_origin(app: &App, head: &Parts) -> Result<()> {
    let host = host(&head.headers);
    let is_own = match header_text(head, "origin").map(|origin| origin.split_once("://")) {
        // A proxy may have ended TLS without saying so.
        Some(Some(("https", from))) => from == host,
        Some(Some(("http", from))) => from == host && !is_secure(app, &head.headers),
        Some(_) => false,
        // Browsers leave it out of a page's reads of its own origin, and of nothing else.
        None => head.method == Method::GET && !head.headers.contains_key(header::UPGRADE),
    };
    if is_own && header_text(head, "sec-fetch-site").is_none_or(|site| site == "same-origin") {
        return Ok(());
    }
    let message =
        format!("the request's Origin is not {host:?}; a proxy must pass on Host as it is");
    Err(ApiError::new(Code::Forbidden, message))
}

fn proof(head: &Parts) -> Option<&str> {
    header_text(head, "x-simmer-console").or_else(|| offered_protocol(head, "console."))
}

/// There are several if a sibling domain has planted cookies of the same name.
fn candidates(head: &Parts) -> Vec<Halves<&str>> {
    let name = cookie_name(head) + "=";
    let lines = head.headers.get_all(header::COOKIE).iter();
    // Another cookie on the line may hold any bytes.
    let pairs = lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
    let cookies = pairs.flat_map(str::from_utf8).filter_map(|pair| pair.trim().strip_prefix(&name));
    cookies.filter_map(|cookie| Some(Halves { cookie, proof: proof(head)? })).collect()
}

/// The key that a call from the console acts as. `None` if it is not from the console.
pub fn signed_in(app: &App, head: &Parts) -> Result<Option<Key>> {
    if proof(head).is_none() {
        return Ok(None);
    }
    check_origin(app, head)?;
    let (candidates, sessions) = (candidates(head), app.console.sessions.lock());
    let key = candidates.iter().find_map(|halves| sessions.key(halves, Instant::now()));
    let ended = match key {
        Some(key) if app.access.is_live(key) => return Ok(Some(key.clone())),
        Some(_) => "the key that you signed in with has been revoked",
        None if app.cluster.is_some() => "the session has ended, as each does after 12 hours",
        None => "the session has ended: the gateway has restarted, or 12 hours have passed",
    };
    Err(ApiError::auth_failed(ended))
}

async fn sign_in(call: Call) -> Result<impl IntoResponse> {
    check_origin(&call.app, &call.head)?;
    // A session that could open another would never expire.
    let key = header_text(&call.head, "x-api-key").and_then(|key| call.app.access.find_key(key));
    let key = key.ok_or_else(|| ApiError::bad_request("sign in with a key, as X-API-Key"))?;
    let halves = call.app.console.sessions.lock().open(key.clone(), Instant::now());
    if call.app.cluster.as_ref().is_some() {
        call.app.console.share(&call.app.access.store, halves.id(), key).await?;
    }
    let Halves { cookie, proof } = halves;
    Ok((set_cookie(&call, &cookie, LIFETIME), Json(Proof { proof })))
}

async fn describe(call: Call) -> Result<Json<SignedIn>> {
    let key = match signed_in(&call.app, &call.head) {
        Ok(Some(key)) => key,
        other => {
            return Ok(Json(SignedIn { identity: None, ended: other.err().map(|it| it.message) }));
        }
    };
    let identity = Identity {
        team_name: call.app.access.team(&key.team_id)?.name,
        key_id: key.id,
        key_name: key.name,
        team_id: key.team_id,
        admin: key.admin,
        backend: call.app.backend.name(),
        version: env!("CARGO_PKG_VERSION"),
    };
    Ok(Json(SignedIn { identity: Some(identity), ended: None }))
}

async fn sign_out(call: Call) -> Result<impl IntoResponse> {
    let is_open = |halves: &&Halves<_>| {
        call.app.console.sessions.lock().key(halves, Instant::now()).is_some()
    };
    let open: Vec<_> = candidates(&call.head).iter().filter(is_open).map(Halves::id).collect();
    for id in open {
        if call.app.cluster.as_ref().is_some() {
            call.app.access.store.delete::<Session>(&id).await?;
        }
        call.app.console.sessions.lock().close(&id);
    }
    Ok((StatusCode::NO_CONTENT, set_cookie(&call, "", Duration::ZERO)))
}
