//! Calls that name their sandbox elsewhere than in a native path, or are not made with a key.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::site::Cluster;
use super::support::noted_tenant;
use crate::harness::{Api, Reply, has_linux, patience};
use crate::lifecycle::support::{column, team, text};

fn visit(api: &Api, label: &str) -> RequestBuilder {
    api.anonymous(Method::GET, "/page?a=%20b").header("host", format!("{label}.localhost"))
}

/// Upgrades the connection, sends something, and returns as many bytes as it expects back.
async fn upgraded(request: RequestBuilder, protocol: &str, sent: &str, length: usize) -> String {
    let request = request.header("connection", "upgrade").header("upgrade", protocol);
    let response = request.send().await.unwrap();
    assert_eq!(response.status(), 101, "{:?}", response.text().await);
    let (mut stream, mut answer) = (response.upgrade().await.unwrap(), vec![0; length]);
    stream.write_all(sent.as_bytes()).await.unwrap();
    timeout(patience(), stream.read_exact(&mut answer)).await.expect("an answer").unwrap();
    String::from_utf8(answer).unwrap()
}

#[apply(case)]
async fn previews_and_port_connections() {
    let Some(cluster) = Cluster::start("").await else { return };
    let [a, b, c] = cluster.clients();
    let (shop, id) = noted_tenant(&a, "shop").await;
    shop.upload("/home/user/app", include_str!("../programs/upgrade.sh")).await.expect(200);
    shop.sh("chmod +x app; nc -ll -p 3000 -e ./app >/dev/null 2>&1 &").await;
    shop.until("netstat -ltn | grep :3000").await;
    Reply::of(visit(&c, "3000-shop")).await.expect(404);

    let ports = shop.route("preview-ports");
    assert!(b.post(&ports, json!({"port": 3000, "access": "public"})).await.status < 300);
    // On gVisor a save interrupts `accept`, which ends this server.
    if has_linux("save that leaves every wait alone") {
        shop.by_id().await.pause().await;
    }
    for (api, label) in [(&b, format!("3000-{id}")), (&c, "3000-shop".into())] {
        let page = Reply::of(visit(api, &label)).await;
        assert_eq!(page.text().trim(), "GET /page?a=%20b HTTP/1.1", "{page}");
        assert_eq!(upgraded(visit(api, &label), "websocket", "hello", 5).await, "hello");
    }
    Reply::of(visit(&c, "3000-nobody")).await.expect(404);
    let tunnel = b.request(Method::GET, &shop.route("ports/3000/connect"));
    assert_eq!(upgraded(tunnel, "tcp", "GET / HTTP/1.1\r\n\r\n", 12).await, "HTTP/1.1 200");

    assert!(b.post(&ports, json!({"port": 3000, "access": "private"})).await.status < 300);
    Reply::of(visit(&c, "3000-shop")).await.expect(401);
    let token = text(&b.post(&format!("{ports}/3000/token"), json!({})).await.json(), "token");
    Reply::of(visit(&c, "3000-shop").header("x-superserve-preview-token", token)).await.expect(200);

    let (_, member) = team(&b, json!({"name": "shops"})).await;
    let (theirs, _) = noted_tenant(&member, "shop").await;
    let published = member
        .post(&theirs.route("preview-ports"), json!({"port": 3000, "access": "public"}))
        .await
        .json();
    let url = text(&published, "tenant_url");
    let label = url.trim_start_matches("http://").split('.').next().unwrap();
    // Nothing listens in the other team's, so this shows which sandbox was reached.
    Reply::of(visit(&c, label)).await.error(502, "preview_failed");
}

#[apply(case)]
async fn e2b_and_its_signed_urls() {
    let Some(cluster) = Cluster::start("").await else { return };
    let [a, b, c] = cluster.clients();
    let created = a.post("/e2b/sandboxes", json!({"templateID": "test"})).await.expect(201);
    let (id, token) = (text(&created, "sandboxID"), text(&created, "envdAccessToken"));
    let path = format!("/e2b/sandboxes/{id}");
    assert_eq!(b.get(&path).await.served_by("a").expect(200)["state"], "running");
    assert_eq!(column(&c.get("/e2b/v2/sandboxes").await.expect(200), "sandboxID"), [id.as_str()]);
    let by_name =
        c.request(Method::GET, &format!("/sandboxes/{id}")).header("host", "api.localhost");
    assert_eq!(Reply::of(by_name).await.expect(200)["sandboxID"], id);

    let file = "/files?path=/home/user/f&username=root";
    let write = b.anonymous(Method::POST, file).header("e2b-sandbox-id", &id);
    Reply::of(write.header("x-access-token", &token).body("signed for")).await.expect(200);
    let read = c.anonymous(Method::GET, file).header("host", format!("49983-{id}.localhost"));
    assert_eq!(Reply::of(read.header("x-access-token", &token)).await.text(), "signed for");

    // Such a URL names no sandbox, so the host must find out whose it is.
    let signed = async |api: &Api, token: &str| {
        let hash = Sha256::digest(format!("/home/user/f:read:root:{token}"));
        let signature = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(hash));
        Reply::of(api.anonymous(Method::GET, file).query(&[("signature", signature)])).await
    };
    for api in [&a, &b, &c] {
        let read = signed(api, &token).await;
        assert_eq!(read.text(), "signed for", "{read}");
        signed(api, "another token").await.expect(401);
    }

    c.post(&format!("{path}/pause"), Value::Null).await.expect(204);
    assert_eq!(b.get(&path).await.expect(200)["state"], "paused");
    assert!(b.post(&format!("{path}/connect"), json!({"timeout": 60})).await.status < 300);
    assert_eq!(signed(&c, &token).await.text(), "signed for");
    c.delete(&path).await.expect(204);
    assert_eq!(b.get(&path).await.expect(404)["code"], 404, "the error is not in E2B's shape");
}

async fn use_tool(api: &Api, name: &str, arguments: Value) -> Reply {
    let params = json!({"name": name, "arguments": arguments});
    let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params});
    let request = api.request(Method::POST, "/tenants/ann/mcp").json(&call);
    Reply::of(request.header("accept", "application/json, text/event-stream")).await
}

#[apply(case)]
async fn mcp_and_a_console_session() {
    let Some(cluster) = Cluster::start("").await else { return };
    let [a, b, c] = cluster.clients();
    let written = use_tool(&b, "write", json!({"path": "memo", "content": "by tool"})).await;
    assert_ne!(written.served_by("b").expect(200)["result"]["isError"], true, "{written}");
    let read = use_tool(&c, "read", json!({"path": "memo"})).await;
    assert!(read.served_by("b").text().contains("by tool"), "{read}");

    // As behind a load balancer: one origin, and any host.
    let browser = |api: &Api, method, path: &str| {
        let request = api.anonymous(method, path).header("host", "simmer.test");
        request.header("origin", "http://simmer.test")
    };
    let sign_in = browser(&c, Method::POST, "/console/session").header("x-api-key", c.key());
    let session = Reply::of(sign_in).await;
    let proof = text(&session.expect(200), "proof");
    let cookie = session.header("set-cookie").split(';').next().unwrap();
    let signed_in = async |api: &Api, method, path: &str| {
        let request = browser(api, method, path).header("cookie", cookie);
        Reply::of(request.header("x-simmer-console", &proof)).await
    };
    for api in [&a, &b, &c] {
        let who = signed_in(api, Method::GET, "/console/session").await;
        assert_eq!(who.expect(200)["identity"]["admin"], true, "{who}");
        signed_in(api, Method::GET, "/tenants/ann").await.served_by("b").expect(200);
    }
    signed_in(&b, Method::DELETE, "/console/session").await.expect(204);
    for api in [&a, &b, &c] {
        signed_in(api, Method::GET, "/tenants/ann").await.error(401, "auth_failed");
    }
}
