//! Running a submission, and giving it Judge0's status.

use std::time::Duration;

use base64::prelude::*;
use serde::{Deserialize, Serialize};
use simmer_judge::{Build, Compare, Invocation, Output, Process, Source, Stdin};
use simmer_pool::Overrides;
use simmer_protocol::{Cost, Limit, Limits, Manner};

use super::languages::{self, PROJECT};
use super::submission::{Submission, decoded, script, words};
use crate::call::Call;
use crate::error::{ApiError, Result};
use crate::runners::shared::{caller, start};

const ACCEPTED: usize = 3;
const WRONG_ANSWER: usize = 4;
const TIME_LIMIT: usize = 5;
const COMPILE_ERROR: usize = 6;
const FILE_TOO_LARGE: usize = 8;
const NON_ZERO_EXIT: usize = 11;

/// This is how a result is stored. Its four texts are in base64.
#[derive(Default, Serialize, Deserialize)]
pub struct Ran {
    pub status_id: usize,
    pub stdout: Option<String>,
    pub stderr: Option<String>,
    pub compile_output: Option<String>,
    pub message: Option<String>,
    pub exit_code: Option<i32>,
    pub exit_signal: Option<i32>,
    pub time: Option<String>,
    pub wall_time: Option<String>,
    pub memory: Option<u64>,
}

pub fn stored(text: impl AsRef<[u8]>) -> Option<String> {
    Some(BASE64_STANDARD.encode(text)).filter(|digits| !digits.is_empty())
}

fn assess(output: &Output, expected: Option<&[u8]>) -> Ran {
    let by_signal =
        |status, signal| (status, format!("Caught fatal signal {signal}"), None, Some(signal));
    let by_code =
        |code| (NON_ZERO_EXIT, format!("Exited with error status {code}"), Some(code), None);
    let (status_id, message, exit_code, exit_signal) = match (output.exit.limit, output.exit.signal)
    {
        (Some(Limit::Timeout), _) => {
            (TIME_LIMIT, "Time limit exceeded (wall clock)".into(), None, None)
        }
        (Some(Limit::Cpu), _) => (TIME_LIMIT, "Time limit exceeded".into(), None, None),
        // Judge0 has no status for memory, and its users test for this.
        (Some(Limit::Memory | Limit::Processes), _) => by_code(137),
        (Some(Limit::Output | Limit::File), _) => by_signal(FILE_TOO_LARGE, 25),
        (_, Some(signal)) => by_signal(
            [(11, 7), (8, 9), (6, 10)].iter().find(|it| it.0 == signal).map_or(12, |it| it.1),
            signal,
        ),
        _ if output.exit.code != 0 => by_code(output.exit.code),
        _ if expected.is_none_or(|it| Compare::Lines.accepts(&output.stdout, it)) => {
            (ACCEPTED, String::new(), Some(0), None)
        }
        _ => (WRONG_ANSWER, String::new(), Some(0), None),
    };
    Ran {
        status_id,
        stdout: stored(&output.stdout),
        stderr: stored(&output.stderr),
        message: stored(message),
        exit_code,
        exit_signal,
        ..Ran::default()
    }
}

/// Only scripts and files of their own make a submission care where it is, and without this it starts sooner.
fn overrides(submission: &Submission) -> Overrides {
    let in_box = || Overrides {
        working_dir: Some("/box".into()),
        env: [("HOME".into(), "/tmp".into())].into(),
        user: None,
    };
    submission.additional_files.as_ref().map(|_| in_box()).unwrap_or_default()
}

/// Judge0 sends each stream to a file of its own, so each may be as large as one.
async fn output(process: &mut Process, most: u64) -> Result<Output> {
    let mut output = process.output(most as usize).await?;
    output.exit.limit = output.is_cut.then_some(Limit::Output).or(output.exit.limit);
    Ok(output)
}

fn invocation(submission: &Submission) -> Invocation {
    let number = |name: &str| submission.numbers.get(name).copied().unwrap_or_default();
    let bytes = |name| Some(number(name) as u64 * 1024);
    let limits = Limits {
        cpu_us: Some((number("cpu_time_limit") * 1e6) as u64).filter(|us| *us > 0),
        memory_kib: Some(number("memory_limit") as u64),
        processes: Some(number("max_processes_and_or_threads") as u64).filter(|count| *count > 0),
        output_bytes: bytes("max_file_size").map(|size| 2 * size),
        file_bytes: bytes("max_file_size"),
        stack_bytes: bytes("stack_limit").filter(|size| *size > 0),
    };
    Invocation {
        args: words(&submission.command_line_arguments),
        stdin: Stdin::Whole(decoded(&submission.stdin).unwrap_or_default()),
        overrides: overrides(submission),
        timeout: Some(Duration::from_secs_f64(number("wall_time_limit"))),
        manner: Manner {
            merges_output: submission.has("redirect_stderr_to_stdout"),
            has_default_dir: true,
            ..Manner::default()
        },
        limits,
        ..Invocation::default()
    }
}

pub async fn perform(call: &Call, submission: Submission) -> Result<Ran> {
    let (caller, files) = (caller(call).await?, submission.files().await?);
    let gone = || ApiError::bad_request("the template no longer has this language");
    let mut language = languages::find(&caller, submission.language_id).ok_or_else(gone)?;
    if submission.language_id == PROJECT {
        // Its script's own exit code must not read as a missing toolchain.
        language.spec.build =
            script(&files, "compile").map(|name| format!("bash {name} || exit 1"));
        language.spec.run = format!("bash {}", script(&files, "run").unwrap_or_default());
    }
    let code = decoded(&submission.source_code).unwrap_or_default();
    let source = Source {
        flags: words(&submission.compiler_options),
        overrides: overrides(&submission),
        ..Source::new(language, code, files)
    };
    let (program, compile) = match call.app.runner.builds.build(&caller, source).await? {
        Build::Ready(program, compile) => (program, compile),
        Build::Failed(compile) => {
            let said = if compile.output.exit.timed_out {
                "Compilation time limit exceeded.".into()
            } else {
                compile.output.interleaved()
            };
            return Ok(Ran {
                status_id: COMPILE_ERROR,
                compile_output: stored(said),
                ..Ran::default()
            });
        }
    };
    let (expected, mut ran, mut costs) =
        (decoded(&submission.expected_output), Ran::default(), Vec::new());
    for _ in 0..submission.numbers.get("number_of_runs").map_or(1, |runs| *runs as u32) {
        let invocation = invocation(&submission);
        let most = invocation.limits.file_bytes.unwrap_or_default();
        let output = output(&mut start(call, &caller, &program, invocation).await?, most).await?;
        ran = assess(&output, expected.as_deref());
        costs.extend(output.exit.cost);
        if ran.status_id != ACCEPTED {
            break;
        }
    }
    let mean = |of: fn(&Cost) -> u64| {
        costs.iter().map(|it| of(it) as f64).sum::<f64>() / costs.len().max(1) as f64
    };
    Ok(Ran {
        compile_output: compile.and_then(|it| stored(it.output.interleaved())),
        time: Some(format!("{:.3}", mean(|it| it.cpu_us) / 1e6)),
        wall_time: Some(format!("{:.3}", mean(|it| it.wall_us) / 1e6)),
        memory: Some(mean(|it| it.peak_memory_kib) as u64),
        ..ran
    })
}
