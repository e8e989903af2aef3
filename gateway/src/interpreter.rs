//! The code interpreter, as the native routes, E2B's and MCP all use it.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use simmer_pool::{CellRun, Overrides, Session};
use simmer_protocol::services::{CellEvent, KernelCall, KernelChoice, KernelInfo, Service};
use simmer_protocol::{Env, Language};
use simmer_runtime::agent::Piece;
use simmer_snapshotter::check_env;
use utoipa::ToSchema;

use crate::call::Call;
use crate::error::{ApiError, Result, require};
use crate::exec::{Capture, Encoding, Piecewise};
use crate::ops::{check_code, check_source};

/// The media type of a table's columns, by name.
pub const TABLE: &str = "application/vnd.simmer.table+json";
/// This limit is for all the results of a buffered cell, as JSON.
const MAX_RESULTS: usize = 32 << 20;

/// A language that has a kernel.
#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = Language)]
pub enum LanguageName {
    Python,
    Javascript,
    Bash,
    Typescript,
    R,
    Java,
}

impl From<LanguageName> for Language {
    fn from(name: LanguageName) -> Self {
        match name {
            LanguageName::Python => Self::Python,
            LanguageName::Javascript => Self::Javascript,
            LanguageName::Bash => Self::Bash,
            LanguageName::Typescript => Self::Typescript,
            LanguageName::R => Self::R,
            LanguageName::Java => Self::Java,
        }
    }
}

pub struct Code {
    code: String,
    kernel: KernelChoice,
    env: Env,
}

pub enum Output {
    Stdout(String),
    Stderr(String),
    Event(CellEvent),
}

impl Code {
    pub fn new(
        code: String,
        language: Option<Language>,
        context: Option<String>,
        env: Option<Env>,
    ) -> Result<Self> {
        require(language.is_none() || context.is_none(), "give a language or a context, not both")?;
        check_code("code", &code)?;
        context.iter().try_for_each(|id| check_source("the context's id", id, 256, "256 bytes"))?;
        let env = env.unwrap_or_default();
        check_env("env", &env)?;
        let default = KernelChoice::Default(language.unwrap_or(Language::Python));
        let code = code.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(code);
        Ok(Self { code, kernel: context.map_or(default, KernelChoice::Id), env })
    }

    /// Dropping the stream interrupts the cell.
    pub async fn run(
        self,
        session: Arc<Session>,
        timeout: Option<Duration>,
    ) -> Result<impl Stream<Item = Result<Output>> + use<>> {
        let run = CellRun::start(session, self.kernel, self.code, self.env, timeout).await?;
        let start = Some((run, [(); 2].map(|()| Piecewise::new(Encoding::Utf8))));
        let batches = stream::try_unfold(start, |state| async move {
            let Some((mut run, [mut out, mut err])) = state else { return Ok::<_, ApiError>(None) };
            let output = match run.next().await? {
                Piece::Stdout(data) => Output::Stdout(out.push(&data)),
                Piece::Stderr(data) => Output::Stderr(err.push(&data)),
                Piece::Item(end @ CellEvent::Finished { .. }) => {
                    let rest = [Output::Stdout(out.finish()), Output::Stderr(err.finish())];
                    return Ok(Some((
                        rest.into_iter().chain([Output::Event(end)]).collect(),
                        None,
                    )));
                }
                Piece::Item(event) => Output::Event(event),
            };
            Ok(Some((vec![output], Some((run, [out, err])))))
        });
        let says_something = |output: &Output| !matches!(output, Output::Stdout(text) | Output::Stderr(text) if text.is_empty());
        let flatten =
            move |batch: Vec<_>| stream::iter(batch.into_iter().filter(says_something).map(Ok));
        Ok(batches.map_ok(flatten).try_flatten())
    }

    pub async fn run_buffered(
        self,
        session: Arc<Session>,
        timeout: Duration,
    ) -> Result<CellResult> {
        let mut outputs = std::pin::pin!(self.run(session, Some(timeout)).await?);
        let (mut result, mut capture, mut size) = (CellResult::default(), Capture::default(), 0);
        while let Some(output) = outputs.next().await {
            match output? {
                Output::Stdout(text) => capture.stdout(text.as_bytes()),
                Output::Stderr(text) => capture.stderr(text.as_bytes()),
                Output::Event(CellEvent::Began { count }) => result.execution_count = count,
                Output::Event(CellEvent::Finished { timed_out }) => result.timed_out = timed_out,
                Output::Event(CellEvent::Raised { name, value, traceback }) => {
                    result.error = Some(Raised { name, value, traceback });
                }
                Output::Event(CellEvent::Shown { main, formats }) => {
                    size += 64 + serde_json::to_vec(&formats).map_or(0, |json| json.len());
                    result.results.extend((size <= MAX_RESULTS).then_some(Shown { main, formats }));
                }
            }
        }
        (result.stdout, result.stderr, result.truncated) = capture.finish(Encoding::Utf8);
        result.truncated |= size > MAX_RESULTS;
        Ok(result)
    }
}

#[derive(Default, Serialize, ToSchema)]
pub struct CellResult {
    pub stdout: String,
    pub stderr: String,
    pub results: Vec<Shown>,
    pub error: Option<Raised>,
    pub execution_count: u64,
    pub timed_out: bool,
    pub truncated: bool,
}

#[derive(Serialize, ToSchema)]
pub struct Shown {
    /// Whether it is the value of the last expression.
    pub main: bool,
    /// The value, by media type. Images are in base64.
    #[schema(value_type = std::collections::BTreeMap<String, serde_json::Value>)]
    pub formats: simmer_protocol::services::Formats,
}

#[derive(Serialize, ToSchema)]
pub struct Raised {
    pub name: String,
    pub value: String,
    pub traceback: String,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Context)]
pub struct ContextReply {
    pub id: String,
    pub language: &'static str,
    pub working_dir: String,
}

impl From<KernelInfo> for ContextReply {
    fn from(KernelInfo { id, language, working_dir }: KernelInfo) -> Self {
        Self { id, language: language.name(), working_dir }
    }
}

pub async fn create_context(
    session: &Session,
    language: Option<Language>,
    user: Option<String>,
    working_dir: Option<String>,
) -> Result<ContextReply> {
    let (id, language) = (uuid::Uuid::new_v4().to_string(), language.unwrap_or(Language::Python));
    let context = session.context(Overrides { user, working_dir, env: Env::new() });
    let create = KernelCall::Create { id, language, context };
    Ok(session.ask::<KernelInfo>(Service::Kernel(create)).await?.into())
}

pub async fn list_contexts(session: &Session) -> Result<Vec<ContextReply>> {
    let all: Vec<KernelInfo> = session.ask(Service::Kernel(KernelCall::List)).await?;
    Ok(all.into_iter().map(Into::into).collect())
}

/// The context is the route's last parameter.
async fn change(
    call: &Call,
    session: &Session,
    how: fn(String) -> KernelCall,
) -> Result<StatusCode> {
    let id = call.params.last().cloned().unwrap_or_default();
    session.ask::<()>(Service::Kernel(how(id))).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn remove_context(call: &Call, session: &Session) -> Result<StatusCode> {
    change(call, session, KernelCall::Remove).await
}

pub async fn restart_context(call: &Call, session: &Session) -> Result<StatusCode> {
    change(call, session, KernelCall::Restart).await
}
