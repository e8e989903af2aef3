use std::time::Duration;

use serde_json::json;

use super::server::Server;
use super::{Sandbox, Shared, queues, refusal, thing};
use crate::batches::Writer;
use crate::network_log::{Grown, KEPT_OF_A_KIND};
use crate::sql::sql;
use crate::{
    AuditEntry, AuditLog, AuditQuery, NetworkEntry, NetworkLog, NetworkQuery, Refusal,
    SandboxNames, SecretUse, Store, Transfer,
};

const HOSTILE: &str = "'; -- $1 ? \\ \"é🦀";

async fn documents_are_replaced_and_deleted(store: &Store) {
    let [first, second] = ["1", "a\0b"].map(|text| -> Shared { thing("a", HOSTILE, text) });
    store.put(&first).await.unwrap();
    store.put(&second).await.unwrap();
    assert_eq!(store.get("a").await.unwrap(), Some(second));
    assert_eq!(store.missing::<Shared>(&["a".into(), "b".into()]).await.unwrap(), ["b"]);
    assert_eq!(store.get::<Shared>("\0").await.unwrap(), None);
    store.delete::<Shared>("a").await.unwrap();
    store.replace(&first).await.unwrap();
    assert_eq!(store.all::<Shared>().await.unwrap(), []);
}

async fn a_batch_with_a_taken_name_writes_nothing(store: &Store) {
    let first: Sandbox = thing("a", HOSTILE, "");
    store.insert(std::slice::from_ref(&first), None).await.unwrap();
    let batch: [Sandbox; 2] = [thing("b", "free", ""), thing("c", HOSTILE, "")];
    assert_eq!(refusal(store.insert(&batch, None).await), Refusal::Taken);
    store.save(&Sandbox { text: "saved".into(), ..first }).await.unwrap();
    let own = store.reclaim::<Sandbox>().await.unwrap();
    assert_eq!(own.iter().map(|it| (&*it.id, &*it.text)).collect::<Vec<_>>(), [("a", "saved")]);
    store.remove(&own[0]).await.unwrap();
    assert_eq!(store.all::<Sandbox>().await.unwrap(), []);
}

async fn a_setting_is_made_once(store: &Store) {
    for offered in ["first", "second"] {
        assert_eq!(store.setting_or("made", || Ok(offered.into())).await.unwrap(), "first");
    }
    store.set_setting("made", HOSTILE).await.unwrap();
    assert_eq!(store.setting("made").await.unwrap().unwrap(), HOSTILE);
}

fn entry(target: Option<&str>) -> AuditEntry {
    AuditEntry {
        target: target.map(Into::into),
        ..AuditEntry::new("team", "key", "GET /".into(), 200)
    }
}

pub async fn targets(log: &AuditLog) -> Vec<Option<String>> {
    let query = AuditQuery { team_id: Some("team".into()), limit: 10, ..Default::default() };
    log.read(query).await.unwrap().into_iter().map(|entry| entry.target).collect()
}

async fn the_audit_log_takes_any_text_and_no_change(store: &Store) {
    let log = AuditLog::start(store.clone(), Duration::MAX);
    for target in [None, Some(HOSTILE), Some("a\0")] {
        log.append(entry(target)).await;
    }
    assert_eq!(targets(&log).await, [Some("a\u{fffd}".into()), Some(HOSTILE.into()), None]);
    assert!(store.run(&[sql!("UPDATE audit SET status = 500")]).await.is_err());
}

async fn the_audit_log_finds_a_sandbox_by_each_name_and_takes_an_older_spool(store: &Store) {
    let (now, text) = (simmer_protocol::unix_ms(), |it: &str| json!({"Text": it}));
    let seven = json!([[{"Number": now}, text("past"), text("key"), text("GET /"), text("acme"), {"Number": 200}, {"Text": null}]]);
    std::fs::write(store.data_dir.join("audit.spool"), seven.to_string()).unwrap();
    let log = AuditLog::start(store.clone(), Duration::MAX);
    let sandbox = SandboxNames {
        id: "0123456789".into(),
        tenant: Some("acme".into()),
        name: Some("shop".into()),
    };
    log.append(AuditEntry { team_id: "now".into(), sandbox: Some(sandbox), ..entry(Some("acme")) })
        .await;
    for (target, teams) in [
        ("acme", &["now", "past"][..]),
        ("shop", &["now"]),
        ("012345678", &["now"]),
        ("01234567x", &[]),
    ] {
        let (target, action) = (Some(target.into()), Some("get".into()));
        let found =
            log.read(AuditQuery { target, action, limit: 10, ..Default::default() }).await.unwrap();
        assert_eq!(found.iter().map(|it| &*it.team_id).collect::<Vec<_>>(), teams);
    }
}

async fn a_flood_of_connections_pushes_out_only_its_own_kind_and_sandbox(store: &Store) {
    let entry = |sandbox: &str, request| NetworkEntry {
        at_ms: simmer_protocol::unix_ms(),
        sandbox_id: sandbox.into(),
        request,
        ..NetworkEntry::default()
    };
    let (secret_id, method, path) = ("s".into(), "GET".into(), "/".into());
    let used =
        SecretUse { secret_id, method, path, status: 200, upstream_status: None, latency_ms: 0 };
    let flood = (0..KEPT_OF_A_KIND + 5).map(|_| entry("a", None));
    let (log, mut writer) = (NetworkLog::start(store.clone()), Grown::default());
    for entry in [entry("a", Some(used)), entry("b", None)].into_iter().chain(flood) {
        writer.row(&entry);
        while !log.offer(entry.clone()) {
            log.flush().await.unwrap();
        }
    }
    log.flush().await.unwrap();
    store.run(&writer.pruning()).await.unwrap();

    let kept = log.read(NetworkQuery { limit: 20_000, ..NetworkQuery::default() }).await.unwrap();
    let ids: Vec<_> = kept.iter().rev().map(|(id, _)| *id).collect();
    assert_eq!((&ids[..3], ids.len() as i64), (&[1, 2, 8][..], KEPT_OF_A_KIND + 2));
    let by_status = NetworkQuery { status: Some(200..=299), limit: 5, ..NetworkQuery::default() };
    assert_eq!(log.read(by_status).await.unwrap().len(), 1);
}

async fn check(store: &Store) {
    documents_are_replaced_and_deleted(store).await;
    a_batch_with_a_taken_name_writes_nothing(store).await;
    a_setting_is_made_once(store).await;
    queues::cancelled_jobs_push_out_no_result(store).await;
    queues::a_full_receiver_is_passed_over(store).await;
    queues::brief_events_keep_one_field(store).await;
    the_audit_log_takes_any_text_and_no_change(store).await;
    the_audit_log_finds_a_sandbox_by_each_name_and_takes_an_older_spool(store).await;
    a_flood_of_connections_pushes_out_only_its_own_kind_and_sandbox(store).await;
}

#[tokio::test]
async fn on_sqlite() {
    let folder = tempfile::tempdir().unwrap();
    check(&Store::open(folder.path()).await.unwrap()).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL, which `make test` gives it"]
async fn on_postgresql() {
    let server = Server::start();
    check(&server.host("a").await.store).await;
}

#[tokio::test]
async fn a_flush_fails_with_its_write_and_a_full_disk_only_delays_an_entry() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).await.unwrap();
    let log = AuditLog::start(store.clone(), Duration::MAX);
    let large = "x".repeat(100_000);
    store.run(&[sql!("PRAGMA max_page_count = 1")]).await.unwrap();
    log.append(entry(Some(&large))).await;
    assert!(log.flush().await.is_err());
    store.run(&[sql!("PRAGMA max_page_count = 100000")]).await.unwrap();
    log.flush().await.unwrap();
    assert_eq!(targets(&log).await, [Some(large)]);
}

#[tokio::test]
async fn a_backlog_of_several_batches_is_pruned_at_once() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).await.unwrap();
    let log = AuditLog::start(store.clone(), Duration::MAX);
    for _ in 0..3 * crate::batches::PRUNE_BATCH {
        log.append(AuditEntry { at_ms: 1, ..entry(None) }).await;
    }
    log.flush().await.unwrap();
    let _pruning = AuditLog::start(store.clone(), Duration::from_secs(60));
    let emptied = async {
        while !store.run(&[sql!("SELECT id FROM audit LIMIT 1")]).await.unwrap().is_empty() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    // Less than the time between two rounds.
    tokio::time::timeout(Duration::from_secs(15), emptied).await.unwrap();
}

#[tokio::test]
async fn users_files_without_their_database_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir_all(folder.path().join("sandboxes/one")).unwrap();
    std::fs::write(folder.path().join("simmer.db"), "").unwrap();
    let error = Store::open(folder.path()).await.err().unwrap();
    assert!(error.to_string().contains("simmer.db"), "{error}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL, which `make test` gives it"]
async fn records_move_from_one_to_the_other_and_logs_go_on() {
    let server = Server::start();
    let folder = tempfile::tempdir().unwrap();
    let before = Store::open(folder.path()).await.unwrap();
    let (secret, sandbox): (Shared, Sandbox) = (thing("s", "s", "\0"), thing("a", HOSTILE, "x"));
    super::add_team(&before).await;
    before.put(&secret).await.unwrap();
    before.insert(std::slice::from_ref(&sandbox), None).await.unwrap();
    let log = AuditLog::start(before.clone(), Duration::MAX);
    log.append(entry(None)).await;
    log.flush().await.unwrap();
    before.close().await;

    drop(Transfer::begin(folder.path(), &server.url()).await.unwrap());
    let mut transfer = Transfer::begin(folder.path(), &server.url()).await.unwrap();
    transfer.copy_owned::<Sandbox>().await.unwrap();
    transfer.finish().await.unwrap();

    assert!(Store::open(folder.path()).await.is_err());
    let after = Store::connect(folder.path(), &server.url(), Duration::ZERO).await.unwrap();
    assert_eq!(after.all::<Shared>().await.unwrap(), [secret]);
    assert_eq!(after.reclaim::<Sandbox>().await.unwrap(), [Sandbox { fence: 1, ..sandbox }]);
    let log = AuditLog::start(after, Duration::MAX);
    log.append(entry(Some("new"))).await;
    assert_eq!(targets(&log).await, [Some("new".into()), None]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL, which `make test` gives it"]
async fn an_outage_delays_a_write_and_loses_no_entry() {
    let server = Server::start();
    let host = server.host("a").await;
    let log = AuditLog::start(host.store.clone(), Duration::MAX);
    server.stop();
    log.append(entry(Some("during"))).await;
    log.flush().await.unwrap();
    let store = host.store.clone();
    let write = tokio::spawn(async move { store.set_setting("late", "yes").await });
    server.go_on();
    write.await.unwrap().unwrap();
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(targets(&log).await, [Some("during".into())]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL, which `make test` gives it"]
async fn a_batch_that_is_sent_again_is_written_once_and_one_that_is_only_alike_twice() {
    let server = Server::start();
    let (host, same) = (server.host("a").await, entry(Some("same")));
    // A new log does not know that the last one's batch was written.
    for (batches, total) in [(1, 1), (1, 1), (2, 2)] {
        let log = AuditLog::start(host.store.clone(), Duration::MAX);
        for _ in 0..batches {
            log.append(same.clone()).await;
            log.flush().await.unwrap();
        }
        assert_eq!(targets(&log).await.len(), total);
    }
}
