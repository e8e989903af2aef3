use serde_json::json;

use crate::{Event, EventQuery, JobRow, JobStatus, Store, WebhookRow, events};

pub async fn cancelled_jobs_push_out_no_result(store: &Store) {
    let job = |id: &str| {
        let (id, team_id, request) = (id.into(), "team".into(), "asked".into());
        (JobRow { id, team_id, request, ..JobRow::default() }, 1000)
    };
    store.add_jobs(&[job("done")]).await.unwrap();
    let claimed = store.claim_job("", &[]).await.unwrap().unwrap();
    assert_eq!(claimed.request, "asked");
    let done = JobRow { status: JobStatus::Done, finished_ms: Some(1), ..claimed };
    store.finish_job(&done, 10).await.unwrap();
    store.add_jobs(&[job("cancelled")]).await.unwrap();
    store.cancel_job("team", "cancelled", 2, 10).await.unwrap().unwrap();
    store.expire_jobs(0, 100).await.unwrap();
    assert!(store.job("team", "done").await.unwrap().is_some());
    assert_eq!(store.job_request("cancelled").await.unwrap().unwrap(), "");
}

fn event(id: &str, team_id: &str, data: serde_json::Value) -> Event {
    let [id, team_id, kind, sandbox_id] = [id, team_id, "kind", "sandbox"].map(String::from);
    Event { id, at_ms: 1, team_id, kind, sandbox_id, tenant: None, data }
}

pub async fn a_full_receiver_is_passed_over(store: &Store) {
    for name in ["slow", "quick"] {
        let (id, team_id) = (name.into(), name.into());
        store.put_webhook(&WebhookRow { id, team_id, ..WebhookRow::default() }).await.unwrap();
        store.run(&[events::insertion(&event(name, name, json!({})))]).await.unwrap();
    }
    let claim = async |full: &[String]| {
        let delivery = store.claim_delivery(i64::MAX - 1, i64::MAX, full).await.unwrap();
        delivery.map(|it| it.webhook_id)
    };
    assert_eq!(claim(&["slow".into()]).await.unwrap(), "quick");
    assert_eq!(claim(&["slow".into()]).await, None);
    assert_eq!(claim(&[]).await.unwrap(), "slow");
}

pub async fn brief_events_keep_one_field(store: &Store) {
    for (id, was_paused) in [("a", true), ("b", false)] {
        let data = json!({"metadata": {"note": "\"was_paused\":true"}, "was_paused": was_paused});
        store.run(&[events::insertion(&event(id, "brief", data))]).await.unwrap();
    }
    let query =
        EventQuery { team_id: "brief".into(), is_brief: true, limit: 9, ..Default::default() };
    let data: Vec<_> = store.events(&query).await.unwrap().into_iter().map(|it| it.data).collect();
    assert_eq!(data, [json!({}), json!({"was_paused": true})]);
}
