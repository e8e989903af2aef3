//! Named terminals. Each is a job of the agent, so its shell outlives the connection.

use std::sync::Arc;

use axum::extract::ws::Message;
use axum::response::Response;
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::{Value, json};
use simmer_common::Error;
use simmer_pool::{Feed, Overrides, Session};
use simmer_protocol::services::{JobCall, JobEvent, JobLabel, NewJob, Selector, Service};
use simmer_protocol::{Env, WindowSize};
use simmer_runtime::agent::Piece;

use super::frames::{
    Frame, Incoming, Outgoing, ping_until, receive_frame, say_last, send, tagged, upgrade,
};
use super::outcome::{finished, signal_name};
use crate::call::{Call, check_label};
use crate::error::{ApiError, Result};
use crate::ops::open_existing;

/// The prompt is for a template whose profile sets none.
const LOGIN: &str =
    r"command -v bash >/dev/null && PS1='\[\e[38;5;215m\]\w\[\e[m\] \$ ' exec bash -l; exec sh -l";

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum Control {
    Resize { cols: u16, rows: u16 },
}

pub async fn connect(mut call: Call) -> Result<Response> {
    let upgrade = upgrade(&mut call).await?;
    check_label("a terminal's name", Some(&call.params[1]))?;
    let tag = format!("terminal:{}", call.params[1]);
    let size = WindowSize {
        cols: call.query("cols")?.unwrap_or(80),
        rows: call.query("rows")?.unwrap_or(24),
    };
    let session = Arc::new(open_existing(&call).await?);
    call.team_hold = None;
    Ok(upgrade.on_upgrade(move |socket| async move {
        let (mut outgoing, mut incoming) = socket.split();
        let outcome =
            call.until_revoked(attend(&session, tag, size, &mut outgoing, &mut incoming)).await;
        drop(session);
        say_last(outgoing, finished(outcome)).await;
    }))
}

fn lost() -> ApiError {
    Error::SandboxFailed("the shell's end is unknown".into()).into()
}

fn new_shell(session: &Session, tag: String, size: WindowSize) -> JobCall {
    let (argv, env) = (["sh", "-c", LOGIN].map(String::from).into(), Env::new());
    let mut context = session.context(Overrides::default());
    context.env.insert("TERM".into(), "xterm-256color".into());
    let label = JobLabel { argv, env, working_dir: None, tag: Some(tag) };
    JobCall::Start(NewJob { label, context, stdin: true, terminal: Some(size), timeout_ms: None })
}

async fn attend(
    session: &Arc<Session>,
    tag: String,
    size: WindowSize,
    outgoing: &mut Outgoing,
    incoming: &mut Incoming,
) -> Result<Value> {
    let jobs: Vec<(u32, JobLabel)> = session.ask(Service::Job(JobCall::List)).await?;
    let running = jobs.iter().rfind(|(_, label)| label.tag.as_ref() == Some(&tag));
    let job = match running {
        Some((pid, _)) => JobCall::Follow(Selector::Pid(*pid)),
        None => new_shell(session, tag, size),
    };
    let (JobEvent::Running { pid, .. }, feed) =
        Feed::open(session.clone(), Service::Job(job)).await?
    else {
        return Err(lost());
    };
    let greeting = json!({"pid": pid, "rejoined": running.is_some()});
    send(outgoing, Message::text(greeting.to_string())).await?;
    tokio::select! {
        outcome = send_output(feed, outgoing) => outcome,
        Err(error) = take_input(session, pid, size, incoming) => Err(error),
    }
}

/// A call to the shell fails if that has just ended, and its exit is then on the way.
async fn take_input(
    session: &Session,
    pid: u32,
    size: WindowSize,
    incoming: &mut Incoming,
) -> Result<()> {
    let resize = |size| session.ask::<()>(Service::Job(JobCall::Resize(Selector::Pid(pid), size)));
    let _ = resize(size).await;
    loop {
        let _ = match receive_frame(incoming).await? {
            Frame::Input(data) => {
                session.send(Service::Job(JobCall::Input(Selector::Pid(pid))), &data).await
            }
            Frame::Control(Control::Resize { cols, rows }) => {
                resize(WindowSize { cols, rows }).await
            }
        };
    }
}

async fn send_output(mut feed: Feed, outgoing: &mut Outgoing) -> Result<Value> {
    loop {
        match ping_until(outgoing, feed.next()).await?? {
            Some(Piece::Stdout(data) | Piece::Stderr(data)) => {
                send(outgoing, tagged(1, &data)).await?
            }
            Some(Piece::Item(JobEvent::Ended { exit, .. })) => {
                return Ok(json!({"exit_code": exit.code, "signal": exit.signal.map(signal_name)}));
            }
            _ => return Err(lost()),
        }
    }
}
