//! A sandbox sees its own size and load, and not the host's.

use std::collections::BTreeMap;
use std::path::Path;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{
    Backend, Exec, Gateway, backend, emulated, eventually, has_linux, host, not_on, only_on, skip,
};

const MIB: u64 = 1 << 20;

fn python(code: &str) -> Value {
    json!({"language": "python", "code": code})
}

/// The test template has one vCPU and 256 MiB.
fn assert_own_size(result: &Exec) {
    let [cpus, memory]: [BTreeMap<String, u64>; 2] =
        serde_json::from_str(result.success()).unwrap();
    assert!(cpus.values().all(|count| *count == 1), "{cpus:?}");
    // A microVM's kernel keeps some for itself.
    let least = if backend() == Backend::Firecracker { 160 } else { 256 };
    assert!(memory.values().all(|bytes| (least * MIB..=256 * MIB).contains(bytes)), "{memory:?}");
}

#[apply(case)]
async fn every_way_of_asking_finds_it() {
    if !not_on(Backend::Gvisor, "only some ways do") {
        return;
    }
    let (mut gateway, sandbox) = Gateway::with_sandbox().await;
    let ask = python(include_str!("programs/size.py"));
    assert_own_size(&gateway.run(ask.clone()).await);
    eventually("a waiting interpreter", async || {
        let result = gateway.run(ask.clone()).await;
        assert_own_size(&result);
        if result["activation"]["prestarted"] == true { Ok(()) } else { Err(result.to_string()) }
    })
    .await;

    sandbox.api.post(&sandbox.route("pause"), Value::Null).await.expect(204);
    gateway.kill();
    gateway.restart().await;
    sandbox.api.post(&sandbox.route("resume"), Value::Null).await.expect(200);
    assert_own_size(&sandbox.exec(ask).await);
}

#[apply(case)]
async fn its_use_shows_at_once_and_a_neighbours_never() {
    let (gateway, neighbour) = Gateway::with_sandbox().await;
    let hog = "python3 -c \"held = b'x' * (130 << 20); open('/tmp/up', 'w')\nwhile 1: pass\"";
    neighbour
        .sh(&format!(
            "cat >/tmp/hog <<'END'\n{hog}\nEND\ntimeout 300 sh /tmp/hog >/dev/null 2>&1 &"
        ))
        .await;
    neighbour.until("test -e /tmp/up").await;
    let code = "
import os, time
def available():
    return int(open('/proc/meminfo').read().split('MemAvailable:')[1].split()[0]) >> 10
def free():
    return os.sysconf('SC_AVPHYS_PAGES') >> 8
def busy():
    user, _, system = map(int, open('/proc/stat').read().split()[1:4])
    return user + system
before = available(), free()
held = b'x' * (60 << 20)
print(before[0], before[0] - available(), before[1] - free(), end=' ')
start = busy()
time.sleep(1)
rested = busy()
spent = time.process_time()
while time.process_time() < spent + 0.5: pass
print(rested - start, busy() - rested)";
    for _ in 0..2 {
        let result = gateway.run(python(code)).await;
        let found: Vec<i64> = result.success().split(' ').flat_map(str::parse).collect();
        let [available, taken, unfreed, resting, spinning] = found[..] else { panic!("{result}") };
        assert!(available > 130, "{result}");
        assert!((45..80).contains(&taken) && (45..80).contains(&unfreed), "{result}");
        // An emulated guest misses most of its clock ticks.
        assert!(
            resting < 30 && (spinning >= 40 || emulated() || !has_linux("counts in /proc/stat")),
            "{result}"
        );
    }
}

#[apply(case)]
async fn node_sizes_its_heap_to_fit() {
    let gateway = Gateway::start().await;
    let code = "console.log(require('v8').getHeapStatistics().heap_size_limit / 2 ** 20 | 0)";
    let result = gateway.run(json!({"language": "javascript", "code": code})).await;
    // It goes no lower than about 260 MiB, and takes gigabytes where it sees them.
    assert!(result.success().parse::<u32>().unwrap() < 300, "{result}");
}

#[apply(case)]
async fn the_jvm_sizes_its_heap_to_fit() {
    if !only_on(Backend::Namespace) {
        return;
    } else if !Path::new("/usr/bin/javac").exists() {
        return skip("needs a JDK on the host");
    }
    let gateway = Gateway::builder().no_pool().start().await;
    let source = "class A { public static void main(String[] a) {
        byte[][] live = new byte[80][];
        for (int i = 0; i < 3000; i++) live[i % 80] = new byte[1 << 20];
        System.out.println(Runtime.getRuntime().availableProcessors()); } }";
    let exec = json!({"template": "host", "files": {"A.java": source}, "command": "java A.java"});
    assert_eq!(gateway.run(exec).await.success(), "1");
}

#[apply(case)]
async fn asking_for_its_own_cpus_pins_it_to_no_core() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let gateway = Gateway::start().await;
    let show = "grep Cpus_allowed_list /proc/self/status";
    let result = gateway.run(json!({"command": format!("{show}; taskset -c 0 {show}")})).await;
    let (before, after) = result.success().split_once('\n').unwrap();
    assert_eq!(before, after);
}

#[apply(case)]
async fn a_sandbox_whose_view_is_killed_starts_again_from_its_files() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let gateway = Gateway::builder().no_pool().start().await;
    let sandbox = gateway.create(json!({})).await;
    sandbox.sh("echo kept >/tmp/file").await;
    let note =
        std::fs::read(gateway.data().join("sandboxes").join(&sandbox.id).join("machine.json"));
    let note: Value = serde_json::from_slice(&note.unwrap()).unwrap();
    host::signal(note["view_pid"].as_u64().unwrap() as u32, Signal::KILL);
    eventually("a new start", async || {
        sandbox.api.post(&sandbox.route("resume"), Value::Null).await;
        let ask = json!({"command": "grep -q MemTotal /proc/meminfo && cat /tmp/file"});
        let reply = sandbox.api.post(&sandbox.route("exec"), ask).await;
        if reply.json()["stdout"] == "kept\n" { Ok(()) } else { Err(reply.to_string()) }
    })
    .await;
}
