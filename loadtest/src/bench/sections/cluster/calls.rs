//! `/run` in a cluster and on a single host, and an exec with and without forwarding.

use std::time::Duration;

use anyhow::ensure;

use super::rig::{Cluster, Rig};
use super::{judge_tail, show, turns};
use crate::bench::findings::Bound::{AtMost, Below};
use crate::bench::findings::Findings;
use crate::bench::series::{Series, p50, ratio};
use crate::bench::settings::{POOL, Settings};
use crate::bench::tenant::{ACTIVE, exec_from};
use crate::bench::workload::Workload;

/// Lets the last sandbox's teardown finish, which no route shows.
const RUN_GAP: Duration = Duration::from_millis(40);
pub const EXEC_GAP: Duration = Duration::from_millis(5);

pub async fn run(rig: &Rig<'_>, found: &mut Findings) -> anyhow::Result<()> {
    let cluster = rig.cluster("calls", POOL, "").await?;
    fresh(rig, found, &cluster).await?;
    forwarded(rig, found, &cluster).await
}

async fn fresh(rig: &Rig<'_>, found: &mut Findings, cluster: &Cluster) -> anyhow::Result<()> {
    let (pace, requests) = (&rig.bench.pace, rig.bench.args.size(250, 20));
    found.note(format!(
        "From request to the checked output of `echo`, for {requests} warm claims on each host, \
         one at a time and in turn."
    ));
    let single = rig.host(Settings::pool(POOL)).await?;
    rig.flush().await?;
    let (hosts, mut series) = ([&single, &cluster.owner], [(); 2].map(|()| Series::default()));
    for serial in 0..requests {
        for turn in turns(serial) {
            let (host, program) = (hosts[turn], Workload::Echo.program(serial));
            pace.sleep(RUN_GAP).await?;
            series[turn].time(exec_from(&host.client, &["run"], &program, "warm")).await;
            host.refilled(pace).await?;
        }
    }
    let spilled = cluster.metric(r#"simmer_forwarded_total{reason="spill"}"#).await?;
    ensure!(spilled == 0.0, "{spilled} claims were served by a peer");

    let ([alone, member], label) = (series, "/run in a cluster");
    let [alone, member] =
        show(found, [("/run on a single host".into(), alone), (label.into(), member)]);
    let cost = ratio(p50(&member), p50(&alone));
    found.target(format!("{label}: p50 over a single host's"), cost, AtMost(1.1), "×");
    judge_tail(found, label, &member);
    Ok(())
}

async fn forwarded(rig: &Rig<'_>, found: &mut Findings, cluster: &Cluster) -> anyhow::Result<()> {
    let (pace, requests) = (&rig.bench.pace, rig.bench.args.size(500, 50));
    found.note(format!(
        "`echo` on one active tenant, {requests} times through each host, in turn. The link is \
         on loopback, so a real network adds its round trip."
    ));
    let (hosts, route) = ([&cluster.owner, &cluster.other], ["tenants", "busy", "exec"]);
    for host in hosts {
        host.client.exec(&route, &Workload::Echo.program(0), None).await?;
    }
    cluster.owner.settle(pace).await?;
    let mut series = [(); 2].map(|()| Series::default());
    for serial in 0..requests {
        for turn in turns(serial) {
            let program = Workload::Echo.program(serial);
            pace.sleep(EXEC_GAP).await?;
            series[turn].time(exec_from(&hosts[turn].client, &route, &program, ACTIVE)).await;
        }
    }

    let ([direct, passed], label) = (series, "An exec through another host");
    let [direct, passed] =
        show(found, [("An exec through its owner".into(), direct), (label.into(), passed)]);
    cluster.ensure_forwarded(requests + 1).await?;
    let added = p50(&passed).zip(p50(&direct)).map(|(passed, direct)| passed - direct);
    found.target(format!("{label}: added to p50"), added, Below(1.0), " ms");
    judge_tail(found, label, &passed);
    Ok(())
}
