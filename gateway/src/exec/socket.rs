//! An exec over a WebSocket, with live input, signals and terminals.

use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::response::Response;
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use serde::Deserialize;
use simmer_pool::{Execution, Session};
use simmer_protocol::WindowSize;
use simmer_runtime::agent::{Event, Input, Signaller};
use tokio::sync::mpsc;

use super::{ExecRequest, Outcome, finished, oom_message};
use crate::call::{About, Call, MAX_JSON, check_key, parse_json};
use crate::error::{ApiError, Result};
use crate::ops::open_session;

/// Linux's names, in the order of their numbers from 1.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT \
    CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum Control {
    StdinClose {},
    Signal { name: String },
    Resize { cols: u16, rows: u16 },
}

type Outgoing = SplitSink<WebSocket, Message>;
type Incoming = SplitStream<WebSocket>;

pub async fn connect(mut call: Call) -> Result<Response> {
    let upgrade = WebSocketUpgrade::from_request_parts(&mut call.head, &()).await;
    let upgrade = upgrade.map_err(|error| ApiError::bad_request(error.body_text()))?;
    // A sandbox that exists is woken now, so that a failure has a status. Others need the exec.
    let session = match call.about {
        About::Run => None,
        About::Tenant if call.sandbox().is_err() => {
            check_key("a tenant's key", call.subject()).map(|()| None)?
        }
        _ => Some(open_session(&call, None, None).await?),
    };
    let upgrade = upgrade
        .protocols(["superserve.exec.v1"])
        .max_message_size(MAX_JSON)
        .max_frame_size(MAX_JSON);
    Ok(upgrade.on_upgrade(move |socket| async move {
        let (mut outgoing, mut incoming) = socket.split();
        let outcome = run_exec(&call, session, &mut outgoing, &mut incoming).await;
        let farewell = async {
            outgoing.send(Message::text(finished(outcome))).await?;
            outgoing.close().await
        };
        let _ = tokio::time::timeout(CLIENT_TIMEOUT, farewell).await;
    }))
}

fn gone() -> ApiError {
    ApiError::bad_request("the connection closed")
}

async fn run_exec(
    call: &Call,
    session: Option<Session>,
    outgoing: &mut Outgoing,
    incoming: &mut Incoming,
) -> Result<Outcome> {
    let Ok(Ok(Message::Text(first))) =
        tokio::time::timeout(CLIENT_TIMEOUT, receive(incoming)).await
    else {
        return Err(ApiError::bad_request(
            "the first message must be the exec, as text, within 30 s",
        ));
    };
    let mut request: ExecRequest = parse_json(first.as_bytes())?;
    request.check(call.about, true)?;
    let session = match session {
        Some(session) => session,
        None => request.open(call).await?,
    };
    let (input, queue) = mpsc::channel(8);
    if let Some(text) = request.take_stdin() {
        let _ = input.try_send(Input::Data(text.into()));
    }
    let mut execution = request.start(session, Some(queue), true).await?;
    let signaller = execution.signaller();
    tokio::select! {
        outcome = send_output(&mut execution, outgoing) => outcome,
        Err(error) = take_input(incoming, input, signaller) => Err(error),
    }
}

async fn receive(incoming: &mut Incoming) -> Result<Message> {
    loop {
        match incoming
            .next()
            .await
            .ok_or_else(gone)?
            .map_err(|e| ApiError::bad_request(e.to_string()))?
        {
            Message::Ping(_) | Message::Pong(_) => {}
            Message::Close(_) => return Err(gone()),
            message => return Ok(message),
        }
    }
}

async fn take_input(
    incoming: &mut Incoming,
    input: mpsc::Sender<Input>,
    signaller: Signaller,
) -> Result<()> {
    loop {
        let next = match receive(incoming).await? {
            Message::Binary(data) if data.first() == Some(&0) => Input::Data(data.slice(1..)),
            Message::Text(text) => match parse_json(text.as_bytes())? {
                Control::StdinClose {} => Input::Close,
                Control::Resize { cols, rows } => Input::Resize(WindowSize { cols, rows }),
                Control::Signal { name } => {
                    let short = name.strip_prefix("SIG").unwrap_or(&name);
                    let known = (1..).zip(SIGNALS.split(' ')).find(|(_, known)| *known == short);
                    let (number, _) = known
                        .ok_or_else(|| ApiError::bad_request(format!("unknown signal {name:?}")))?;
                    // It fails if the program has just ended, and its exit is then on the way.
                    let _ = signaller.signal(number).await;
                    continue;
                }
            },
            _ => return Err(ApiError::bad_request("a binary message must start with a zero byte")),
        };
        let _ = input.send(next).await;
    }
}

async fn send_output(execution: &mut Execution, outgoing: &mut Outgoing) -> Result<Outcome> {
    let tagged = |stream: u8, data: &[u8]| Message::binary([&[stream], data].concat());
    loop {
        let message = match tokio::time::timeout(CLIENT_TIMEOUT, execution.next()).await {
            // A client that has vanished would otherwise keep the sandbox awake for good.
            Err(_) => Message::Ping(Default::default()),
            Ok(event) => match event? {
                Event::Stdout(data) => tagged(1, &data),
                Event::Stderr(data) => tagged(2, &data),
                Event::Exit(exit) => {
                    if exit.out_of_memory {
                        outgoing
                            .send(tagged(2, &oom_message(execution, exit)))
                            .await
                            .map_err(|_| gone())?;
                    }
                    return Ok(Outcome::new(execution, exit));
                }
            },
        };
        outgoing.send(message).await.map_err(|_| gone())?;
    }
}
