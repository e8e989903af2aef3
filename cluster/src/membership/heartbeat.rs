//! Taking the lease, and renewing it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use simmer_runtime::watchdog;
use simmer_store::{NewHost, Store};

use super::Membership;
use crate::roster::Report;

pub fn period(lease: Duration) -> Duration {
    (lease / 10).min(Duration::from_secs(1))
}

/// Waits out the lease that this host held before a reboot. With no `lease` it must be alone.
pub async fn register(
    store: &Store,
    name: &str,
    data_dir: &Path,
    lease: Option<Duration>,
    report: &Report,
) -> Result<NewHost> {
    let (boot, folder) =
        (std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?, data_dir.metadata()?);
    let place = format!("{} {} {}", boot.trim(), folder.dev(), folder.ino());
    let host = NewHost { name: name.into(), place, lease, report: serde_json::to_string(report)? };
    let began = Instant::now();
    while !store.join(&host).await? {
        ensure!(
            began.elapsed() < 2 * lease.unwrap_or_default(),
            "a running host has this data folder's identity: give each host a folder of its own, not a copy"
        );
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    Ok(host)
}

pub async fn keep_beating(membership: Arc<Membership>, mut host: NewHost) {
    let (mut losses, mut was_well) = (None, true);
    loop {
        let next = tokio::time::Instant::now() + membership.period();
        let outcome = beat(&membership, &mut host, &mut losses, was_well).await;
        match (&outcome, was_well) {
            (Err(error), true) => {
                tracing::error!(error = format!("{error:#}"), "cannot renew the lease")
            }
            (Ok(()), false) => tracing::info!("the database answers again"),
            _ => {}
        }
        was_well = outcome.is_ok();
        if !was_well {
            // A watchdog must be there to freeze whatever still starts.
            let _ = membership.watchdog.allow_until(membership.lease_state.borrow().deadline);
        }
        let _ = tokio::time::timeout_at(next, membership.hurry.notified()).await;
    }
}

async fn beat(
    membership: &Membership,
    host: &mut NewHost,
    losses: &mut Option<i64>,
    is_unbroken: bool,
) -> Result<()> {
    membership.lease_state.send_modify(|state| state.begun += 1);
    host.report = serde_json::to_string(&*membership.report.lock())?;
    let (lease, sent) = (membership.settings.lease, watchdog::now());
    let beat = membership.store.renew(host, membership.seen(), lease / 4).await?;
    let found = beat.hosts.iter().find(|row| row.id == membership.id()).map(|own| own.losses);
    if found.is_none() {
        *losses = None;
        let rejoined = membership.store.join(host).await?;
        anyhow::bail!(match rejoined {
            true => "this host was removed, and has joined again",
            false => "a copy of this data folder has taken its place",
        });
    }
    let roster = membership.roster().next(beat.hosts, Instant::now(), is_unbroken);
    *membership.roster.write() = roster.into();

    let before = *membership.lease_state.borrow();
    let alarms = before.alarms + u64::from(std::mem::replace(losses, found) != found);
    // Others count the lease from when they saw this beat, which is after it was sent.
    let deadline = if alarms == before.answered { sent + lease / 10 * 9 } else { before.deadline };
    let allowed = membership.watchdog.allow_until(deadline);
    membership.lease_state.send_modify(|lease_state| {
        (lease_state.alarms, lease_state.tick, lease_state.done) =
            (alarms, beat.tick, lease_state.begun);
        lease_state.deadline = if allowed.is_ok() { deadline } else { lease_state.deadline };
    });
    allowed
}
