//! The code interpreter: cells, and the contexts that keep their state.

use std::convert::Infallible;
use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::response::sse::{Event, KeepAlive, Sse};
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use serde_json::json;
use simmer_pool::Session;
use simmer_protocol::Env;
use simmer_protocol::services::CellEvent;
use simmer_snapshotter::check_path;
use utoipa::ToSchema;

use crate::call::Call;
use crate::error::{Result, require};
use crate::exec::ActivationReply;
use crate::interpreter::LanguageName;
use crate::interpreter::{self, CellResult, Code, ContextReply, Output};
use crate::ops::{check_source, check_timeout, open_existing, open_for_cells};
use crate::table::{About, Table, Who};

const EVENTS: &str = "Each event is `{execution_count}`, `{stdout}`, `{stderr}`, `{result}` or `{error}`. \
    The last has `finished: true`, and `timed_out`, or `code` and `message` if the sandbox was lost.";

pub fn routes(table: &mut Table) {
    for (at, who) in [("/sandboxes/{id}", Who::KeyOrToken), ("/tenants/{key}", Who::Key)] {
        let summary = "Run a cell in an interpreter that keeps its state";
        let route = table.add(&format!("POST {at}/code"), who, summary, buffered);
        route.audited_soon().takes::<CellRequest>().gives::<CellReply>("200");
        let route = table.add(&format!("POST {at}/code/stream"), who, summary, streamed);
        route.audited_soon().takes::<CellRequest>().gives_events(EVENTS);
        let route = table.add(&format!("POST {at}/contexts"), who, "Start a context", create);
        route.audited_soon().takes::<NewContext>().gives::<ContextReply>("201");
        let route = table.add(&format!("GET {at}/contexts"), who, "List contexts", list);
        route.gives_list::<ContextReply>("200");
        let one = format!("{at}/contexts/{{context}}");
        let route = table.add(&format!("DELETE {one}"), who, "End a context", remove);
        route.audited_soon().gives_nothing("204");
        let route = table.add(&format!("POST {one}/restart"), who, "Clear a context", restart);
        route.audited_soon().gives_nothing("204");
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"language": "bash", "code": "echo hello"}))]
struct CellRequest {
    /// The cell, of up to 1 MiB.
    code: String,
    /// The cell runs in this language's default context. Without it or `context`, Python.
    language: Option<LanguageName>,
    /// The id of the context to run in, in place of `language`.
    context: Option<String>,
    /// Variables for this cell alone.
    #[schema(value_type = Option<std::collections::BTreeMap<String, String>>)]
    env: Option<Env>,
    /// The seconds after which it is interrupted, up to 86,400. The default is 30.
    timeout_s: Option<f64>,
    /// This is only for a tenant that this call creates.
    template: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct CellReply {
    #[serde(flatten)]
    result: CellResult,
    activation: ActivationReply,
}

async fn open(call: &Call, template: Option<String>) -> Result<Session> {
    require(
        template.is_none() || call.about == About::Tenant,
        "unknown field `template` for this route",
    )?;
    open_for_cells(call, template).await
}

async fn read(mut call: Call) -> Result<(Code, Session, Duration)> {
    let request: CellRequest = call.json().await?;
    let language = request.language.map(Into::into);
    let code = Code::new(request.code, language, request.context, request.env)?;
    let timeout = check_timeout(request.timeout_s)?;
    Ok((code, open(&call, request.template).await?, timeout))
}

async fn buffered(call: Call) -> Result<Json<CellReply>> {
    let (code, session, timeout) = read(call).await?;
    let activation = session.activation.into();
    Ok(Json(CellReply { result: code.run_buffered(session.into(), timeout).await?, activation }))
}

async fn streamed(call: Call) -> Result<impl IntoResponse> {
    let (code, session, timeout) = read(call).await?;
    let events = code.run(session.into(), Some(timeout)).await?.map(|output| {
        let event = match output {
            Ok(Output::Stdout(text)) => json!({"stdout": text}),
            Ok(Output::Stderr(text)) => json!({"stderr": text}),
            Ok(Output::Event(CellEvent::Began { count })) => json!({"execution_count": count}),
            Ok(Output::Event(CellEvent::Shown { main, formats })) => {
                let event = std::collections::BTreeMap::from([(
                    "result",
                    interpreter::Shown { main, formats },
                )]);
                return serde_json::to_string(&event).unwrap_or_default();
            }
            Ok(Output::Event(CellEvent::Raised { name, value, traceback })) => {
                json!({"error": {"name": name, "value": value, "traceback": traceback}})
            }
            Ok(Output::Event(CellEvent::Finished { timed_out })) => {
                json!({"finished": true, "timed_out": timed_out})
            }
            Err(error) => {
                json!({"finished": true, "code": error.code.name(), "message": error.message})
            }
        };
        event.to_string()
    });
    let frames = events.map(|event| Ok::<_, Infallible>(Event::default().data(event)));
    Ok(Sse::new(frames).keep_alive(KeepAlive::new()))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"language": "bash"}))]
struct NewContext {
    /// The default is `python`.
    language: Option<LanguageName>,
    /// Whom its cells run as. The default is the template's.
    user: Option<String>,
    /// An absolute path. The default is the template's.
    working_dir: Option<String>,
    /// This is only for a tenant that this call creates.
    template: Option<String>,
}

async fn create(mut call: Call) -> Result<(StatusCode, Json<ContextReply>)> {
    let NewContext { language, user, working_dir, template } = call.json().await?;
    user.iter().try_for_each(|user| check_source("user", user, 256, "256 bytes"))?;
    working_dir.iter().try_for_each(|path| check_path("working_dir", path))?;
    let (session, language) = (open(&call, template).await?, language.map(Into::into));
    let context = interpreter::create_context(&session, language, user, working_dir).await?;
    Ok((StatusCode::CREATED, Json(context)))
}

async fn list(call: Call) -> Result<Json<Vec<ContextReply>>> {
    interpreter::list_contexts(&open_existing(&call).await?).await.map(Json)
}

async fn remove(call: Call) -> Result<StatusCode> {
    interpreter::remove_context(&call, &open_existing(&call).await?).await
}

async fn restart(call: Call) -> Result<StatusCode> {
    interpreter::restart_context(&call, &open_existing(&call).await?).await
}
