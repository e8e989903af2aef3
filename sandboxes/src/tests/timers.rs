use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use simmer_pool::Place;
use simmer_runtime::Control;
use simmer_store::AuditQuery;

use super::host::{Host, IDLE, TO_DISK};
use crate::state::Stage::{self, Active, Frozen, Reclaimed, Stopped};
use crate::{Changes, Expiry, ExpiryChange, Sandbox};

const SECOND: Duration = Duration::from_secs(1);

fn stage(sandbox: &Sandbox) -> Stage {
    sandbox.state().stage
}

/// Checks that the sandbox changes from one stage to the other after `time`, and not a second sooner.
async fn changes_after(host: &Host, sandbox: &Sandbox, time: Duration, (from, to): (Stage, Stage)) {
    host.pass(time - SECOND).await;
    assert_eq!(stage(sandbox), from);
    host.pass(SECOND).await;
    assert_eq!(stage(sandbox), to);
}

#[tokio::test(start_paused = true)]
async fn an_idle_sandbox_steps_down_and_then_has_no_deadline() {
    let host = Host::start().await;
    let sandbox = host.create(Changes::default()).await;
    let call = host.call(&sandbox).await.unwrap();
    host.pass(3 * IDLE).await;
    drop(call);
    changes_after(&host, &sandbox, IDLE, (Active, Frozen)).await;
    changes_after(&host, &sandbox, TO_DISK, (Frozen, Reclaimed)).await;
    host.pass(SECOND).await;
    assert_eq!(host.parts.registry.schedule.timers.first(), None);
    assert_eq!(host.call(&sandbox).await.unwrap().activation.woken_from, Some(Place::Disk));
    assert_eq!(host.fake.machines().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_bare_sandbox_gives_up_its_machine_and_its_owner_sees_no_loss() {
    let host = Host::start().await;
    let sandbox = host.create(Changes::default()).await;
    host.machines_of(&sandbox)[0].is_bare.store(true, Relaxed);
    changes_after(&host, &sandbox, IDLE + TO_DISK, (Frozen, Stopped)).await;
    assert!(host.machines_of(&sandbox).is_empty());
    assert_eq!(host.call(&sandbox).await.unwrap().activation.memory_preserved, Some(true));
    assert_eq!(sandbox.restart(Instant::now()).await.unwrap().memory_preserved, Some(false));
}

#[tokio::test(start_paused = true)]
async fn idle_pausing_can_be_turned_off_and_on_again() {
    let host = Host::start().await;
    let idle = |seconds| Changes { idle_pause_seconds: Some(seconds), ..Changes::default() };
    let sandbox = host.create(idle(Some(0.0))).await;
    host.pass(10 * IDLE).await;
    assert_eq!(stage(&sandbox), Active);
    sandbox.update(idle(None)).await.unwrap();
    host.pass(SECOND).await;
    assert_eq!(stage(&sandbox), Frozen);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_pauses_a_busy_sandbox_and_counts_again_after_a_resume() {
    let host = Host::start().await;
    let sandbox =
        host.create(Changes { timeout_seconds: Some(Some(10)), ..Changes::default() }).await;
    let call = host.call(&sandbox).await.unwrap();
    changes_after(&host, &sandbox, 10 * SECOND, (Active, Frozen)).await;
    assert!(call.interrupt.is_cancelled() && sandbox.record().is_held());
    sandbox.resume(Instant::now()).await.unwrap();
    changes_after(&host, &sandbox, 10 * SECOND, (Active, Frozen)).await;
}

#[tokio::test(start_paused = true)]
async fn auto_delete_counts_only_unbroken_pauses_and_is_audited() {
    let host = Host::start().await;
    let sandbox =
        host.create(Changes { auto_delete_seconds: Some(Some(7200)), ..Changes::default() }).await;
    host.pass(3 * IDLE).await;
    assert_eq!(stage(&sandbox), Active, "an idle pause would lead to its deletion");
    for _ in 0..2 {
        host.call(&sandbox).await.unwrap();
        host.parts.sandboxes.pause(&sandbox, crate::Keep::All).await.unwrap();
        host.pass(7199 * SECOND).await;
        assert!(sandbox.check_exists().is_ok());
    }
    host.pass(SECOND).await;
    assert_eq!((host.parts.registry.count(), host.machines_of(&sandbox).len()), (0, 0));
    loop {
        host.audit.flush().await.unwrap();
        let query =
            AuditQuery { target: Some(sandbox.id[..8].into()), limit: 1, ..Default::default() };
        if let Some(entry) = host.audit.read(query).await.unwrap().pop() {
            break assert_eq!(entry.actor, "gateway");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_expiry_stands_still_while_the_owner_has_paused_the_sandbox() {
    let host = Host::start().await;
    let expiry = Some(ExpiryChange::New(Expiry { seconds: 20, ..Expiry::default() }));
    let sandbox = host.create(Changes { expiry, ..Changes::default() }).await;
    host.parts.sandboxes.pause(&sandbox, crate::Keep::All).await.unwrap();
    host.pass(100 * SECOND).await;
    sandbox.resume(Instant::now()).await.unwrap();
    changes_after(&host, &sandbox, 20 * SECOND, (Active, Stopped)).await;
    assert!(sandbox.check_exists().is_err());
}

#[tokio::test(start_paused = true)]
async fn a_death_is_noticed_with_no_time_passing() {
    let host = Host::start().await;
    let sandbox = host.create(Changes::default()).await;
    host.machines_of(&sandbox)[0].stop().await.unwrap();
    host.pass(Duration::ZERO).await;
    assert_eq!(stage(&sandbox), Stopped);
    assert_eq!(host.call(&sandbox).await.unwrap().activation.memory_preserved, Some(false));
}
