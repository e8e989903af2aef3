//! Piston's interactive runs, over a WebSocket.

use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade};
use axum::response::Response;
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use serde::Deserialize;
use serde_json::{Value, json};
use simmer_judge::{Build, Stdin};
use simmer_protocol::Exit;
use simmer_runtime::agent::{Event, Input, Signaller};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use super::job::{Job, Request};
use crate::call::{Call, MAX_JSON, parse_json};
use crate::error::ApiError;
use crate::exec::{Encoding, Piecewise, signal_name, signal_number};
use crate::runners::shared::start;

const INIT_WITHIN: Duration = Duration::from_secs(1);
const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);

type Outgoing = SplitSink<WebSocket, Message>;

/// Why the connection ends.
enum Ending {
    Closed(u16, &'static str),
    Failed(ApiError),
}

impl<E: Into<ApiError>> From<E> for Ending {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

const DONE: Ending = Ending::Closed(4999, "Job Completed");

#[derive(Deserialize)]
struct Control {
    #[serde(rename = "type")]
    kind: String,
    stream: Option<String>,
    data: Option<String>,
    signal: Option<String>,
}

pub async fn connect(mut call: Call) -> Result<Response, ApiError> {
    let upgrade = WebSocketUpgrade::from_request_parts(&mut call.head, &()).await;
    let upgrade = upgrade.map_err(|error| ApiError::bad_request(error.body_text()))?;
    Ok(upgrade.max_message_size(MAX_JSON).max_frame_size(MAX_JSON).on_upgrade(
        move |socket| async move {
            let (mut outgoing, mut incoming) = socket.split();
            let Err(ending) = call.until_revoked(serve(&call, &mut outgoing, &mut incoming)).await;
            let (code, reason) = match ending {
                Ending::Closed(code, reason) => (code, reason),
                Ending::Failed(error) => {
                    let _ = send(&mut outgoing, json!({"type": "error", "message": error.message}))
                        .await;
                    (4002, "Notified Error")
                }
            };
            let _ = timeout(
                CLIENT_TIMEOUT,
                outgoing.send(Message::Close(Some(CloseFrame { code, reason: reason.into() }))),
            )
            .await;
        },
    ))
}

async fn send(outgoing: &mut Outgoing, message: Value) -> Result<(), Ending> {
    let sent = timeout(CLIENT_TIMEOUT, outgoing.send(Message::text(message.to_string()))).await;
    sent.ok().and_then(Result::ok).ok_or(DONE)
}

async fn receive(incoming: &mut SplitStream<WebSocket>) -> Result<(Control, bytes::Bytes), Ending> {
    loop {
        match incoming.next().await {
            Some(Ok(Message::Ping(_) | Message::Pong(_))) => {}
            Some(Ok(message @ (Message::Text(_) | Message::Binary(_)))) => {
                let text = message.into_data();
                return Ok((parse_json(&text)?, text));
            }
            _ => return Err(DONE),
        }
    }
}

async fn serve(
    call: &Call,
    outgoing: &mut Outgoing,
    incoming: &mut SplitStream<WebSocket>,
) -> Result<std::convert::Infallible, Ending> {
    let first = timeout(INIT_WITHIN, receive(incoming)).await;
    let (control, text) = first.map_err(|_| Ending::Closed(4001, "Initialization Timeout"))??;
    if control.kind != "init" {
        return Err(Ending::Closed(4003, "Not yet initialized"));
    }
    let mut share = call.app.runner.intake.admit(&call.owner.team_id)?;
    share.cover(text.len())?;
    let job = parse_json::<Request>(&text)?.check(call).await?;
    send(outgoing, json!({"type": "runtime", "language": job.language, "version": job.version}))
        .await?;
    let ((input, queue), (started, signaller)) = (mpsc::channel(8), watch::channel(None));
    tokio::select! {
        ran = run(call, job, queue, started, outgoing) => ran.and(Err(DONE)),
        ended = take_input(incoming, input, signaller) => ended,
    }
}

async fn take_input(
    incoming: &mut SplitStream<WebSocket>,
    input: mpsc::Sender<Input>,
    signaller: watch::Receiver<Option<Signaller>>,
) -> Result<std::convert::Infallible, Ending> {
    loop {
        let (Control { kind, stream, data, signal }, _) = receive(incoming).await?;
        match &*kind {
            "init" => return Err(Ending::Closed(4000, "Already Initialized")),
            "data" if stream.as_deref() != Some("stdin") => {
                return Err(Ending::Closed(4004, "Can only write to stdin"));
            }
            "data" => drop(input.send(Input::Data(data.unwrap_or_default().into())).await),
            "signal" => {
                let number = signal
                    .as_deref()
                    .and_then(signal_number)
                    .ok_or(Ending::Closed(4005, "Invalid signal"))?;
                let running = signaller
                    .clone()
                    .wait_for(Option::is_some)
                    .await
                    .ok()
                    .and_then(|it| it.clone());
                if let Some(running) = running {
                    // It fails if the program has just ended.
                    let _ = running.signal(number).await;
                }
            }
            _ => {}
        }
    }
}

async fn print(outgoing: &mut Outgoing, stream: &str, data: String) -> Result<(), Ending> {
    if data.is_empty() {
        Ok(())
    } else {
        send(outgoing, json!({"type": "data", "stream": stream, "data": data})).await
    }
}

fn exited(stage: &str, exit: Exit) -> Value {
    json!({"type": "exit", "stage": stage, "code": exit.signal.is_none().then_some(exit.code), "signal": exit.signal.map(signal_name)})
}

async fn run(
    call: &Call,
    mut job: Job,
    input: mpsc::Receiver<Input>,
    started: watch::Sender<Option<Signaller>>,
    outgoing: &mut Outgoing,
) -> Result<(), Ending> {
    let first_stage = if job.shows_compile() { "compile" } else { "run" };
    send(outgoing, json!({"type": "stage", "stage": first_stage})).await?;
    let (program, compile) = match call.app.runner.builds.build(&job.caller, job.source).await? {
        Build::Ready(program, compile) => {
            (Some(program), compile.filter(|_| first_stage == "compile"))
        }
        Build::Failed(compile) => (None, Some(compile)),
    };
    if let Some(output) = compile.map(|it| it.output) {
        print(outgoing, "stdout", Encoding::Utf8.whole(&output.stdout)).await?;
        print(outgoing, "stderr", Encoding::Utf8.whole(&output.stderr)).await?;
        send(outgoing, exited(first_stage, output.exit)).await?;
    }
    let program = program.ok_or(DONE)?;
    if first_stage == "compile" {
        send(outgoing, json!({"type": "stage", "stage": "run"})).await?;
    }
    (job.invocation.stdin, job.invocation.manner.is_watched) = (Stdin::Live(input), true);
    let mut process = start(call, &job.caller, &program, job.invocation).await?;
    started.send_replace(Some(process.execution.signaller()));
    let [mut stdout, mut stderr] = [Encoding::Utf8; 2].map(Piecewise::new);
    loop {
        match process.next().await? {
            Event::Stdout(data) => print(outgoing, "stdout", stdout.push(&data)).await?,
            Event::Stderr(data) => print(outgoing, "stderr", stderr.push(&data)).await?,
            Event::Exit(exit) => {
                print(outgoing, "stdout", stdout.finish()).await?;
                print(outgoing, "stderr", stderr.finish()).await?;
                return send(outgoing, exited("run", exit)).await;
            }
        }
    }
}
