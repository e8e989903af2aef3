//! `simmer serve`

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use simmer_gateway::{Access, Console, Telemetry, generate_key};
use simmer_runtime::Choice;
use simmer_runtime::disk;
use simmer_snapshotter::stands_for;
use simmer_store::{DataDir, Store};
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::backends;
use crate::client::{KEY_FILE, URL_FILE, stored};
use crate::config::{BackendChoice, Config, DatabaseArg, Location, Period, variable};
use crate::host::{self, Opened};
use crate::wiring::{self, Edge};
use crate::{cluster, rootless, traces};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    location: Location,
    /// [default: 127.0.0.1:8787]
    #[arg(long, env = "SIMMER_LISTEN", value_name = "ADDRESS:PORT")]
    listen: Option<SocketAddr>,
    /// Listen beyond loopback without root, where sandboxes' memory, CPU and disk are not limited
    #[arg(long)]
    expose_without_limits: bool,
    #[command(flatten)]
    database: DatabaseArg,
    /// Keep sandboxes in object storage too. With --database, this joins a cluster
    #[arg(long, env = "SIMMER_STORAGE", value_name = "s3://…")]
    storage: Option<String>,
    /// This host's name in a cluster [default: its host name]
    #[arg(long, env = "SIMMER_HOST_NAME", value_name = "NAME")]
    host_name: Option<String>,
    /// Where to listen for the other hosts [default: port 8786 of the address that reaches the database]
    #[arg(long, env = "SIMMER_CLUSTER_LISTEN", value_name = "ADDRESS:PORT")]
    cluster_listen: Option<SocketAddr>,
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

impl Args {
    /// Reads the settings and, without root, enters a user namespace. Only before there are threads.
    pub fn prepare(&self) -> Result<Config> {
        let mut config = self.location.load()?;
        config.listen = self.listen.unwrap_or(config.listen);
        config.expose_without_limits |= self.expose_without_limits;
        config.idle_pause = self.idle_pause.unwrap_or(config.idle_pause);
        self.database.apply(&mut config);
        config.storage = self.storage.clone().or(config.storage).filter(|url| !url.is_empty());
        config.cluster.name = self.host_name.clone().unwrap_or(config.cluster.name);
        config.cluster.listen = self.cluster_listen.or(config.cluster.listen);
        config.check_cluster()?;
        for (name, size) in &self.pool {
            let template = config.templates.entry(name.clone()).or_default();
            (template.min, template.max) = (Some(*size), Some(*size));
            template.check().context("in --pool")?;
        }
        if crate::config::is_rootless() {
            rootless::check(&config)?;
            simmer_runtime::rootless::enter(&config.data_dir)?;
        }
        Ok(config)
    }
}

pub async fn run(args: &Args, config: &Config, is_traced: bool) -> Result<()> {
    backends::named(config)?;
    if crate::config::is_rootless() {
        tracing::warn!(refused = rootless::REFUSED, "without root, {}", rootless::UNENFORCED);
    }
    // Each sandbox and each connection holds descriptors.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    // These are set before any sandbox starts, so that a signal from here on leaves nothing behind.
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
    let store = cluster::open_store(dir.path(), config).await?;
    let choice = backends::choose(config, store.setting(backends::SETTING).await?).await?;
    ensure!(
        config.listen.ip().is_loopback()
            || !matches!(choice, Choice::Namespace)
            || config.backend == BackendChoice::Namespace,
        "this would use namespace sandboxes, which share the host's kernel: \
         to listen beyond loopback with them, say --backend namespace"
    );
    let opened = host::open(&dir, config, choice)?;
    check_names(config, &args.pool, &opened)?;
    dir.raise_format()?;
    let served = serve(dir.path(), config, is_traced, &opened, &store, stop).await;
    store.close().await;
    served.and(disk::remove(&dir.path().join(URL_FILE)))
}

fn check_names(
    config: &Config,
    pools: &[(String, u32)],
    Opened { catalog, .. }: &Opened,
) -> Result<()> {
    // Only names are kept, since a template that is held here would never be collected.
    let names: Vec<_> = catalog.list()?.into_iter().map(|template| template.image.name).collect();
    // A cluster's templates are fetched later.
    let exists =
        |name: &String| config.is_cluster() || names.iter().any(|known| stands_for(known, name));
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
    Ok(())
}

async fn serve(
    dir: &Path,
    config: &Config,
    is_traced: bool,
    opened: &Opened,
    store: &Store,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let tls = config.tls.as_ref().map(|tls| tls.acceptor()).transpose()?;
    let listener =
        listen(config.listen).with_context(|| format!("cannot listen on {}", config.listen))?;
    let url = format!("http{}://{}", if tls.is_some() { "s" } else { "" }, listener.local_addr()?);
    let telemetry = Telemetry::install(is_traced.then_some(traces::join))?;
    let storage = cluster::open_storage(dir, config, store).await?;
    // This comes before any shared record is read, so that no change to one can be missed.
    let (membership, link) =
        cluster::join(dir, config, store, listener.local_addr()?).await?.unzip();
    let own_key_of =
        Some(&*config.cluster.name).filter(|_| membership.is_some() && given_key().is_none());
    let access = Access::open(store.clone(), &first_key(dir)?, own_key_of).await?;
    let console = Console::default();
    if membership.is_some() {
        console.load(store).await?;
    }
    let edge = Edge {
        access,
        console,
        telemetry,
        has_tls: tls.is_some(),
        port: listener.local_addr()?.port(),
    };
    let (app, shutdown) =
        wiring::start(dir, config, opened, store, storage, membership, edge).await?;

    let announced = disk::write_atomically(&dir.join(URL_FILE), url.as_bytes());
    if announced.is_ok() {
        tracing::info!(url, backend = opened.backend.name(), data_dir = %dir.display(), "listening");
        // On a worker thread, a new connection's task starts without waking another.
        let stopping = CancellationToken::new();
        let server =
            tokio::spawn(simmer_gateway::serve(app, listener, tls, link, stopping.clone()));
        stop.await;
        stopping.cancel();
        server.await?;
    }
    announced.and(shutdown.run().await)
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}

fn given_key() -> Option<String> {
    variable("SIMMER_API_KEY")
}

fn first_key(dir: &Path) -> Result<String> {
    if let Some(key) = given_key().or_else(|| stored(dir, KEY_FILE)) {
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
