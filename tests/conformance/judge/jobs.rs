//! Jobs on one host. The cluster's tests have them on many, and the SDKs' have callbacks.

use serde_json::{Value, json};

use super::support::{python, with};
use crate::harness::{Api, Gateway, eventually, patience};
use crate::lifecycle::support::{team, text};

impl Api {
    /// Returns the job's path.
    pub async fn submit(&self, body: Value) -> String {
        let job = self.post("/jobs", body).await.expect(202);
        assert_eq!(job["status"], "queued");
        format!("/jobs/{}", text(&job, "id"))
    }

    pub async fn job_becomes(&self, job: &str, status: &str) -> Value {
        eventually(&format!("a job to be {status}"), async || {
            let found = self.get(job).await;
            if found.json()["status"] == status { Ok(found.json()) } else { Err(found.to_string()) }
        })
        .await
    }
}

fn sleeping(seconds: u32) -> Value {
    json!({"run": {"command": format!("sleep {seconds}; echo $WORD"), "env": {"WORD": "a-private-word"}, "timeout_s": 6000}})
}

#[apply(case)]
async fn a_job_gives_what_its_call_would() {
    let gateway = Gateway::start().await;
    let wait = patience().as_secs().min(300);
    let judged = gateway.submit(json!({"judge": with(python("print(1)", json!([{"expected": "2"}])), json!({"timeout_s": 600}))})).await;
    let done = gateway.get(&format!("{judged}?wait={wait}")).await.expect(200);
    assert_eq!(
        [&done["status"], &done["result"]["verdict"], &done["attempts"]],
        [&json!("done"), &json!("wrong_answer"), &json!(1)]
    );
    assert_eq!(gateway.delete(&judged).await.expect(200), done);

    let lacking = gateway.submit(json!({"run": {"language": "ruby", "code": ""}})).await;
    let failed = gateway.job_becomes(&lacking, "failed").await;
    assert!(
        failed["result"].is_null() && text(&failed["error"], "message").contains("ruby"),
        "{failed}"
    );
    for (body, cause) in [
        (json!({}), "either run or judge"),
        (json!({"run": {"comand": "true"}}), "comand"),
        (json!({"judge": python("", json!([]))}), "cases is empty"),
        (with(sleeping(0), json!({"callback_url": "http://127.0.0.1:9/"})), "closed address"),
        (with(sleeping(0), json!({"callback_url": "file:///etc/passwd"})), "HTTP URL"),
    ] {
        let message = gateway.post("/jobs", body).await.error(400, "bad_request");
        assert!(message.contains(cause), "{message}");
    }
}

#[apply(case)]
async fn the_queue_is_fair_and_a_cancelled_job_ends() {
    let gateway = Gateway::builder().config("judge.parallel = 1").start().await;
    let (first, second) = (gateway.submit(sleeping(6000)).await, gateway.submit(sleeping(0)).await);
    gateway.job_becomes(&first, "running").await;
    let (_, other) = team(&gateway, json!({"name": "other"})).await;
    other.job_becomes(&other.submit(sleeping(0)).await, "done").await;
    assert_eq!(gateway.get(&format!("{second}?wait=0.1")).await.expect(200)["status"], "queued");
    assert_eq!(gateway.delete(&first).await.expect(200)["status"], "cancelled");
    gateway.job_becomes(&second, "done").await;
    assert_eq!(gateway.get(&first).await.expect(200)["status"], "cancelled");
}

#[apply(case)]
async fn jobs_outlive_a_killed_gateway_and_then_expire() {
    let mut gateway = Gateway::builder().config("judge.parallel = 1").start().await;
    let (running, queued) = (gateway.submit(sleeping(3)).await, gateway.submit(sleeping(0)).await);
    gateway.job_becomes(&running, "running").await;
    gateway.kill();
    for name in ["simmer.db", "simmer.db-wal"] {
        let stored = std::fs::read(gateway.data().join(name)).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&stored).contains("a-private-word"));
    }
    gateway.restart().await;
    for (job, attempts) in [(&running, 2), (&queued, 1)] {
        let done = gateway.job_becomes(job, "done").await;
        assert_eq!(
            [&done["result"]["stdout"], &done["attempts"]],
            [&json!("a-private-word\n"), &json!(attempts)]
        );
    }
    gateway.terminate().await;
    gateway.configure("judge.job_retention = '1ms'");
    gateway.restart().await;
    gateway.get(&queued).await.error(404, "not_found");
}
