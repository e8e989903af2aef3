//! The WebSocket beneath an exec or a terminal.

use std::pin::pin;
use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use bytes::Bytes;
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use serde::de::DeserializeOwned;

use crate::call::{Call, MAX_JSON, parse_json};
use crate::error::{ApiError, Result};

pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);

pub type Outgoing = SplitSink<WebSocket, Message>;
pub type Incoming = SplitStream<WebSocket>;

pub async fn upgrade(call: &mut Call) -> Result<WebSocketUpgrade> {
    let upgrade = WebSocketUpgrade::from_request_parts(&mut call.head, &()).await;
    let upgrade = upgrade.map_err(|error| ApiError::bad_request(error.body_text()))?;
    Ok(upgrade
        .protocols(["superserve.exec.v1"])
        .max_message_size(MAX_JSON)
        .max_frame_size(MAX_JSON))
}

fn gone() -> ApiError {
    ApiError::bad_request("the connection closed")
}

pub fn tagged(stream: u8, data: &[u8]) -> Message {
    Message::binary([&[stream], data].concat())
}

/// Gives the next text or binary message.
pub async fn receive(incoming: &mut Incoming) -> Result<Message> {
    loop {
        let next = incoming.next().await.ok_or_else(gone)?;
        match next.map_err(|error| ApiError::bad_request(error.to_string()))? {
            Message::Ping(_) | Message::Pong(_) => {}
            Message::Close(_) => return Err(gone()),
            message => return Ok(message),
        }
    }
}

pub enum Frame<Control> {
    Input(Bytes),
    Control(Control),
}

pub async fn receive_frame<C: DeserializeOwned>(incoming: &mut Incoming) -> Result<Frame<C>> {
    match receive(incoming).await? {
        Message::Binary(data) if data.first() == Some(&0) => Ok(Frame::Input(data.slice(1..))),
        Message::Text(text) => parse_json(text.as_bytes()).map(Frame::Control),
        _ => Err(ApiError::bad_request("a binary message must start with a zero byte")),
    }
}

pub async fn send(outgoing: &mut Outgoing, message: Message) -> Result<()> {
    outgoing.send(message).await.map_err(|_| gone())
}

/// A client that has vanished would otherwise keep the sandbox awake for good.
pub async fn ping_until<T>(outgoing: &mut Outgoing, event: impl Future<Output = T>) -> Result<T> {
    let mut event = pin!(event);
    loop {
        match tokio::time::timeout(CLIENT_TIMEOUT, &mut event).await {
            Ok(value) => return Ok(value),
            Err(_) => send(outgoing, Message::Ping(Bytes::new())).await?,
        }
    }
}

pub async fn say_last(mut outgoing: Outgoing, text: String) {
    let farewell = async {
        outgoing.send(Message::text(text)).await?;
        outgoing.close().await
    };
    let _ = tokio::time::timeout(CLIENT_TIMEOUT, farewell).await;
}
