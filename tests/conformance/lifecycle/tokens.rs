//! Access tokens open one sandbox's data plane.

use reqwest::Method;
use serde_json::json;
use tokio_tungstenite::connect_async;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;

use super::support::{exec_with_token, gateway, text};
use crate::harness::{Reply, Sandbox};

async fn token_of(sandbox: &Sandbox) -> String {
    text(&sandbox.act("activate").await.expect(200), "access_token")
}

#[apply(case)]
async fn a_token_opens_only_its_own_execs_and_files() {
    let gateway = gateway().await;
    let (ours, other) = (gateway.create(json!({})).await, gateway.create(json!({})).await);
    let token = token_of(&ours).await;
    let with_token =
        |method, path: &str| gateway.anonymous(method, path).header("X-Access-Token", &token);

    assert_eq!(exec_with_token(&ours, &token).await.expect(200)["stdout"], "in\n");
    let upload = with_token(Method::POST, &ours.route("files?path=/home/user/f"));
    Reply::of(upload.body("bytes")).await.expect(200);
    let by_header = |sandbox: &Sandbox| {
        with_token(Method::GET, "/files?path=/home/user/f")
            .header("X-Superserve-Sandbox-Id", &sandbox.id)
    };
    assert_eq!(Reply::of(by_header(&ours)).await.text(), "bytes");

    let upgrade = async |sandbox: &Sandbox| {
        let url = format!("ws://{}{}", gateway.address(), sandbox.route("exec/connect"));
        let mut request = url.into_client_request().unwrap();
        let offer = format!("superserve.exec.v1, token.{token}").parse().unwrap();
        request.headers_mut().insert("sec-websocket-protocol", offer);
        connect_async(request).await.map(|(_, response)| response).map_err(|e| e.to_string())
    };
    let accepted = upgrade(&ours).await.unwrap();
    assert_eq!(accepted.headers()["sec-websocket-protocol"], "superserve.exec.v1");
    let refused = upgrade(&other).await.unwrap_err();
    assert!(refused.contains("401"), "{refused}");

    Reply::of(by_header(&other)).await.error(401, "auth_failed");
    exec_with_token(&other, &token).await.error(401, "auth_failed");
    for wrong in ["", &token[..token.len() - 1], gateway.key()] {
        exec_with_token(&ours, wrong).await.error(401, "auth_failed");
    }
    for (method, path) in [
        (Method::GET, "/sandboxes"),
        (Method::GET, &ours.path),
        (Method::DELETE, &ours.path),
        (Method::POST, &ours.route("pause")),
        (Method::POST, &ours.route("token/rotate")),
    ] {
        Reply::of(with_token(method, path)).await.error(401, "auth_failed");
    }
    gateway.with_key(&token).get("/sandboxes").await.error(401, "auth_failed");
}

#[apply(case)]
async fn a_token_lasts_until_rotation_or_delete() {
    let mut gateway = gateway().await;
    let created = gateway.post("/sandboxes", json!({})).await.expect(201);
    let (sandbox, old) = (gateway.sandbox(&text(&created, "id")), text(&created, "access_token"));
    sandbox.pause().await;
    gateway.kill();
    gateway.restart().await;
    exec_with_token(&sandbox, "wrong").await.error(401, "auth_failed");
    sandbox.assert_status("paused").await;
    assert_eq!(exec_with_token(&sandbox, &old).await.expect(200)["activation"]["source"], "resume");
    assert_eq!(token_of(&sandbox).await, old);

    let new = text(&sandbox.act("token/rotate").await.expect(200), "access_token");
    exec_with_token(&sandbox, &old).await.error(401, "auth_failed");
    gateway.kill();
    gateway.restart().await;
    exec_with_token(&sandbox, &old).await.error(401, "auth_failed");
    exec_with_token(&sandbox, &new).await.expect(200);

    sandbox.delete().await;
    let dead = exec_with_token(&sandbox, &new).await;
    assert!(matches!(dead.status, 401 | 404), "{dead}");
}
