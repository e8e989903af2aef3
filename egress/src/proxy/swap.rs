//! Putting secrets into a request's headers, and hiding them in its response.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::Response;
use hyper::body::{Frame, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};

use super::http::Body;
use super::mask::Mask;
use crate::Refusal;
use crate::secrets::Secret;

/// A header's text, with a Basic one's decoded.
fn readable(value: &HeaderValue) -> (String, bool) {
    let text = String::from_utf8_lossy(value.as_bytes());
    let basic = text.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"));
    match basic.and_then(|(_, pair)| STANDARD.decode(pair.trim()).ok()) {
        Some(pair) => (String::from_utf8_lossy(&pair).into(), true),
        None => (text.into(), false),
    }
}

/// Returns the ids of the secrets that it put in.
pub fn put_in(
    headers: &mut HeaderMap,
    host: &str,
    secrets: &[(String, Arc<Secret>)],
) -> Vec<String> {
    let (mut used, mut lines) = (Vec::new(), Vec::new());
    for (stand_in, secret) in secrets {
        let carriers = headers.iter().map(|(name, value)| (name.clone(), readable(value)));
        let carriers: Vec<_> = carriers
            .filter(|(name, (text, _))| name != header::HOST && text.contains(stand_in))
            .collect();
        let Some(auth) = secret.record.auth_for(host).filter(|_| !carriers.is_empty()) else {
            continue;
        };
        let basic = carriers
            .iter()
            .find_map(|(_, (text, is_basic))| text.split_once(':').filter(|_| *is_basic));
        let user = basic.map(|(user, _)| user).filter(|user| !user.contains(stand_in));
        lines.extend(auth.lines(&secret.value, user.unwrap_or_default()));
        carriers.iter().for_each(|(name, _)| drop(headers.remove(name)));
        used.push(secret.record.id.clone());
    }
    for (name, text) in lines {
        if let (Ok(name), Ok(mut value)) = (HeaderName::try_from(name), HeaderValue::try_from(text))
        {
            value.set_sensitive(true);
            headers.insert(name, value);
        }
    }
    // A value cannot be seen in what is compressed.
    headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
    headers.remove(header::TE);
    used
}

fn hide_in_headers(headers: &mut HeaderMap, mask: &mut Mask) {
    let telling = |name: &&HeaderName| mask.whole(name.as_ref()) != name.as_str().as_bytes();
    let names: Vec<_> = headers.keys().filter(telling).cloned().collect();
    names.iter().for_each(|name| drop(headers.remove(name)));
    for (name, value) in headers.iter_mut() {
        if name != header::CONTENT_LENGTH
            && let Ok(masked) = HeaderValue::from_bytes(&mask.whole(value.as_bytes()))
        {
            *value = masked;
        }
    }
}

pub fn hide(response: Response<Incoming>, mut mask: Mask) -> Result<Response<Body>, Refusal> {
    if mask.is_empty() {
        return Ok(response.map(BodyExt::boxed_unsync));
    }
    let (mut head, body) = response.into_parts();
    let encodings = [header::CONTENT_ENCODING, header::TRANSFER_ENCODING];
    let is_plain = |value: &HeaderValue| {
        ["identity", "chunked", ""]
            .iter()
            .any(|plain| value.as_bytes().eq_ignore_ascii_case(plain.as_bytes()))
    };
    if !encodings.iter().flat_map(|name| head.headers.get_all(name)).all(is_plain) {
        let cause = "the server compressed its response, in which a secret could not be hidden";
        return Err(Refusal::Failed("compressed_response", cause.into()));
    }
    head.extensions.remove::<ReasonPhrase>();
    hide_in_headers(&mut head.headers, &mut mask);
    let frames = stream::try_unfold(Some((body, mask)), async |state| {
        let Some((mut body, mut mask)) = state else { return Ok(None) };
        let piece = |bytes: Vec<u8>| Frame::data(Bytes::from(bytes));
        // Trailers are dropped.
        Ok(Some(match body.frame().await.transpose()?.map(Frame::into_data) {
            Some(Ok(data)) => (piece(mask.push(&data)), Some((body, mask))),
            _ => (piece(mask.finish()), None),
        }))
    });
    Ok(Response::from_parts(head, StreamBody::new(frames).boxed_unsync()))
}
