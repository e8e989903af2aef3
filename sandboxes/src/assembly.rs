//! Putting this crate's parts together.

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use simmer_common::Tasks;
use simmer_egress::Egress;
use simmer_egress::outbox::keep_sending;
use simmer_pool::{Admission, Ledger, Pools};
use simmer_runtime::{Backend, cores};
use simmer_snapshotter::{Builder, Catalog, Storage};
use simmer_store::{AuditLog, Store, UsageLog};
use tokio::sync::Semaphore;

use crate::backup::Backups;
use crate::contents::Contents;
use crate::creator::Creator;
use crate::directory::Directory;
use crate::disk_watch::DiskWatch;
use crate::launcher::Launcher;
use crate::mounter::Mounter;
use crate::objects::Objects;
use crate::ownership::Ownership;
use crate::pressure::Pressure;
use crate::quotas::QuotaKeeper;
use crate::records::Records;
use crate::recovery::Recovery;
use crate::registry::Registry;
use crate::resizer::Resizer;
use crate::sandboxes::Sandboxes;
use crate::services::Services;
use crate::snapshot_index::SnapshotIndex;
use crate::snapshots::Snapshots;
use crate::timers::{IdleSettings, Timers};
use crate::upgrader::Upgrader;
use crate::uploader::{UploadSettings, Uploader};
use crate::version_cache::VersionCache;
use crate::webhooks::{Translate, Webhooks};
use crate::workspaces::Workspaces;
use crate::{orphans, sealing, upload_timers};

pub struct Inputs {
    pub data_dir: PathBuf,
    pub idle: IdleSettings,
    pub uploads: UploadSettings,
    /// Whether a paused sandbox's processes may be ended when memory is short.
    pub ends_paused: bool,
    pub backend: Arc<dyn Backend>,
    pub catalog: Arc<Catalog>,
    pub builder: Arc<Builder>,
    pub pools: Arc<Pools>,
    pub admission: Arc<Admission>,
    pub ledger: Arc<Ledger>,
    pub egress: Arc<Egress>,
    pub store: Store,
    pub audit: AuditLog,
    pub usage: UsageLog,
    pub storage: Option<Arc<Storage>>,
    pub ownership: Arc<dyn Ownership>,
    pub translate: Translate,
    pub tasks: Tasks,
}

/// The caller takes this apart, and gives each user only what it needs.
pub struct Assembly {
    pub registry: Arc<Registry>,
    pub directory: Arc<dyn Directory>,
    pub sandboxes: Arc<Sandboxes>,
    pub creator: Arc<Creator>,
    pub snapshots: Arc<Snapshots>,
    pub workspaces: Arc<Workspaces>,
    pub contents: Arc<Contents>,
    pub upgrader: Arc<Upgrader>,
    pub resizer: Arc<Resizer>,
    pub mounter: Arc<Mounter>,
    pub services: Services,
    pub webhooks: Arc<Webhooks>,
    pub backups: Arc<Backups>,
    pub uploader: Arc<Uploader>,
    pub disk: Arc<DiskWatch>,
    pub recovery: Recovery,
    /// Start these once the recovery is done, and cancel them at shutdown.
    pub loops: Vec<BoxFuture<'static, ()>>,
}

/// `directory` says how sandboxes are listed, given those of this host.
pub fn assemble(
    inputs: Inputs,
    directory: impl FnOnce(Arc<Registry>) -> Arc<dyn Directory>,
) -> Assembly {
    let Inputs { data_dir, idle, uploads, ends_paused, backend, catalog, builder, pools, .. } =
        inputs;
    let Inputs { admission, ledger, egress, store, audit, storage, ownership, tasks, .. } = inputs;
    let disk = Arc::new(DiskWatch::new(data_dir.clone()));
    let webhooks = Arc::new(Webhooks {
        store: store.clone(),
        egress: egress.clone(),
        translate: inputs.translate,
    });
    let records = Arc::new(Records {
        store: store.clone(),
        usage: inputs.usage,
        egress,
        ownership: ownership.clone(),
    });
    let objects = Arc::new(Objects {
        storage: storage.clone(),
        backend: backend.clone(),
        tasks: tasks.clone(),
    });
    let versions = Arc::new(VersionCache::new(&data_dir, store.clone(), objects.clone()));
    let launcher = Arc::new(Launcher {
        versions: versions.clone(),
        backend: backend.clone(),
        admission: admission.clone(),
        builder: builder.clone(),
        objects: objects.clone(),
        ownership: ownership.clone(),
        audit: audit.clone(),
    });
    let registry = Arc::new(Registry::new(
        data_dir.join("workspaces"),
        ledger.clone(),
        records.clone(),
        launcher.clone(),
        disk.clone(),
        tasks.clone(),
    ));
    let (directory, index) = (directory(registry.clone()), Arc::new(SnapshotIndex::default()));
    let quotas =
        Arc::new(QuotaKeeper { ledger, directory: directory.clone(), snapshots: index.clone() });
    let snapshots = Arc::new(Snapshots {
        index,
        dir: data_dir.join("snapshots"),
        locks: Default::default(),
        backend: backend.clone(),
        catalog,
        records: records.clone(),
        objects: objects.clone(),
        quotas: quotas.clone(),
        tasks: tasks.clone(),
    });
    let uploader = Arc::new(Uploader {
        settings: uploads,
        registry: registry.clone(),
        objects: objects.clone(),
        tasks: tasks.clone(),
    });
    let upgrader = Arc::new(Upgrader {
        registry: registry.clone(),
        launcher: launcher.clone(),
        snapshots: snapshots.clone(),
        quotas: quotas.clone(),
        tasks: tasks.clone(),
    });
    let resizer = Arc::new(Resizer {
        registry: registry.clone(),
        launcher: launcher.clone(),
        quotas: quotas.clone(),
    });
    let mounter = Arc::new(Mounter {
        registry: registry.clone(),
        launcher: launcher.clone(),
        store: store.clone(),
        tasks: tasks.clone(),
    });
    let sandboxes = Arc::new(Sandboxes {
        upgrader: upgrader.clone(),
        snapshots: snapshots.clone(),
        registry: registry.clone(),
        uploader: uploader.clone(),
        ownership: ownership.clone(),
        backend,
        tasks: tasks.clone(),
    });
    let services = Services { sandboxes: sandboxes.clone(), tasks: tasks.clone() };
    let creator = Arc::new(Creator {
        mounter: mounter.clone(),
        names: Default::default(),
        registry: registry.clone(),
        sandboxes: sandboxes.clone(),
        snapshots: snapshots.clone(),
        pools: pools.clone(),
        launcher: launcher.clone(),
        records: records.clone(),
        quotas: quotas.clone(),
        tasks: tasks.clone(),
    });
    let workspaces = Arc::new(Workspaces {
        names: Default::default(),
        registry: registry.clone(),
        store: store.clone(),
        objects,
        quotas,
        builder,
        pools: pools.clone(),
        versions: versions.clone(),
        tasks: tasks.clone(),
    });
    let contents = Arc::new(Contents {
        registry: registry.clone(),
        sandboxes: sandboxes.clone(),
        workspaces: workspaces.clone(),
        uploader: uploader.clone(),
        visits: Default::default(),
        opening: Default::default(),
        tasks: tasks.clone(),
    });
    let backups = Arc::new(Backups {
        data_dir,
        registry: registry.clone(),
        launcher: launcher.clone(),
        snapshots: snapshots.clone(),
        workspaces: workspaces.clone(),
        store: store.clone(),
        turn: Semaphore::new(1).into(),
        tasks: tasks.clone(),
    });
    let pressure = Arc::new(Pressure {
        registry: registry.clone(),
        admission,
        idle_pause: idle.pause_after,
        ends_paused,
        tasks,
    });
    pressure.admission.reclaim_from(Arc::downgrade(&pressure) as _);
    let timers = Timers {
        settings: idle,
        sandboxes: sandboxes.clone(),
        audit,
        lanes: Semaphore::new(2 * cores()),
    };
    let recovery = Recovery {
        registry: registry.clone(),
        snapshots: snapshots.clone(),
        launcher,
        store: store.clone(),
    };

    let watch = disk.clone();
    let mut loops = vec![
        Arc::new(timers).run().boxed(),
        pressure.run().boxed(),
        versions.keep_tidy().boxed(),
        records.usage.clone().keep_writing().boxed(),
        keep_sending(records.egress.clone(), webhooks.clone()).boxed(),
        webhooks.clone().keep_pruning().boxed(),
        // A member may have lost a write while the disk was full.
        async move { watch.run(|| pools.replace_members()).await }.boxed(),
        sealing::seal_what_was_stored(records, registry.clone(), snapshots.clone()).boxed(),
    ];
    if let Some(storage) = storage {
        loops.extend([
            upload_timers::upload_sandboxes(uploader.clone(), ownership.clone()).boxed(),
            upload_timers::upload_workspaces(uploader.clone()).boxed(),
            snapshots.clone().keep_tidy(uploader.settings.evict_after).boxed(),
            async move {
                orphans::keep_collecting(&*ownership, || orphans::collect(&store, &storage)).await
            }
            .boxed(),
        ]);
    }
    Assembly {
        registry,
        directory,
        sandboxes,
        creator,
        snapshots,
        workspaces,
        contents,
        upgrader,
        resizer,
        mounter,
        services,
        webhooks,
        backups,
        uploader,
        disk,
        recovery,
        loops,
    }
}
