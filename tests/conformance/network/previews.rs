//! Published ports: who reaches them, and what reaches the sandbox.

use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use reqwest::redirect::Policy;
use reqwest::{Client, Method, RequestBuilder, Response};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{Error, Message};
use tokio_tungstenite::{WebSocketStream, client_async};

use crate::harness::{Api, Gateway, Reply, Sandbox, eventually, patience};
use crate::lifecycle::support::{team, tenant, text};

const HEADER: &str = "x-superserve-preview-token";
const QUERY: &str = "superserve_preview_token";

type WebSocket = WebSocketStream<TcpStream>;

/// A visitor to one preview URL, whose name leads to the gateway.
struct Visitor {
    api: Api,
    host: String,
}

impl Visitor {
    fn new(api: &Api, url: &str) -> Self {
        let host = url.strip_prefix("http://").expect("an HTTP URL").trim_end_matches('/');
        Self { api: api.clone(), host: host.into() }
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let client = Client::builder().tls_certs_only([]).no_proxy().redirect(Policy::none());
        let client = client.read_timeout(patience()).build().unwrap();
        client.request(method, format!("{}{path}", self.api.url())).header("host", &self.host)
    }

    async fn get(&self, path: &str, headers: &[(&str, &str)]) -> Reply {
        let request = self.request(Method::GET, path);
        Reply::of(headers.iter().fold(request, |request, (k, v)| request.header(*k, *v))).await
    }

    async fn status_with(&self, token: &str) -> u16 {
        self.get("/", &[(HEADER, token)]).await.status
    }

    /// A WebSocket that has been seen to work, or the status of the refusal.
    async fn socket(&self, path: &str, token: Option<&str>) -> Result<WebSocket, u16> {
        let mut request = format!("ws://{}{path}", self.host).into_client_request().unwrap();
        if let Some(token) = token {
            request.headers_mut().insert(HEADER, token.parse().unwrap());
        }
        let stream = TcpStream::connect(self.api.address()).await.unwrap();
        match client_async(request, stream).await {
            Ok((mut socket, _)) => {
                assert!(echoes(&mut socket).await, "the WebSocket closed at once");
                Ok(socket)
            }
            Err(Error::Http(refusal)) => Err(refusal.status().as_u16()),
            Err(error) => panic!("no answer to an upgrade: {error}"),
        }
    }

    /// A stream whose first event has come, and whose second waits for `/release`.
    async fn events(&self, token: &str) -> Response {
        let request = self.request(Method::GET, "/events").header(HEADER, token);
        let (mut response, mut seen) = (request.send().await.unwrap(), Vec::new());
        while seen != b"data: first\n\n" {
            seen.extend(response.chunk().await.unwrap().expect("a first event"));
        }
        response
    }
}

async fn echoes(socket: &mut WebSocket) -> bool {
    let _ = socket.send(Message::text("hello")).await;
    let answer = timeout(patience(), socket.next()).await.expect("an answer or an end");
    matches!(answer, Some(Ok(Message::Text(text))) if text == "hello")
}

async fn start_app(sandbox: &Sandbox) {
    let app = include_str!("../programs/web_app.py");
    let exec = json!({"command": "python3 - >/dev/null 2>&1", "stdin": app});
    sandbox.exec(exec).await.success();
}

async fn publish(sandbox: &Sandbox, port: Value) -> Value {
    sandbox.api.post(&sandbox.route("preview-ports"), port).await.accepted()
}

#[apply(case)]
async fn a_published_port_serves_http_events_and_websockets_and_wakes_its_tenant() {
    let mut gateway = Gateway::builder().no_pool().start().await;
    let shop = tenant(&gateway, "shop");
    start_app(&shop).await;
    let sandbox = shop.by_id().await;
    let port = gateway.address().split_once(':').unwrap().1.to_owned();
    let url = |label: &str| format!("http://{label}.localhost:{port}");
    let visitor = Visitor::new(&gateway, &url(&format!("3000-{}", sandbox.id)));
    visitor.get("/", &[]).await.expect(404);

    let published = publish(&shop, json!({"port": 3000})).await;
    assert_eq!(published["url"], format!("http://{}", visitor.host), "{published}");
    assert!(published["access"] == "public" && published["tenant_url"] == url("3000-shop"));
    // Anybody can guess that address.
    assert_eq!(published["tenant_access"], "private");
    let guesser = Visitor::new(&gateway, &url("3000-shop"));
    guesser.get("/", &[]).await.expect(401);
    let asked = publish(&shop, json!({"port": 3000, "access": "public"})).await;
    assert_eq!(asked["tenant_access"], "public");
    guesser.get("/", &[]).await.expect(200);
    // The gateway's own routes are not served under a preview's name.
    let page = visitor.get("/sandboxes?a=%20b", &[("authorization", "Bearer the-apps-own")]).await;
    assert!(page.text().starts_with("GET /sandboxes?a=%20b HTTP/1.1"), "{page}");
    assert!(page.text().contains("Bearer the-apps-own"), "{page}");
    let upload = "x".repeat(300_000);
    let posted = Reply::of(visitor.request(Method::POST, "/").body(upload.clone())).await;
    assert!(posted.text().ends_with(&upload), "{posted}");

    let bearer = format!("Bearer {}", gateway.key());
    let token = text(&sandbox.act("activate").await.expect(200), "access_token");
    let keys =
        [("x-api-key", gateway.key()), ("authorization", &bearer), ("x-access-token", &token)];
    let page = visitor.get("/", &keys).await;
    assert_eq!(page.status, 200, "{page}");
    assert!(!page.text().contains(gateway.key()) && !page.text().contains(&token), "{page}");
    let as_e2b = format!("e2b_{}", hex::encode(gateway.key()));
    assert!(!visitor.get("/", &[("x-api-key", &as_e2b)]).await.text().contains(&as_e2b));
    let cookies = format!("{:?}", Vec::from_iter(page.headers.get_all("set-cookie")));
    assert!(cookies.contains("own=1") && !cookies.contains("preview.test"), "{cookies}");

    publish(&sandbox, json!({"port": 4000, "access": "public"})).await;
    for (label, status) in [("4000-shop", 502), ("3001-shop", 404), ("3000-nobody", 404)] {
        Visitor::new(&gateway, &url(label)).get("/", &[]).await.expect(status);
    }
    for port in [0, 80, 1023, 49983, 65536] {
        let refused = gateway.post(&sandbox.route("preview-ports"), json!({"port": port})).await;
        refused.error(400, "bad_request");
    }
    gateway.get("/tenants/nobody").await.error(404, "not_found");

    let by_key = Visitor::new(&gateway, &url("3000-shop"));
    sandbox.patch(json!({"idle_pause_seconds": 0.5})).await;
    sandbox.reaches("status", "paused").await;
    let events = by_key.events("").await;
    sandbox.stays_active(Duration::from_secs(2), "of an open stream").await;
    by_key.get("/release", &[]).await.expect(200);
    assert_eq!(events.text().await.unwrap(), "data: second\n\n");
    sandbox.reaches("status", "paused").await;
    let mut socket = visitor.socket("/", None).await.unwrap();
    sandbox.stays_active(Duration::from_secs(2), "of an open WebSocket").await;
    assert!(echoes(&mut socket).await);
    drop(socket);
    sandbox.reaches("status", "paused").await;

    sandbox.pause().await;
    gateway.kill();
    gateway.configure("preview_domain = 'preview.test'");
    gateway.restart().await;
    Visitor::new(&gateway, "http://3001-shop.preview.test").get("/", &[]).await.expect(404);
    sandbox.assert_status("paused").await;
    Visitor::new(&gateway, "http://3000-shop.preview.test").get("/", &[]).await.expect(200);
    let fork = sandbox.fork().await;
    let forked = Visitor::new(&gateway, &format!("http://3000-{}.preview.test", fork.id));
    forked.get("/", &[]).await.expect(404);
}

#[apply(case)]
async fn a_private_port_takes_tokens_that_expire_and_can_be_revoked() {
    let gateway = Gateway::builder().no_pool().start().await;
    let (team_id, member) = team(&gateway, json!({"name": "shops"})).await;
    let shop = tenant(&member, "shop");
    start_app(&shop).await;
    let sandbox = shop.by_id().await;
    sandbox.patch(json!({"preview_access": "private"})).await;
    let published = publish(&sandbox, json!({"port": 3000})).await;
    let visitor = Visitor::new(&gateway, &text(&published, "url"));
    let other =
        Visitor::new(&gateway, &text(&publish(&sandbox, json!({"port": 3001})).await, "url"));
    let mint = async |route: &str, body: Value| {
        text(
            &member.post(&sandbox.route(&format!("preview-ports/{route}")), body).await.accepted(),
            "token",
        )
    };
    let token = mint("3000/token", json!({})).await;
    let listed = member.get(&sandbox.route("preview-ports")).await.expect(200);
    assert!(listed["preview_access"] == "private" && listed["ports"][1]["access"] == "private");
    gateway.post(&sandbox.route("preview-ports/3000/token"), json!({})).await.expect(404);

    // A stranger's request does not even wake it.
    sandbox.pause().await;
    visitor.get("/", &[]).await.expect(401);
    visitor.get(&format!("/?{QUERY}=wrong"), &[]).await.expect(401);
    for wrong in [&token[1..], &token[..token.len() - 1], member.key()] {
        assert_eq!(visitor.status_with(wrong).await, 401, "with {wrong}");
    }
    assert_eq!(other.status_with(&token).await, 401);
    assert_eq!(visitor.socket("/", None).await.err(), Some(401));
    sandbox.assert_status("paused").await;

    let page = visitor.get("/", &[(HEADER, &token)]).await;
    assert!(page.status == 200 && !page.text().contains(&token), "{page}");
    let by_key = Visitor::new(&gateway, &text(&published, "tenant_url"));
    assert!(by_key.host.starts_with(&format!("3000-shop--{}.", &team_id[..8])), "{published}");
    assert_eq!(by_key.status_with(&token).await, 200);
    assert_eq!(Visitor::new(&gateway, "http://3000-shop.localhost").status_with(&token).await, 404);

    let browser = [("accept", "text/html"), ("sec-fetch-mode", "navigate")];
    let link = visitor.get(&format!("/page?a=1&{QUERY}={token}&b=2"), &browser).await;
    assert!((302..=307).contains(&link.status), "{link}");
    assert!(link.header("location").ends_with("/page?a=1&b=2"), "{:?}", link.headers);
    assert!(link.header("set-cookie").contains("HttpOnly"), "{:?}", link.headers);
    let cookie = link.header("set-cookie").split(';').next().unwrap();
    let page = visitor.get("/page", &[("cookie", &format!("own=1; {cookie}; last=2"))]).await;
    assert!(page.text().contains("own=1; last=2") && !page.text().contains(cookie), "{page}");
    let away = visitor.get(&format!("//elsewhere.test/?{QUERY}={token}"), &browser).await;
    assert!(!away.header("location").starts_with("//"), "{:?}", away.headers);

    let brief = mint("3000/token", json!({"expires_in_seconds": 1})).await;
    assert_eq!(
        visitor
            .status_with(&mint("3000/token", json!({"expires_in_seconds": 604_800})).await)
            .await,
        200
    );
    eventually("a token to expire", async || {
        let status = visitor.status_with(&brief).await;
        if status == 401 { Ok(()) } else { Err(status.to_string()) }
    })
    .await;
    for seconds in [0, 604_801] {
        let body = json!({"expires_in_seconds": seconds});
        member.post(&sandbox.route("preview-ports/3000/token"), body).await.expect(400);
    }

    let mut by_header = visitor.socket("/", Some(&token)).await.unwrap();
    let mut by_query = visitor.socket(&format!("/?{QUERY}={token}"), None).await.unwrap();
    let events = visitor.events(&token).await;
    let others = mint("3001/token", json!({})).await;
    let mut bystander = other.socket("/", Some(&others)).await.unwrap();
    let fresh = mint("3000/token/rotate", Value::Null).await;
    assert!(!echoes(&mut by_header).await && !echoes(&mut by_query).await);
    assert!(!events.text().await.is_err_and(|error| error.is_timeout()), "the stream stayed open");
    assert!(echoes(&mut bystander).await);
    assert_eq!((visitor.status_with(&token).await, visitor.status_with(&fresh).await), (401, 200));
    visitor.get("/", &[("cookie", cookie)]).await.expect(401);

    member.delete(&sandbox.route("preview-ports/3001")).await.expect(204);
    assert!(!echoes(&mut bystander).await);
    assert_eq!(other.status_with(&others).await, 404);
    publish(&sandbox, json!({"port": 3001})).await;
    assert_eq!(other.status_with(&others).await, 401, "publishing again revived a token");
    publish(&sandbox, json!({"port": 3001, "access": "public"})).await;
    let mut stranger = other.socket("/", None).await.unwrap();
    publish(&sandbox, json!({"port": 3001, "access": "private"})).await;
    assert!(!echoes(&mut stranger).await, "a stranger stayed on a port that became private");
}

#[apply(case)]
async fn only_a_server_that_refuses_the_name_is_asked_as_localhost() {
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    start_app(&sandbox).await;
    let url = text(&publish(&sandbox, json!({"port": 3000})).await, "url");
    let visitor = Visitor::new(&gateway, &url);
    assert_eq!(visitor.get("/quote?DisallowedHost", &[]).await.status, 400);
    assert!(visitor.get("/", &[]).await.text().contains(&format!("\nhost: {}", visitor.host)));

    sandbox.sh("touch /picky").await;
    visitor.get("/dev/page", &[]).await.expect(200);
    for (origin, seen) in
        [(&*url, "http://localhost:3000"), ("http://other.test", "http://other.test")]
    {
        let post = visitor.request(Method::POST, "/dev/form").header("origin", origin).body("sent");
        let page = Reply::of(post).await.text();
        assert!(page.contains(&format!("origin: {seen}\r")) && page.ends_with("sent"), "{page}");
    }
}
