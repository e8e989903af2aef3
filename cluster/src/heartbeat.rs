//! Taking the lease, and renewing it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use simmer_runtime::watchdog;
use simmer_store::{NewHost, Store};

use crate::{Cluster, Report};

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

pub async fn keep_beating(cluster: Arc<Cluster>, mut host: NewHost) {
    let (mut losses, mut was_well) = (None, true);
    loop {
        let next = tokio::time::Instant::now() + cluster.period();
        let outcome = beat(&cluster, &mut host, &mut losses, was_well).await;
        match (&outcome, was_well) {
            (Err(error), true) => {
                tracing::error!(error = format!("{error:#}"), "cannot renew the lease")
            }
            (Ok(()), false) => tracing::info!("the database answers again"),
            _ => {}
        }
        was_well = outcome.is_ok();
        if !was_well {
            // So that a watchdog is there to freeze whatever still starts.
            let _ = cluster.watchdog.allow_until(cluster.standing.borrow().deadline);
        }
        let _ = tokio::time::timeout_at(next, cluster.hurry.notified()).await;
    }
}

async fn beat(
    cluster: &Cluster,
    host: &mut NewHost,
    losses: &mut Option<i64>,
    is_unbroken: bool,
) -> Result<()> {
    cluster.standing.send_modify(|standing| standing.begun += 1);
    host.report = serde_json::to_string(&*cluster.report.lock())?;
    let (lease, sent) = (cluster.settings.lease, watchdog::now());
    let beat = cluster.store.renew(host, cluster.seen(), lease / 4).await?;
    let found = beat.hosts.iter().find(|row| row.id == cluster.id()).map(|own| own.losses);
    if found.is_none() {
        *losses = None;
        let rejoined = cluster.store.join(host).await?;
        anyhow::bail!(match rejoined {
            true => "this host was removed, and has joined again",
            false => "a copy of this data folder has taken its place",
        });
    }
    let roster = cluster.roster().next(beat.hosts, Instant::now(), is_unbroken);
    *cluster.roster.write() = roster.into();

    let before = *cluster.standing.borrow();
    let alarms = before.alarms + u64::from(std::mem::replace(losses, found) != found);
    // Others count the lease from when they saw this beat, which is after it was sent.
    let deadline = if alarms == before.answered { sent + lease / 10 * 9 } else { before.deadline };
    let allowed = cluster.watchdog.allow_until(deadline);
    cluster.standing.send_modify(|standing| {
        (standing.alarms, standing.tick, standing.done) = (alarms, beat.tick, standing.begun);
        standing.deadline = if allowed.is_ok() { deadline } else { standing.deadline };
    });
    allowed
}
