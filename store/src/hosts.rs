//! The hosts that share a PostgreSQL database, and their leases.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::sql::{Row, sql};
use crate::{Refusal, Store};

pub struct NewHost {
    pub name: String,
    /// Differs for a copy of the data folder, and after a reboot.
    pub place: String,
    /// `None` for a host that must stay the only one.
    pub lease: Option<Duration>,
    pub report: String,
}

#[derive(Debug, Clone)]
pub struct HostRow {
    pub id: String,
    pub name: String,
    pub lease: Duration,
    /// Grows with each renewal.
    pub beat: i64,
    /// The time since its last heartbeat, by the database's clock.
    pub silence: Duration,
    /// Grows whenever another host takes something from it.
    pub losses: i64,
    /// What it says about itself.
    pub report: String,
}

/// What a renewal finds.
pub struct Beat {
    /// The longest-serving first. This host is missing if it has been removed.
    pub hosts: Vec<HostRow>,
    /// That of the latest change to a shared record.
    pub tick: i64,
}

pub(crate) const SILENCE_MS: &str = "(extract(epoch FROM now() - beat_at) * 1000)::BIGINT";

fn read(row: &Row) -> Option<HostRow> {
    let period = |column| Duration::from_millis(row.number(column).unwrap_or(0).max(0) as u64);
    Some(HostRow {
        id: row.text(0)?,
        name: row.text(1)?,
        lease: period(2),
        beat: row.number(3)?,
        silence: period(4),
        losses: row.number(5)?,
        report: row.text(6)?,
    })
}

impl Store {
    /// Returns false while the lease of this host's id is held from another place.
    pub async fn join(&self, host: &NewHost) -> Result<bool> {
        let (id, lease_ms) = (self.host_id(), host.lease.map(|lease| lease.as_millis() as i64));
        let query = "SELECT name FROM hosts WHERE id <> $1 AND (lease_ms IS NULL OR $2 IS NULL)";
        let other = self.run(&[sql!(query, id, lease_ms)]).await?.first().and_then(|it| it.text(0));
        ensure!(
            other.is_none(),
            "the host {:?} uses this database too: hosts can share one only if all have --storage",
            other.unwrap_or_default()
        );
        let text = format!(
            "INSERT INTO hosts AS own (id, name, place, lease_ms, report) VALUES ($1, $2, $3, $4, $5) \
             ON CONFLICT (id) DO UPDATE SET name = $2, place = $3, lease_ms = $4, report = $5, \
             beat = own.beat + 1, beat_at = now(), joined_at = now() \
             WHERE own.place = $3 OR coalesce({} > own.lease_ms, true) RETURNING id",
            SILENCE_MS.replace("beat_at", "own.beat_at")
        );
        let join = async |name: &str| {
            self.run(&[sql!(&text, id, name, &*host.place, lease_ms, &*host.report)]).await
        };
        let rows = match join(&host.name).await {
            Err(error) if error.downcast_ref() == Some(&Refusal::Taken) => {
                join(&format!("{}-{}", host.name, &id[..6])).await
            }
            rows => rows,
        };
        Ok(!rows.context("cannot register this host")?.is_empty())
    }

    /// Renews the lease. `seen` is the tick up to which this host has read the changes.
    pub async fn renew(&self, host: &NewHost, seen: i64, within: Duration) -> Result<Beat> {
        // The renewal waits for whoever is taking from this host, and then sees their count.
        let text = format!(
            "WITH own AS (UPDATE hosts SET beat = beat + 1, beat_at = now(), report = $3, seen = $4 \
             WHERE id = $1 AND place = $2 RETURNING *) \
             SELECT id, name, lease_ms, beat, {SILENCE_MS}, losses, report, (SELECT tick FROM clock) \
             FROM (SELECT * FROM own UNION ALL SELECT * FROM hosts WHERE id <> $1) AS every \
             ORDER BY joined_at, id"
        );
        let renewal = sql!(text, self.host_id(), &*host.place, &*host.report, seen);
        let rows = self.postgres()?.heartbeat.attempt(&[renewal], within).await?;
        let tick = rows.first().and_then(|row| row.number(7)).unwrap_or(0);
        Ok(Beat { hosts: rows.iter().filter_map(read).collect(), tick })
    }

    /// Leaves all that it owned with no owner. Returns false if it has renewed since `beat`.
    pub async fn remove_host(&self, id: &str, beat: i64) -> Result<bool> {
        let text = "WITH gone AS (DELETE FROM hosts WHERE id = $1 AND beat = $2 RETURNING id), \
             a AS (UPDATE sandboxes SET owner = NULL WHERE owner IN (SELECT id FROM gone)), \
             b AS (UPDATE workspaces SET owner = NULL WHERE owner IN (SELECT id FROM gone)) \
             SELECT id FROM gone";
        Ok(!self.run(&[sql!(text, id, beat)]).await?.is_empty())
    }
}
