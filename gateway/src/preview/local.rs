//! Development servers that answer only to `localhost`.
//!
//! They are told from their refusal, and from then on are asked by that name. Every other server
//! gets the real one, which it may put in links or trust less than `localhost`.

use std::collections::HashSet;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::Response;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;

/// These are the refusals of Vite, webpack, Django, Rails, Sinatra and Starlette.
const REFUSALS: [&str; 7] = [
    "Blocked request. This host",
    "Invalid Host header",
    "Invalid Host/Origin header",
    "DisallowedHost",
    "Blocked host",
    "Host not permitted",
    "Invalid host header",
];
const MAX_REMEMBERED: usize = 10_000;
/// How much of a refusal is searched.
const START: usize = 32 << 10;

/// The previews' host names that have been refused.
#[derive(Default)]
pub struct LocalServers(Mutex<HashSet<String>>);

impl LocalServers {
    pub fn has(&self, host: &str) -> bool {
        self.0.lock().contains(host)
    }

    pub fn add(&self, host: &str) {
        let mut all = self.0.lock();
        // One that is forgotten is found again by its next page.
        if all.len() == MAX_REMEMBERED {
            all.clear();
        }
        all.insert(host.into());
    }
}

/// Gives a request for the front page, which has nothing of a visitor's but the name that they used.
pub fn probe(headers: &HeaderMap) -> Request {
    let mut request = Request::default();
    for name in ["host", "x-forwarded-host", "x-forwarded-proto"] {
        if let Some(value) = headers.get(name) {
            request.headers_mut().insert(name, value.clone());
        }
    }
    request
}

/// Gives the response back as it was, and whether it refuses the host's name.
pub async fn is_refusal(response: Response) -> (Response, bool) {
    if ![StatusCode::BAD_REQUEST, StatusCode::FORBIDDEN].contains(&response.status()) {
        return (response, false);
    }
    let (head, body) = response.into_parts();
    let (mut rest, mut start, mut text) = (body.into_data_stream().fuse(), Vec::new(), Vec::new());
    while text.len() < START
        && start.len() < 64
        && let Some(chunk) = rest.next().await
    {
        text.extend(chunk.iter().flatten().take(START));
        start.push(chunk);
    }
    let text = String::from_utf8_lossy(&text);
    let is_refusal = REFUSALS.iter().any(|words| text.contains(words));
    (Response::from_parts(head, Body::from_stream(stream::iter(start).chain(rest))), is_refusal)
}

/// Translates between a preview's origin and the server's own.
pub struct Disguise {
    real: String,
    local: String,
}

impl Disguise {
    pub fn new(origin: String, port: u16) -> Self {
        Self { real: origin, local: format!("http://localhost:{port}") }
    }

    /// Another site's page keeps its origin, so the server still refuses it.
    pub fn put_on(&self, request: &mut Request) {
        let headers = request.headers_mut();
        headers.remove("x-forwarded-host");
        headers.remove(header::HOST);
        headers.extend(
            HeaderValue::try_from(&self.local["http://".len()..]).map(|it| (header::HOST, it)),
        );
        headers.insert("x-forwarded-proto", HeaderValue::from_static("http"));
        for name in [header::ORIGIN, header::REFERER] {
            if let Some(url) = headers.get_mut(name) {
                swap(url, &self.real, &self.local);
            }
        }
    }

    pub fn take_off(&self, response: &mut Response) {
        let location = response.headers_mut().get_mut(header::LOCATION);
        if let Some(url) = location {
            swap(url, &self.local, &self.real);
        }
    }
}

fn swap(url: &mut HeaderValue, from: &str, to: &str) {
    let path = url.to_str().ok().and_then(|url| url.strip_prefix(from));
    let path = path.filter(|path| path.is_empty() || path.starts_with('/'));
    if let Some(Ok(swapped)) = path.map(|path| format!("{to}{path}").try_into()) {
        *url = swapped;
    }
}
