//! Passing HTTP on a request at a time, where each must be judged or may need a secret.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper::service::service_fn;
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::pki_types::ServerName;
use simmer_store::{NetworkEntry, SecretUse};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Mutex;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use super::mask::Mask;
use super::sniff::host_in;
use super::{Connection, OPEN_WITHIN, Stream, swap};
use crate::Refusal;

pub type Body = UnsyncBoxBody<Bytes, hyper::Error>;

const IDLE: Duration = Duration::from_secs(300);
/// A WebSocket message can end as a value starts, and must not wait for the next one.
const HOLD_AT_MOST: Duration = Duration::from_millis(200);

struct Server {
    host: Option<String>,
    sender: SendRequest<Incoming>,
    _driver: AbortOnDropHandle<hyper::Result<()>>,
}

struct Exchanges<'a> {
    connection: &'a Connection,
    /// The name for which we have ended TLS.
    tls_name: Option<String>,
    server: Option<Server>,
    /// This hides every secret that this server may have been given, even one since changed or
    /// unbound.
    mask: Mask,
    upgrade: Option<(OnUpgrade, OnUpgrade)>,
    refusal: Option<Refusal>,
}

pub async fn serve(
    connection: &Arc<Connection>,
    guest: impl Stream,
    tls_name: Option<String>,
) -> Result<(), Refusal> {
    let (server, mask, upgrade, refusal) = Default::default();
    let exchanges = Mutex::new(Exchanges { connection, tls_name, server, mask, upgrade, refusal });
    let service = service_fn(|request| async {
        let mut exchanges = exchanges.lock().await;
        exchanges.answer(request).await.map_err(|refusal| {
            exchanges.refusal = Some(refusal);
            "refused"
        })
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(IDLE).half_close(true);
    builder.preserve_header_case(true).auto_date_header(false);
    let served = builder.serve_connection(TokioIo::new(guest), service).with_upgrades().await;
    let Exchanges { upgrade, refusal, mask, server: _server, .. } = exchanges.into_inner();
    if let Some((guest, server)) = upgrade
        && let Ok((guest, server)) = tokio::try_join!(guest, server)
    {
        let _ = tunnel(TokioIo::new(guest), TokioIo::new(server), mask).await;
    }
    let malformed = served.is_err_and(|error| error.is_parse()).then(Refusal::malformed);
    refusal.or(malformed).map_or(Ok(()), Err)
}

fn own_answer(status: StatusCode, text: String) -> Response<Body> {
    let body = Full::from(format!("simmer: {text}\n")).map_err(|never| match never {});
    let mut response = Response::new(body.boxed_unsync());
    *response.status_mut() = status;
    response
}

impl Exchanges<'_> {
    async fn answer(&mut self, mut request: Request<Incoming>) -> Result<Response<Body>, Refusal> {
        let (began, hosts) = (Instant::now(), request.headers().get_all(header::HOST));
        let host = hosts.iter().next().and_then(|host| host_in(host.as_bytes()));
        let in_uri =
            request.uri().authority().map(|authority| host_in(authority.as_str().as_bytes()));
        if request.method() == Method::CONNECT
            || hosts.iter().count() > 1
            || in_uri.is_some_and(|name| name != host)
        {
            return Err(Refusal::malformed());
        }
        let Some(name) = self.tls_name.clone() else {
            return self.forward(host, request).await.map(|r| r.map(BodyExt::boxed_unsync));
        };
        if host.as_ref() != Some(&name) {
            return Ok(own_answer(
                StatusCode::MISDIRECTED_REQUEST,
                format!("this connection is to {name}"),
            ));
        }
        let secrets = self.connection.gate.secrets_for(&name);
        secrets.iter().for_each(|(_, secret)| self.mask.hide(&secret.value));
        let mut used = swap::put_in(request.headers_mut(), &name, &secrets);
        let (rules, vault) = (self.connection.gate.rules(), &self.connection.gate.egress.vault);
        for secret in
            rules.headers.iter().flat_map(|it| it.apply(vault, &name, request.headers_mut()))
        {
            self.mask.hide(&secret.value);
            used.push(secret.record.id.clone());
        }
        let path = request.uri().path();
        let (method, path) = (
            request.method().as_str().chars().take(16).collect::<String>(),
            path[..path.floor_char_boundary(1024)].to_owned(),
        );

        let response = self.forward(host, request).await;
        let upstream_status = response.as_ref().ok().map(|response| response.status().as_u16());
        let response = response.and_then(|response| swap::hide(response, self.mask.clone()));
        let mut entry = self.connection.entry.lock().clone();
        let response = response.unwrap_or_else(|refusal| {
            refusal.describe(&mut entry);
            own_answer(StatusCode::BAD_GATEWAY, format!("cannot use {name}: {refusal}"))
        });
        let (status, latency_ms) = (response.status().as_u16(), began.elapsed().as_millis() as u64);
        for secret_id in used {
            let (method, path) = (method.clone(), path.clone());
            let request =
                Some(SecretUse { secret_id, method, path, status, upstream_status, latency_ms });
            self.connection.gate.log(NetworkEntry { request, ..entry.clone() });
        }
        Ok(response)
    }

    async fn forward(
        &mut self,
        host: Option<String>,
        mut request: Request<Incoming>,
    ) -> Result<Response<Incoming>, Refusal> {
        let mut server = self.server.take().filter(|server| server.host == host);
        if let Some(open) = &mut server
            && open.sender.ready().await.is_err()
        {
            server = None;
        }
        let server = match server {
            Some(server) => server,
            None => self.reach(host).await?,
        };
        let from_guest = upgrade::on(&mut request);
        let mut response =
            self.server.insert(server).sender.send_request(request).await.map_err(failed)?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            self.upgrade = Some((from_guest, upgrade::on(&mut response)));
        }
        Ok(response)
    }

    async fn reach(&self, host: Option<String>) -> Result<Server, Refusal> {
        let (_, stream) = self.connection.connect(host.as_deref()).await?;
        let stream: Box<dyn Stream> = match &self.tls_name {
            None => Box::new(stream),
            Some(name) => {
                let verify = async {
                    let name = ServerName::try_from(name.clone()).map_err(io::Error::other)?;
                    let connector = TlsConnector::from(self.connection.gate.egress.dialer.tls());
                    timeout(OPEN_WITHIN, connector.connect(name, stream)).await?
                };
                Box::new(
                    verify.await.map_err(|error| {
                        Refusal::Failed("upstream_tls_failed", error.to_string())
                    })?,
                )
            }
        };
        let mut builder = Builder::new();
        // A response's header names are masked in lower case, so their own spelling is not kept.
        builder.preserve_header_case(self.tls_name.is_none()).title_case_headers(true);
        let (sender, driver) = builder.handshake(TokioIo::new(stream)).await.map_err(failed)?;
        Ok(Server {
            host,
            sender,
            _driver: AbortOnDropHandle::new(tokio::spawn(driver.with_upgrades())),
        })
    }
}

fn failed(error: hyper::Error) -> Refusal {
    Refusal::Failed("upstream_failed", error.to_string())
}

async fn tunnel(guest: impl Stream, server: impl Stream, mut mask: Mask) -> io::Result<()> {
    let ((mut from_guest, mut to_guest), (mut from_server, mut to_server)) =
        (tokio::io::split(guest), tokio::io::split(server));
    let up = async {
        tokio::io::copy(&mut from_guest, &mut to_server).await?;
        to_server.shutdown().await
    };
    let down = async {
        let mut buffer = vec![0; 16 << 10];
        loop {
            let patience = if mask.is_holding() { HOLD_AT_MOST } else { Duration::MAX };
            let length = timeout(patience, from_server.read(&mut buffer)).await.ok().transpose()?;
            let shown =
                length.filter(|length| *length > 0).map(|length| mask.push(&buffer[..length]));
            to_guest.write_all(&shown.unwrap_or_else(|| mask.finish())).await?;
            to_guest.flush().await?;
            if length == Some(0) {
                return to_guest.shutdown().await;
            }
        }
    };
    tokio::try_join!(up, down).map(drop)
}
