//! A sandbox that sends nonsense, or too much, harms only its own connections.

use serde_json::json;

use super::support::{REFUSED, add_secret, bearer, script};
use super::world::{A, B, C, World};

#[apply(case)]
async fn connections_are_bounded_and_nonsense_ends_only_its_own() {
    let world = World::new().await;
    let gateway = world.gateway().config("egress.max_connections = 8").start().await;
    add_secret(&gateway, "key", "real-value", &["b.test"], bearer()).await;
    let rules = json!({"allow_out": ["a.test", "b.test", C]});
    let sandbox = gateway.create(json!({"network": rules, "secrets": {"KEY": "key"}})).await;

    let fill = "for n in {1..12}; do exec {fd}<>/dev/tcp/93.184.217.3/25 && read -r _ <&$fd && \
        ((++held)); done 2>/dev/null; echo held $held.; read -r _";
    let mut full = sandbox.connect(script(fill)).await;
    full.wait_for(".").await;
    assert_eq!(full.text(), "held 8.\n");
    world.holds(C, 8).await;
    let neighbour = gateway.create(json!({})).await;
    neighbour.check(&[("greet c.test", C)]).await;
    full.input(b"\n").await;
    full.finish().await;
    world.holds(C, 0).await;

    sandbox.check(&[("hold bystander 93.184.217.3", "open")]).await;
    world.asked();
    let mut probes = Vec::new();
    for question in [
        r"\1",
        r"\0\1\1\0\0\1\0\0\0\0\0\0",
        r"\0\1\1\0\377\377\377\377\0\0\0\0\1a\4test\0\0\1\0\1",
        // A name that points at itself, and a label that runs past the end.
        r"\0\1\1\0\0\1\0\0\0\0\0\0\300\14\0\1\0\1",
        r"\0\1\1\0\0\1\0\0\0\0\0\0\77a",
    ] {
        probes.push(format!("printf '{question}' >/dev/udp/169.254.0.22/53"));
    }
    // Each must be ended by the gateway: `cat` waits for that.
    let mut ends = |address: &str, port: u16, bytes: &str| {
        let send = format!("printf '{bytes}' >&3; cat <&3 >/dev/null");
        probes.push(format!("{{ {send}; true; }} 3<>/dev/tcp/{address}/{port}"));
    };
    ends("169.254.0.22", 53, r"\0\5hello");
    ends("169.254.0.22", 53, r"\0\0");
    ends(B, 443, r"\26\3\1\0\5hello");
    ends(B, 443, r"\26\3\1\377\377%70000s");
    ends(B, 443, r"\26\3\1\0\10\1\0\0\4\3\3\0\0");
    ends(A, 80, r"GET / HTTP/1.1\r\nHost: a.test\r\nno colon\r\n\r\n");
    ends(A, 80, r"GET / HTTP/1.1\r\nHost: a.test\0.b.test\r\n\r\n");
    ends(A, 80, r"GET / HTTP/1.1\r\nHost: a.test\r\nX: %900000s");
    ends(A, 80, r"GET / HTTP/1.1\r\n\r\n");
    let mut probes: Vec<_> = probes.iter().map(|probe| (probe.as_str(), "")).collect();
    let after_a_good_one = r"{ request a.test; printf '\1\2\r\n\r\n' >&3; cat <&3 >/dev/null; \
        true; } 3<>/dev/tcp/a.test/80";
    probes.extend([
        (after_a_good_one, A),
        // Inside TLS that the gateway ends.
        (r#"[[ $(status -X 'NOT A METHOD' https://b.test) == 200 ]]"#, REFUSED),
        ("poke bystander", "open"),
        (r#"get -H "Authorization: Bearer $KEY" https://b.test"#, B),
    ]);
    sandbox.check(&probes).await;
    let hosts: Vec<_> = world.requests().iter().map(|seen| seen.header("host")).collect();
    assert_eq!(hosts, ["a.test", "b.test"], "a malformed request was passed on");
    assert_eq!(world.asked(), ["a.test", "b.test"]);
}
