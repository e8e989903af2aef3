//! Pools and claims, on the fake backend.

use std::sync::Arc;
use std::time::{Duration, Instant};

use simmer_common::{DEFAULT_TEAM, Result, Tasks};
use simmer_egress::Egress;
use simmer_runtime::fake::Fake;
use simmer_runtime::{Control, Lifetime};
use simmer_snapshotter::{Catalog, Settings, TemplateIndex};
use simmer_store::Store;
use tempfile::TempDir;

use crate::{Admission, Owner, Pool, Pools, Run, Session, Source, Starter, Wants};

struct Rig {
    pools: Arc<Pools>,
    pool: Arc<Pool>,
    tasks: Tasks,
    fake: Arc<Fake>,
    _folder: TempDir,
}

impl Rig {
    /// Starts with one template, and a full pool of `size`.
    async fn start(size: u32) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (dir, version) = (folder.path(), folder.path().join("templates/test/1"));
        std::fs::create_dir_all(&version).unwrap();
        std::fs::write(version.join("template.json"), "{}").unwrap();
        let (fake, store) = (Fake::new(dir).unwrap(), Store::open(dir).await.unwrap());
        let bounds = Settings { min: Some(size), max: Some(size), ..Default::default() };
        let catalog =
            Arc::new(Catalog::open(dir, fake.clone(), [("test".into(), bounds)].into()).unwrap());
        catalog.make_current("test", "1").unwrap();
        let usage = simmer_store::UsageLog::new(store.clone());
        let egress = Egress::open(&Default::default(), dir, &store, 0).await.unwrap();
        let templates =
            TemplateIndex::open(dir, Default::default(), catalog.clone(), store).await.unwrap();
        let tasks = Tasks::new(catalog.closing.clone());
        let admission = Admission::new(&Default::default(), fake.clone()).into();
        let starter = Starter::new(fake.clone(), admission, egress, tasks.clone());
        let pools = Pools::new(dir, starter, Arc::default(), usage, catalog).unwrap();
        pools.start(&templates);
        let pool = pools.of(&templates.current("test").unwrap()).unwrap();
        let rig = Self { pools, pool, tasks, fake, _folder: folder };
        rig.until_ready(size as usize, 0).await;
        rig
    }

    async fn run(&self) -> Session {
        let owner = Owner { team_id: DEFAULT_TEAM.into(), quotas: Default::default() };
        let run = Run {
            language: None,
            network: Default::default(),
            needs_lasting: false,
            is_internal: false,
            arrived: Instant::now(),
        };
        self.pools.run(&owner, &self.pool.template(), run).await.unwrap()
    }

    async fn create(&self) -> Result<Source> {
        let wants = Wants {
            language: None,
            network: true,
            secrets: false,
            lifetime: Lifetime::Lasting,
            durable: true,
        };
        Ok(self.pool.claim(DEFAULT_TEAM, wants).await?.1)
    }

    async fn until_ready(&self, lasting: usize, one_call: usize) {
        let counts = || {
            [Lifetime::Lasting, Lifetime::OneCall].map(|it| self.pool.stock.lock().count_ready(it))
        };
        until(|| counts() == [lasting, one_call]).await;
    }

    fn made(&self, lifetime: Lifetime) -> usize {
        self.fake.machines().iter().filter(|machine| machine.lifetime == lifetime).count()
    }
}

#[track_caller]
fn until(holds: impl Fn() -> bool) -> impl Future<Output = ()> {
    let (caller, deadline) =
        (std::panic::Location::caller(), Instant::now() + Duration::from_secs(30));
    async move {
        while !holds() {
            assert!(Instant::now() < deadline, "gave up waiting at {caller}");
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }
}

#[tokio::test]
async fn runs_are_refilled_with_sandboxes_for_one_call_and_each_is_destroyed() {
    let rig = Rig::start(2).await;
    let mut used = Vec::new();
    for _ in 0..20 {
        used.push(rig.run().await.machine.clone());
    }
    assert_eq!(rig.made(Lifetime::Lasting), 2);
    until(|| used.iter().all(|machine| machine.has_ended())).await;
    rig.tasks.closing().cancel();
    rig.tasks.wait().await;
    assert!(rig.fake.machines().iter().all(|machine| machine.has_ended()));
}

#[tokio::test]
async fn runs_leave_a_member_for_a_create_which_never_gets_a_sandbox_for_one_call() {
    let rig = Rig::start(4).await;
    for _ in 0..50 {
        rig.run().await;
    }
    rig.until_ready(1, 3).await;
    assert_eq!(rig.made(Lifetime::Lasting), 4, "runs have used up lasting members");
    *rig.fake.failure.lock() = Some("no more");
    assert_eq!(rig.create().await.unwrap(), Source::Warm);
    assert!(rig.create().await.is_err_and(|error| error.to_string().contains("no more")));
}

#[tokio::test]
async fn a_failing_refill_shows_its_cause_until_one_succeeds() {
    let rig = Rig::start(1).await;
    *rig.fake.failure.lock() = Some("out of order");
    rig.run().await;
    until(|| rig.pool.status().error.as_deref() == Some("out of order")).await;
    *rig.fake.failure.lock() = None;
    until(|| rig.pool.status().ready == 1).await;
    assert_eq!(rig.pool.status().error, None);
}
