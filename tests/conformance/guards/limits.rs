//! Slow, idle and oversized requests.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use reqwest::Method;
use serde_json::json;
use tokio::time::{sleep, timeout};
use tokio_tungstenite::connect_async;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;

use super::objects::{Objects, Route};
use crate::harness::{Api, Gateway, Raw, Reply, Seed, emulated, patience, skip};
use crate::lifecycle::support::team;

/// Never pauses for as long as a stall, and never gets far.
async fn drip(api: &Api, path: &str) -> Option<u16> {
    let mut call = Raw::request(api, "POST", path, 1000, b"{").await;
    for _ in 0..60 {
        match timeout(Duration::from_secs(1), call.status()).await {
            Ok(status) => return status,
            Err(_) => call.send(b" ").await,
        }
    }
    panic!("{path} took a byte a second for a minute");
}

async fn silent_socket(api: &Api) -> String {
    let mut request = format!("ws://{}/run/connect", api.address()).into_client_request().unwrap();
    request.headers_mut().insert("x-api-key", api.key().parse().unwrap());
    let (mut socket, _) = connect_async(request).await.unwrap();
    let farewell = timeout(patience() * 2, socket.next()).await.expect("a farewell");
    farewell.unwrap().unwrap().to_string()
}

#[apply(case)]
async fn slow_and_idle_clients_are_cut_off() {
    if emulated() {
        return skip("waits 30 s on something that no backend affects");
    }
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    let upload = sandbox.route("files?path=/tmp/upload");
    let (mut idle, mut headers) = (Raw::connect(&gateway).await, Raw::connect(&gateway).await);
    headers.send(b"GET /health HTTP/1.1\r\nHost: sim").await;
    let stall = async |path| Raw::request(&gateway, "POST", path, 100, b"{").await.status().await;
    let steady = async {
        let mut call = Raw::request(&gateway, "POST", &upload, 35 * 2048, b"").await;
        for _ in 0..35 {
            sleep(Duration::from_secs(1)).await;
            call.send(&[b'x'; 2048]).await;
        }
        call.status().await
    };
    let (stalled, dripped, steady, farewell) = tokio::join!(
        join_all(["/run", &upload].map(stall)),
        join_all(["/run", &upload].map(|path| drip(&gateway, path))),
        steady,
        silent_socket(&gateway),
    );
    assert_eq!([stalled, dripped], [[Some(408); 2]; 2]);
    assert_eq!(steady, Some(200));
    assert!(farewell.contains("within 30 s"), "{farewell}");
    assert!(matches!(headers.status().await, None | Some(408)));
    assert!(matches!(idle.status().await, None | Some(408)));
}

#[apply(case)]
async fn every_route_refuses_an_oversized_request_from_its_head() {
    let gateway = Gateway::builder().seed(Seed::BusyBox).no_pool().start().await;
    let (id, ours) = team(&gateway, json!({"name": "ours"})).await;
    let (objects, mut wrong) = (Objects::make(&ours, &id).await, Vec::new());
    let before = objects.state().await;
    for route in Route::all().iter().filter(|route| route.method != Method::GET) {
        let (method, path) = (route.method.as_str(), objects.path(route));
        let status = Raw::request(&ours, method, &path, (4 << 30) + 1, b"").await.status().await;
        // Connect has no such status.
        let is_refused = status == Some(413) || (route.is_envd() && status == Some(400));
        wrong.extend((!is_refused).then(|| format!("{method} {path}: {status:?}")));
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert_eq!(objects.state().await, before);

    for (size, status) in [(63 << 10, 200), (65 << 10, 431)] {
        let mut call = Raw::connect(&gateway).await;
        let head = format!("GET /health HTTP/1.1\r\nHost: x\r\nX: {}\r\n\r\n", "x".repeat(size));
        call.send(head.as_bytes()).await;
        assert_eq!(call.status().await, Some(status));
    }
}

#[apply(case)]
async fn a_connection_past_the_limit_waits_for_a_place() {
    let builder = Gateway::builder().seed(Seed::Nothing).config("max_connections = 4");
    let mut gateway = builder.no_pool().stopped();
    gateway.listen().await;
    let mut held = Vec::new();
    for _ in 0..4 {
        // Each waits for its body, which it may for 30 s.
        held.push(Raw::request(&gateway, "POST", "/sandboxes", 2, b"{").await);
    }
    let mut waiting = Raw::request(&gateway, "GET", "/health", 0, b"").await;
    assert!(timeout(Duration::from_millis(500), waiting.status()).await.is_err());
    held.pop();
    assert_eq!(waiting.status().await, Some(200));
}

#[apply(case)]
async fn connections_that_have_shown_no_key_give_way_first() {
    let builder = Gateway::builder().seed(Seed::Nothing).config("max_connections = 50");
    let mut gateway = builder.no_pool().stopped();
    gateway.listen().await;
    let mut keyed = Raw::request(&gateway, "POST", "/teams", 15, br#"{"name":"#).await;
    let _idle = join_all((0..150).map(|_| Raw::connect(&gateway))).await;
    // Sooner than any of them would time out.
    timeout(Duration::from_secs(9), gateway.get("/health")).await.expect("a place").expect(200);
    keyed.send(br#""late"}"#).await;
    assert_eq!(keyed.status().await, Some(201));
}

#[apply(case)]
async fn mcp_refuses_another_sites_page() {
    let mut gateway = Gateway::builder().seed(Seed::Nothing).no_pool().stopped();
    gateway.listen().await;
    let list = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/list"});
    for (origin, status) in [("https://other.test".into(), 403), (gateway.url(), 200)] {
        let call = gateway.with_body(Method::POST, "/tenants/acme/mcp", &list);
        let call = call.header("accept", "application/json, text/event-stream");
        Reply::of(call.header("origin", origin)).await.expect(status);
    }
}

#[apply(case)]
async fn a_refusal_that_comes_before_the_body_keeps_the_connection_or_says_that_it_does_not() {
    let mut gateway = Gateway::builder().seed(Seed::Nothing).no_pool().stopped();
    gateway.listen().await;
    let refused = async |length, sent: &[u8], late: &[u8]| {
        let mut call = Raw::request(&gateway, "POST", "/nowhere", length, sent).await;
        sleep(Duration::from_millis(10)).await;
        call.send(late).await;
        assert_eq!(call.status().await, Some(404));
        let closes = call.finish_reply().await.contains("connection: close");
        if !closes {
            call.send(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n").await;
            assert_eq!(call.status().await, Some(200), "it was closed unannounced");
        }
        closes
    };
    assert!(!refused(2, b"{}", b"").await);
    // As Python sends it. Either answer is right, since a slow host may miss the wait.
    refused(2, b"", b"{}").await;
    assert!(refused(2, b"{", b"").await);
    assert!(refused(1 << 20, b"", b"").await);
}
