//! Replies that are ready before their request's body has been read.
//!
//! Hyper would close such a connection without saying so, and the client's next call would fail.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderValue, Request, StatusCode, header};
use axum::response::Response;
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::sync::oneshot;
use tower::ServiceExt;

/// A rest that is this small, and comes this soon, costs less than a new connection.
const MAX_REST: usize = 64 << 10;
const REST_WITHIN: Duration = Duration::from_millis(100);

/// Reads what the route has left of the body, or else tells the client that the connection ends.
pub async fn answer(router: Router, request: Request<Incoming>) -> Result<Response, Infallible> {
    if request.body().is_end_stream() {
        return router.oneshot(request).await;
    }
    // Reading would invite a body that has just been refused.
    let awaits_leave = request.headers().contains_key(header::EXPECT);
    let (back, mut left) = oneshot::channel();
    let mut response = router.oneshot(request.map(|body| ReturnedBody(Some((body, back))))).await?;
    if let Ok(rest) = left.try_recv()
        && response.status() != StatusCode::SWITCHING_PROTOCOLS
        && (awaits_leave || !drain(rest).await)
    {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    Ok(response)
}

async fn drain(rest: Incoming) -> bool {
    rest.size_hint().lower() <= MAX_REST as u64
        && tokio::time::timeout(REST_WITHIN, Limited::new(rest, MAX_REST).collect())
            .await
            .is_ok_and(|read| read.is_ok())
}

/// A body that goes back to its lender if it is dropped before its end.
struct ReturnedBody(Option<(Incoming, oneshot::Sender<Incoming>)>);

impl Body for ReturnedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        task: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some((body, _)) = &mut self.0 else { return Poll::Ready(None) };
        let polled = Pin::new(body).poll_frame(task);
        if matches!(polled, Poll::Ready(None)) {
            self.0 = None;
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|(body, _)| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or(SizeHint::with_exact(0), |(body, _)| body.size_hint())
    }
}

impl Drop for ReturnedBody {
    fn drop(&mut self) {
        if let Some((body, back)) = self.0.take_if(|(body, _)| !body.is_end_stream()) {
            let _ = back.send(body);
        }
    }
}
