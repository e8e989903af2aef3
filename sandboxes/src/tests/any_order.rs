//! Whatever happens to a sandbox, in whatever order and overlap, its phase is true and its files stay.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use simmer_common::{Error, Result};
use simmer_runtime::{Backend, Control, Sandboxes};

use super::host::{Host, IDLE, TO_DISK, owner};
use crate::state::Stage;
use crate::{Changes, Keep, Record, Sandbox};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Action {
    Call,
    Pause,
    ShutOff,
    Resume,
    Restart,
    RollBack,
    Die,
    GoBare,
    FailStarts(bool),
    Delete,
}

async fn act(host: &Host, sandbox: &Arc<Sandbox>, action: Action) -> Result<()> {
    let (parts, now) = (&host.parts, Instant::now());
    match action {
        Action::Call => drop(host.call(sandbox).await?),
        Action::Pause => parts.sandboxes.pause(sandbox, Keep::All).await?,
        Action::ShutOff => parts.sandboxes.pause(sandbox, Keep::Files).await?,
        Action::Resume => drop(sandbox.resume(now).await?),
        Action::Restart => drop(sandbox.restart(now).await?),
        Action::RollBack => {
            let snapshot = parts.snapshots.take(&owner(), sandbox, None, None, Keep::All).await?;
            parts.snapshots.roll_back(sandbox, &snapshot.id, now).await?;
        }
        Action::Die => drop(join_all(host.machines_of(sandbox).iter().map(|it| it.stop())).await),
        Action::GoBare => {
            host.machines_of(sandbox).iter().for_each(|it| it.is_bare.store(true, Relaxed))
        }
        Action::FailStarts(fails) => *host.fake.failure.lock() = fails.then_some("no start"),
        Action::Delete => parts.sandboxes.delete(sandbox).await?,
    }
    Ok(())
}

/// Each round is some actions at once, and then a wait.
async fn play(rounds: Vec<(Vec<Action>, Duration)>) {
    let host = Host::start().await;
    let sandbox = host.create(Changes::default()).await;
    let (_, disk) = host.fake.saved_files(&host.fake.dir(&sandbox.id)).disk;
    std::fs::write(&disk, "the owner's").unwrap();
    for (actions, wait) in rounds {
        for outcome in join_all(actions.iter().map(|action| act(&host, &sandbox, *action))).await {
            let is_expected = matches!(
                outcome,
                Ok(()) | Err(Error::Conflict(_) | Error::NotFound(_) | Error::SandboxFailed(_))
            );
            assert!(is_expected, "{outcome:?}");
        }
        host.pass(wait).await;
        let stored = host.store.get::<Record>(&sandbox.id).await.unwrap();
        if actions.contains(&Action::Delete) {
            assert!(stored.is_none() && !disk.exists() && host.machines_of(&sandbox).is_empty());
            return assert_eq!(host.parts.registry.count(), 0);
        }
        let lifecycle = sandbox.lock().await.unwrap();
        let frozen: Vec<_> = host.machines_of(&sandbox).iter().map(|it| it.is_frozen()).collect();
        match lifecycle.stage() {
            Stage::Active => assert_eq!(frozen, [false]),
            Stage::Frozen | Stage::Reclaimed => assert_eq!(frozen, [true]),
            Stage::Stopped | Stage::Archived => assert!(frozen.is_empty()),
        }
        let state = sandbox.state();
        assert_eq!((state.stage, state.transition, state.calls), (lifecycle.stage(), None, 0));
        assert_eq!(state.record.paused.is_none(), state.stage == Stage::Active);
        assert!(stored.is_some() && (wait <= IDLE || state.stage != Stage::Active));
        assert_eq!(std::fs::read_to_string(&disk).unwrap(), "the owner's");
    }
    *host.fake.failure.lock() = None;
    host.call(&sandbox).await.unwrap();
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_phase_is_true_after_any_events(rounds in {
        use Action::*;
        let usual = vec![Call, Call, Pause, ShutOff, Resume, Restart, RollBack, Die, GoBare, FailStarts(true), FailStarts(false)];
        let action = prop_oneof![40 => select(usual), 1 => Just(Delete)];
        vec((vec(action, 1..4), select(vec![Duration::ZERO, IDLE / 2, IDLE * 2, TO_DISK * 2])), 1..16)
    }) {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_all().start_paused(true).build().unwrap().block_on(play(rounds));
    }
}
