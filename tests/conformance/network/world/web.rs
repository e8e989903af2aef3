//! One site on ports 80 and 443, and on 8443 with a certificate that nobody trusts.

use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;
use std::{fs, io};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{Path, Request, State, WebSocketUpgrade};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use futures_util::{StreamExt, stream};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};

use super::tcp::listen;
use super::{Mocks, tls};

/// A request as it reached the server.
#[derive(Debug)]
pub struct Seen {
    pub address: String,
    /// The path and the query.
    pub target: String,
    pub headers: HeaderMap,
}

impl Seen {
    /// Every value of a header, joined. Empty if there is none.
    pub fn header(&self, name: &str) -> String {
        let values = self.headers.get_all(name).iter().map(|value| value.to_str().unwrap());
        values.collect::<Vec<_>>().join(", ")
    }
}

type Shared = State<Arc<Mocks>>;

pub async fn start(mocks: &Arc<Mocks>) {
    let shared = mocks.clone();
    listen(mocks, 80, move |stream, at| serve(stream, at, shared.clone()));
    let (authority, trusted) = tls::authority("Mock authority");
    fs::write(mocks.files.join(tls::AUTHORITY), authority).unwrap();
    for (port, acceptor) in [(443, trusted), (8443, tls::authority("Impostor").1)] {
        let shared = mocks.clone();
        listen(mocks, port, move |stream, at| {
            let (handshake, mocks) = (acceptor.accept(stream), shared.clone());
            async move { serve(handshake.await?, at, mocks).await }
        });
    }
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    at: SocketAddr,
    mocks: Arc<Mocks>,
) -> io::Result<()> {
    let shared = mocks.clone();
    let record = move |request: Request| {
        let (target, headers) = (request.uri().to_string(), request.headers().clone());
        shared.requests.lock().unwrap().push(Seen {
            address: at.ip().to_string(),
            target,
            headers,
        });
        async { request }
    };
    let status = async |Path(code): Path<u16>| StatusCode::from_u16(code).unwrap();
    let site = Router::new()
        .route("/status/{code}", any(status))
        .route("/body", post(async |body: Bytes| body))
        .route("/reflect", get(reflect))
        .route("/halves", get(halves))
        .route("/compressed", get(async || ([("content-encoding", "gzip")], "opaque")))
        .route("/socket", get(socket))
        .route("/files/{*path}", get(file))
        .route("/git/{access}/info/refs", get(git))
        .route("/git/{access}/git-upload-pack", post(git))
        .fallback(move || async move { format!("{}\n", at.ip()) })
        .layer(axum::middleware::map_request(record))
        .with_state(mocks);
    let connection = http1::Builder::new()
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(site));
    connection.with_upgrades().await.map_err(io::Error::other)
}

fn authorization(headers: &HeaderMap) -> String {
    headers.get("authorization").map_or("", |value| value.to_str().unwrap()).into()
}

async fn reflect(headers: HeaderMap) -> impl IntoResponse {
    ([("x-reflected", authorization(&headers))], authorization(&headers))
}

/// Two events. The second holds `Authorization`, and stops within it until the test says so.
async fn halves(State(mocks): Shared, headers: HeaderMap) -> impl IntoResponse {
    let mut first = format!("data: first\n\ndata: {}", authorization(&headers));
    let second = first.split_off(first.len() - 5) + "\n\n";
    let chunks = stream::iter([first]).chain(stream::once(async move {
        mocks.gate.notified().await;
        second
    }));
    ([("content-type", "text/event-stream")], Body::from_stream(chunks.map(io::Result::Ok)))
}

/// Answers a message with itself and `Authorization`.
async fn socket(upgrade: WebSocketUpgrade, headers: HeaderMap) -> Response {
    upgrade.on_upgrade(async move |mut socket| {
        while let Some(Ok(message)) = socket.recv().await {
            let text = message.to_text().unwrap_or_default();
            let _ = socket.send(format!("{text} {}", authorization(&headers)).into()).await;
        }
    })
}

async fn file(State(mocks): Shared, Path(path): Path<String>) -> Response {
    let path = mocks.files.join(path);
    match fs::read(path.join("index.html")) {
        Ok(index) => ([("content-type", "text/html")], index).into_response(),
        Err(_) => fs::read(path).map_err(|_| StatusCode::NOT_FOUND).into_response(),
    }
}

/// Git's smart protocol, for the repository `repo`. Only `public` access needs no credentials,
/// and any other needs those in the file `credentials`.
async fn git(
    State(mocks): Shared,
    Path(access): Path<String>,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let wanted = fs::read_to_string(mocks.files.join("credentials")).ok();
    if access != "public" && Some(authorization(&headers)) != wanted {
        return (StatusCode::UNAUTHORIZED, [("www-authenticate", "Basic")]).into_response();
    }
    let mut pack = Command::new("git");
    pack.args(["upload-pack", "--stateless-rpc"]);
    let (kind, prefix) = if body.is_empty() {
        pack.arg("--advertise-refs");
        ("advertisement", "001e# service=git-upload-pack\n0000")
    } else {
        let input = mocks.files.join("wanted");
        fs::write(&input, body).unwrap();
        pack.stdin(fs::File::open(input).unwrap());
        ("result", "")
    };
    let output = pack.arg(mocks.files.join("repo")).output().unwrap().stdout;
    let kind = format!("application/x-git-upload-pack-{kind}");
    ([("content-type", kind)], [prefix.as_bytes(), &output].concat()).into_response()
}
