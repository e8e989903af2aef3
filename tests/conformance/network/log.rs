//! The network log, and the audit trail of a secret.

use serde_json::{Value, json};

use super::support::{REFUSED, add_secret, bearer};
use super::world::{A, B, C, World};
use crate::harness::{Api, eventually};

/// The rows of a page of either list.
async fn rows(api: &Api, path: &str) -> Vec<Value> {
    let page = api.get(path).await.expect(200);
    page.get("data").unwrap_or(&page).as_array().unwrap().clone()
}

/// The one row that has all these fields.
fn find(rows: &[Value], fields: &Value) -> Result<Value, String> {
    let wanted = fields.as_object().unwrap();
    match Vec::from_iter(rows.iter().filter(|row| wanted.iter().all(|(k, v)| row[k] == *v)))[..] {
        [row] => Ok(row.clone()),
        _ => Err(format!("not exactly one {fields} in {}", Value::from(rows))),
    }
}

#[apply(case)]
async fn connections_and_uses_of_a_secret_are_logged_filtered_and_paged() {
    let world = World::new().await;
    let gateway = world.gateway().start().await;
    let secret = add_secret(&gateway, "key", "real-value", &["b.test"], bearer()).await;
    let network = json!({"allow_out": ["*.a.test", "b.test", "93.184.217.0/24"]});
    let settings = json!({"name": "logged", "network": network, "secrets": {"KEY": "key"}});
    let sandbox = gateway.create(settings).await;
    let uses = r#"get -H "Authorization: Bearer $KEY" -w '%{http_code} ' -o /dev/null \
        'https://b.test/status/{200?private=1,404,503}' -o /dev/null https://b.test:8443/lost"#;
    sandbox
        .check(&[
            (r"say 93.184.217.3 7 'twelve bytes\n'", "twelve bytes"),
            ("http x.a.test", A),
            ("greet 93.184.217.3 26", REFUSED),
            ("hear 1.1.1.1", REFUSED),
            ("lookup no.test", REFUSED),
            ("get https://b.test/without", B),
            (uses, "200 404 503 502"),
        ])
        .await;

    let log = sandbox.route("network");
    let expected = [
        json!({"kind": "connection", "dst_ip": C, "dst_port": 7, "verdict": "allowed",
            "match_rule": "93.184.217.0/24", "bytes_sent": 13, "bytes_recv": 13}),
        json!({"host": "x.a.test", "dst_ip": A, "dst_port": 80, "match_rule": "*.a.test"}),
        json!({"dst_ip": C, "dst_port": 26, "verdict": "failed"}),
        json!({"dst_ip": "1.1.1.1", "dst_port": 25, "verdict": "blocked"}),
        json!({"kind": "request", "host": "b.test", "method": "GET", "path": "/status/200",
            "status": 200, "upstream_status": 200, "secret_id": secret["id"]}),
        json!({"kind": "request", "path": "/lost", "status": 502, "upstream_status": null}),
    ];
    let all = eventually("the log to be written", async || {
        let all = rows(&gateway, &log).await;
        expected.iter().try_for_each(|fields| find(&all, fields).map(drop))?;
        Ok(all)
    })
    .await;
    assert!(find(&all, &expected[5]).unwrap()["error_code"].is_string(), "{all:?}");
    assert!(find(&all, &expected[4]).unwrap()["latency_ms"].is_number(), "{all:?}");
    let refused_name = |row: &Value| row["host"] == "no.test" && row["dst_port"] == 53;
    assert!(all.iter().any(|row| refused_name(row) && row["verdict"] == "blocked"), "{all:?}");
    let text = Value::from(all.clone()).to_string();
    assert!(!text.contains("real-value") && !text.contains("private"), "{text}");

    // Later entries may still come, so every list starts below the newest of these.
    let ids = |rows: &[Value]| Vec::from_iter(rows.iter().map(|row| row["id"].as_u64().unwrap()));
    let newest = ids(&all)[0];
    assert!(ids(&all).is_sorted_by(|a, b| a > b), "{text}");
    let (mut paged, mut path) = (Vec::new(), format!("{log}?limit=3"));
    loop {
        let page = gateway.get(&path).await.expect(200);
        let data = page["data"].as_array().unwrap();
        assert!(data.len() == 3 || page["has_more"] == false, "{page}");
        paged.extend(ids(data).into_iter().filter(|&id| id <= newest));
        if page["has_more"] == false {
            break;
        }
        path = format!("{log}?limit=3&before={}", page["next_cursor"].as_str().unwrap());
    }
    assert_eq!(paged, ids(&all));
    for verdict in ["allowed", "blocked", "failed"] {
        let mut found = rows(&gateway, &format!("{log}?verdict={verdict}")).await;
        found.retain(|row| row["id"].as_u64() <= Some(newest));
        assert_eq!(found, Vec::from_iter(all.iter().filter(|r| r["verdict"] == verdict).cloned()));
    }
    assert!(rows(&gateway, &format!("{log}?since=2001-01-01T00:00:00Z")).await.len() >= all.len());
    assert_eq!(rows(&gateway, &format!("{log}?since=2999-01-01T00:00:00%2B00:00")).await.len(), 0);
    for query in ["verdict=maybe", "since=yesterday", "before=x", "limit=-1"] {
        gateway.get(&format!("{log}?{query}")).await.error(400, "bad_request");
    }

    let audit = async |query: &str| rows(&gateway, &format!("/secrets/key/audit?{query}")).await;
    let statuses =
        |rows: Vec<Value>| Value::from_iter(rows.iter().map(|row| row["status"].clone()));
    let trail = audit("").await;
    assert!(
        trail[0]["sandbox_id"] == sandbox.id && trail[0]["sandbox_name"] == "logged",
        "{trail:?}"
    );
    for (query, expected) in [
        ("", json!([502, 503, 404, 200])),
        ("limit=1", json!([502])),
        (&format!("limit=2&before={}", trail[0]["id"]), json!([503, 404])),
        ("status=2xx", json!([200])),
        ("status=4xx", json!([404])),
        ("status=5xx", json!([502, 503])),
    ] {
        assert_eq!(statuses(audit(query).await), expected, "for {query}");
    }
    let errors = audit("status=errors").await;
    assert!(errors[0] == trail[0] && !errors.contains(&trail[3]), "{errors:?}");
    gateway.get("/secrets/key/audit?status=6xx").await.error(400, "bad_request");
    assert!(gateway.get("/secrets/key").await.expect(200)["last_used_at"].is_string());

    // The trail matters most once the sandbox has gone.
    sandbox.delete().await;
    assert_eq!(ids(&audit("").await), ids(&trail));
}
