//! Commands and terminals, as jobs of the agent.

use axum::Json;
use axum::response::Response;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use simmer_common::Error;
use simmer_pool::{Feed, Session};
use simmer_protocol::services::{JobCall, JobEvent, JobLabel, NewJob, Selector, Service};
use simmer_protocol::{Env, Exit, WindowSize};
use simmer_runtime::agent::Piece;
use simmer_snapshotter::check_env;

use super::connect::{Requests, respond, unary};
use super::{check_path, named_user};
use crate::call::Call;
use crate::e2b::{Empty, add_data_route, context, enter};
use crate::error::{ApiError, Code, Result, require};
use crate::ops::{check_argument, check_source};
use crate::table::Table;

pub fn routes(table: &mut Table) {
    add_data_route(table, "POST /process.Process/Start", start);
    add_data_route(table, "POST /process.Process/Connect", connect);
    add_data_route(table, "POST /process.Process/List", list);
    add_data_route(table, "POST /process.Process/SendInput", send_input);
    add_data_route(table, "POST /process.Process/StreamInput", stream_input);
    add_data_route(table, "POST /process.Process/CloseStdin", close_stdin);
    add_data_route(table, "POST /process.Process/Update", resize);
    add_data_route(table, "POST /process.Process/SendSignal", signal);
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Start {
    process: Config,
    pty: Option<Terminal>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Config {
    cmd: String,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    envs: Env,
    cwd: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Terminal {
    size: WindowSize,
}

async fn start(mut call: Call) -> Result<Response> {
    let Start { process, pty, tag, stdin } = Requests::only(&mut call).await?;
    let Config { cmd, args, envs: env, cwd } = process;
    let (argv, working_dir) = ([vec![cmd], args].concat(), cwd.filter(|cwd| !cwd.is_empty()));
    argv.iter().try_for_each(|word| check_argument("the command", word))?;
    tag.iter().try_for_each(|tag| check_source("the tag", tag, 256, "256 bytes"))?;
    working_dir.iter().try_for_each(|path| check_path(path))?;
    check_env("envs", &env)?;
    let limit = call.head.headers.get("connect-timeout-ms");
    let limit = limit.map(|text| text.to_str().ok()?.parse::<u64>().ok());
    require(limit != Some(None), "Connect-Timeout-Ms is not a number")?;

    let (user, session) = (named_user(&call)?, enter(&call).await?);
    let job = NewJob {
        context: context(&session, user, working_dir.clone(), env.clone()),
        label: JobLabel { argv, env, working_dir, tag },
        stdin: stdin.unwrap_or(true),
        terminal: pty.map(|terminal| terminal.size),
        timeout_ms: limit.flatten().filter(|limit| *limit > 0),
    };
    follow(session, JobCall::Start(job)).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Select {
    process: Selector,
}

async fn connect(mut call: Call) -> Result<Response> {
    let Select { process } = Requests::only(&mut call).await?;
    follow(enter(&call).await?, JobCall::Follow(process)).await
}

#[derive(Serialize)]
struct Message {
    event: Event,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
enum Event {
    Start {
        pid: u32,
    },
    Data(Output),
    End {
        exit_code: i32,
        exited: bool,
        status: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<String>,
    },
    Keepalive {},
}

/// The text is Base64.
#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Output {
    Stdout(String),
    Stderr(String),
    Pty(String),
}

async fn follow(session: Session, job: JobCall) -> Result<Response> {
    let lost = || ApiError::from(Error::SandboxFailed("the process's end is unknown".into()));
    let (JobEvent::Running { pid, terminal }, feed) =
        Feed::open(session, Service::Job(job)).await?
    else {
        return Err(lost());
    };
    let rest = stream::try_unfold(Some(feed), move |feed| async move {
        let Some(mut feed) = feed else { return Ok(None) };
        let next = feed.next().await.map_err(|error| match error {
            // Programs match on these words.
            Error::Interrupted => Error::SandboxFailed(format!(
                "the connection to sandbox {} ended before the stream completed",
                feed.session.machine.id()
            )),
            other => other,
        });
        let output = match next? {
            Some(Piece::Stdout(data)) if terminal => Output::Pty(STANDARD.encode(data)),
            Some(Piece::Stdout(data)) => Output::Stdout(STANDARD.encode(data)),
            Some(Piece::Stderr(data)) => Output::Stderr(STANDARD.encode(data)),
            Some(Piece::Item(JobEvent::Ended { exit, signal })) => {
                let end = end(exit, signal, feed.session.resources.memory_mib);
                feed.finish().await;
                return Ok(Some((end?, None)));
            }
            _ => return Err(lost()),
        };
        Ok(Some((Event::Data(output), Some(feed))))
    });
    let events = stream::iter([Ok(Event::Start { pid })]).chain(rest);
    let messages = events.map(|event| event.map(|event| Message { event }));
    Ok(respond(messages, Message { event: Event::Keepalive {} }))
}

fn end(exit: Exit, signal: Option<i32>, memory_mib: u32) -> Result<Event> {
    let (code, status) = match signal {
        _ if exit.timed_out => {
            let message = "the process was killed at its timeout";
            return Err(ApiError::new(Code::Timeout, message));
        }
        _ if exit.out_of_memory => (-1, format!("out of memory: killed at {memory_mib} MiB")),
        Some(SIGKILL) => (-1, "signal: killed".into()),
        Some(_) => (-1, "signal: terminated".into()),
        None => (exit.code, format!("exit status {}", exit.code)),
    };
    let error = (code != 0).then(|| status.clone());
    Ok(Event::End { exit_code: code, exited: code != -1, status, error })
}

#[derive(Serialize)]
struct Processes {
    processes: Vec<Process>,
}

#[derive(Serialize)]
struct Process {
    pid: u32,
    tag: Option<String>,
    config: Config,
}

async fn list(call: Call) -> Result<Json<Processes>> {
    let jobs: Vec<(u32, JobLabel)> = enter(&call).await?.ask(Service::Job(JobCall::List)).await?;
    let show = |(pid, JobLabel { argv, env, working_dir, tag }): (u32, JobLabel)| {
        let mut words = argv.into_iter();
        let cmd = words.next().unwrap_or_default();
        Process {
            pid,
            tag,
            config: Config { cmd, args: words.collect(), envs: env, cwd: working_dir },
        }
    };
    Ok(Json(Processes { processes: jobs.into_iter().map(show).collect() }))
}

async fn control(call: &Call, job: JobCall) -> Result<Json<Empty>> {
    enter(call).await?.ask::<()>(Service::Job(job)).await?;
    Ok(Json(Empty {}))
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

impl Input {
    async fn send(self, call: &Call, to: Selector) -> Result<()> {
        let (Self::Stdin(text) | Self::Pty(text)) = self;
        let data =
            STANDARD.decode(text).map_err(|_| ApiError::bad_request("input is not base64"))?;
        Ok(enter(call).await?.send(Service::Job(JobCall::Input(to)), &data).await?)
    }
}

async fn send_input(mut call: Call) -> Result<Json<Empty>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct SendInput {
        process: Selector,
        input: Input,
    }
    let SendInput { process, input } = unary(&mut call).await?;
    input.send(&call, process).await.map(|()| Json(Empty {}))
}

async fn stream_input(mut call: Call) -> Result<Response> {
    #[derive(Deserialize)]
    #[serde(rename_all = "lowercase")]
    enum Message {
        Start(Select),
        Data { input: Input },
        Keepalive {},
    }
    let (mut requests, mut target) = (Requests::unhurried(&mut call)?, None);
    while let Some(message) = requests.next().await? {
        match (message, &target) {
            (Message::Start(Select { process }), _) => {
                Input::Stdin(String::new()).send(&call, process.clone()).await?;
                target = Some(process);
            }
            (Message::Data { input }, Some(target)) => input.send(&call, target.clone()).await?,
            (Message::Data { .. }, None) => {
                return Err(ApiError::bad_request("name a process first"));
            }
            (Message::Keepalive {}, _) => {}
        }
    }
    Ok(respond(stream::iter([Ok(Empty {})]), Empty {}))
}

async fn close_stdin(mut call: Call) -> Result<Json<Empty>> {
    let Select { process } = unary(&mut call).await?;
    control(&call, JobCall::CloseStdin(process)).await
}

async fn resize(mut call: Call) -> Result<Json<Empty>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Update {
        process: Selector,
        pty: Terminal,
    }
    let Update { process, pty } = unary(&mut call).await?;
    control(&call, JobCall::Resize(process, pty.size)).await
}

const SIGKILL: i32 = 9;

async fn signal(mut call: Call) -> Result<Json<Empty>> {
    #[derive(Deserialize)]
    enum Signal {
        #[serde(rename = "SIGNAL_SIGKILL")]
        Kill = SIGKILL as isize,
        #[serde(rename = "SIGNAL_SIGTERM")]
        Terminate = 15,
    }
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct SendSignal {
        process: Selector,
        signal: Signal,
    }
    let SendSignal { process, signal } = unary(&mut call).await?;
    control(&call, JobCall::Signal(process, signal as i32)).await
}
