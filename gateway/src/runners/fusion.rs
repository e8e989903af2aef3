//! SandboxFusion's dialect, which trainers call once for each test case.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use axum::Json;
use axum::http::StatusCode;
use base64::prelude::*;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use simmer_common::Error;
use simmer_judge::{Build, Invocation, Language, Output, Share, Source, Stdin, collect};
use simmer_pool::Session;
use simmer_protocol::Limits;
use simmer_protocol::services::Formats;
use simmer_runtime::agent::File;

use super::shared::{caller, start};
use crate::bounded::{List, Map};
use crate::call::{Call, parse_large};
use crate::error::{ApiError, Code, Result};
use crate::exec::Encoding;
use crate::exec::input::{MAX_FILES, decode_base64, file};
use crate::interpreter;
use crate::ops::check_timeout;
use crate::table::{Table, Who};

const MAX_STREAM: usize = 1 << 20;
/// verl waits for both timeouts and 10 s more. A refusal before that has it try again, and silence does not.
const SPARE_WAIT: Duration = Duration::from_secs(8);

pub fn routes(table: &mut Table) {
    table
        .add("GET /sandboxfusion/v1/ping", Who::Key, "Answer pong", |_| async { Ok(Json("pong")) });
    table
        .add("POST /sandboxfusion/run_code", Who::Key, "Run code", run_code)
        .audited_soon()
        .query(&["*"]);
    table
        .add("POST /sandboxfusion/run_jupyter", Who::Key, "Run cells", run_jupyter)
        .audited_soon()
        .query(&["*"]);
}

type GivenFiles = Option<Map<Option<String>, MAX_FILES>>;
type Paths = Option<List<String, MAX_FILES>>;

#[derive(Deserialize)]
struct RunCode {
    code: String,
    language: String,
    stdin: Option<String>,
    compile_timeout: Option<f64>,
    run_timeout: Option<f64>,
    #[serde(rename = "memory_limit_MB")]
    memory_limit_mb: Option<f64>,
    files: GivenFiles,
    fetch_files: Paths,
}

#[derive(Default, Serialize)]
struct Reply {
    status: &'static str,
    message: &'static str,
    compile_result: Option<Stage>,
    run_result: Option<Stage>,
    executor_pod_name: Option<String>,
    files: BTreeMap<String, String>,
}

#[derive(Default, Serialize)]
struct Stage {
    status: &'static str,
    execution_time: f64,
    return_code: Option<i32>,
    stdout: String,
    stderr: String,
}

fn stage_status(timed_out: bool) -> &'static str {
    if timed_out { "TimeLimitExceeded" } else { "Finished" }
}

impl From<&Output> for Stage {
    fn from(output: &Output) -> Self {
        let exit = output.exit;
        // A program can pass its memory limit and end before it is stopped.
        let code = if exit.code == 0 && exit.limit.is_some() { 137 } else { exit.code };
        Self {
            status: stage_status(exit.timed_out),
            execution_time: exit.cost.unwrap_or_default().wall_us as f64 / 1e6,
            return_code: (!exit.timed_out).then_some(code),
            stdout: Encoding::Utf8.whole(&output.stdout),
            stderr: Encoding::Utf8.whole(&output.stderr),
        }
    }
}

/// A body that is wrong in itself gets a 422 here.
fn unprocessable(error: impl Into<ApiError>) -> ApiError {
    let error = error.into();
    if error.code == Code::BadRequest {
        ApiError { status: StatusCode::UNPROCESSABLE_ENTITY, ..error }
    } else {
        error
    }
}

async fn read<T: DeserializeOwned + Send + 'static>(call: &mut Call) -> Result<(T, Share)> {
    let (body, share) = call.submission(256 << 20, "256 MiB").await?;
    Ok((parse_large(body).await.map_err(unprocessable)?, share))
}

fn seconds(given: Option<f64>, default: f64) -> Result<Duration> {
    check_timeout(given.or(Some(default))).map_err(|_| {
        unprocessable(ApiError::bad_request("a timeout must be above 0 and at most 86400"))
    })
}

fn files(given: GivenFiles) -> Result<Vec<File>> {
    let read = |(path, digits): (String, String)| {
        let content = decode_base64(&digits).map_err(|error| {
            ApiError::bad_request(format!("files: {path:?} is not base64: {error}"))
        })?;
        file(&path, content, None)
    };
    let given =
        given.into_iter().flat_map(|all| all.0).filter_map(|(path, digits)| Some((path, digits?)));
    given.map(read).collect::<Result<_>>().map_err(unprocessable)
}

async fn fetch(session: &Session, paths: Paths) -> Result<BTreeMap<String, String>> {
    let globs: Vec<_> =
        paths.iter().flat_map(|all| &all.0).map(|path| glob::Pattern::escape(path)).collect();
    if globs.is_empty() {
        return Ok(BTreeMap::new());
    }
    match collect(session, &session.defaults.working_dir, &globs).await? {
        (_, true) => Err(ApiError::too_large("fetch_files", "64 MiB")),
        (files, _) => {
            Ok(files.into_iter().map(|it| (it.path, BASE64_STANDARD.encode(it.content))).collect())
        }
    }
}

async fn run_code(mut call: Call) -> Result<Json<Reply>> {
    let (request, _share) = read::<RunCode>(&mut call).await?;
    let (compile_timeout, run_timeout) =
        (seconds(request.compile_timeout, 10.0)?, seconds(request.run_timeout, 10.0)?);
    let work = build_and_run(&call, request, compile_timeout, run_timeout);
    // Waits for turns and for cores add up, and none of them counts toward a program's time.
    let late = |_| Error::Overloaded("the host is too busy to answer in time").refused("queue");
    tokio::time::timeout(compile_timeout + run_timeout + SPARE_WAIT, work).await.map_err(late)?
}

async fn build_and_run(
    call: &Call,
    request: RunCode,
    compile_timeout: Duration,
    run_timeout: Duration,
) -> Result<Json<Reply>> {
    let caller =
        simmer_judge::Caller { patience: compile_timeout + SPARE_WAIT, ..caller(call).await? };
    let name = match &*request.language {
        "nodejs" => "javascript",
        "R" => "r",
        same => same,
    };
    let language =
        Language::find(&caller.template.settings.languages, name).map_err(unprocessable)?;
    let source = Source {
        timeout: Some(compile_timeout),
        ..Source::new(language, request.code, files(request.files)?)
    };
    let failed = Reply { status: "Failed", ..Reply::default() };
    let (program, compile) = match call.app.runner.build_to_judge(&caller, source).await? {
        Build::Ready(program, compile) => (program, compile),
        Build::Failed(compile) => {
            return Ok(Json(Reply { compile_result: Some((&compile.output).into()), ..failed }));
        }
    };
    let memory_kib = request.memory_limit_mb.filter(|mb| *mb > 0.0).map(|mb| (mb * 1024.0) as u64);
    let invocation = Invocation {
        stdin: Stdin::Whole(request.stdin.unwrap_or_default().into()),
        limits: Limits { memory_kib, ..Limits::default() },
        timeout: Some(run_timeout),
        ..Invocation::default()
    };
    let mut process = start(call, &caller, &program, invocation).await?;
    let output = process.output(MAX_STREAM).await?;
    Ok(Json(Reply {
        status: if output.has_succeeded() { "Success" } else { failed.status },
        compile_result: compile.map(|it| (&it.output).into()),
        run_result: Some((&output).into()),
        files: fetch(&process.execution.session, request.fetch_files).await?,
        ..failed
    }))
}

#[derive(Deserialize)]
struct RunJupyter {
    cells: List<String, 256>,
    /// Zero is no limit.
    cell_timeout: Option<f64>,
    total_timeout: Option<f64>,
    files: GivenFiles,
    fetch_files: Paths,
}

#[derive(Serialize)]
struct Notebook {
    status: &'static str,
    message: &'static str,
    driver: Stage,
    cells: Vec<Cell>,
    executor_pod_name: Option<String>,
    files: BTreeMap<String, String>,
}

#[derive(Serialize)]
struct Cell {
    stdout: String,
    stderr: String,
    display: Vec<Formats>,
    error: Vec<serde_json::Value>,
}

async fn run_jupyter(mut call: Call) -> Result<Json<Notebook>> {
    let (request, mut share) = read::<RunJupyter>(&mut call).await?;
    let total = seconds(request.total_timeout, 45.0)?;
    let each = seconds(request.cell_timeout.filter(|it| *it != 0.0), total.as_secs_f64())?;
    let (files, caller) = (files(request.files)?, caller(&call).await?);
    let kernel = call
        .app
        .templates
        .kernel_language(&call.owner.team_id, call.app.runner.template.as_deref());
    let session = call.app.runner.lender.lend(&caller, kernel, Default::default()).await?;
    for file in &files {
        session.place(file, &session.defaults).await?;
    }
    let (began, mut cells, mut timed_out, mut size) = (Instant::now(), Vec::new(), false, 0);
    for code in request.cells.0 {
        let code = interpreter::Code::new(code, None, None, None).map_err(unprocessable)?;
        let ran = code
            .run_buffered(session.clone(), each.min(total.saturating_sub(began.elapsed())))
            .await?;
        let error = ran.error.map(|it| serde_json::json!({"ename": it.name, "evalue": it.value, "traceback": [it.traceback]}));
        let display = ran.results.into_iter().map(|it| it.formats).collect();
        let cell = Cell {
            stdout: ran.stdout,
            stderr: ran.stderr,
            display,
            error: error.into_iter().collect(),
        };
        size += serde_json::to_vec(&cell).map_or(0, |json| json.len());
        share.cover(size)?;
        cells.push(cell);
        timed_out = ran.timed_out;
        if timed_out {
            break;
        }
    }
    let execution_time = began.elapsed().as_secs_f64();
    Ok(Json(Notebook {
        status: if timed_out { "Failed" } else { "Success" },
        message: "",
        driver: Stage {
            status: stage_status(timed_out),
            execution_time,
            return_code: (!timed_out).then_some(0),
            ..Stage::default()
        },
        cells,
        executor_pod_name: None,
        files: fetch(&session, request.fetch_files).await?,
    }))
}
