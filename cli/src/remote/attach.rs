//! A remote program joined to local streams, over a WebSocket.

use std::io::{self, IsTerminal, Read, Write};

use anyhow::{Context, Result, bail};
use futures_util::{SinkExt, StreamExt};
use rustix::stdio::stdin;
use rustix::termios::{self, OptionalActions, Termios};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::Role;

use crate::client;

const INTERRUPTED: u8 = 130;
const BROKEN_PIPE: u8 = 141;

pub fn window_size() -> Value {
    let size = termios::tcgetwinsize(stdin()).ok().filter(|size| size.ws_col > 0);
    size.map_or(
        json!({"cols": 80, "rows": 24}),
        |size| json!({"cols": size.ws_col, "rows": size.ws_row}),
    )
}

/// Keys go to the remote terminal as they are typed, until this is dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> Option<Self> {
        let before = termios::tcgetattr(stdin()).ok()?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw).ok().map(|()| Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(stdin(), OptionalActions::Drain, &self.0);
    }
}

/// Standard input, unless reading it would stop us as a background job.
pub fn own_input() -> Box<dyn Read + Send> {
    let is_in_background = io::stdin().is_terminal()
        && termios::tcgetpgrp(stdin()).is_ok_and(|group| group != rustix::process::getpgrp());
    if is_in_background { Box::new(io::empty()) } else { Box::new(io::stdin()) }
}

fn control(message: Value) -> Message {
    Message::text(message.to_string())
}

/// This reads on a thread, since a read of a terminal or a pipe cannot be cancelled.
fn read_ahead(mut input: impl Read + Send + 'static, queue: mpsc::Sender<Message>) {
    std::thread::spawn(move || {
        let mut frame = vec![0; 32 << 10];
        while let Ok(length @ 1..) = input.read(&mut frame[1..]) {
            queue.blocking_send(Message::binary(frame[..=length].to_vec())).ok()?;
        }
        queue.blocking_send(control(json!({"type": "stdin_close"}))).ok()
    });
}

/// Passes on Ctrl-C and changes of size. A second Ctrl-C gives up, which ends the program too.
async fn pass_signals(queue: mpsc::Sender<Message>, has_terminal: bool) -> Result<u8> {
    let (mut interrupts, mut resizes) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::window_change())?);
    let mut was_interrupted = false;
    loop {
        let message = tokio::select! {
            _ = interrupts.recv() => match std::mem::replace(&mut was_interrupted, true) {
                true => return Ok(INTERRUPTED),
                false => json!({"type": "signal", "name": "SIGINT"}),
            },
            _ = resizes.recv(), if has_terminal => {
                let mut size = window_size();
                size["type"] = "resize".into();
                size
            }
        };
        // It would wait behind input that the program is not reading.
        if queue.try_send(control(message)).is_err() && was_interrupted {
            return Ok(INTERRUPTED);
        }
    }
}

/// Returns the program's exit code.
pub async fn run(
    gateway: &client::Args,
    path: &str,
    request: Value,
    input: impl Read + Send + 'static,
    output: &mut impl Write,
) -> Result<u8> {
    let stream = gateway.upgrade(path, "websocket").await?;
    let (mut outgoing, mut incoming) =
        WebSocketStream::from_raw_socket(stream, Role::Client, None).await.split();
    let has_terminal = request["pty"].is_object();
    let _raw = has_terminal.then(RawMode::enter);
    outgoing.send(control(request)).await?;
    let (queue, mut queued) = mpsc::channel(4);
    read_ahead(input, queue.clone());
    let send = async {
        // After a failure, the reason is among what is still to be received.
        while let Some(message) = queued.recv().await
            && outgoing.send(message).await.is_ok()
        {}
        std::future::pending().await
    };
    let receive = async {
        loop {
            let written =
                match incoming.next().await.context("the gateway closed the connection")?? {
                    Message::Binary(data) if data.first() == Some(&1) => {
                        output.write_all(&data[1..]).and_then(|()| output.flush())
                    }
                    Message::Binary(data) => {
                        io::stderr().write_all(data.get(1..).unwrap_or_default())
                    }
                    Message::Text(text) => return exit_code(&serde_json::from_str(&text)?),
                    _ => Ok(()),
                };
            match written {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(BROKEN_PIPE),
                written => written?,
            }
        }
    };
    tokio::select! {
        code = receive => code,
        code = pass_signals(queue, has_terminal) => code,
        never = send => never,
    }
}

fn exit_code(end: &Value) -> Result<u8> {
    if let Some(error) = end["error"].as_str() {
        bail!("{error}");
    }
    if end["timed_out"] == true {
        eprintln!("simmer: timed out; raise --timeout");
    }
    Ok(end["exit_code"].as_u64().context("the gateway gave no exit code")? as u8)
}
