//! E2B's code interpreter, whose answers are lines of JSON.

use axum::Json;
use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use simmer_protocol::services::{CellEvent, Formats};
use simmer_protocol::unix_ms;
use simmer_protocol::{Env, Language};

use super::envd::check_path;
use super::{add_data_route, enter};
use crate::call::Call;
use crate::error::{ApiError, Result};
use crate::interpreter::{self, Code, ContextReply, Output, TABLE};
use crate::table::Table;

/// The field of a result that each media type goes to.
const FIELDS: [(&str, &str); 11] = [
    ("text/html", "html"),
    ("text/markdown", "markdown"),
    ("text/latex", "latex"),
    ("image/svg+xml", "svg"),
    ("image/png", "png"),
    ("image/jpeg", "jpeg"),
    ("application/pdf", "pdf"),
    ("application/json", "json"),
    ("application/javascript", "javascript"),
    (TABLE, "data"),
    ("application/vnd.e2b.chart+json", "chart"),
];

/// The contexts that a new sandbox has. Each starts on first use, and its id is its language's name.
const DEFAULTS: [Language; 2] = [Language::Python, Language::Javascript];
/// This variable has the kernel show each picture that a cell saves with PIL, as E2B's does.
const SHOW_SAVED: &str = "SIMMER_SHOW_SAVED_IMAGES";

fn default_context(id: &str) -> Option<Language> {
    DEFAULTS.into_iter().find(|language| language.name() == id)
}

pub fn routes(table: &mut Table) {
    add_data_route(table, "POST /execute", execute);
    add_data_route(table, "POST /contexts", create);
    add_data_route(table, "GET /contexts", list);
    add_data_route(table, "DELETE /contexts/{context}", remove);
    add_data_route(table, "POST /contexts/{context}/restart", restart);
}

fn language(name: String) -> Result<Language> {
    match &*name.to_lowercase() {
        "python" => Ok(Language::Python),
        "javascript" | "js" => Ok(Language::Javascript),
        "bash" => Ok(Language::Bash),
        "typescript" | "ts" => Ok(Language::Typescript),
        "r" => Ok(Language::R),
        "java" => Ok(Language::Java),
        _ => Err(ApiError::bad_request(format!("there are no contexts for the language {name:?}"))),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Execute {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<Env>,
}

async fn execute(mut call: Call) -> Result<impl IntoResponse> {
    let request: Execute = call.json().await?;
    let (mut language, mut context) =
        (request.language.map(language).transpose()?, request.context_id);
    if let (None, Some(default)) = (language, context.as_deref().and_then(default_context)) {
        (language, context) = (Some(default), None);
    }
    let mut env = request.env_vars.unwrap_or_default();
    env.entry(SHOW_SAVED.into()).or_insert_with(|| "1".into());
    let code = Code::new(request.code, language, context, Some(env))?;
    let lines = code.run(enter(&call).await?.into(), None).await?.filter_map(async |output| {
        // Cutting the connection is how the SDKs learn that the sandbox has gone.
        output.map(line).transpose().map(|line| line.map(|line| format!("{line}\n")))
    });
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)))
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Line {
    Stdout { text: String, timestamp: u64 },
    Stderr { text: String, timestamp: u64 },
    NumberOfExecutions { execution_count: u64 },
    Error { name: String, value: String, traceback: String },
}

fn line(output: Output) -> Option<String> {
    let timestamp = unix_ms() * 1_000_000;
    let line = match output {
        Output::Stdout(text) => Line::Stdout { text, timestamp },
        Output::Stderr(text) => Line::Stderr { text, timestamp },
        Output::Event(CellEvent::Began { count }) => {
            Line::NumberOfExecutions { execution_count: count }
        }
        Output::Event(CellEvent::Shown { main, formats }) => return Some(result(main, formats)),
        Output::Event(CellEvent::Raised { name, value, traceback }) => {
            Line::Error { name, value, traceback }
        }
        Output::Event(CellEvent::Finished { .. }) => return None,
    };
    serde_json::to_string(&line).ok()
}

fn result(is_main_result: bool, mut extra: Formats) -> String {
    #[derive(Serialize)]
    #[serde(tag = "type", rename = "result")]
    struct Shown {
        is_main_result: bool,
        text: Option<String>,
        #[serde(flatten)]
        known: Formats,
        #[serde(skip_serializing_if = "Formats::is_empty")]
        extra: Formats,
    }

    // E2B shows a string without its quotes.
    let unquoted = |text: String| {
        let inside =
            ["'", "\""].iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote));
        inside.unwrap_or(&text).to_owned()
    };
    let text = extra
        .remove("text/plain")
        .and_then(|json| serde_json::from_str(json.get()).ok())
        .map(unquoted);
    let known = FIELDS
        .iter()
        .filter_map(|(media_type, field)| Some((field.to_string(), extra.remove(*media_type)?)))
        .collect();
    serde_json::to_string(&Shown { is_main_result, text, known, extra }).unwrap_or_default()
}

#[derive(Serialize)]
struct Context {
    id: String,
    language: &'static str,
    cwd: String,
}

fn describe(ContextReply { id, language, working_dir }: ContextReply) -> Context {
    Context { id, language, cwd: working_dir }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

async fn create(mut call: Call) -> Result<Json<Context>> {
    let request: NewContext = call.json().await?;
    let language = request.language.map(language).transpose()?;
    request.cwd.iter().try_for_each(|path| check_path(path))?;
    let session = enter(&call).await?;
    Ok(Json(describe(interpreter::create_context(&session, language, None, request.cwd).await?)))
}

async fn list(call: Call) -> Result<Json<Vec<Context>>> {
    let session = enter(&call).await?;
    let mut contexts = interpreter::list_contexts(&session).await?;
    for name in DEFAULTS.map(Language::name) {
        if contexts.iter().all(|context| context.id != name) {
            let working_dir = session.context(Default::default()).working_dir;
            contexts.push(ContextReply { id: name.into(), language: name, working_dir });
        }
    }
    Ok(Json(contexts.into_iter().map(describe).collect()))
}

/// A default context that has not started is as it would be after either change.
fn unless_unused(call: &Call, changed: Result<StatusCode>) -> Result<StatusCode> {
    let is_default = call.params.last().and_then(|id| default_context(id)).is_some();
    match changed {
        Err(error) if is_default && error.status == StatusCode::NOT_FOUND => {
            Ok(StatusCode::NO_CONTENT)
        }
        changed => changed,
    }
}

async fn remove(call: Call) -> Result<StatusCode> {
    unless_unused(&call, interpreter::remove_context(&call, &enter(&call).await?).await)
}

async fn restart(call: Call) -> Result<StatusCode> {
    unless_unused(&call, interpreter::restart_context(&call, &enter(&call).await?).await)
}
