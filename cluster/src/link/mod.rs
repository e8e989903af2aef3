//! HTTP between hosts, over mutual TLS.

mod address;
mod tls;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::body::Body;
use axum::http::{Request, Response};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustix::net::sockopt;
use simmer_store::Store;
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

pub use self::address::listen;
use crate::message::{Answer, Ask};
use crate::roster::Peer;

const CONNECT_WITHIN: Duration = Duration::from_secs(2);
/// This many idle connections are kept for each host.
const MAX_IDLE: usize = 64;
const MAX_ANSWER: usize = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    NotSent(String),
    /// The host may have acted on it.
    #[error("{0}")]
    Lost(String),
}

pub struct Link {
    pub acceptor: TlsAcceptor,
    connector: TlsConnector,
    /// They are kept by address.
    idle: Arc<Mutex<HashMap<String, Vec<SendRequest<Body>>>>>,
    /// A connection that carries nothing through for this long is closed.
    patience: Duration,
}

impl Link {
    pub(crate) async fn open(store: &Store, patience: Duration) -> Result<Self> {
        let (acceptor, connector) = tls::open(store).await?;
        Ok(Self { acceptor, connector, idle: Arc::default(), patience })
    }

    /// Has the kernel notice a host that is gone, even while nothing is sent.
    pub fn keep_alive(&self, stream: &TcpStream) {
        let between = (self.patience / 3).max(Duration::from_secs(1));
        let _ = sockopt::set_socket_keepalive(stream, true);
        let _ = sockopt::set_tcp_keepidle(stream, between);
        let _ = sockopt::set_tcp_keepintvl(stream, between);
    }

    async fn connect(&self, address: &str) -> Result<SendRequest<Body>> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        self.keep_alive(&stream);
        sockopt::set_tcp_user_timeout(&stream, self.patience.as_millis() as u32)?;
        let stream = self.connector.connect(tls::NAME.try_into()?, stream).await?;
        let (sender, connection) = handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection.with_upgrades());
        Ok(sender)
    }

    pub async fn send(
        &self,
        to: &Peer,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, Failure> {
        let address = &to.report.address;
        loop {
            let idle = self.idle.lock().get_mut(address).and_then(Vec::pop);
            let is_new = idle.is_none();
            let mut sender = match idle {
                Some(sender) => sender,
                None => {
                    async { tokio::time::timeout(CONNECT_WITHIN, self.connect(address)).await? }
                        .await
                        .map_err(|error| Failure::NotSent(format!("{error:#}")))?
                }
            };
            let mut error = match sender.try_send_request(request).await {
                Ok(response) => {
                    self.keep_when_done(address.clone(), sender);
                    return Ok(response.map(Body::new));
                }
                Err(error) => error,
            };
            request = match error.take_message() {
                Some(request) if !is_new => request,
                Some(_) => return Err(Failure::NotSent(error.into_error().to_string())),
                None => {
                    self.idle.lock().remove(address);
                    return Err(Failure::Lost(error.into_error().to_string()));
                }
            };
        }
    }

    fn keep_when_done(&self, address: String, mut sender: SendRequest<Body>) {
        let idle = self.idle.clone();
        tokio::spawn(async move {
            if sender.ready().await.is_ok() {
                let mut idle = idle.lock();
                let kept = idle.entry(address).or_default();
                kept.extend((kept.len() < MAX_IDLE).then_some(sender));
            }
        });
    }

    pub async fn ask(&self, peer: &Peer, ask: &Ask) -> Result<Answer> {
        let request = Request::post("/").body(serde_json::to_vec(ask)?.into())?;
        let body =
            axum::body::to_bytes(self.send(peer, request).await?.into_body(), MAX_ANSWER).await?;
        Ok(serde_json::from_slice(&body)?)
    }
}
