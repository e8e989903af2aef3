//! Routing in a cluster with few tenant records and in one with many, side by side.

use anyhow::ensure;
use serde_json::Value;

use super::calls::EXEC_GAP;
use super::rig::{Cluster, Rig};
use super::{show, turns};
use crate::bench::findings::Bound::AtMost;
use crate::bench::findings::Findings;
use crate::bench::series::{Series, p50, ratio};
use crate::bench::tenant::{ACTIVE, exec_from};
use crate::bench::workload::Workload;
use crate::client;
use crate::outcome::{Answer, Failure, Outcome};

const UPLOADS: &str = "evict_after = '1s'";
/// Occurs nowhere else in a record, and is as long as its copies' keys.
const ORIGINAL: &str = "tenant-original";
/// Rows to a statement, so that Ctrl-C is soon noticed.
const BATCH: u64 = 100_000;
const BUSY: [&str; 3] = ["tenants", "busy", "exec"];

pub struct Seeded {
    pub cluster: Cluster,
    pub records: u64,
    pub bytes_each: f64,
}

/// Returns the cluster with many.
pub async fn run(rig: &Rig<'_>, found: &mut Findings) -> anyhow::Result<Seeded> {
    let (pace, args) = (&rig.bench.pace, &rig.bench.args);
    let many = args.records.unwrap_or(args.size(1_000_000, 20_000));
    let few = many / 100;
    let requests = args.size(300, 50).min(few);
    found.note(format!(
        "Two clusters, whose {few} and {many} tenant records are copies of one that is in storage, \
         take {requests} calls of each kind in turn. A first call gets a random tenant that no \
         host has seen, which takes a lookup and a write. A cached forward is `echo` on an active \
         tenant of the other host."
    ));
    let both = [seed(rig, "few", few).await?, seed(rig, "many", many).await?];
    for Seeded { cluster, .. } in &both {
        for host in [&cluster.owner, &cluster.other] {
            host.client.exec(&BUSY, &Workload::Echo.program(0), None).await?;
        }
    }
    rig.flush().await?;

    let [mut firsts, mut forwards] = [(); 2].map(|()| [(); 2].map(|()| Series::default()));
    for serial in 0..requests {
        for turn in turns(serial) {
            let (host, program) = (&both[turn].cluster.other, Workload::Echo.program(serial));
            pace.sleep(EXEC_GAP).await?;
            forwards[turn].time(exec_from(&host.client, &BUSY, &program, ACTIVE)).await;
        }
    }
    for Seeded { cluster, .. } in &both {
        cluster.ensure_forwarded(requests + 1).await?;
        cluster.delete(BUSY[1]).await?;
    }
    let chosen = [few, many].map(|records| {
        rand::seq::index::sample(&mut rand::rng(), records as usize, requests as usize).into_vec()
    });
    for serial in 0..requests {
        for turn in turns(serial) {
            pace.sleep(EXEC_GAP).await?;
            firsts[turn].time(first_call(&both[turn].cluster, chosen[turn][serial as usize])).await;
        }
    }

    for (kind, [at_few, at_many]) in [("First call", firsts), ("Cached forward", forwards)] {
        let label = |records| format!("{kind}, {records} records");
        let [at_few, at_many] = show(found, [(label(few), at_few), (label(many), at_many)]);
        let growth = ratio(p50(&at_many), p50(&at_few));
        found.target(format!("{kind}: p50 at {many} over at {few}"), growth, AtMost(1.5), "×");
    }
    let [_, crowded] = both;
    Ok(crowded)
}

async fn first_call(cluster: &Cluster, number: usize) -> Outcome {
    let key = format!("tenant-{number:08}");
    let tenant: Value = client::json(cluster.other.client.get(&["tenants", &key])).await?;
    if tenant["key"] != *key || tenant["paused_in"] != "storage" {
        return Err(Failure::wrong_answer(format!("for {key}: {tenant}")));
    }
    Ok(Answer::default())
}

/// A new cluster with that many tenants that have no owner.
async fn seed(rig: &Rig<'_>, name: &'static str, records: u64) -> anyhow::Result<Seeded> {
    let (cluster, postgres) = (rig.cluster(name, 0, UPLOADS).await?, &rig.postgres);
    let id = cluster.create(ORIGINAL).await?.sandbox_id;
    rig.evict(&cluster, &[ORIGINAL]).await?;
    let size = "SELECT pg_total_relation_size('sandboxes'), count(*) FROM sandboxes";
    let [before, _] = postgres.numbers(name, size).await?;
    for first in (0..records).step_by(BATCH as usize) {
        rig.bench.pace.check()?;
        let last = records.min(first + BATCH) - 1;
        let copy = format!(
            "INSERT INTO sandboxes (id, team_id, name, record, owner, fence, written, created_us, \
                                    once, is_paused, due_ms, tags)
             SELECT new_id, team_id, key, replace(replace(record, id, new_id), name, key), NULL, \
                    fence, written, created_us + n + 1, once, is_paused, due_ms, tags
             FROM (SELECT * FROM sandboxes WHERE id = '{id}') AS original,
                  (SELECT n, md5(n::text)::uuid::text AS new_id, \
                          'tenant-' || lpad(n::text, 8, '0') AS key
                   FROM generate_series({first}, {last}) AS n) AS copies"
        );
        postgres.run(name, &copy).await?;
    }
    // Or the server would do both by itself, during the measurement.
    postgres.run(name, "VACUUM ANALYZE sandboxes").await?;
    postgres.run(name, "CHECKPOINT").await?;
    let [after, count] = postgres.numbers(name, size).await?;
    ensure!(count as u64 == records + 1, "{count} records were made, not {}", records + 1);
    Ok(Seeded { cluster, records, bytes_each: (after - before) / records as f64 })
}
