//! What no rule opens, and what a false name gains.

use std::io::ErrorKind;
use std::net::TcpListener;

use serde_json::json;

use super::support::REFUSED;
use super::world::{A, B, C, HOST, HOST_SIX, World, ip};

const SPECIAL: &str = "10.0.0.5 172.16.0.5 192.168.0.5 100.64.0.5 169.254.169.254 192.0.0.192 \
    192.0.2.5 198.51.100.5 203.0.113.5 198.19.0.5 240.0.0.5";
const SPECIAL_SIX: &str = "fd00:ec2::254 fc00::5 2001:db8::5 4000::5 64:ff9b::a00:5 2002:a00:5::1";
/// Closed too, but there can be no mock for them on the far side.
const LOCAL: &str = "127.0.0.1 0.0.0.0 224.0.0.5 ::1 :: fe80::5 ::ffff:127.0.0.1";

#[apply(case)]
async fn the_host_its_neighbours_and_special_ranges_are_closed_whatever_the_rules() {
    let world = World::new().await;
    let special: Vec<_> = SPECIAL.split(' ').collect();
    let special_six: Vec<_> = SPECIAL_SIX.split(' ').chain(["::ffff:10.0.0.5"]).collect();
    world.confirm(&[&special[..], &special_six].concat()).await;
    let service = TcpListener::bind("[::]:25").unwrap();
    service.set_nonblocking(true).unwrap();
    let gateway = world.gateway().start().await;
    let port = gateway.address().split_once(':').unwrap().1.to_owned();
    // An address that the host gains later is its own too.
    let late = "93.184.214.1";
    ip(&format!("addr add {late}/32 dev lo"));

    let neighbour = gateway.create(json!({})).await;
    let serve = "perl -MSocket -e 'socket S, AF_INET, SOCK_STREAM, 0; \
        bind S, sockaddr_in(25, INADDR_ANY); listen S, 9; exit if fork; \
        while (accept C, S) { print C qq(neighbour\\n); close C }' >/dev/null 2>&1";
    neighbour.check(&[(serve, ""), ("hear 169.254.0.21", "neighbour")]).await;

    let mapped_host = format!("::ffff:{HOST}");
    let own = [HOST, late, HOST_SIX, &mapped_host];
    let everything = [&special[..], &special_six, &own, &Vec::from_iter(LOCAL.split(' '))].concat();
    let mut probes = vec![format!("http 169.254.0.22 localhost {port}")];
    probes.push(format!("http {A} 127.0.0.1:{port} {port}"));
    for address in special.iter().chain(&[HOST, late, "169.254.0.21", "169.254.0.22"]) {
        probes.push(format!("greet {address}"));
    }
    probes
        .extend(["greet ::ffff:10.0.0.5", "greet fc00::5", "http 169.254.169.254"].map(Into::into));
    for (n, address) in everything.iter().enumerate() {
        world.name(&format!("n{n}.closed.test"), &[address]);
        probes.push(format!("greet n{n}.closed.test"));
    }
    let mut probes: Vec<_> = probes.iter().map(|probe| (probe.as_str(), REFUSED)).collect();
    world.name("mixed.closed.test", &["10.0.0.5", B, HOST]);
    probes.extend([("lookup mixed.closed.test", B), ("http mixed.closed.test", B)]);

    let sandbox = gateway.create(json!({})).await;
    sandbox.check(&probes).await;
    let named = ["0.0.0.0/0", "::/0", "10.0.0.0/8", "169.254.169.254", HOST, "*.closed.test"];
    sandbox.set_rules(json!({"allow_out": named})).await;
    sandbox.check(&probes).await;
    assert_eq!(world.dialled(), [B]);

    // Here the sandbox looks nothing up: the gateway resolves the name, and must judge the answer.
    sandbox.set_rules(json!({"allow_out": ["*.closed.test"]})).await;
    let mut probes = vec![format!("get --resolve n0.closed.test:443:{A} https://n0.closed.test")];
    for n in 0..everything.len() {
        probes.push(format!("http {A} n{n}.closed.test"));
        probes.push(format!("http {A} n{n}.closed.test 25"));
    }
    sandbox.check(&Vec::from_iter(probes.iter().map(|probe| (probe.as_str(), REFUSED)))).await;
    assert_eq!(world.dialled(), [""; 0]);

    // A name that turns private after the sandbox has looked it up.
    world.name("turn.closed.test", &[C]);
    sandbox.check(&[("lookup turn.closed.test", C)]).await;
    world.name("turn.closed.test", &["10.0.0.5"]);
    sandbox.check(&[("http 93.184.217.3 turn.closed.test >/dev/null; true", "")]).await;
    assert!(world.dialled().iter().all(|address| address == C));
    assert_eq!(service.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[apply(case)]
async fn other_names_never_leave_the_host_and_a_false_one_gains_nothing() {
    let world = World::new().await;
    world.name("yes.test", &[C]);
    let gateway = world.gateway().start().await;
    let sandbox = gateway.create(json!({"network": {"deny_out": ["0.0.0.0/0"]}})).await;
    // A question for the TXT record of data.b.test, sent straight to the real server.
    let question = r"\0\1\1\0\0\1\0\0\0\0\0\0\4data\1b\4test\0\0\20\0\1";
    let over_udp = format!("printf '{question}' >/dev/udp/93.184.215.2/53; true");
    let over_tcp = format!(r"printf '\0\35{question}' >/dev/tcp/93.184.215.2/53; true");
    let denied = [
        (over_udp.as_str(), ""),
        (&over_tcp, ""),
        ("lookup b.test", REFUSED),
        ("lookup data.yes.test", REFUSED),
        ("lookup yes.test.b.test", REFUSED),
        ("getent hosts 93.184.216.2", REFUSED),
        ("http 93.184.216.2 host.b.test", REFUSED),
        ("get --resolve sni.b.test:443:93.184.216.2 https://sni.b.test", REFUSED),
    ];
    sandbox.check(&[&denied[..], &[("lookup yes.test", REFUSED)]].concat()).await;
    assert_eq!(world.asked(), [""; 0]);

    sandbox.set_rules(json!({"deny_out": ["0.0.0.0/0"], "allow_out": ["yes.test"]})).await;
    let allowed = [("lookup yes.test", C), ("RES_OPTIONS=use-vc lookup YES.test.", C)];
    sandbox.check(&[&allowed[..], &denied].concat()).await;
    assert_eq!(world.asked(), ["yes.test"]);
    assert_eq!(world.dialled(), [""; 0]);

    // Two sites at one address, as on a CDN.
    world.name("shared.test", &[A]);
    sandbox.set_rules(json!({"allow_out": ["a.test"]})).await;
    let twice = "{ request a.test && request shared.test; } 3<>/dev/tcp/a.test/80";
    let absolute = r"GET http://shared.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n";
    let two_hosts = r"GET / HTTP/1.1\r\nHost: a.test\r\nHost: shared.test\r\n\r\n";
    sandbox
        .check(&[
            ("http 93.184.216.2 a.test", A),
            ("get --resolve a.test:443:93.184.216.2 https://a.test", A),
            ("http a.test shared.test", REFUSED),
            ("get -k --resolve shared.test:443:93.184.216.1 https://shared.test", REFUSED),
            (twice, &format!("{A}\n{REFUSED}")),
            ("get -X MADEUP -H 'Host: shared.test' http://a.test", REFUSED),
            (&format!("say a.test 80 '{absolute}' >/dev/null; true"), ""),
            (&format!("say a.test 80 '{two_hosts}' >/dev/null; true"), ""),
            ("greet 93.184.216.2", REFUSED),
        ])
        .await;
    assert_eq!((world.dialled(), world.asked()), (vec![A.into()], vec!["a.test".into()]));
    for seen in world.requests() {
        assert!(seen.header("host") == "a.test" && seen.target == "/", "{seen:?}");
    }

    // With both allowed, each request on a connection goes to its own server, or nowhere.
    sandbox.set_rules(json!({"allow_out": ["a.test", "b.test"]})).await;
    let both = "{ request a.test && request b.test >/dev/null; } 3<>/dev/tcp/a.test/80; true";
    sandbox.check(&[(both, A)]).await;
    for seen in world.requests() {
        assert_eq!(seen.address, if seen.header("host") == "a.test" { A } else { B }, "{seen:?}");
    }
}
