//! What surrounds every handler: authentication, rate limits, the audit log, logs and metrics.

use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::http::request::Parts;
use axum::response::Response;
use simmer_pool::Owner;
use simmer_sandboxes::Sandbox;
use simmer_store::{AuditEntry, AuditLog};

use crate::App;
use crate::access::Key;
use crate::call::{Call, MAX_UPLOAD, check_declared_length};
use crate::connection_limit::mark_trusted;
use crate::error::{ApiError, Result, require};
use crate::headers::{header_text, offered_protocol};
use crate::router::Matched;
use crate::table::{Audit, Who};

/// What a request that the client abandoned is recorded as.
const HUNG_UP: u16 = 499;

/// A response has this to name, for the audit log, the object that the call created.
#[derive(Clone)]
pub struct Made(pub String);

struct Caller {
    team_id: String,
    actor: String,
    is_admin: bool,
}

/// Reaches the audit log even if the client hangs up, since the work may go on without it.
struct Pending(AuditLog, Option<AuditEntry>);

impl Drop for Pending {
    fn drop(&mut self) {
        if let Some(entry) = self.1.take() {
            let log = self.0.clone();
            tokio::spawn(async move { log.append(entry).await });
        }
    }
}

/// `proven` is a sandbox that the request has opened by a credential of its own dialect.
pub async fn handle(
    app: &Arc<App>,
    matched: Matched,
    proven: Option<Arc<Sandbox>>,
    head: Parts,
    body: Body,
) -> Result<Response> {
    let (arrived, route) = (Instant::now(), matched.route.clone());
    let is_probe = matches!(route.who, Who::Anyone | Who::Monitor);
    if !is_probe {
        simmer_runtime::bulk_throttle::note_call();
    }
    let request_id =
        header_text(&head, "x-request-id").map(|id| id[..id.len().min(128)].to_owned());
    let mut pending = Pending(app.audit.clone(), None);
    let answered = match admit(app, matched, proven, (head, body), arrived, &mut pending) {
        Ok(call) => {
            if let Some(entry) = &mut pending.1 {
                entry.request_id.clone_from(&request_id);
            }
            (route.handler)(call).await
        }
        Err(refusal) => Err(refusal),
    };
    let (status, made) = match &answered {
        Ok(response) => {
            (response.status(), response.extensions().get::<Made>().map(|made| made.0.clone()))
        }
        // The host that goes on to serve it keeps the books.
        Err(error) if error.moved.is_some() => {
            pending.1 = None;
            return answered;
        }
        Err(error) => {
            if error.code.is_fault() {
                let cause = error.cause.as_ref().unwrap_or(&error.message);
                tracing::error!(request_id, route = route.path, cause, "a request failed");
            }
            (error.status, None)
        }
    };
    if let Some(entry) = pending.1.take() {
        let (status, target) = (status.as_u16().into(), entry.target.clone().or(made));
        app.audit.append(AuditEntry { status, target, ..entry }).await;
        // The call has been done, and an error would say that it had not.
        if route.audit == Audit::BeforeReply && app.audit.flush().await.is_err() {
            tracing::error!(request_id, "a call is answered before its audit entry is stored");
        }
    }
    let labels = [("route", route.path.clone()), ("status", status.as_str().to_owned())];
    metrics::counter!("simmer_http_requests_total", &labels).increment(1);
    if !is_probe {
        let (method, ms) = (route.method.as_str(), arrived.elapsed().as_micros() as f64 / 1000.0);
        tracing::info!(
            request_id,
            method,
            route = route.path,
            status = status.as_u16(),
            ms,
            "request"
        );
    }
    answered
}

fn admit(
    app: &Arc<App>,
    Matched { route, params, is_malformed }: Matched,
    proven: Option<Arc<Sandbox>>,
    (head, body): (Parts, Body),
    arrived: Instant,
    pending: &mut Pending,
) -> Result<Call> {
    check_declared_length(&head, MAX_UPLOAD, "4 GiB")?;
    let is_open = route.who == Who::Anyone || (route.who == Who::Monitor && app.on_loopback);
    let (owner, is_admin) = if is_open {
        (Owner { team_id: String::new(), quotas: Default::default() }, false)
    } else {
        let Caller { team_id, actor, is_admin } =
            authenticate(app, route.who, &head, params.first(), proven)?;
        mark_trusted(&head.extensions);
        // This comes before the audit log, so that a flood cannot fill that.
        let quotas = app.access.count_request(&team_id)?;
        let owner = Owner { team_id: team_id.clone(), quotas };
        if route.audit != Audit::Never {
            let entry = AuditEntry::new(
                &team_id,
                &actor,
                format!("{} {}", route.method, route.path),
                HUNG_UP,
            );
            let target =
                params.first().map(|name| name[..name.floor_char_boundary(256)].to_owned());
            pending.1 = Some(AuditEntry { target, ..entry });
        }
        if matches!(route.who, Who::Admin | Who::Monitor) && !is_admin {
            return Err(ApiError::forbidden());
        }
        (owner, is_admin)
    };
    require(!is_malformed, "the path is not percent-encoded UTF-8")?;
    let query = pairs(head.uri.query().unwrap_or_default());
    let is_known = |name: &str| {
        route.query.iter().any(|k| *k == name || (k.ends_with('.') && name.starts_with(k)))
    };
    if let Some((name, _)) = query.iter().find(|(name, _)| !is_open && !is_known(name)) {
        return Err(ApiError::bad_request(format!("unknown query parameter {name:?}")));
    }
    Ok(Call {
        about: route.about,
        app: app.clone(),
        owner,
        is_admin,
        arrived,
        head,
        body: body.into(),
        params,
        query,
    })
}

/// The key that a call sends, or that its console session stands for.
pub fn key_of(app: &App, head: &Parts) -> Result<Option<Key>> {
    let bearer = || header_text(head, "authorization")?.strip_prefix("Bearer ");
    let wrong = || ApiError::auth_failed("the API key is wrong or revoked");
    match header_text(head, "x-api-key").or_else(bearer) {
        Some(secret) => app.access.find_key(secret).ok_or_else(wrong).map(Some),
        None => crate::console::signed_in(app, head),
    }
}

fn authenticate(
    app: &App,
    who: Who,
    head: &Parts,
    sandbox_id: Option<&String>,
    proven: Option<Arc<Sandbox>>,
) -> Result<Caller> {
    if let Some(key) = key_of(app, head)? {
        return Ok(Caller { team_id: key.team_id, actor: key.id, is_admin: key.admin });
    }
    let by_token = |sandbox: Arc<Sandbox>| Caller {
        team_id: sandbox.team_id.clone(),
        actor: "token".into(),
        is_admin: false,
    };
    if let Some(sandbox) = proven {
        return Ok(by_token(sandbox));
    }
    let as_protocol = || offered_protocol(head, "token.");
    let token =
        header_text(head, "x-access-token").or_else(as_protocol).filter(|_| who == Who::KeyOrToken);
    let token = token.ok_or_else(|| ApiError::auth_failed("send an API key as X-API-Key"))?;
    let sandbox = sandbox_id.and_then(|id| app.registry.any_sandbox(id));
    let sandbox = sandbox.filter(|sandbox| app.access.token_opens(token, sandbox));
    sandbox
        .map(by_token)
        .ok_or_else(|| ApiError::auth_failed("the access token does not open this sandbox"))
}

/// A path need not be UTF-8, and none of its bytes may be lost.
fn pairs(query: &str) -> Vec<(String, String)> {
    let decode = |text: &str| {
        let bytes: Vec<_> = percent_encoding::percent_decode_str(&text.replace('+', " ")).collect();
        simmer_protocol::names::from_bytes(&bytes)
    };
    let pairs = query.split('&').filter(|pair| !pair.is_empty());
    let pairs = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    pairs.map(|(name, value)| (decode(name), decode(value))).collect()
}
