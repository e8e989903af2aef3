//! What only the operator can set: opened destinations, authorities and a proxy.

use std::io::Write;
use std::net::TcpListener;
use std::thread;

use serde_json::json;

use super::support::{REFUSED, add_secret, basic, bearer};
use super::world::{A, B, HOST, SIX, World};

#[apply(case)]
async fn the_operator_opens_private_destinations_and_sets_a_proxy() {
    let world = World::new().await;
    world.name("mirror.internal", &["10.1.0.1"]);
    world.name("other.internal", &["10.1.0.2"]);
    world.name("gateway.internal", &["127.0.0.1"]);
    world.name("proxy.internal", &["10.9.9.9"]);
    let service = TcpListener::bind((HOST, 2525)).unwrap();
    thread::spawn(move || service.accept().unwrap().0.write_all(b"the host\n"));
    let open = format!(
        "egress.open = ['mirror.internal', '10.0.0.5:25', '10.20.0.0/16', '{HOST}:2525', \
         'gateway.internal']"
    );
    let mut gateway = world.gateway().config(&open).start().await;
    let port = gateway.address().split_once(':').unwrap().1.to_owned();
    add_secret(&gateway, "key", "real-value", &["b.test"], bearer()).await;
    let sandbox = gateway.create(json!({})).await;
    sandbox
        .check(&[
            ("get https://mirror.internal", "10.1.0.1"),
            ("greet mirror.internal", "10.1.0.1"),
            ("greet 10.0.0.5", "10.0.0.5"),
            ("http 10.0.0.5", REFUSED),
            ("http 10.20.3.4", "10.20.3.4"),
            ("greet 10.21.0.1", REFUSED),
            ("http other.internal", REFUSED),
            ("http 10.1.0.2 mirror.internal >/dev/null; true", ""),
            (&format!("hear {HOST} 2525"), "the host"),
            (&format!("say gateway.internal {port} 'GET /health HTTP/1.0\\r\\n\\r\\n'"), REFUSED),
            (&format!("get http://gateway.internal:{port}/health"), REFUSED),
            ("get https://a.test:8443", REFUSED),
        ])
        .await;
    assert_eq!(world.dialled(), ["10.0.0.5", "10.1.0.1", "10.20.3.4", A]);

    // Opening a destination does not override a sandbox's own rules.
    sandbox.set_rules(json!({"allow_out": ["10.20.0.0/24"]})).await;
    let probes = [("http mirror.internal", REFUSED), ("greet 10.0.0.5", REFUSED)];
    sandbox.check(&[&probes[..], &[("greet 10.20.0.1", "10.20.0.1")]].concat()).await;
    sandbox.set_rules(json!({})).await;

    gateway.kill();
    for (setting, named) in [
        ("open = ['10.0.0.0/40']", "10.0.0.0/40"),
        ("open = []\nproxy = 'socks5://proxy.internal'", "proxy"),
    ] {
        gateway.configure(&format!("[egress]\n{setting}"));
        let said = gateway.refusal().await;
        assert!(said.contains(named), "{said}");
    }
    gateway.configure(&format!("{open}\negress.proxy = 'http://me:p%40ss@proxy.internal:3128'"));
    gateway.restart().await;
    let binding = json!({"env_key": "KEY", "secret_name": "key"});
    gateway.post(&sandbox.route("secrets"), binding).await.accepted();
    world.requests();
    sandbox
        .check(&[
            ("get https://a.test", A),
            ("hear a.test", A),
            ("http six.test", SIX),
            (r#"get -H "Authorization: Bearer $KEY" https://b.test"#, B),
            ("http mirror.internal", "10.1.0.1"),
            ("greet 10.21.0.1", REFUSED),
            ("http 10.9.9.9 a.test 3128 >/dev/null; true", ""),
        ])
        .await;
    assert_eq!(world.requests()[2].header("authorization"), "Bearer real-value");
    let tunnels = world.tunnels();
    let targets: Vec<_> = tunnels.iter().filter_map(|head| head.split(' ').nth(1)).collect();
    let public = [format!("{A}:443"), format!("{A}:25"), format!("[{SIX}]:80"), format!("{B}:443")];
    assert_eq!(targets, public);
    assert!(tunnels.iter().all(|head| head.contains(&basic("me", "p@ss"))), "{tunnels:?}");
    assert!(!gateway.log().contains("p%40ss"), "the proxy's password is in the log");
}
