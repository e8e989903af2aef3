//! Jobs in a cluster, which belong to no host.

use serde_json::json;

use super::site::Cluster;
use super::support::{SHORT_LEASE, metric};
use crate::harness::eventually;

#[apply(case)]
async fn any_host_takes_the_jobs_of_one_that_is_lost() {
    let Some(mut cluster) = Cluster::start(&format!("{SHORT_LEASE}\njudge.parallel = 1")).await
    else {
        return;
    };
    let clients = cluster.clients::<3>();
    let sleep = |seconds: u32| json!({"run": {"command": format!("sleep {seconds}; echo up"), "timeout_s": 6000}});
    let mut held = Vec::new();
    for _ in 0..3 {
        held.push(clients[0].submit(sleep(6000)).await);
    }
    // Each host runs one, though all were given to the first.
    eventually("every host to run a job", async || {
        for client in &clients {
            let running = metric(client, "simmer_sandboxes{state=\"ephemeral\"}").await;
            (running == 1.0).then_some(()).ok_or(running.to_string())?;
        }
        Ok(())
    })
    .await;
    let queued = clients[0].submit(sleep(0)).await;
    cluster.hosts[0].kill();

    // The lost host's job waits in the queue again, since the others are busy.
    let lost = eventually("a job to be given up", async || {
        for job in &held {
            if clients[1].get(job).await.json()["status"] == "queued" {
                return Ok(job.clone());
            }
        }
        Err("all still run".into())
    })
    .await;
    for job in held.iter().filter(|job| **job != lost) {
        assert_eq!(clients[2].delete(job).await.expect(200)["status"], "cancelled");
    }
    let done = clients[1].get(&format!("{queued}?wait=60")).await.expect(200);
    assert_eq!(
        [&done["result"]["stdout"], &done["attempts"]],
        [&json!("up\n"), &json!(1)],
        "{done}"
    );
    assert_eq!(clients[2].job_becomes(&lost, "running").await["attempts"], 2);
}
