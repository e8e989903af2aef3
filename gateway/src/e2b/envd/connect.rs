//! The Connect protocol, in JSON. A stream's frames are a flag byte, a big-endian length and a
//! message, and its last one says how it ended.

use std::convert::Infallible;
use std::pin::Pin;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::{Bytes, BytesMut};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::codec::{Decoder, LengthDelimitedCodec};

use crate::call::{Call, MAX_JSON, parse_json};
use crate::error::{ApiError, Code, Result, require};

const MEDIA_TYPE: &str = "application/connect+json";
const LAST: u8 = 2;
const KEEPALIVE: Duration = Duration::from_secs(30);

#[derive(Serialize)]
struct Failure<'a> {
    code: &'static str,
    message: &'a str,
}

#[derive(Serialize)]
struct End<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Failure<'a>>,
}

fn frame(flags: u8, message: &impl Serialize) -> Bytes {
    let json = serde_json::to_string(message).expect("a reply is JSON");
    [&[flags][..], &(json.len() as u32).to_be_bytes(), json.as_bytes()].concat().into()
}

fn describe(error: &ApiError) -> (StatusCode, Failure<'_>) {
    let (status, code) = match (error.status.as_u16(), error.code) {
        (_, Code::AlreadyExists) => (409, "already_exists"),
        (429 | 507, _) | (_, Code::SandboxExhausted) => (429, "resource_exhausted"),
        (400 | 413, _) => (400, "invalid_argument"),
        (401, _) => (401, "unauthenticated"),
        (404, _) => (404, "not_found"),
        (408, _) => (504, "deadline_exceeded"),
        (409 | 502 | 503, _) => (502, "unavailable"),
        (405 | 501, _) => (501, "unimplemented"),
        _ => (500, "internal"),
    };
    let status = StatusCode::from_u16(status).unwrap_or(error.status);
    (status, Failure { code, message: &error.message })
}

fn last_frame(error: &ApiError) -> Bytes {
    frame(LAST, &End { error: Some(describe(error).1) })
}

pub fn unary_error(error: &ApiError) -> Response {
    let (status, body) = describe(error);
    (status, Json(body)).into_response()
}

pub fn stream_error(error: &ApiError) -> Response {
    ([(header::CONTENT_TYPE, MEDIA_TYPE)], last_frame(error)).into_response()
}

/// Sends the messages up to the first error, and `keepalive` in their pauses.
pub fn respond<T: Serialize>(
    messages: impl Stream<Item = Result<T>> + Send + 'static,
    keepalive: T,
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
                Ok(None) => (frame(LAST, &End { error: None }), None),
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
    frames: LengthDelimitedCodec,
}

impl Requests {
    pub fn new(body: impl Stream<Item = Result<Bytes>> + Send + 'static) -> Self {
        let mut frames = LengthDelimitedCodec::builder();
        // A frame keeps its five bytes of head, since the first of them has the flags.
        frames.length_field_offset(1).num_skip(0).length_adjustment(5).max_frame_length(MAX_JSON);
        Self { body: Box::pin(body), buffer: BytesMut::new(), frames: frames.new_codec() }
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
            require(
                self.buffer.first().is_none_or(|flags| *flags == 0),
                "a message is compressed, or not framed",
            )?;
            let too_large = |_| ApiError::too_large("a message", "8 MiB");
            if let Some(frame) = self.frames.decode(&mut self.buffer).map_err(too_large)? {
                return parse_json(&frame[5..]).map(Some);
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
