//! Passing one call to another host, and its response back.

use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, Version, header};
use axum::response::Response;
use futures_util::{StreamExt, stream};
use hyper::upgrade;
use hyper_util::rt::TokioIo;
use simmer_cluster::{Failure, Membership, Peer};

/// `is_owner` ends the call if the host loses its lease, since its sandbox is then frozen for good.
pub async fn forward(
    membership: &Arc<Membership>,
    to: &Peer,
    mut request: Request,
    is_owner: bool,
) -> Result<Response, Failure> {
    let from_client = upgrade::on(&mut request);
    *request.version_mut() = Version::HTTP_11;
    let headers = request.headers_mut();
    headers.remove(header::EXPECT);
    // It is about the client's connection, and the link's is kept.
    match headers.contains_key(header::UPGRADE) {
        true => headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade")),
        false => headers.remove(header::CONNECTION),
    };
    let (watcher, id) = (membership.clone(), to.id.clone());
    let mut lost = Box::pin(async move {
        if is_owner { watcher.loses(&id).await } else { std::future::pending().await }
    });
    let mut response = tokio::select! {
        biased;
        response = membership.link.send(to, request) => response?,
        () = &mut lost => return Err(Failure::Lost("its lease has run out".into())),
    };
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let from_peer = upgrade::on(&mut response);
        let carry = async move {
            let (client, peer) = tokio::try_join!(from_client, from_peer).ok()?;
            tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(peer))
                .await
                .ok()
        };
        tokio::spawn(futures_util::future::select(Box::pin(carry), lost));
        return Ok(response);
    }
    response.headers_mut().remove(header::CONNECTION);
    if response.body().size_hint().exact().is_some() {
        return Ok(response);
    }
    Ok(response.map(|body| {
        // This is an error, so that a stream that was cut cannot pass for a whole one.
        let chunks = stream::unfold(Some((body.into_data_stream(), lost)), async |state| {
            let (mut body, mut lost) = state?;
            tokio::select! {
                biased;
                chunk = body.next() => Some((chunk?, Some((body, lost)))),
                () = &mut lost => Some((Err(axum::Error::new("the host was lost")), None)),
            }
        });
        Body::from_stream(chunks)
    }))
}
