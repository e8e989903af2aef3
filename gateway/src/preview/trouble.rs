//! What a preview does when nothing answers on its port.

use std::time::Duration;

use axum::http::header;
use axum::response::{Html, IntoResponse, Response};
use simmer_common::Error;
use simmer_pool::Session;
use simmer_protocol::supervision::State;
use simmer_protocol::unix_ms;
use simmer_sandboxes::{Sandbox, ServiceView};
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep};

use crate::App;
use crate::error::{ApiError, Code, Result};

const PATIENCE: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(50);
/// A service may take this long to open its port.
const STARTS_WITHIN_MS: u64 = 30_000;
/// One that keeps crashing is not waited for.
const CRASHES: u64 = 3;

fn is_starting(ServiceView { status, .. }: &ServiceView) -> bool {
    let is_young =
        status.started_ms.is_none_or(|at| unix_ms().saturating_sub(at) < STARTS_WITHIN_MS);
    let has_just_crashed =
        status.last_exit.is_some_and(|it| unix_ms().saturating_sub(it.at_ms) < STARTS_WITHIN_MS);
    let may_come = match status.state {
        State::Running => is_young,
        state => !state.is_final(),
    };
    may_come && !(has_just_crashed && status.restarts >= CRASHES)
}

/// A visitor may be a stranger, so this quotes no log.
fn complaint(service: &ServiceView) -> Option<String> {
    let (name, status) = (&service.name, service.status);
    let exit = status
        .last_exit
        .filter(|_| status.state != State::Running || status.restarts >= CRASHES)?;
    let how = match exit.out_of_memory {
        true => "ran out of memory".into(),
        false => format!("exited with {}", exit.code),
    };
    let next = if status.state.is_final() { "" } else { ", and is being restarted" };
    (exit.code != 0 || !status.state.is_final())
        .then(|| format!("the service {name:?} {how}{next}"))
}

pub async fn dial(
    app: &App,
    sandbox: &Sandbox,
    session: &Session,
    port: u16,
) -> Result<UnixStream> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let refusal = match session.dial(port).await {
            Err(Error::NotFound(refusal)) => refusal,
            dialled => return Ok(dialled?),
        };
        let services = app.services.list(sandbox).await.unwrap_or_default();
        let starting = services.iter().find(|it| is_starting(it));
        if starting.is_none() || Instant::now() > deadline {
            let slow = || Some(format!("the service {:?} may still be starting", starting?.name));
            let cause = services.iter().find_map(complaint).or_else(slow);
            let message = cause.map_or(refusal.clone(), |cause| format!("{refusal}: {cause}"));
            return Err(ApiError::new(Code::PreviewFailed, message));
        }
        sleep(LOOK_EVERY).await;
    }
}

/// Shows an error to a browser. The page tries again by itself if that may help.
pub fn page(error: &ApiError) -> Response {
    let text = error.message.replace('&', "&amp;").replace('<', "&lt;");
    let (title, refresh) = match error.may_pass() {
        true => ("This app is not answering", r#"<meta http-equiv="refresh" content="5">"#),
        false => ("This page cannot be shown", ""),
    };
    let page = format!(
        r#"<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
{refresh}<meta name="color-scheme" content="light dark"><title>{title}</title>
<style>body {{ font: 16px/1.5 system-ui; max-width: 36em; margin: 20vh auto; padding: 0 1em }} p::first-letter {{ text-transform: uppercase }}</style>
<h1>{title}</h1><p>{text}.</p></html>"#
    );
    (error.status, error.headers(), [(header::CACHE_CONTROL, "no-store")], Html(page))
        .into_response()
}
