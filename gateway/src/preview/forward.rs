//! Passing one request to a port in a sandbox, and its response back.

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Version, header};
use axum::response::Response;
use hyper::upgrade;
use hyper_util::rt::TokioIo;
use simmer_pool::Session;
use tokio::net::UnixStream;
use tokio::sync::oneshot;

use super::credentials::COOKIE;
use crate::error::{ApiError, Code, Result};

fn unreachable(cause: impl std::fmt::Display) -> ApiError {
    ApiError::new(Code::PreviewFailed, cause.to_string())
}

/// Keeps one preview from setting cookies for the others, or in place of ours.
fn confine_cookies(headers: &mut HeaderMap) {
    let cookies: Vec<_> = headers.get_all(header::SET_COOKIE).iter().cloned().collect();
    headers.remove(header::SET_COOKIE);
    for cookie in cookies.iter().filter(|cookie| !cookie.as_bytes().starts_with(COOKIE.as_bytes()))
    {
        let is_domain = |part: &[u8]| {
            part.split(|byte| *byte == b'=')
                .next()
                .is_some_and(|name| name.trim_ascii().eq_ignore_ascii_case(b"domain"))
        };
        let parts = cookie.as_bytes().split(|byte| *byte == b';').enumerate();
        let kept: Vec<_> =
            parts.filter(|(at, part)| *at == 0 || !is_domain(part)).map(|(_, part)| part).collect();
        headers.extend(
            HeaderValue::from_bytes(&kept.join(&b';')).map(|cookie| (header::SET_COOKIE, cookie)),
        );
    }
}

/// The session, and so the sandbox's waking, lasts until the response or its upgrade ends.
pub async fn pass_on(
    session: Session,
    stream: UnixStream,
    mut request: Request,
    revoked: impl Future<Output = ()> + Send + 'static,
) -> Result<Response> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(unreachable)?;
    let (upgraded, upgrade) = oneshot::channel::<upgrade::OnUpgrade>();
    let from_client = upgrade::on(&mut request);
    tokio::spawn(async move {
        let carry = async {
            connection.with_upgrades().await.ok()?;
            let (client, server) = tokio::try_join!(from_client, upgrade.await.ok()?).ok()?;
            tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server))
                .await
                .ok()
        };
        tokio::select! {
            _ = carry => {}
            () = revoked => {}
            () = session.interrupted() => {}
        }
    });

    let mut response = sender.send_request(request).await.map_err(unreachable)?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let _ = upgraded.send(upgrade::on(&mut response));
    } else {
        // These are about the connection to the sandbox, not the client's.
        ["connection", "keep-alive"]
            .into_iter()
            .for_each(|name| drop(response.headers_mut().remove(name)));
    }
    *response.version_mut() = Version::HTTP_11;
    confine_cookies(response.headers_mut());
    Ok(response.map(Body::new))
}
