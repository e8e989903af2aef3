//! What a cluster adds to a call, and what it asks of its database and its bucket.

mod calls;
mod database;
mod records;
mod rig;
mod storage;

use std::fs;

use self::rig::Rig;
use crate::bench::findings::Bound::AtMost;
use crate::bench::findings::Findings;
use crate::bench::folder::remove_tree;
use crate::bench::series::{Series, p50, p99, ratio};
use crate::bench::{Bench, internet};
use crate::measurement::Measurement;
use crate::table::Table;

pub fn run(bench: &Bench, found: &mut Findings) -> anyhow::Result<()> {
    let scratch = bench.peers.scratch.join("cluster");
    fs::create_dir(&scratch)?;
    internet::without(async || {
        let rig = Rig::start(bench, &scratch).await?;
        found.note(format!(
            "Clusters of two gateways, PostgreSQL {} with its default settings, and SeaweedFS, \
             all on this machine's loopback. Sandboxes are of BusyBox, whose quick `echo` hides \
             little of what a cluster adds.",
            rig.postgres_version().await?
        ));
        calls::run(&rig, found).await?;
        storage::run(&rig, found).await?;
        let crowded = records::run(&rig, found).await?;
        database::run(&rig, found, &crowded).await
    })?;
    remove_tree(&scratch)
}

/// Which of two contenders takes each turn of a round. Each goes first as often as the other.
fn turns(round: u64) -> [usize; 2] {
    if round.is_multiple_of(2) { [0, 1] } else { [1, 0] }
}

/// Keeps the runs, and adds a table of them.
fn show<const N: usize>(found: &mut Findings, rows: [(String, Series); N]) -> [Measurement; N] {
    let rows = rows.map(|(label, series)| (label, series.finish()));
    rows.iter().for_each(|(label, run)| found.keep(label, run));
    let times = rows.iter().filter_map(|(label, run)| Some((&**label, run.latency.as_ref()?)));
    found.table(&Table::of_summaries("ms", times));
    rows.map(|(_, run)| run)
}

fn judge_tail(found: &mut Findings, label: &str, run: &Measurement) {
    found.target(format!("{label}: p99 over p50"), ratio(p99(run), p50(run)), AtMost(4.0), "×");
}
