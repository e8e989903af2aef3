//! An exec over a WebSocket, with live input, signals and terminals.

use axum::extract::ws::Message;
use axum::response::Response;
use futures_util::StreamExt;
use serde::Deserialize;
use simmer_pool::Session;
use simmer_protocol::WindowSize;
use simmer_runtime::agent::{Input, Signaller};
use tokio::sync::mpsc;

use super::frames::{
    CLIENT_TIMEOUT, Frame, Incoming, Outgoing, ping_until, receive, receive_frame, say_last, send,
    tagged, upgrade,
};
use super::outcome::{Outcome, finished, signal_number};
use super::request::{ExecRequest, How};
use super::run::{Piece, Run};
use crate::call::{About, Call, check_key, parse_json};
use crate::error::{ApiError, Result};
use crate::ops::open_session;

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum Control {
    StdinClose {},
    Signal { name: String },
    Resize { cols: u16, rows: u16 },
}

pub async fn connect(mut call: Call) -> Result<Response> {
    let upgrade = upgrade(&mut call).await?;
    // A sandbox that exists is woken now, so that a failure has a status. Others need the exec.
    let session = match call.about {
        About::Run => None,
        About::Tenant if call.sandbox().is_err() => {
            check_key("a tenant's key", call.subject()).map(|()| None)?
        }
        _ => Some(open_session(&call, None, None).await?),
    };
    Ok(upgrade.on_upgrade(move |socket| async move {
        let (mut outgoing, mut incoming) = socket.split();
        let outcome =
            call.until_revoked(run_exec(&call, session, &mut outgoing, &mut incoming)).await;
        say_last(outgoing, finished(outcome)).await;
    }))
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
    let (input, queue) = mpsc::channel(8);
    if let Some(first) = request.stdin.take() {
        let _ = input.try_send(Input::Data(first.bytes()));
    }
    let run = request
        .start(call, How { is_watched: true, live_input: Some(queue), session, is_job: false })
        .await?;
    let Some(signaller) = run.signaller() else { return send_output(run, outgoing).await };
    tokio::select! {
        outcome = send_output(run, outgoing) => outcome,
        Err(error) = take_input(incoming, input, signaller) => Err(error),
    }
}

async fn take_input(
    incoming: &mut Incoming,
    input: mpsc::Sender<Input>,
    signaller: Signaller,
) -> Result<()> {
    loop {
        let next = match receive_frame(incoming).await? {
            Frame::Input(data) => Input::Data(data),
            Frame::Control(Control::StdinClose {}) => Input::Close,
            Frame::Control(Control::Resize { cols, rows }) => {
                Input::Resize(WindowSize { cols, rows })
            }
            Frame::Control(Control::Signal { name }) => {
                let number = signal_number(&name)
                    .ok_or_else(|| ApiError::bad_request(format!("unknown signal {name:?}")))?;
                // It fails if the program has just ended, and its exit is then on the way.
                let _ = signaller.signal(number).await;
                continue;
            }
        };
        let _ = input.send(next).await;
    }
}

async fn send_output(mut run: Run, outgoing: &mut Outgoing) -> Result<Outcome> {
    loop {
        let message = match ping_until(outgoing, run.next()).await?? {
            Some(Piece::Stdout(data)) => tagged(1, &data),
            Some(Piece::Stderr(data)) => tagged(2, &data),
            None => return run.outcome().await,
        };
        send(outgoing, message).await?;
    }
}
