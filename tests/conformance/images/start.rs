//! `start_cmd`, `ready_cmd` and `claim_cmd`.

use std::collections::HashSet;

use rustix::process::Signal;
use serde_json::json;

use super::oci::Tar;
use super::roots::{Layout, busybox};
use crate::harness::{Sandbox, host};
use crate::lifecycle::support::{gateway, saves_memory, text};

/// What the server says of itself. One try: it must be up already.
struct Page {
    born: String,
    seed: String,
}

async fn page(sandbox: &Sandbox, who: &str) -> Page {
    let page = sandbox.sh("wget -qO- http://127.0.0.1:8080/state").await;
    let [born, seed, found] = page.split(' ').collect::<Vec<_>>()[..] else { panic!("{page}") };
    assert_eq!(found, who, "the hook ran without the sandbox's variables");
    Page { born: born.into(), seed: seed.into() }
}

#[apply(case)]
async fn a_server_is_up_and_renewed_after_a_claim_a_fork_and_a_start_from_disk() {
    let gateway = gateway().await;
    let server = Tar::new().file("bin/server", include_str!("../programs/server.sh"));
    let image = Layout::new([busybox(), server], json!({}));
    let ready_cmd = "wget -qO- http://127.0.0.1:8080/state";
    let claim_cmd = "[ \"$WHO\" ] || { echo nobody $((6 * 7)) >&2; exit 1; }
        echo $WHO >/run/who; rm /run/www/state; kill -HUP $(cat /run/server.pid)
        until [ -s /run/www/state ]; do sleep 0.02; done";
    let spec = json!({"from": image.name, "start_cmd": "exec server", "ready_cmd": ready_cmd});
    gateway.build("web", json!({"build_spec": spec, "claim_cmd": claim_cmd})).await.ready();
    gateway.keep_warm("web", 2).await;

    let request = |who| json!({"from_template": "web", "env_vars": {"WHO": who}});
    let (one, two) = (gateway.claim(request("one")).await, gateway.claim(request("two")).await);
    gateway.keep_warm("web", 0).await;
    let (first, second) = (page(&one, "one").await, page(&two, "two").await);
    assert_eq!(first.born == second.born, saves_memory(), "only snapshots make clones");

    let forks = gateway.post(&one.route("fork"), json!({})).await.expect(201);
    let forked = page(&gateway.sandbox(&text(&forks[0], "id")), "one").await;
    assert_eq!(forked.born == first.born, saves_memory(), "only snapshots fork processes");

    one.pause().await;
    assert_eq!(page(&one, "one").await.born, first.born, "a resume started the server again");

    host::signal(gateway.machine_pid(&two.id), Signal::KILL);
    two.reaches("status", "paused").await;
    let restarted = page(&two, "two").await;
    assert_ne!(restarted.born, second.born);
    let seeds = [first, second, forked, restarted].map(|page| page.seed);
    assert_eq!(HashSet::from(seeds.clone()).len(), 4, "{seeds:?}");

    let refused = gateway.post("/run", json!({"template": "web", "command": "true"})).await;
    assert!(refused.error(502, "sandbox_failed").contains("nobody 42"), "{refused}");
    let warned = gateway.create(json!({"from_template": "web"})).await;
    warned.sh("wget -qO- http://127.0.0.1:8080/state").await;
    assert!(text(&warned.info().await, "warning").contains("claim_cmd"));
}
