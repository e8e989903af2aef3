//! Requests to `{port}-{sandbox}.{domain}`, which go to a sandbox and never to the API.

mod credentials;
mod forward;
mod local;
mod trouble;

use std::sync::Arc;
use std::time::Instant;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, Method, header};
use axum::response::Response;
use simmer_sandboxes::{Record, Sandbox};

use self::credentials::Admission;
pub use self::credentials::{TOKEN_HEADER, TOKEN_PARAMETER};
use self::local::Disguise;
pub use self::local::LocalServers;
use crate::App;
use crate::access::DEFAULT_TEAM;
use crate::connection_limit::mark_trusted;
use crate::error::{ApiError, Code, Result};

/// Leaves room in a DNS label for the port.
const MAX_LABEL: usize = 57;

pub fn host(headers: &HeaderMap) -> &str {
    headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default()
}

pub fn is_secure(app: &App, headers: &HeaderMap) -> bool {
    app.has_tls || headers.get("x-forwarded-proto").is_some_and(|scheme| scheme == "https")
}

fn scheme(app: &App, headers: &HeaderMap) -> &'static str {
    if is_secure(app, headers) { "https" } else { "http" }
}

/// The gateway's own, as reached by the client that sent `headers`.
pub fn origin(app: &App, headers: &HeaderMap) -> String {
    format!("{}://{}", scheme(app, headers), host(headers))
}

/// Gives a preview's URL as reached by the client that sent `headers`.
pub fn url(app: &App, headers: &HeaderMap, number: u16, label: &str) -> String {
    format!("{}://{number}-{label}.{}", scheme(app, headers), domain(app, headers))
}

/// Gives the preview domain with the port that the client that sent `headers` used.
pub fn domain(app: &App, headers: &HeaderMap) -> String {
    let port = host(headers).rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
    let port = port.map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}{port}", app.preview_domain)
}

fn short(team_id: &str) -> &str {
    &team_id[..team_id.len().min(8)]
}

/// `None` unless it is a tenant whose key fits a host name.
pub fn tenant_label(record: &Record) -> Option<String> {
    let key = record.tenant.as_deref()?;
    // A key that could be read as something else names its team.
    let is_plain = !key.contains("--") && uuid::Uuid::try_parse(key).is_err();
    let label = match record.team_id == DEFAULT_TEAM && is_plain {
        true => key.to_owned(),
        false => format!("{key}--{}", short(&record.team_id)),
    };
    let fits = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (label.len() <= MAX_LABEL && label.bytes().all(fits) && !label.ends_with('-')).then_some(label)
}

/// The team and the key that a label would stand for.
pub fn tenant_of<'a>(app: &App, label: &'a str) -> Option<(String, &'a str)> {
    let (key, team) = label.rsplit_once("--").unwrap_or((label, DEFAULT_TEAM));
    let team = app.access.teams().into_iter().find(|known| short(&known.id) == team)?;
    (label.len() <= MAX_LABEL).then_some((team.id, key))
}

fn find(app: &App, label: &str) -> Option<Arc<Sandbox>> {
    app.registry.any_sandbox(label).or_else(|| {
        let (team_id, key) = tenant_of(app, label)?;
        let sandbox = app.registry.tenant(&team_id, key).ok()?;
        (tenant_label(&sandbox.record())? == label).then_some(sandbox)
    })
}

pub fn parse_host(app: &App, host: &str) -> Option<(u16, String)> {
    let (port, rest) = host.split_once('-')?;
    let (port, rest) = (port.parse().ok()?, rest.to_ascii_lowercase());
    let (label, domain) = rest.split(':').next()?.trim_end_matches('.').split_once('.')?;
    (domain == "localhost" || domain == app.preview_domain).then(|| (port, label.into()))
}

pub async fn serve(app: &App, number: u16, label: &str, request: Request) -> Result<Response> {
    let accepted = request.headers().get(header::ACCEPT);
    let is_browser = accepted.is_some_and(|types| types.as_bytes().starts_with(b"text/html"));
    let served = pass_to_sandbox(app, number, label, request).await;
    let status = served.as_ref().map_or_else(|error| error.status, Response::status);
    metrics::counter!("simmer_preview_requests_total", "status" => status.as_str().to_owned())
        .increment(1);
    match served {
        Err(error) if is_browser && error.moved.is_none() => Ok(trouble::page(&error)),
        served => served,
    }
}

async fn pass_to_sandbox(
    app: &App,
    number: u16,
    label: &str,
    mut request: Request,
) -> Result<Response> {
    let arrived = Instant::now();
    // The answer is the same for a sandbox that does not exist, so that a stranger learns of none.
    let unknown = || ApiError::new(Code::NotFound, "no such port is published");
    let sandbox = find(app, label).ok_or_else(unknown)?;
    let port = sandbox.port(number).ok_or_else(unknown)?;
    let here = if label == sandbox.id { port } else { port.at_tenants_address() };
    if let Admission::Redirect(response) =
        credentials::admit(app, &sandbox, number, here, &mut request)?
    {
        return Ok(response);
    }
    if here.is_private {
        mark_trusted(request.extensions());
    }
    let (name, disguise) =
        (host(request.headers()).to_owned(), Disguise::new(origin(app, request.headers()), number));
    let (scheme, headers) = (scheme(app, request.headers()), request.headers_mut());
    headers.insert("x-forwarded-proto", HeaderValue::from_static(scheme));
    if let Some(host) = headers.get(header::HOST).cloned() {
        headers.insert("x-forwarded-host", host);
    }
    let pass_on = |request| {
        let sandbox = sandbox.clone();
        async move {
            let session = app.sandboxes.enter_if_allowed(&sandbox, arrived).await?;
            let stream = trouble::dial(app, &sandbox, &session, number).await?;
            let revoked = async move { sandbox.port_changed(number, port).await };
            forward::pass_on(session, stream, request, revoked).await
        }
    };
    let mask = sandbox.read(|record| record.ports.host_mask.clone());
    if let Some(Ok(host)) = mask.map(|mask| mask.replace("${PORT}", &number.to_string()).try_into())
    {
        request.headers_mut().insert(header::HOST, host);
        return pass_on(request).await;
    }
    if !app.local_servers.has(&name) {
        let (head, body) = request.into_parts();
        let again = (head.method == Method::GET && body.is_end_stream()).then(|| head.clone());
        let probe = local::probe(&head.headers);
        let (response, seems_refused) =
            local::is_refusal(pass_on(Request::from_parts(head, body)).await?).await;
        // The reply may only have quoted a visitor's text.
        let is_refusal = seems_refused && local::is_refusal(pass_on(probe).await?).await.1;
        if is_refusal {
            app.local_servers.add(&name);
        }
        let Some(head) = again.filter(|_| is_refusal) else { return Ok(response) };
        request = Request::from_parts(head, Body::empty());
    }
    disguise.put_on(&mut request);
    let mut response = pass_on(request).await?;
    disguise.take_off(&mut response);
    Ok(response)
}
