//! Putting a gateway together from the bottom up, recovering its sandboxes, and shutting it down.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use simmer_cluster::{
    Cluster, ClusterParts, Fencing, Membership, Reporter, SharedKeyring, StoreDirectory,
    TemplateSync,
};
use simmer_common::Tasks;
use simmer_egress::Egress;
use simmer_gateway::{Access, App, Console, Telemetry};
use simmer_judge::Runner;
use simmer_pool::{Admission, Ledger, Pools, Starter, hard_limit};
use simmer_runtime::Backend;
use simmer_sandboxes::{
    Assembly, Directory, IdleSettings, Inputs, Ownership, Record, Registry, Sandboxes, Snapshot,
    SoleOwner, WorkspaceRecord,
};
use simmer_snapshotter::{
    Builder, BuilderParts, Collector, Distribution, Naming, OneHost, Storage, TemplateIndex,
};
use simmer_store::{AuditLog, Store, UsageLog};

use crate::config::Config;
use crate::host::Opened;

/// What only the HTTP edge needs.
pub struct Edge {
    pub access: Access,
    pub console: Console,
    pub telemetry: Telemetry,
    pub has_tls: bool,
    pub port: u16,
}

/// Adopts every sandbox that the store lists, sweeps the rest, and starts the background work.
pub async fn start(
    dir: &Path,
    config: &Config,
    Opened { backend, catalog }: &Opened,
    store: &Store,
    storage: Option<Arc<Storage>>,
    membership: Option<Arc<Membership>>,
    edge: Edge,
) -> Result<(App, Shutdown)> {
    check_backend(store, &**backend, membership.is_some()).await?;
    if let Some(bytes) = hard_limit() {
        backend.limit_memory(bytes)?;
    }
    let (tasks, shared) = (Tasks::new(catalog.closing.clone()), membership.zip(storage.clone()));
    let keyring = shared.clone().filter(|_| config.egress.key_file.is_none());
    let keyring = keyring.map(|(_, storage)| SharedKeyring {
        store: store.clone(),
        storage,
        backend: backend.clone(),
    });
    if let Some(keyring) = &keyring {
        keyring.share(config.egress.key_file(dir)).await?;
    }
    let audit = AuditLog::start(store.clone(), config.audit_retention.0.unwrap_or(Duration::MAX));
    let egress = Egress::open(&config.egress, dir, store, edge.port).await?;
    let admission = Arc::new(Admission::new(&config.memory, backend.clone()));

    let naming = Naming {
        default_template: config.default_template.clone(),
        aliases: config.template_aliases.clone(),
        // A cluster's default must be one whose sandboxes can move.
        defaults_to_host: backend.shares_host_files() && shared.is_none(),
    };
    let templates = TemplateIndex::open(dir, naming, catalog.clone(), store.clone()).await?;
    let collector = Collector::new(catalog.clone(), templates.clone());
    let joined = match shared {
        Some((membership, storage)) => {
            let local = (templates.clone(), collector.clone(), catalog.clone());
            let sync = TemplateSync::open(
                membership.clone(),
                local,
                backend.clone(),
                storage,
                store.clone(),
                tasks.clone(),
            )
            .await?;
            let fencing =
                Fencing { membership, backend: backend.clone(), rescued_dir: dir.join("rescued") };
            Some((Arc::new(fencing), sync))
        }
        None => None,
    };
    let (ownership, distribution): (Arc<dyn Ownership>, Arc<dyn Distribution>) =
        match joined.clone() {
            Some((fencing, sync)) => (fencing, sync),
            None => (Arc::new(SoleOwner), Arc::new(OneHost(templates.clone()))),
        };
    let builder = Builder::new(BuilderParts {
        index: templates.clone(),
        collector: collector.clone(),
        distribution,
        memory: admission.clone(),
        backend: backend.clone(),
        catalog: catalog.clone(),
        egress: egress.clone(),
        store: store.clone(),
        images: config.images.clone(),
        data_dir: dir.into(),
        tasks: tasks.clone(),
    });
    let (starter, ledger) = (
        Starter::new(backend.clone(), admission.clone(), egress.clone(), tasks.clone()),
        Arc::new(Ledger::default()),
    );
    let usage = UsageLog::new(store.clone());
    let pools = Pools::new(dir, starter, ledger.clone(), usage.clone(), catalog.clone())?;

    let inputs = Inputs {
        data_dir: dir.into(),
        idle: IdleSettings {
            pause_after: config.idle_pause.0,
            to_disk_after: config.idle_to_disk.0,
        },
        uploads: config.upload_settings(),
        translate: simmer_gateway::translate_event,
        ends_paused: config.memory.end_paused,
        backend: backend.clone(),
        catalog: catalog.clone(),
        builder: builder.clone(),
        pools: pools.clone(),
        admission: admission.clone(),
        egress: egress.clone(),
        store: store.clone(),
        audit: audit.clone(),
        tasks: tasks.clone(),
        usage: usage.clone(),
        ledger,
        storage,
        ownership,
    };
    let directory = |registry: Arc<Registry>| -> Arc<dyn Directory> {
        if joined.is_some() {
            Arc::new(StoreDirectory { registry, store: store.clone() })
        } else {
            registry
        }
    };
    let assembly = simmer_sandboxes::assemble(inputs, directory);
    let Assembly { registry, sandboxes, snapshots, uploader, recovery, .. } = assembly;
    let reporter = Arc::new(Reporter {
        backend: backend.clone(),
        templates: templates.clone(),
        pools: pools.clone(),
        admission: admission.clone(),
        registry: registry.clone(),
    });
    let cluster = joined.map(|(fencing, templates)| {
        Cluster::new(ClusterParts {
            fencing,
            templates,
            keyring,
            uploader,
            reporter: reporter.clone(),
            builder: builder.clone(),
            catalog: catalog.clone(),
            snapshots: snapshots.clone(),
            egress: egress.clone(),
            store: store.clone(),
            tasks: tasks.clone(),
        })
    });

    let records = match &cluster {
        Some(cluster) => cluster.rejoin(&recovery).await?,
        None => recovery.read().await?,
    };
    recovery.adopt(records).await?;
    pools.start(&templates);
    let shutdown = Shutdown {
        sandboxes: sandboxes.clone(),
        backend: backend.clone(),
        egress: egress.clone(),
        audit: audit.clone(),
        usage: usage.clone(),
        tasks: tasks.clone(),
    };
    if let Some(cluster) = &cluster
        && let Err(error) = cluster.start().await
    {
        return shutdown.run().await.and(Err(error));
    }
    let tended = backend.clone();
    tasks.spawn_loop(async move { tended.tend().await });
    tasks.spawn_loop(collector.run());
    for work in assembly.loops {
        tasks.spawn_loop(work);
    }

    let preview_domain = config.preview_domain.as_deref().unwrap_or("localhost");
    let app = App {
        runner: Runner::new(
            config.judge.settings(),
            pools.clone(),
            egress.clone(),
            store.clone(),
            tasks,
        ),
        backend: backend.clone(),
        egress,
        templates,
        builder,
        pools,
        admission,
        registry,
        sandboxes,
        snapshots,
        reporter,
        cluster,
        audit,
        usage,
        upgrader: assembly.upgrader,
        resizer: assembly.resizer,
        mounter: assembly.mounter,
        services: assembly.services,
        webhooks: assembly.webhooks,
        backups: assembly.backups,
        directory: assembly.directory,
        creator: assembly.creator,
        workspaces: assembly.workspaces,
        contents: assembly.contents,
        disk: assembly.disk,
        access: edge.access,
        console: edge.console,
        telemetry: edge.telemetry,
        has_tls: edge.has_tls,
        on_loopback: config.listen.ip().is_loopback(),
        max_connections: config.max_connections.get() as usize,
        preview_domain: preview_domain.trim_end_matches('.').to_ascii_lowercase(),
        host_name: config.cluster.name.clone(),
        local_servers: Default::default(),
        routing: Default::default(),
    };
    Ok((app, shutdown))
}

/// A disk that a microVM has written must never be mounted by the host.
async fn check_backend(store: &Store, backend: &dyn Backend, is_cluster: bool) -> Result<()> {
    let earlier = store.setting_or(crate::backends::SETTING, || Ok(backend.name().into())).await?;
    if earlier == backend.name() {
        return Ok(());
    }
    ensure!(
        !is_cluster,
        "the other hosts use the {earlier} backend: start with --backend {earlier}"
    );
    let is_empty = store.all::<Record>().await?.is_empty()
        && store.all::<Snapshot>().await?.is_empty()
        && store.all::<WorkspaceRecord>().await?.is_empty();
    let can_convert = (&*earlier, backend.name()) == ("namespace", "gvisor");
    let otherwise =
        if can_convert { "run `simmer convert --backend gvisor`" } else { "use another folder" };
    ensure!(
        is_empty,
        "this data folder holds sandboxes, snapshots or workspaces of the {earlier} backend: \
         start with --backend {earlier}, or {otherwise}"
    );
    store.set_setting(crate::backends::SETTING, backend.name()).await
}

pub struct Shutdown {
    sandboxes: Arc<Sandboxes>,
    backend: Arc<dyn Backend>,
    egress: Arc<Egress>,
    audit: AuditLog,
    usage: UsageLog,
    tasks: Tasks,
}

impl Shutdown {
    /// Destroys the warm pools, and leaves lasting sandboxes paused for the next start to resume.
    pub async fn run(self) -> Result<()> {
        self.tasks.closing().cancel();
        self.sandboxes.pause_all().await;
        self.tasks.wait().await;
        self.backend.shut_down().await;
        // A failure is logged where it happens.
        let _ = self.egress.log.flush().await;
        self.backend.close();
        let counted = self.usage.flush().await.context("the last seconds of usage are lost");
        self.audit.flush().await.context("audit entries are lost").and(counted)
    }
}
