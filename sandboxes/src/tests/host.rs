//! One host with one template, whose clock moves only when a test says so.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use simmer_common::{DEFAULT_TEAM, Result, Tasks};
use simmer_egress::Egress;
use simmer_pool::{Admission, Ledger, Owner, Pools, Session, Starter};
use simmer_runtime::Control;
use simmer_runtime::fake::{Fake, FakeMachine};
use simmer_snapshotter::{
    Builder, BuilderParts, Catalog, Collector, OneHost, Settings, TemplateIndex,
};
use simmer_store::{AuditLog, Store};
use tempfile::TempDir;
use tokio::time;

use crate::{
    Assembly, Changes, IdleSettings, Inputs, NewSandbox, Origin, Sandbox, SoleOwner, assemble,
};

pub const IDLE: Duration = Duration::from_secs(30);
pub const TO_DISK: Duration = Duration::from_secs(300);

pub struct Host {
    pub parts: Assembly,
    pub fake: Arc<Fake>,
    pub store: Store,
    pub audit: AuditLog,
    /// While a blocking task runs, tokio does not advance a paused clock by itself.
    _holds_clock: mpsc::Sender<()>,
    _folder: TempDir,
}

pub fn owner() -> Owner {
    Owner { team_id: DEFAULT_TEAM.into(), quotas: Default::default() }
}

impl Host {
    pub async fn start() -> Self {
        let (_holds_clock, held) = mpsc::channel();
        tokio::task::spawn_blocking(move || held.recv());
        let folder = tempfile::tempdir().unwrap();
        let (dir, version) = (folder.path(), folder.path().join("templates/test/1"));
        std::fs::create_dir_all(&version).unwrap();
        std::fs::write(version.join("template.json"), "{}").unwrap();
        let (fake, store) = (Fake::new(dir).unwrap(), Store::open(dir).await.unwrap());
        let no_pool = Settings { min: Some(0), max: Some(0), ..Default::default() };
        let catalog =
            Arc::new(Catalog::open(dir, fake.clone(), [("test".into(), no_pool)].into()).unwrap());
        catalog.make_current("test", "1").unwrap();
        let egress = Egress::open(&Default::default(), dir, &store, 0).await.unwrap();
        let index = TemplateIndex::open(dir, Default::default(), catalog.clone(), store.clone())
            .await
            .unwrap();
        let (tasks, ledger) = (Tasks::new(catalog.closing.clone()), Arc::new(Ledger::default()));
        let admission = Arc::new(Admission::new(&Default::default(), fake.clone()));
        let starter = Starter::new(fake.clone(), admission.clone(), egress.clone(), tasks.clone());
        let usage = simmer_store::UsageLog::new(store.clone());
        let pools =
            Pools::new(dir, starter, ledger.clone(), usage.clone(), catalog.clone()).unwrap();
        pools.start(&index);
        let builder = Builder::new(BuilderParts {
            collector: Collector::new(catalog.clone(), index.clone()),
            distribution: Arc::new(OneHost(index.clone())),
            memory: admission.clone(),
            backend: fake.clone(),
            catalog: catalog.clone(),
            egress: egress.clone(),
            store: store.clone(),
            images: Default::default(),
            data_dir: dir.into(),
            tasks: tasks.clone(),
            index,
        });
        let audit = AuditLog::start(store.clone(), Duration::MAX);
        let inputs = Inputs {
            data_dir: dir.into(),
            idle: IdleSettings { pause_after: Some(IDLE), to_disk_after: Some(TO_DISK) },
            uploads: Default::default(),
            ends_paused: false,
            translate: |_, _, _| Default::default(),
            backend: fake.clone(),
            store: store.clone(),
            audit: audit.clone(),
            storage: None,
            ownership: Arc::new(SoleOwner),
            tasks: tasks.clone(),
            catalog,
            builder,
            pools,
            admission,
            ledger,
            usage,
            egress,
        };
        let mut parts = assemble(inputs, |registry| registry);
        parts.recovery.read().await.unwrap();
        for work in parts.loops.drain(..) {
            tasks.spawn_loop(work);
        }
        Self { parts, fake, store, audit, _holds_clock, _folder: folder }
    }

    pub async fn create(&self, settings: Changes) -> Arc<Sandbox> {
        let new = NewSandbox { settings, ..NewSandbox::new(Origin::Template(None)) };
        self.parts.creator.create(&owner(), new, Instant::now()).await.unwrap().sandbox
    }

    pub async fn call(&self, sandbox: &Arc<Sandbox>) -> Result<Session> {
        self.parts.sandboxes.enter(sandbox, Instant::now()).await
    }

    pub fn machines_of(&self, sandbox: &Sandbox) -> Vec<Arc<FakeMachine>> {
        self.fake
            .machines()
            .into_iter()
            .filter(|it| it.id() == sandbox.id && !it.has_ended())
            .collect()
    }

    /// Lets time go by, and returns with every timer that came due finished.
    pub async fn pass(&self, time: Duration) {
        let (end, registry) = (time::Instant::now() + time, &self.parts.registry);
        loop {
            let mut quiet_rounds = 0;
            while quiet_rounds < 3 {
                let is_due =
                    registry.schedule.timers.first().is_some_and(|at| at <= time::Instant::now());
                let is_busy = is_due || registry.all().iter().any(|it| it.state().is_timer_running);
                quiet_rounds = if is_busy { 0 } else { quiet_rounds + 1 };
                tokio::task::yield_now().await;
            }
            if time::Instant::now() >= end {
                return;
            }
            let next = registry.schedule.timers.first().map_or(end, |at| at.min(end));
            time::advance(next - time::Instant::now()).await;
        }
    }
}
