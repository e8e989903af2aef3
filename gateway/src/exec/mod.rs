//! Running code: buffered, as server-sent events, and over a WebSocket.

mod frames;
pub mod input;
mod outcome;
mod output;
mod request;
mod run;
mod socket;
pub mod terminal;

use std::convert::Infallible;

use axum::Json;
use axum::response::IntoResponse;
use axum::response::sse::{self, KeepAlive, Sse};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use utoipa::ToSchema;

use self::outcome::Outcome;
pub use self::outcome::{
    ActivationReply, CompileReply, Measures, finished, signal_name, signal_number,
};
pub use self::output::{Capture, Encoding, Piecewise};
pub use self::request::{ExecRequest, How};
use self::run::Piece;
pub use self::run::Run;
pub use self::socket::connect;
use crate::call::Call;
use crate::error::Result;

#[derive(Serialize, ToSchema)]
pub struct ExecResult {
    stdout: String,
    stderr: String,
    truncated: bool,
    #[serde(flatten)]
    outcome: Outcome,
}

pub async fn to_the_end(call: &Call, request: ExecRequest, how: How) -> Result<ExecResult> {
    let encoding = request.output_encoding.unwrap_or_default();
    let mut run = request.start(call, how).await?;
    let (capture, exit) = run.capture().await?;
    let (stdout, stderr, is_cut) = capture.finish(encoding);
    let truncated = is_cut || exit.limit == Some(simmer_protocol::Limit::Output);
    Ok(ExecResult { stdout, stderr, truncated, outcome: run.outcome().await? })
}

pub async fn buffered(mut call: Call) -> Result<Json<ExecResult>> {
    let request = call.json().await?;
    to_the_end(&call, request, How::default()).await.map(Json)
}

/// Sends each text as the data of an event.
pub fn events(texts: impl Stream<Item = String> + Send + 'static) -> impl IntoResponse {
    Sse::new(texts.map(|text| Ok::<_, Infallible>(sse::Event::default().data(text))))
        .keep_alive(KeepAlive::new())
}

pub async fn streamed(mut call: Call) -> Result<impl IntoResponse> {
    let request: ExecRequest = call.json().await?;
    let encoding = request.output_encoding.unwrap_or_default();
    let run = request.start(&call, How { is_watched: true, ..How::default() }).await?;
    let text = |stream: &str, text: String| {
        (!text.is_empty()).then(|| serde_json::json!({stream: text}).to_string())
    };
    let begin = Some((run, Piecewise::new(encoding), Piecewise::new(encoding)));
    let batches = stream::unfold(begin, move |state| async move {
        let (mut run, mut stdout, mut stderr) = state?;
        let event = match run.next().await {
            Ok(Some(Piece::Stdout(data))) => text("stdout", stdout.push(&data)),
            Ok(Some(Piece::Stderr(data))) => text("stderr", stderr.push(&data)),
            ended => {
                let end = finished(async { ended.and(Ok(run))?.outcome().await }.await);
                return Some((
                    vec![
                        text("stdout", stdout.finish()),
                        text("stderr", stderr.finish()),
                        Some(end),
                    ],
                    None,
                ));
            }
        };
        Some((vec![event], Some((run, stdout, stderr))))
    });
    Ok(events(batches.flat_map(|batch| stream::iter(batch.into_iter().flatten()))))
}
