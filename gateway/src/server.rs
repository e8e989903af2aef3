//! Accepting connections, TLS, and draining at shutdown.

use std::io;
use std::path::PathBuf;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Context as _, Result};
use axum::Router;
use axum::extract::Request;
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::Deserialize;
use simmer_cluster::Link;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::ServiceBuilder;
use tower_http::catch_panic::CatchPanicLayer;
use tower_http::request_id::{MakeRequestUuid, PropagateRequestIdLayer, SetRequestIdLayer};

use crate::connection_limit::{Client, ConnectionLimit, Slot};
use crate::dispatch::Address;
use crate::error::ApiError;
use crate::job_work::JobWork;
use crate::{App, api, cluster, router, unread};

const HEADERS_WITHIN: Duration = Duration::from_secs(10);
const MAX_HEADERS: usize = 64 << 10;
/// A client that takes none of its reply for this long is cut off, and frees its sandbox.
const READ_WITHIN_MS: u32 = 120_000;
const DRAIN: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    certificate: PathBuf,
    key: PathBuf,
}

impl Tls {
    pub fn acceptor(&self) -> Result<TlsAcceptor> {
        let chain = CertificateDer::pem_file_iter(&self.certificate)
            .and_then(Iterator::collect)
            .with_context(|| format!("cannot read the certificate {:?}", self.certificate))?;
        let key = PrivateKeyDer::from_pem_file(&self.key)
            .with_context(|| format!("cannot read the key {:?}", self.key))?;
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let versions = rustls::ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?;
        let config = versions.with_no_client_auth().with_single_cert(chain, key);
        Ok(Arc::new(
            config.with_context(|| format!("cannot use {:?} with its key", self.certificate))?,
        )
        .into())
    }
}

/// Serves until `stop` is cancelled, and then until the requests in progress are answered.
///
/// A future is compiled in the crate that polls or boxes it, so this one is boxed here.
pub fn serve(
    app: App,
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    link: Option<TcpListener>,
    stop: CancellationToken,
) -> BoxFuture<'static, ()> {
    Box::pin(serve_until(app, listener, tls, link, stop))
}

async fn serve_until(
    app: App,
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    link: Option<TcpListener>,
    stop: CancellationToken,
) {
    let layers = ServiceBuilder::new()
        .layer(SetRequestIdLayer::x_request_id(MakeRequestUuid))
        .layer(PropagateRequestIdLayer::x_request_id())
        .layer(CatchPanicLayer::custom(|_| ApiError::internal("a panic").into_response()));
    let (app, routes) = (Arc::new(app), Arc::new(router::Router::new(api::table())));
    crate::console::start(&app);
    let served = app.clone();
    let router =
        Router::new().fallback(move |request| answer(served.clone(), routes.clone(), request));
    let (router, open) = (router.layer(layers), Connections::new(app.max_connections));
    let from_peers = async {
        let Some((listener, cluster)) = link.zip(app.cluster.as_ref()) else { return };
        let router = router.clone().layer(from_fn_with_state(app.clone(), cluster::over_link));
        let accepting = open.accept(
            listener,
            Some(cluster.membership.link.acceptor.clone()),
            router,
            Some(&cluster.membership.link),
        );
        tokio::join!(accepting, cluster::keep_following(app.clone(), cluster.clone()));
    };
    let announce = async |is_serving| {
        if let Some(cluster) = &app.cluster {
            cluster.announce(is_serving).await;
        }
    };
    let life = async {
        // This comes first, or a client could miss here what it has just changed through another host.
        announce(true).await;
        app.runner.start_jobs(Arc::new(JobWork { app: app.clone(), stop: stop.clone() }));
        tokio::select! {
            () = async { stop.cancelled().await; announce(false).await } => {}
            () = open.accept(listener, tls, router.clone(), None) => {}
        }
    };
    tokio::select! {
        () = life => {}
        () = async { from_peers.await; std::future::pending().await } => {}
    }
    let Connections { tasks: connections, draining, cut, .. } = open;
    draining.cancel();
    connections.close();
    if tokio::time::timeout(DRAIN, connections.wait()).await.is_err() {
        // Unlike a dropped connection, this tells the client, and spares its processes.
        app.registry.interrupt_calls();
        let _ = tokio::time::timeout(Duration::from_secs(1), connections.wait()).await;
    }
    cut.cancel();
    connections.wait().await;
}

async fn answer(app: Arc<App>, routes: Arc<router::Router>, request: Request) -> Response {
    let (mut head, body) = request.into_parts();
    let address = Address::of(&app, &routes, &mut head);
    match &app.cluster {
        Some(cluster) => cluster::route(&app, cluster, &address, head, body).await,
        None => {
            let served = address.serve(&app, Request::from_parts(head, body)).await;
            served.unwrap_or_else(|error| address.render(error))
        }
    }
}

struct Connections {
    /// This is the limit for each listener. Further clients wait in the kernel's backlog.
    most: usize,
    tasks: TaskTracker,
    draining: CancellationToken,
    cut: CancellationToken,
}

impl Connections {
    fn new(most: usize) -> Self {
        let (tasks, draining, cut) = Default::default();
        Self { most, tasks, draining, cut }
    }

    /// This never returns. Connections of a `link` may stay idle, since only hosts can open them.
    async fn accept(
        &self,
        listener: TcpListener,
        tls: Option<TlsAcceptor>,
        router: Router,
        link: Option<&Link>,
    ) {
        let idle = link.is_none().then_some(HEADERS_WITHIN);
        let mut limit = ConnectionLimit::new(self.most);
        loop {
            let stream = match listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            let _ = stream.set_nodelay(true);
            let _ = rustix::net::sockopt::set_tcp_user_timeout(&stream, READ_WITHIN_MS);
            let slot = limit.take(self.cut.child_token()).await;
            let (client, evicted) = (slot.client.clone(), slot.evicted.clone());
            if let Some(link) = link {
                link.keep_alive(&stream);
                client.trust();
            }
            let (stream, tls) = (Lingering(Some((stream, slot))), tls.clone());
            let (router, draining) = (router.clone(), self.draining.clone());
            self.tasks.spawn(evicted.run_until_cancelled_owned(async move {
                let Some(tls) = tls else {
                    return serve_connection(stream, client, router, idle, draining).await;
                };
                if let Ok(Ok(stream)) =
                    tokio::time::timeout(HEADERS_WITHIN, tls.accept(stream)).await
                {
                    serve_connection(stream, client, router, idle, draining).await;
                }
            }));
        }
    }
}

async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    client: Client,
    router: Router,
    idle: Option<Duration>,
    draining: CancellationToken,
) {
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(idle).max_header_size(MAX_HEADERS);
    let service = service_fn(move |mut request: hyper::Request<_>| {
        request.extensions_mut().insert(client.clone());
        unread::answer(router.clone(), request)
    });
    let connection = builder.serve_connection(TokioIo::new(stream), service);
    let mut connection = pin!(connection.with_upgrades());
    if draining.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}

/// Reads on for a moment after the last reply. Closing on unread data resets the connection,
/// and a client that is still sending a refused body would never see why.
struct Lingering(Option<(TcpStream, Slot)>);

impl Lingering {
    fn stream(self: Pin<&mut Self>) -> Pin<&mut TcpStream> {
        Pin::new(&mut self.get_mut().0.as_mut().expect("taken only when dropped").0)
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        if let (Some((mut stream, slot)), Ok(runtime)) =
            (self.0.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(tokio::time::timeout(Duration::from_secs(2), async move {
                stream.shutdown().await?;
                let mut sink = tokio::io::sink();
                slot.evicted.run_until_cancelled(tokio::io::copy(&mut stream, &mut sink)).await;
                drop(slot);
                io::Result::Ok(())
            }));
        }
    }
}

impl AsyncRead for Lingering {
    fn poll_read(
        self: Pin<&mut Self>,
        task: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.stream().poll_read(task, buffer)
    }
}

impl AsyncWrite for Lingering {
    fn poll_write(
        self: Pin<&mut Self>,
        task: &mut Context,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream().poll_write(task, data)
    }

    fn poll_flush(self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        self.stream().poll_flush(task)
    }

    fn poll_shutdown(self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        self.stream().poll_shutdown(task)
    }
}
