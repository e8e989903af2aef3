//! What surrounds every handler: authentication, rate limits, the audit log, logs and metrics.

use std::sync::Arc;
use std::time::Instant;

use axum::body::{Body, HttpBody};
use axum::http::request::Parts;
use axum::response::Response;
use futures_util::{StreamExt, stream};
use simmer_pool::Owner;
use simmer_sandboxes::{Record, Sandbox};
use simmer_store::{AuditEntry, AuditLog, SandboxNames};
use tokio_util::sync::CancellationToken;

use crate::App;
use crate::access::{Key, VolumeToken};
use crate::call::{Call, MAX_UPLOAD, check_declared_length};
use crate::connection_limit::mark_trusted;
use crate::error::{ApiError, Result, require};
use crate::headers::{header_text, offered_protocol};
use crate::router::Matched;
use crate::table::{About, Audit, Who};

/// What a request that the client abandoned is recorded as.
const HUNG_UP: u16 = 499;

/// A response has this to name, for the audit log, the object that the call created.
#[derive(Clone)]
pub struct Made(pub String);

struct Caller {
    team_id: String,
    actor: String,
    is_admin: bool,
    revoked: CancellationToken,
}

impl Caller {
    fn with_key(app: &App, key: Key) -> Self {
        let revoked = app.access.revocation(&key);
        Self { team_id: key.team_id, actor: key.id, is_admin: key.admin, revoked }
    }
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
                entry.sandbox = names_of_target(app, route.about, entry);
            }
            let revoked = call.revoked.clone();
            (route.handler)(call).await.map(|response| response.map(|body| until(revoked, body)))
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
    if let Some(mut entry) = pending.1.take() {
        (entry.status, entry.target) = (status.as_u16().into(), entry.target.or(made));
        entry.sandbox = entry.sandbox.take().or_else(|| names_of_target(app, route.about, &entry));
        app.audit.append(entry).await;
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

/// Cuts a stream off with an error, so that its client cannot take it for whole.
fn until(revoked: CancellationToken, body: Body) -> Body {
    if body.size_hint().exact().is_some() {
        return body;
    }
    let pieces = body.into_data_stream().take_until(revoked.clone().cancelled_owned());
    let cut = move || revoked.is_cancelled().then(|| Err(axum::Error::new("the key is revoked")));
    Body::from_stream(pieces.chain(stream::iter(std::iter::once_with(cut).flatten())))
}

/// A proxy on this host makes anybody look local.
fn is_local(app: &App, head: &Parts) -> bool {
    let marks = ["forwarded", "via", "x-forwarded-for", "x-forwarded-proto", "x-real-ip"];
    app.on_loopback && !marks.into_iter().any(|name| head.headers.contains_key(name))
}

/// This is asked before a call, which may delete the sandbox, and after one that may have made it.
fn names_of_target(app: &App, about: About, entry: &AuditEntry) -> Option<SandboxNames> {
    let target = entry.target.as_ref()?;
    let sandbox = match about {
        About::Tenant => app.registry.tenant(&entry.team_id, target),
        About::Sandbox | About::NewSandbox => app.registry.sandbox(&entry.team_id, target),
        _ => return None,
    };
    Some(sandbox.ok()?.read(Record::names))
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
    let is_open = route.who == Who::Anyone || (route.who == Who::Monitor && is_local(app, &head));
    let (owner, is_admin, revoked) = if is_open {
        (
            Owner { team_id: String::new(), quotas: Default::default() },
            false,
            CancellationToken::new(),
        )
    } else {
        let Caller { team_id, actor, is_admin, revoked } =
            authenticate(app, route.who, &head, params.first(), proven)?;
        mark_trusted(&head.extensions);
        // An admin must be able to lift a rate that is too low for their own team.
        let is_exempt = is_admin && (route.who == Who::Admin || route.path == "/console/session");
        // This comes before the audit log, so that a flood cannot fill that.
        let quotas = match is_exempt {
            true => app.access.team(&team_id)?.quotas(),
            false => app.access.count_request(&team_id)?,
        };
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
        (owner, is_admin, revoked)
    };
    require(!is_malformed, "the path is not percent-encoded UTF-8")?;
    let query = pairs(head.uri.query().unwrap_or_default());
    let is_known = |name: &str| {
        route
            .query
            .iter()
            .any(|k| [name, "*"].contains(k) || (k.ends_with('.') && name.starts_with(k)))
    };
    if let Some((name, _)) = query.iter().find(|(name, _)| !is_open && !is_known(name)) {
        return Err(ApiError::bad_request(format!("unknown query parameter {name:?}")));
    }
    Ok(Call {
        team_hold: (!is_open).then(|| app.access.hold_team(&owner.team_id)).transpose()?,
        about: route.about,
        app: app.clone(),
        owner,
        is_admin,
        revoked,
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

pub fn volume_token(app: &App, head: &Parts) -> Option<VolumeToken> {
    app.access.read_volume_token(header_text(head, "authorization")?.strip_prefix("Bearer ")?)
}

fn authenticate(
    app: &App,
    who: Who,
    head: &Parts,
    subject: Option<&String>,
    proven: Option<Arc<Sandbox>>,
) -> Result<Caller> {
    if let (Who::KeyOrVolume, Some(name)) = (who, subject)
        && let Some(VolumeToken { key, workspace_id }) = volume_token(app, head)
    {
        return match app.workspaces.view(&key.team_id, name)?.record.id == workspace_id {
            true => Ok(Caller { is_admin: false, ..Caller::with_key(app, key) }),
            false => Err(ApiError::auth_failed("the token does not open this volume")),
        };
    }
    if let Some(key) = key_of(app, head)? {
        return Ok(Caller::with_key(app, key));
    }
    let by_token = |sandbox: Arc<Sandbox>| Caller {
        team_id: sandbox.team_id.clone(),
        actor: "token".into(),
        is_admin: false,
        revoked: CancellationToken::new(),
    };
    if let Some(sandbox) = proven {
        return Ok(by_token(sandbox));
    }
    let as_protocol = || offered_protocol(head, "token.");
    let token =
        header_text(head, "x-access-token").or_else(as_protocol).filter(|_| who == Who::KeyOrToken);
    let token = token.ok_or_else(|| ApiError::auth_failed("send an API key as X-API-Key"))?;
    let sandbox = subject.and_then(|id| app.registry.any_sandbox(id));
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
