//! Running code: buffered, as server-sent events, and over a WebSocket.

mod output;
mod request;
mod socket;

use std::convert::Infallible;

use axum::Json;
use axum::response::IntoResponse;
use axum::response::sse::{self, KeepAlive, Sse};
use futures_util::stream;
use serde::Serialize;
use simmer_pool::{Activation, Execution};
use simmer_protocol::Exit;
use simmer_runtime::agent::Event;
use utoipa::ToSchema;

pub use self::output::{Capture, Encoding, Piecewise};
pub use self::request::{ExecRequest, LanguageName};
pub use self::socket::connect;
use crate::call::{Call, timestamp};
use crate::error::{ApiError, Result};

#[derive(Serialize, ToSchema)]
#[schema(as = Activation)]
pub struct ActivationReply {
    /// `warm`, `cold`, `resume` or `active`.
    source: &'static str,
    /// The time from the request's arrival to a ready sandbox.
    ms: f64,
    /// `memory`, `disk` or `storage`.
    #[serde(skip_serializing_if = "Option::is_none")]
    woken_from: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    memory_preserved: Option<bool>,
    /// Its host was lost. It has what was written before this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    recovered_from: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prestarted: Option<bool>,
}

impl From<Activation> for ActivationReply {
    fn from(activation: Activation) -> Self {
        let Activation { source, took, woken_from, memory_preserved, recovered_from_ms } =
            activation;
        let recovered_from = recovered_from_ms.map(timestamp);
        let (ms, woken_from) =
            (took.as_micros() as f64 / 1000.0, woken_from.map(|place| place.name()));
        Self {
            source: source.name(),
            ms,
            woken_from,
            memory_preserved,
            recovered_from,
            prestarted: None,
        }
    }
}

#[derive(Serialize, ToSchema)]
struct Outcome {
    exit_code: i32,
    timed_out: bool,
    out_of_memory: bool,
    /// The sandbox's processes that were killed for memory meanwhile, the program included.
    oom_kills: u64,
    activation: ActivationReply,
}

impl Outcome {
    fn new(execution: &Execution, exit: Exit) -> Self {
        let Exit { code: exit_code, timed_out, out_of_memory, .. } = exit;
        let prestarted = Some(execution.prestarted());
        let activation = ActivationReply { prestarted, ..execution.session.activation.into() };
        Self {
            exit_code,
            timed_out,
            out_of_memory,
            oom_kills: exit.killed_for_memory(),
            activation,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct ExecResult {
    stdout: String,
    stderr: String,
    truncated: bool,
    #[serde(flatten)]
    outcome: Outcome,
}

/// A stream's last event.
fn finished(outcome: Result<Outcome>) -> String {
    let mut event = match outcome {
        Ok(outcome) => serde_json::json!(outcome),
        Err(ApiError { code, message, .. }) => {
            serde_json::json!({"exit_code": -1, "error": message, "code": code.name()})
        }
    };
    event["finished"] = true.into();
    event.to_string()
}

/// Gives what to add to standard error, since a killed program cannot say why itself.
fn oom_message(execution: &Execution, exit: Exit) -> Vec<u8> {
    let limit = execution.session.resources.memory_mib;
    let victims = match exit.killed_for_memory() {
        0 => return Vec::new(),
        _ if exit.out_of_memory && exit.code == 137 => "killed".into(),
        _ if exit.out_of_memory => "a process of the program was killed".into(),
        1 => "another process was killed".into(),
        count => format!("{count} other processes were killed"),
    };
    format!("simmer: out of memory: {victims} at the sandbox's limit of {limit} MiB\n").into()
}

async fn start(mut call: Call, is_watched: bool) -> Result<(Execution, Encoding)> {
    let request: ExecRequest = call.json().await?;
    request.check(call.about, false)?;
    let session = request.open(&call).await?;
    let encoding = request.output_encoding.unwrap_or_default();
    Ok((request.start(session, None, is_watched).await?, encoding))
}

pub async fn collect(execution: &mut Execution) -> Result<(Capture, Exit)> {
    let mut capture = Capture::default();
    let exit = loop {
        match execution.next().await? {
            Event::Stdout(data) => capture.stdout(&data),
            Event::Stderr(data) => capture.stderr(&data),
            Event::Exit(exit) => break exit,
        }
    };
    capture.stderr(&oom_message(execution, exit));
    Ok((capture, exit))
}

pub async fn buffered(call: Call) -> Result<Json<ExecResult>> {
    let (mut execution, encoding) = start(call, false).await?;
    let (capture, exit) = collect(&mut execution).await?;
    let (stdout, stderr, truncated) = capture.finish(encoding);
    Ok(Json(ExecResult { stdout, stderr, truncated, outcome: Outcome::new(&execution, exit) }))
}

pub async fn streamed(call: Call) -> Result<impl IntoResponse> {
    let (execution, encoding) = start(call, true).await?;
    let text = |stream: &str, text: String| {
        (!text.is_empty()).then(|| serde_json::json!({stream: text}).to_string())
    };
    let begin = Some((execution, Piecewise::new(encoding), Piecewise::new(encoding)));
    let batches = stream::unfold(begin, move |state| async move {
        let (mut execution, mut stdout, mut stderr) = state?;
        let event = match execution.next().await {
            Ok(Event::Stdout(data)) => text("stdout", stdout.push(&data)),
            Ok(Event::Stderr(data)) => text("stderr", stderr.push(&data)),
            Ok(Event::Exit(exit)) => {
                let last_text = stderr.push(&oom_message(&execution, exit)) + &stderr.finish();
                let end = finished(Ok(Outcome::new(&execution, exit)));
                return Some((
                    vec![text("stdout", stdout.finish()), text("stderr", last_text), Some(end)],
                    None,
                ));
            }
            Err(error) => return Some((vec![Some(finished(Err(error.into())))], None)),
        };
        Some((vec![event], Some((execution, stdout, stderr))))
    });
    let frame = |data| Ok::<_, Infallible>(sse::Event::default().data::<String>(data));
    let events = futures_util::StreamExt::flat_map(batches, move |batch| {
        stream::iter(batch.into_iter().flatten().map(frame))
    });
    Ok(Sse::new(events).keep_alive(KeepAlive::new()))
}
