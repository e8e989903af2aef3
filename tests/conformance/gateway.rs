//! The HTTP edge: keys, TLS, what it says about itself, and how it stops.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use reqwest::{Certificate, Client, Method};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Gateway, Reply, Scratch, backend, eventually, host};

#[apply(case)]
async fn only_a_valid_key_opens_the_api_and_none_is_stored() {
    let gateway = Gateway::builder().no_pool().start().await;
    for open in ["/health", "/ready", "/metrics", "/openapi.json"] {
        Reply::of(gateway.anonymous(Method::GET, open)).await.expect(200);
    }
    let proxied = gateway.anonymous(Method::GET, "/metrics").header("x-forwarded-for", "192.0.2.1");
    Reply::of(proxied).await.error(401, "auth_failed");
    let key = gateway.key();
    for (method, path) in [(Method::POST, "/run"), (Method::GET, "/sandboxes")] {
        Reply::of(gateway.anonymous(method.clone(), path)).await.error(401, "auth_failed");
        for wrong in ["", "wrong", &key[..key.len() - 1], &format!("{key}0")] {
            let reply = gateway.with_key(wrong).call(method.clone(), path, Value::Null).await;
            reply.error(401, "auth_failed");
        }
    }
    Reply::of(gateway.anonymous(Method::GET, "/pools").bearer_auth(key)).await.expect(200);

    let issued = gateway.post("/keys", json!({"name": "ordinary"})).await.expect(201);
    let ordinary = gateway.with_key(issued["key"].as_str().unwrap());
    ordinary.get("/sandboxes").await.expect(200);
    ordinary.get("/pools").await.error(403, "forbidden");

    let templates = gateway.data().join("templates");
    let mut files = host::walk(gateway.data());
    files.retain(|path| path.is_file() && !path.starts_with(&templates));
    let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
    let stored = files.iter().map(read).collect::<String>() + &gateway.log();
    assert!(stored.contains("ordinary"), "the key's record is not among {files:?}");
    for key in [key, ordinary.key()] {
        assert!(!stored.contains(key), "{key} is in the log or in one of {files:?}");
    }
}

#[apply(case)]
async fn a_generated_key_is_private_and_lasts() {
    let mut gateway = Gateway::builder().no_pool().generated_key().start().await;
    let mode = fs::metadata(gateway.data().join("admin.key")).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
    let first = gateway.with_key(gateway.key());
    gateway.terminate().await;
    gateway.restart().await;
    first.get("/pools").await.expect(200);
}

#[apply(case)]
async fn tls_serves_the_api_and_nothing_in_the_clear() {
    let folder = Scratch::new();
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let (certificate, key) = (folder.join("chain.pem"), folder.join("key.pem"));
    fs::write(&certificate, identity.cert.pem()).unwrap();
    fs::write(&key, identity.signing_key.serialize_pem()).unwrap();
    let trusted = Certificate::from_der(identity.cert.der()).unwrap();
    let client = Client::builder().tls_certs_only([trusted]).no_proxy().build().unwrap();

    let settings = format!("tls = {{ certificate = {certificate:?}, key = {key:?} }}");
    let gateway = Gateway::builder().no_pool().config(&settings).client(client.clone());
    let gateway = gateway.start().await;
    assert!(gateway.url().starts_with("https://"), "{}", gateway.url());
    let plain = Reply::attempt(client.get(format!("http://{}/health", gateway.address()))).await;
    assert!(!plain.is_ok_and(|reply| reply.status == 200));
    assert_eq!(gateway.run(json!({"command": "echo secure"})).await.success(), "secure");
}

#[apply(case)]
async fn it_describes_itself_in_ids_logs_and_a_schema() {
    let gateway = Gateway::builder().no_pool().start().await;
    let replies = [
        gateway.get("/health").await,
        gateway.get("/no-such-route").await,
        gateway.get("/run").await,
        gateway.with_key("wrong").get("/pools").await,
    ];
    replies[1].error(404, "not_found");
    replies[2].error(405, "method_not_allowed");
    let mut ids: Vec<_> = replies.iter().map(|reply| reply.header("x-request-id")).collect();
    ids.sort();
    ids.dedup();
    assert_eq!(ids.len(), replies.len(), "{ids:?}");

    let log = gateway.log();
    assert!(log.contains(backend().name()), "the log does not name the backend");
    for line in log.lines() {
        assert!(serde_json::from_str::<Value>(line).is_ok_and(|line| line.is_object()), "{line}");
    }

    let schema = gateway.get("/openapi.json").await.expect(200);
    assert!(schema["openapi"].as_str().is_some_and(|version| version.starts_with("3.")));
    for (method, path) in [
        ("post", "/run"),
        ("post", "/run/stream"),
        ("get", "/pools"),
        ("put", "/pools/{template}"),
        ("post", "/sandboxes"),
        ("delete", "/sandboxes/{id}"),
        ("post", "/sandboxes/{id}/exec"),
        ("get", "/sandboxes/{id}/files"),
        ("post", "/tenants/{key}/exec"),
    ] {
        assert!(schema["paths"][path][method]["responses"].is_object(), "no {method} {path}");
    }
    let text = schema.to_string();
    for reference in text.split(r##""$ref":"#"##).skip(1) {
        let pointer = reference.split('"').next().unwrap();
        assert!(schema.pointer(pointer).is_some(), "{pointer} is referred to and missing");
    }
}

#[apply(case)]
async fn a_sandbox_is_listed_and_measured_until_it_is_deleted() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.create(json!({"name": "first"})).await;
    let info = sandbox.info().await;
    let expected = json!({
        "name": "first", "status": "active", "backend": backend().name(), "template": "test",
        "vcpu_count": 1, "memory_mib": 256, "disk_mib": 256,
    });
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&info[field], value, "{field} of {info}");
    }
    assert_eq!(gateway.get("/sandboxes").await.expect(200)[0]["id"], sandbox.id);
    sandbox.sh("echo output").await;
    gateway.post(&sandbox.route("pause"), Value::Null).await.expect(204);

    let metrics = gateway.get("/metrics").await.text();
    for (name, labels) in [
        ("activation_seconds_count", &[r#"template="test""#, r#"source="warm""#][..]),
        ("activation_seconds_bucket", &[r#"le="0.00005""#]),
        ("activation_seconds_bucket", &[r#"le="30""#]),
        ("boot_seconds_bucket", &[r#"template="test""#, r#"phase="total""#]),
        ("first_output_seconds_bucket", &[r#"template="test""#, "source="]),
        ("pause_seconds_bucket", &["to="]),
        ("pool_ready", &[r#"template="test""#]),
        ("sandboxes", &[r#"state="paused""#]),
        ("http_requests_total", &[r#"route="/sandboxes/{id}/exec""#, r#"status="200""#]),
    ] {
        let mut series = metrics.lines().filter(|l| l.starts_with(&format!("simmer_{name}{{")));
        let found = series.any(|line| labels.iter().all(|label| line.contains(label)));
        assert!(found, "no simmer_{name} with {labels:?} in\n{metrics}");
    }
    assert!(!metrics.contains(&sandbox.id), "a label holds a sandbox's id");

    sandbox.delete().await;
    gateway.get(&sandbox.path).await.error(404, "not_found");
    gateway.post(&sandbox.route("exec"), json!({"command": ":"})).await.error(404, "not_found");
    assert_eq!(gateway.get("/sandboxes").await.expect(200), json!([]));
}

#[apply(case)]
async fn sigterm_drains_requests_empties_the_pool_and_pauses_the_rest() {
    let mut gateway = Gateway::start().await;
    let sandbox = gateway.create(json!({})).await;
    gateway.pool_settles_at(1).await;
    let mut in_flight = sandbox.stream(json!({"command": "echo up; sleep 3; echo drained"})).await;
    in_flight.wait_for("up").await;

    host::signal(gateway.pid(), Signal::TERM);
    eventually("new calls to be refused", async || {
        match Reply::attempt(gateway.request(Method::GET, "/sandboxes")).await {
            Ok(reply) if reply.status != 503 => Err(reply.to_string()),
            _ => Ok(()),
        }
    })
    .await;
    assert_eq!(in_flight.finish().await.success().trim(), "drained");
    assert!(gateway.exit().await.success());
    assert_eq!(gateway.sandbox_folders(), [sandbox.id.as_str()]);

    gateway.configure("templates.test = { min = 0, max = 0 }");
    gateway.restart().await;
    let woken = sandbox.exec(json!({"command": "true"})).await;
    assert_eq!(woken["activation"]["source"], "resume", "{woken}");
}
