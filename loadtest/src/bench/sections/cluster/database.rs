//! What an idle host, a create and a record cost the database, by PostgreSQL's own statistics.

use std::time::{Duration, Instant};

use anyhow::ensure;

use super::records::Seeded;
use super::rig::Rig;
use crate::bench::findings::Findings;
use crate::bench::postgres::MAINTENANCE;
use crate::table::Table;

/// An idle connection may keep its statistics to itself for 10 s.
const REPORTED: Duration = Duration::from_secs(11);
const HOSTS: f64 = 2.0;

struct Usage {
    at: Instant,
    transactions: f64,
    busy_ms: f64,
}

pub async fn run(rig: &Rig<'_>, found: &mut Findings, seeded: &Seeded) -> anyhow::Result<()> {
    let (Seeded { cluster, records, bytes_each }, creates) = (seeded, rig.bench.args.size(50, 10));
    found.note(format!(
        "With {records} records. Busy time is what connections spent in statements, waiting for \
         the disk included. A create is the mean of {creates} new tenants, less the idle hosts' \
         share of that time."
    ));
    let start = usage(rig, cluster.name).await?;
    let idle = usage(rig, cluster.name).await?;
    for number in 0..creates {
        cluster.create(&format!("new-{number}")).await?;
    }
    let end = usage(rig, cluster.name).await?;
    for number in 0..creates {
        cluster.delete(&format!("new-{number}")).await?;
    }

    let costs = |read: fn(&Usage) -> f64| {
        let idle_rate = (read(&idle) - read(&start)) / (idle.at - start.at).as_secs_f64();
        let added = read(&end) - read(&idle) - idle_rate * (end.at - idle.at).as_secs_f64();
        (idle_rate / HOSTS, added / f64::from(creates))
    };
    let (transactions, busy_ms) = (costs(|usage| usage.transactions), costs(|usage| usage.busy_ms));
    ensure!(transactions.0 > 0.0 && transactions.1 > 0.0, "the statistics show no work");
    let mut table = Table::new(["Database", "Measured"]);
    for (name, value) in [
        ("A tenant's record with its indexes, bytes", *bytes_each),
        ("An idle host, transactions a second", transactions.0),
        ("An idle host, busy ms a second", busy_ms.0),
        ("A create, transactions", transactions.1),
        ("A create, busy ms", busy_ms.1),
    ] {
        table.row([name.into(), found.figure(name, value)]);
    }
    found.table(&table);
    Ok(())
}

/// Waits until all that has been done is counted.
async fn usage(rig: &Rig<'_>, database: &str) -> anyhow::Result<Usage> {
    rig.bench.pace.sleep(REPORTED).await?;
    let query = format!(
        "SELECT xact_commit + xact_rollback, active_time FROM pg_stat_database \
         WHERE datname = '{database}'"
    );
    let [transactions, busy_ms] = rig.postgres.numbers(MAINTENANCE, &query).await?;
    Ok(Usage { at: Instant::now(), transactions, busy_ms })
}
