//! What the rules let through, and that they hold through a sandbox's life.

use std::time::Duration;

use reqwest::Method;
use serde_json::{Value, json};

use super::support::{REFUSED, check_run, script};
use super::world::{A, B, C, SIX, World};
use crate::harness::{Sandbox, eventually, host, rounds};
use crate::lifecycle::support::tenant;

/// Requires that exactly these of the three sites answer: by name, and by address.
async fn reaches(sandbox: &Sandbox, by_name: &str, by_address: &str) {
    let mut probes = Vec::new();
    for (site, address) in [('a', A), ('b', B), ('c', C)] {
        let outcome = |open: &str| if open.contains(site) { address } else { REFUSED };
        probes.push((format!("greet {address}"), outcome(by_address)));
        probes.push((format!("http {site}.test"), outcome(by_name)));
    }
    let probes: Vec<_> = probes.iter().map(|(probe, outcome)| (probe.as_str(), *outcome)).collect();
    sandbox.check(&probes).await;
}

#[apply(case)]
async fn lasting_sandboxes_reach_the_internet_and_run_only_what_it_names() {
    let world = World::new().await;
    // A pool, since rules must apply to a sandbox that was started before they were known.
    let gateway = world.gateway().config("templates.test = { min = 1, max = 1 }").start().await;
    let closed = [("greet 93.184.216.1", REFUSED), ("lookup a.test", REFUSED)];
    check_run(&gateway, json!({}), &closed).await;
    check_run(&gateway, json!({"network": {"deny_out": [C]}}), &closed).await;
    assert_eq!((world.dialled(), world.asked()), (vec![], vec![]));

    let rules = json!({"network": {"allow_out": ["a.test"], "deny_out": [C]}});
    let probes = [("get https://a.test", A), ("greet 93.184.216.2", REFUSED)];
    check_run(&gateway, rules, &probes).await;
    // A later run in the same slot must not inherit the way out, even one that was never taken.
    for _ in 0..rounds(6, 0) {
        check_run(&gateway, json!({"network": {"allow_out": [A]}}), &[]).await;
        check_run(&gateway, json!({}), &closed).await;
    }

    let large: Vec<u8> = (0..1_500_000).map(|_| rand::random()).collect();
    std::fs::write(world.files.join("large"), &large).unwrap();
    let sandbox = gateway.create(json!({})).await;
    sandbox
        .check(&[
            ("get http://a.test https://b.test", &format!("{A}\n{B}")),
            ("hear c.test", C),
            ("greet 93.184.216.9", "93.184.216.9"),
            (r"say a.test 7 'not HTTP\n'", "not HTTP"),
            ("[[ $(lookup six.test) == 198.18.* ]] && hear six.test", SIX),
            ("get https://six.test", SIX),
            ("lookup missing.test", REFUSED),
            ("hear a.test 26", REFUSED),
            ("get -o down https://a.test/files/large", ""),
            ("get -o up --data-binary @down http://a.test/body", ""),
            ("echo leak >/dev/udp/93.184.216.1/7; greet a.test", A),
        ])
        .await;
    assert!(sandbox.download("/home/user/up").await.body == large, "bytes changed on the way");
    assert_eq!(world.datagrams(), 0, "UDP left the sandbox");
}

#[apply(case)]
async fn traffic_keeps_a_sandbox_awake() {
    let world = World::new().await;
    let gateway = world.gateway().config("idle_pause = '1s'").start().await;
    let sandbox = gateway.create(json!({})).await;
    let talker = format!(
        "import os, socket, time
echo = socket.create_connection(('{A}', 7))
while not os.path.exists('/tmp/stop'): echo.sendall(bytes(1000)); echo.recv(1000); time.sleep(0.2)"
    );
    sandbox.sh(&format!("python3 -c \"{talker}\" >/dev/null 2>&1 &")).await;
    world.holds(A, 1).await;
    sandbox.stays_active(Duration::from_secs(4), "of background traffic").await;
    sandbox.sh("touch /tmp/stop").await;
    sandbox.reaches("status", "paused").await;
}

#[apply(case)]
async fn every_form_of_rule_applies_and_a_malformed_one_changes_nothing() {
    let world = World::new().await;
    let gateway = world.gateway().start().await;
    let acme = tenant(&gateway, "acme");
    gateway.put(&acme.path, json!({"network": {"allow_out": [A]}})).await.expect(200);
    acme.check(&[("greet 93.184.216.1", A), ("greet 93.184.216.2", REFUSED)]).await;
    gateway
        .put(&acme.path, json!({"network": {"allow_out": ["93.184.216.0/24"]}}))
        .await
        .expect(200);
    // No rule allows a name, so none is looked up.
    reaches(&acme, "", "ab").await;

    let sandbox = acme.by_id().await;
    for (rules, by_name, by_address) in [
        (json!({"deny_out": ["0.0.0.0/0"]}), "", ""),
        (json!({"allow_out": ["B.Test"], "deny_out": null}), "b", ""),
        (json!({"deny_out": [A]}), "bc", "bc"),
        (json!({"deny_out": ["93.184.216.0/24"], "allow_out": [B]}), "bc", "bc"),
        (json!({"deny_out": ["0.0.0.0/0"], "allow_out": ["c.test"]}), "c", "c"),
        (json!({}), "abc", "abc"),
    ] {
        // Whether an address may be dialled depends on the names that were looked up before.
        sandbox.set_rules(rules.clone()).await;
        note!("under {rules}");
        reaches(&sandbox, by_name, by_address).await;
    }

    sandbox
        .set_rules(json!({"deny_out": ["*.a.test", "b.test"], "allow_out": ["ok.a.test"]}))
        .await;
    sandbox
        .check(&[
            ("http a.test", A),
            ("http no.a.test", REFUSED),
            ("http ok.a.test", A),
            ("http 93.184.216.2 b.test", REFUSED),
            ("get --resolve b.test:443:93.184.216.2 https://b.test", REFUSED),
            ("http sub.b.test", B),
        ])
        .await;

    let rules = json!({"allow_out": ["*.a.test", "b.test", "2600::/64"]});
    sandbox.set_rules(rules.clone()).await;
    let malformed = ["1.2.3.4/33", "1.2.3", "300.1.1.1", "a..test", "*", "a.*.test", "*a.test"];
    for rule in malformed.into_iter().chain(["http://a.test", "a.test:443", "a b", "::/129"]) {
        for list in ["allow_out", "deny_out"] {
            let body = json!({"network": {list: ["c.test", rule]}});
            let said = gateway.call(Method::PATCH, &sandbox.path, body).await;
            assert!(said.error(400, "bad_request").contains(rule), "{said}");
        }
    }
    let many: Vec<_> = (0..257).map(|n| format!("n{n}.test")).collect();
    for network in [json!({"allow_out": many}), json!({"allow_out": [""]}), json!({"allow": []})] {
        let body = json!({"network": network});
        gateway.call(Method::PATCH, &sandbox.path, body.clone()).await.error(400, "bad_request");
        gateway.put(&acme.path, body.clone()).await.error(400, "bad_request");
        gateway.post("/sandboxes", body).await.error(400, "bad_request");
    }
    assert_eq!(sandbox.info().await["network"]["allow_out"], rules["allow_out"]);
    sandbox
        .check(&[
            ("http x.a.test", A),
            ("hear deep.er.a.test", A),
            ("http a.test", REFUSED),
            ("http 93.184.216.1 nota.test", REFUSED),
            ("http b.test B.TEST:80", B),
            ("http sub.b.test", REFUSED),
            ("http c.test", REFUSED),
        ])
        .await;
}

#[apply(case)]
async fn a_patch_cuts_what_it_forbids_and_spares_the_rest() {
    let world = World::new().await;
    let gateway = world.gateway().start().await;
    let sandbox = gateway.create(json!({})).await;
    let held = ["a a.test", "b 93.184.216.2", "c c.test", "web_a a.test 80", "web_c c.test 80"];
    let held = held.map(|arguments| format!("hold {arguments}"));
    sandbox.check(&held.each_ref().map(|command| (command.as_str(), "open"))).await;
    let mut download = sandbox.stream(script("get -N https://c.test/halves")).await;
    download.wait_for("first").await;
    world.holds(C, 3).await;

    sandbox.set_rules(json!({"allow_out": ["a.test", B]})).await;
    // Both ends hear of it, though neither has sent anything.
    world.holds(C, 0).await;
    assert_ne!(download.finish().await["exit_code"], 0);
    let states = [("poke a", "open"), ("poke web_a", "open"), ("poke b", "open")];
    sandbox.check(&[&states[..], &[("poke c", "cut"), ("poke web_c", "cut")]].concat()).await;

    sandbox.patch(json!({"idle_pause_seconds": 0.2})).await;
    sandbox.reaches("paused_in", "memory").await;
    sandbox.patch(json!({"idle_pause_seconds": 0, "network": {"allow_out": [B, C]}})).await;
    sandbox.assert_status("paused").await;
    world.holds(A, 0).await;
    sandbox.check(&[("poke a", "cut"), ("poke b", "open"), ("greet 93.184.217.3", C)]).await;

    sandbox.pause().await;
    sandbox.set_rules(json!({"allow_out": ["a.test"]})).await;
    sandbox.assert_status("paused").await;
    sandbox.check(&[("http a.test", A), ("greet 93.184.216.2", REFUSED)]).await;
    sandbox.check(&[("hold last a.test", "open")]).await;
    sandbox.delete().await;
    world.holds(A, 0).await;
    world.holds(B, 0).await;
}

#[apply(case)]
async fn rules_outlive_forks_and_restarts_and_nothing_leaves_in_between() {
    let world = World::new().await;
    let mut gateway = world.gateway().start().await;
    let parent = gateway.create(json!({"network": {"allow_out": ["a.test", C]}})).await;
    let inherited = [("http a.test", A), ("greet 93.184.217.3", C), ("http b.test", REFUSED)];
    parent.check(&inherited).await;

    let fork = parent.fork().await;
    fork.check(&inherited).await;
    fork.set_rules(json!({"allow_out": ["b.test"]})).await;
    let changed = [("http b.test", B), ("http a.test", REFUSED)];
    fork.check(&changed).await;
    parent.check(&inherited).await;
    let restored = gateway.create(json!({"from_snapshot": fork.snapshot().await})).await;
    restored.check(&changed).await;
    restored.delete().await;
    fork.pause().await;

    // It waits for its connection to die with the gateway, and then tries again.
    let watcher = "{ read -r _; read -r _; } </dev/tcp/93.184.217.3/25; greet 93.184.217.3 || \
        echo refused; echo done";
    parent.exec(script(&format!("{{ {watcher}; }} >outcome 2>/dev/null &"))).await.success();
    world.holds(C, 1).await;
    let machine = gateway.machine_pid(&parent.id);
    let before = attempts(machine);
    world.dialled();
    gateway.kill();
    eventually("the sandbox to try again", async || {
        if attempts(machine) > before { Ok(()) } else { Err("it has not".into()) }
    })
    .await;
    assert_eq!(world.dialled(), [""; 0]);

    gateway.restart().await;
    parent.until("grep -q done outcome").await;
    assert_eq!(parent.sh("cat outcome").await, "refused\ndone");
    parent.check(&inherited).await;
    fork.check(&changed).await;
    assert_eq!(fork.info().await["network"]["allow_out"], Value::from(["b.test"]));
}

/// How many connections have been refused in the network namespace of a sandbox's init or VMM.
fn attempts(machine: u32) -> u64 {
    let counters = host::proc_file(machine, "net/snmp");
    let mut rows = counters.lines().filter(|line| line.starts_with("Tcp:")).map(|l| l.split(' '));
    let mut named = rows.next().expect("TCP counters").zip(rows.next().unwrap());
    named.find(|(name, _)| *name == "OutRsts").unwrap().1.parse().unwrap()
}
