//! The Connect protocol, in JSON. A stream's frames are a flag byte, a big-endian length and a
//! message, and its last one says how it ended.

use std::convert::Infallible;
use std::pin::Pin;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::{Buf, Bytes, BytesMut};
use futures_util::{Stream, StreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::call::{Call, MAX_JSON, parse_json};
use crate::error::{ApiError, Result, require};

const MEDIA_TYPE: &str = "application/connect+json";
const LAST: u8 = 2;
const KEEPALIVE: Duration = Duration::from_secs(30);

fn frame(flags: u8, message: &Value) -> Bytes {
    let json = message.to_string();
    [&[flags][..], &(json.len() as u32).to_be_bytes(), json.as_bytes()].concat().into()
}

fn describe(error: &ApiError) -> (StatusCode, Value) {
    let (status, code) = match (error.status.as_u16(), error.code) {
        (_, "already_exists") => (409, "already_exists"),
        (429 | 507, _) | (_, "sandbox_exhausted") => (429, "resource_exhausted"),
        (400 | 413, _) => (400, "invalid_argument"),
        (401, _) => (401, "unauthenticated"),
        (404, _) => (404, "not_found"),
        (408, _) => (504, "deadline_exceeded"),
        (409 | 502 | 503, _) => (502, "unavailable"),
        (405 | 501, _) => (501, "unimplemented"),
        _ => (500, "internal"),
    };
    let status = StatusCode::from_u16(status).unwrap_or(error.status);
    (status, json!({"code": code, "message": error.message}))
}

fn last_frame(error: &ApiError) -> Bytes {
    frame(LAST, &json!({"error": describe(error).1}))
}

pub fn unary_error(error: &ApiError) -> Response {
    let (status, body) = describe(error);
    (status, Json(body)).into_response()
}

pub fn stream_error(error: &ApiError) -> Response {
    ([(header::CONTENT_TYPE, MEDIA_TYPE)], last_frame(error)).into_response()
}

/// Sends the messages up to the first error, and `keepalive` in their pauses.
pub fn respond(
    messages: impl Stream<Item = Result<Value>> + Send + 'static,
    keepalive: Value,
) -> Response {
    let keepalive = frame(0, &keepalive);
    let frames = stream::unfold(Some(Box::pin(messages)), move |messages| {
        let keepalive = keepalive.clone();
        async move {
            let mut messages = messages?;
            Some(match tokio::time::timeout(KEEPALIVE, messages.next()).await {
                Err(_) => (keepalive, Some(messages)),
                Ok(Some(Ok(message))) => (frame(0, &message), Some(messages)),
                Ok(Some(Err(error))) => (last_frame(&error), None),
                Ok(None) => (frame(LAST, &json!({})), None),
            })
        }
    });
    let body = Body::from_stream(frames.map(Ok::<_, Infallible>));
    ([(header::CONTENT_TYPE, MEDIA_TYPE)], body).into_response()
}

fn require_json(call: &Call) -> Result<()> {
    let media = call.head.headers.get(header::CONTENT_TYPE).and_then(|media| media.to_str().ok());
    super::super::refuse(media.is_some_and(|media| media.contains("proto")), "binary Connect")
}

pub async fn unary<T: DeserializeOwned>(call: &mut Call) -> Result<T> {
    require_json(call)?;
    call.json().await
}

/// The messages of a streamed request.
pub struct Requests {
    body: Pin<Box<dyn Stream<Item = Result<Bytes>> + Send>>,
    buffer: BytesMut,
}

impl Requests {
    pub fn new(body: impl Stream<Item = Result<Bytes>> + Send + 'static) -> Self {
        Self { body: Box::pin(body), buffer: BytesMut::new() }
    }

    /// A client may take its time between messages: it sets its own deadline.
    pub fn unhurried(call: &mut Call) -> Result<Self> {
        require_json(call)?;
        let body = std::mem::take(call.body.get_mut()).into_data_stream();
        Ok(Self::new(body.map(|it| it.map_err(|_| ApiError::bad_request("the body was cut off")))))
    }

    /// The one message of a call that streams only its response.
    pub async fn only<T: DeserializeOwned>(call: &mut Call) -> Result<T> {
        require_json(call)?;
        let mut requests = Self::new(call.upload()?);
        let message = requests.next().await?;
        // Reading to the end is what lets the server notice a client that hangs up.
        let is_alone = requests.next::<serde::de::IgnoredAny>().await?.is_none();
        message.filter(|_| is_alone).ok_or_else(|| ApiError::bad_request("send one message"))
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        loop {
            if let Some([flags, length @ ..]) = self.buffer.first_chunk::<5>().copied() {
                require(flags == 0, "a message is compressed, or not framed")?;
                let length = u32::from_be_bytes(length) as usize;
                if length > MAX_JSON {
                    return Err(ApiError::too_large("a message", "8 MiB"));
                } else if self.buffer.len() >= 5 + length {
                    self.buffer.advance(5);
                    return parse_json(&self.buffer.split_to(length)).map(Some);
                }
            }
            match self.body.next().await {
                Some(chunk) => self.buffer.extend_from_slice(&chunk?),
                None => {
                    return require(self.buffer.is_empty(), "a message was cut off").map(|()| None);
                }
            }
        }
    }
}
