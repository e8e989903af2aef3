//! Piston's dialect, in its second version.

mod job;
mod runtimes;
mod socket;

use axum::Json;
use serde::Serialize;
use simmer_judge::{Build, Output, Stdin};
use simmer_protocol::Limit;

use self::job::{MAX_OUTPUT, Request};
use super::shared::start;
use crate::call::{Call, parse_large};
use crate::error::Result;
use crate::exec::{Encoding, signal_name};
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    // The public service had the longer one.
    for prefix in ["/piston/api/v2", "/piston/api/v2/piston"] {
        table
            .add(&format!("GET {prefix}/runtimes"), Who::Key, "List the languages", runtimes::list)
            .query(&["*"]);
        table
            .add(&format!("POST {prefix}/execute"), Who::Key, "Run code", execute)
            .audited_soon()
            .query(&["*"]);
        table
            .add(
                &format!("GET {prefix}/connect"),
                Who::Key,
                "Run code over a WebSocket",
                socket::connect,
            )
            .audited_soon()
            .query(&["*"]);
    }
    table
        .not_offered
        .push(("/piston/api/v2/packages".into(), "packages: put toolchains in a template"));
}

#[derive(Serialize)]
struct Reply {
    language: String,
    version: String,
    run: Stage,
    #[serde(skip_serializing_if = "Option::is_none")]
    compile: Option<Stage>,
}

#[derive(Serialize)]
struct Stage {
    stdout: String,
    stderr: String,
    output: String,
    code: Option<i32>,
    signal: Option<String>,
    message: Option<String>,
    status: Option<&'static str>,
    cpu_time: u64,
    wall_time: u64,
    memory: u64,
}

impl From<&Output> for Stage {
    fn from(output: &Output) -> Self {
        let (exit, cost) = (output.exit, output.exit.cost.unwrap_or_default());
        let failure = match (exit.limit, exit.signal) {
            (Some(Limit::Timeout), _) => Some(("TO", "Time limit exceeded (wall clock)".into())),
            (Some(Limit::Cpu), _) => Some(("TO", "Time limit exceeded".into())),
            (Some(Limit::Output), _) if output.stderr.len() > output.stdout.len() => {
                Some(("EL", "stderr length exceeded".into()))
            }
            (Some(Limit::Output), _) => Some(("OL", "stdout length exceeded".into())),
            (Some(Limit::Memory), _) if exit.signal.is_some() || exit.code == 0 => {
                Some(("SG", "Memory limit exceeded".into()))
            }
            (Some(Limit::Processes), _) => Some(("SG", "Process limit exceeded".into())),
            (_, Some(signal)) => Some(("SG", format!("Caught fatal signal {signal}"))),
            _ => {
                (exit.code != 0).then(|| ("RE", format!("Exited with error status {}", exit.code)))
            }
        };
        let (status, message) = failure.unzip();
        // A program that has passed a limit counts as killed, even if it ended first.
        let signal = status.filter(|it| *it != "RE").map(|_| signal_name(exit.signal.unwrap_or(9)));
        Self {
            stdout: Encoding::Utf8.whole(&output.stdout),
            stderr: Encoding::Utf8.whole(&output.stderr),
            output: Encoding::Utf8.whole(&output.interleaved()),
            code: signal.is_none().then_some(exit.code),
            signal,
            message,
            status,
            cpu_time: cost.cpu_us / 1000,
            wall_time: cost.wall_us / 1000,
            memory: cost.peak_memory_kib.saturating_mul(1024),
        }
    }
}

async fn execute(mut call: Call) -> Result<Json<Reply>> {
    let (body, _share) = call.submission(32 << 20, "32 MiB").await?;
    let mut job = parse_large::<Request>(body).await?.check(&call).await?;
    let shows_compile = job.shows_compile();
    let (run, compile) = match call.app.runner.builds.build(&job.caller, job.source).await? {
        Build::Failed(compile) => (Stage::from(&compile.output), Some(compile)),
        Build::Ready(program, compile) => {
            if !job.stdin.ends_with('\n') {
                job.stdin.push('\n');
            }
            job.invocation.stdin = Stdin::Whole(job.stdin.into());
            let output = start(&call, &job.caller, &program, job.invocation)
                .await?
                .output(MAX_OUTPUT)
                .await?;
            (Stage::from(&output), compile)
        }
    };
    let compile = compile.filter(|_| shows_compile).map(|it| Stage::from(&it.output));
    Ok(Json(Reply { language: job.language, version: job.version, run, compile }))
}
