//! What is used again for `/run` carries nothing over, and keeps every limit.

use std::collections::BTreeSet;

use futures_util::{StreamExt, stream};
use serde_json::json;

use crate::harness::{Backend, Gateway, eventually, has_linux, not_on, only_on, rounds};

const TRACES: [&str; 23] = [
    "no file",
    "a connection",
    "a packet",
    "a socket in flight",
    "files",
    "a mode",
    "an owner",
    "a time",
    "an attribute",
    "a file in /dev",
    "a device's time",
    "shared memory",
    "a terminal",
    "a file here",
    "a mode here",
    "a group here",
    "an attribute here",
    "a size here",
    "a time above",
    "the interpreter",
    "a full disk",
    "a deep tree",
    "a deeper tree",
];

#[apply(case)]
async fn no_run_finds_what_an_earlier_one_left() {
    if !not_on(Backend::Gvisor, "nothing is used again, and the probe needs all of Linux") {
        return;
    }
    let gateway = Gateway::builder().config("templates.test = { min = 2, max = 2 }").start().await;
    let (code, rounds) = (include_str!("programs/leftovers.py"), rounds(300, 24));
    let run = async |number: u64| {
        let leave = TRACES[number as usize % TRACES.len()];
        let result =
            gateway.run(json!({"language": "python", "code": code, "env": {"LEAVE": leave}}));
        assert_eq!(result.await.success(), "", "found by run {number}");
    };
    stream::iter(0..rounds).for_each_concurrent(if rounds < 300 { 1 } else { 2 }, run).await;
}

#[apply(case)]
async fn slots_serve_many_runs_and_go_when_idle() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let gateway = Gateway::builder().no_pool().start().await;
    let mut ranges = BTreeSet::new();
    for _ in 0..60 {
        let result =
            gateway.run(json!({"command": "touch /tmp/mine; cat /proc/self/uid_map"})).await;
        ranges.insert(result.success().to_owned());
    }
    assert!(ranges.len() <= 16, "{ranges:?}");
    assert_eq!(gateway.sandbox_folders(), [""; 0]);
    eventually("the slots to go", async || {
        let left = gateway.resident_folders();
        if left.is_empty() { Ok(()) } else { Err(format!("{left:?}")) }
    })
    .await;
}

#[apply(case)]
async fn a_run_keeps_its_limits_and_spares_the_next() {
    let gateway = Gateway::builder().no_pool().start().await;
    let python = async |code: &str| gateway.run(json!({"language": "python", "code": code})).await;
    let forks = "
import os, time
started = 0
try:
    while started < 300:
        if os.fork() == 0:
            time.sleep(600)
        started += 1
except BlockingIOError:
    print(started)
";
    for _ in 0..rounds(3, 1) {
        let hog = python("held = [b'x' * (16 << 20) for _ in range(64)]").await;
        assert!(hog["exit_code"] == 137 && hog["out_of_memory"] == true, "{hog}");
        let fits = python("print(len(b'x' * (128 << 20)))").await;
        assert!(fits.success() == "134217728" && fits["out_of_memory"] == false, "{fits}");

        if has_linux("fork so cheap that 128 Pythons fit in 256 MiB") {
            let started: u32 = python(forks).await.success().parse().unwrap();
            assert!((120..128).contains(&started), "started {started} processes of 128");
        }

        let detached = json!({"command": "setsid sleep 600 & sleep 600", "timeout_s": 0.2});
        assert_eq!(gateway.run(detached).await["timed_out"], true);
    }
}

#[apply(case)]
async fn runs_at_once_have_ids_of_their_own_and_a_share_of_the_hosts_watchers() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let gateway = Gateway::builder().no_pool().start().await;
    let code = "
import ctypes, time
watchers = 0
while ctypes.CDLL(None).inotify_init() >= 0 and watchers < 5000:
    watchers += 1
print(watchers, open('/proc/self/uid_map').read().split()[1], flush=True)
time.sleep(600)
";
    // More than one group has slots for.
    let (mut running, mut ranges) = (Vec::new(), BTreeSet::new());
    for _ in 0..20 {
        let mut run =
            gateway.stream_at("/run/stream", json!({"language": "python", "code": code})).await;
        let event = run.next().await.unwrap();
        let (watchers, range) = event["stdout"].as_str().unwrap().split_once(' ').unwrap();
        assert_ne!(watchers, "0");
        ranges.insert(range.to_owned());
        running.push(run);
    }
    assert_eq!(ranges.len(), 20, "{ranges:?}");
}
