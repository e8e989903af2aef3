//! `simmer serve`

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use simmer_egress::Egress;
use simmer_gateway::{Access, App, Telemetry, generate_key};
use simmer_pool::{Engine, Settings, stands_for};
use simmer_runtime::disk;
use simmer_store::{AuditLog, DataDir};
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};

use crate::client::{KEY_FILE, URL_FILE, stored};
use crate::config::{BackendChoice, Config, Location, Period};
use crate::host::{self, Opened};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    location: Location,
    /// [default: 127.0.0.1:8787]
    #[arg(long, env = "SIMMER_LISTEN", value_name = "ADDRESS:PORT")]
    listen: Option<SocketAddr>,
    /// Keep exactly N sandboxes of a template ready
    #[arg(long, value_name = "TEMPLATE=N", value_parser = parse_pool)]
    pool: Vec<(String, u32)>,
    /// Pause lasting sandboxes after this long idle, or `off` [default: 30s]
    #[arg(long, env = "SIMMER_IDLE_PAUSE", value_name = "TIME")]
    idle_pause: Option<Period>,
}

fn parse_pool(text: &str) -> Result<(String, u32), String> {
    let parsed =
        text.split_once('=').and_then(|(name, size)| Some((name.into(), size.parse().ok()?)));
    parsed.ok_or_else(|| "expected TEMPLATE=N, such as host=8".into())
}

pub async fn run(args: Args) -> Result<()> {
    let mut config = args.location.load()?;
    config.listen = args.listen.unwrap_or(config.listen);
    config.idle_pause = args.idle_pause.unwrap_or(config.idle_pause);
    for (name, size) in &args.pool {
        let template = config.templates.entry(name.clone()).or_default();
        (template.min, template.max) = (Some(*size), Some(*size));
        template.check().context("in --pool")?;
    }
    let firecracker = host::choose_backend(&config)?;
    ensure!(
        config.listen.ip().is_loopback()
            || firecracker.is_some()
            || config.backend == BackendChoice::Namespace,
        "this host cannot run firecracker, and namespace sandboxes share its kernel: \
         to listen beyond loopback with them, say --backend namespace"
    );
    host::require_root()?;
    // Each sandbox and each connection holds descriptors.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    // Before any sandbox starts, so that a signal from here on leaves nothing behind.
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("shutting down");
    };

    let dir = DataDir::open(&config.data_dir)?;
    disk::remove(&dir.path().join(URL_FILE))?;
    let opened = host::open(&dir, &config, firecracker).await?;
    let served = serve(dir.path(), &config, &args.pool, &opened, stop).await;
    opened.close().await;
    served.and(disk::remove(&dir.path().join(URL_FILE)))
}

async fn serve(
    dir: &Path,
    config: &Config,
    pools: &[(String, u32)],
    Opened { store, backend, catalog }: &Opened,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    // Only names: a template that is held here would never be collected.
    let names: Vec<_> = catalog.list()?.into_iter().map(|template| template.image.name).collect();
    let exists = |name: &String| names.iter().any(|known| stands_for(known, name));
    if let Some((name, _)) = pools.iter().find(|(name, _)| !exists(name)) {
        anyhow::bail!("--pool names {name:?}, which is no template: import or build it first");
    }
    for template in
        config.templates.keys().chain(&config.default_template).filter(|name| !exists(name))
    {
        tracing::warn!(
            template,
            "the settings name a template that has not been imported or built"
        );
    }
    let tls = config.tls.as_ref().map(|tls| tls.acceptor()).transpose()?;
    let listener =
        listen(config.listen).with_context(|| format!("cannot listen on {}", config.listen))?;
    let url = format!("http{}://{}", if tls.is_some() { "s" } else { "" }, listener.local_addr()?);
    let access = Access::open(store.clone(), &first_key(dir)?).await?;
    let telemetry = Telemetry::install()?;
    let audit = AuditLog::start(store.clone(), config.audit_retention.0.unwrap_or(Duration::MAX));
    let settings = Settings {
        data_dir: dir.into(),
        default_template: config.default_template.clone(),
        template_aliases: config.template_aliases.clone(),
        images: config.images.clone(),
        idle_pause: config.idle_pause.0,
        idle_to_disk: config.idle_to_disk.0,
        memory: config.memory.clone(),
    };
    let egress = Egress::open(&config.egress, dir, store, listener.local_addr()?.port()).await?;
    let engine = Engine::start(
        settings,
        backend.clone(),
        catalog.clone(),
        egress,
        store.clone(),
        audit.clone(),
    )
    .await?;

    let announced = disk::write_atomically(&dir.join(URL_FILE), url.as_bytes());
    if announced.is_ok() {
        tracing::info!(url, backend = backend.name(), data_dir = %dir.display(), "listening");
        let on_loopback = config.listen.ip().is_loopback();
        let preview_domain = config.preview_domain.as_deref().unwrap_or("localhost");
        let app = App {
            engine: engine.clone(),
            audit: audit.clone(),
            tickets: Default::default(),
            preview_domain: preview_domain.trim_end_matches('.').to_ascii_lowercase(),
            has_tls: tls.is_some(),
            access,
            telemetry,
            on_loopback,
        };
        // On a worker thread, a new connection's task starts without waking another.
        let (stopping, stopped) = tokio::sync::oneshot::channel::<()>();
        let server =
            tokio::spawn(simmer_gateway::serve(app, listener, tls, async { drop(stopped.await) }));
        stop.await;
        drop(stopping);
        server.await?;
    }
    engine.shut_down().await;
    audit.flush().await;
    announced
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}

fn first_key(dir: &Path) -> Result<String> {
    let given = std::env::var("SIMMER_API_KEY").ok().map(|key| key.trim().to_owned());
    if let Some(key) = given.filter(|key| !key.is_empty()).or_else(|| stored(dir, KEY_FILE)) {
        ensure!(
            key.bytes().all(|byte| byte.is_ascii_graphic()),
            "the API key must be ASCII, with no spaces"
        );
        return Ok(key);
    }
    let (key, path) = (generate_key(), dir.join(KEY_FILE));
    disk::write_atomically(&path, format!("{key}\n").as_bytes())?;
    tracing::info!(path = %path.display(), "generated the first admin key");
    Ok(key)
}
