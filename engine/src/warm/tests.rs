//! Pools and claims, on the fake backend.

use std::sync::Arc;
use std::time::{Duration, Instant};

use simmer_egress::Egress;
use simmer_runtime::fake::Fake;
use simmer_runtime::{Control, Lifetime};
use simmer_snapshotter::Catalog;
use simmer_store::{AuditLog, Store};
use tempfile::TempDir;

use crate::{
    DEFAULT_TEAM, Engine, NewSandbox, Origin, Owner, Parts, Session, Settings, Source, Spill,
    UploadSettings,
};

struct Rig {
    engine: Arc<Engine>,
    fake: Arc<Fake>,
    _folder: TempDir,
}

fn owner() -> Owner {
    Owner { team_id: DEFAULT_TEAM.into(), quotas: Default::default(), spill: Spill::Never }
}

impl Rig {
    /// With one template, and a full pool of `size`.
    async fn start(size: u32) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (dir, version) = (folder.path(), folder.path().join("templates/test/1"));
        std::fs::create_dir_all(&version).unwrap();
        std::fs::write(version.join("template.json"), "{}").unwrap();
        let (fake, store) = (Fake::new(dir).unwrap(), Store::open(dir).await.unwrap());
        let bounds =
            simmer_snapshotter::Settings { min: Some(size), max: Some(size), ..Default::default() };
        let catalog = Catalog::open(dir, fake.clone(), [("test".into(), bounds)].into()).unwrap();
        catalog.make_current("test", "1").unwrap();
        let settings = Settings {
            data_dir: dir.into(),
            default_template: Some("test".into()),
            template_aliases: Default::default(),
            images: Default::default(),
            idle_pause: None,
            idle_to_disk: None,
            memory: Default::default(),
            uploads: UploadSettings { every: Duration::MAX, max_loss: None, evict_after: None },
            shares_key_file: false,
        };
        let parts = Parts {
            backend: fake.clone(),
            catalog: catalog.into(),
            egress: Egress::open(&Default::default(), dir, &store, 0).await.unwrap(),
            audit: AuditLog::start(store.clone(), Duration::MAX),
            store,
            storage: None,
            cluster: None,
        };
        let rig =
            Self { engine: Engine::start(settings, parts).await.unwrap(), fake, _folder: folder };
        rig.until_ready(size as usize, 0).await;
        rig
    }

    async fn run(&self) -> Session {
        self.engine.run(&owner(), None, None, Default::default(), Instant::now()).await.unwrap()
    }

    async fn create(&self) -> crate::Result<Source> {
        let new = NewSandbox::new(Origin::Template(None));
        let created = self.engine.create(&owner(), new, Instant::now()).await?;
        Ok(created.activation.unwrap().source)
    }

    async fn until_ready(&self, lasting: usize, one_call: usize) {
        let pool = self.engine.pool(DEFAULT_TEAM, None).await.unwrap();
        let counts =
            || [Lifetime::Lasting, Lifetime::OneCall].map(|it| pool.state.lock().count_ready(it));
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
    rig.engine.shut_down().await;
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
    until(|| rig.engine.pools()[0].error.as_deref() == Some("out of order")).await;
    *rig.fake.failure.lock() = None;
    until(|| rig.engine.pools()[0].ready == 1).await;
    assert_eq!(rig.engine.pools()[0].error, None);
}
