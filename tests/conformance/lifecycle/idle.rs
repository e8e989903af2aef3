//! Pausing what is idle, and only that.

use std::time::Duration;
use std::{future, io};

use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::sync::oneshot;

use super::support::{saves_memory, tenant};
use crate::harness::{Backend, Census, Gateway, eventually, host, only_on};

/// Several times the idle time of these tests.
const LONG: Duration = Duration::from_secs(3);

async fn gateway(settings: &str) -> Gateway {
    Gateway::builder().no_pool().config("idle_pause = '1s'").config(settings).start().await
}

#[apply(case)]
async fn work_keeps_a_sandbox_awake_and_polls_do_not() {
    let gateway = gateway("").await;
    let sandbox = tenant(&gateway, "acme");
    sandbox.mark("idle").await;
    // Waiting is itself a stream of status polls.
    let info = sandbox.reaches("status", "paused").await;
    assert_eq!(info["paused_in"], "memory", "{info}");
    let activation = sandbox.finds("idle", true).await;
    assert!(
        activation["source"] == "resume" && activation["woken_from"] == "memory",
        "{activation}"
    );

    let mut exec = sandbox.stream(json!({"command": "echo up; sleep 900"})).await;
    exec.wait_for("up").await;
    sandbox.stays_active(LONG, "of a silent exec").await;
    drop(exec);

    let terminal = json!({"command": "echo up; read line", "pty": {"cols": 80, "rows": 24}});
    let mut terminal = sandbox.connect(terminal).await;
    terminal.wait_for("up").await;
    sandbox.stays_active(LONG, "of an open terminal").await;
    terminal.input(b"\n").await;
    assert_eq!(terminal.finish().await["exit_code"], 0);
    sandbox.reaches("status", "paused").await;

    let (finish, finished) = oneshot::channel();
    let chunks = stream::once(future::ready("slow "))
        .chain(stream::once(async { finished.await.unwrap_or_default() }));
    let body = reqwest::Body::wrap_stream(chunks.map(io::Result::Ok));
    let (uploaded, ()) = tokio::join!(sandbox.upload("/home/user/slow", body), async {
        sandbox.reaches("status", "active").await;
        sandbox.stays_active(LONG, "of a stalled upload").await;
        finish.send("upload").unwrap();
    });
    assert_eq!(uploaded.expect(200)["size"], 11);

    let spinner = sandbox.sh("while :; do :; done >/dev/null 2>&1 & echo $!").await;
    sandbox.stays_active(LONG, "of background computing").await;
    sandbox.sh(&format!("kill {spinner}")).await;
    sandbox.reaches("status", "paused").await;
}

#[apply(case)]
async fn writing_to_disk_keeps_a_sandbox_awake() {
    let gateway = gateway("").await;
    let sandbox = gateway.create(json!({})).await;
    let writer = "import os, time
file = os.open('/home/user/log', os.O_CREAT | os.O_WRONLY)
while not os.path.exists('/tmp/stop'): os.write(file, bytes(20_000)); time.sleep(0.1)";
    sandbox.sh(&format!("python3 -c \"{writer}\" >/dev/null 2>&1 &")).await;
    sandbox.stays_active(LONG, "of background writing").await;
    sandbox.sh("touch /tmp/stop").await;
    sandbox.reaches("status", "paused").await;
}

#[apply(case)]
async fn a_long_pause_steps_down_to_disk() {
    let gateway = gateway("idle_to_disk = '1s'").await;
    let sandbox = gateway.create(json!({"idle_pause_seconds": 0})).await;
    sandbox.mark("deep").await;
    let machine = gateway.machine_pid(&sandbox.id);
    sandbox.patch(json!({"idle_pause_seconds": 0.5})).await;

    sandbox.reaches("paused_in", "disk").await;
    eventually("a VMM to be gone, or an init to remain", async || {
        let alive = host::is_alive(machine);
        if alive == saves_memory() { Err(format!("alive: {alive}")) } else { Ok(()) }
    })
    .await;
    let activation = sandbox.finds("deep", true).await;
    assert_eq!(activation["woken_from"], "disk", "{activation}");
    assert_eq!(activation["memory_preserved"], true, "{activation}");
}

#[apply(case)]
async fn memory_pressure_pauses_the_least_recently_used() {
    // Room for two sandboxes of 256 MiB.
    let settings = "idle_pause = '1h'\nmemory = { budget_mib = 700, overcommit = 1.0 }";
    let gateway = gateway(settings).await;
    let [a, b, c] = ["a", "b", "c"].map(|key| tenant(&gateway, key));
    a.mark("a").await;
    b.mark("b").await;
    a.finds("a", true).await;

    c.mark("c").await;
    b.assert_status("paused").await;
    a.assert_status("active").await;

    assert_eq!(b.finds("b", true).await["source"], "resume");
    a.assert_status("paused").await;
    c.assert_status("active").await;

    // Work is never paused to make room.
    let mut running = Vec::new();
    for busy in [&b, &c] {
        let mut exec = busy.stream(json!({"command": "echo up; sleep 900"})).await;
        exec.wait_for("up").await;
        running.push(exec);
    }
    let refused = gateway.post(&a.route("exec"), json!({"command": "true"})).await;
    refused.error(429, "overloaded");
    assert!(refused.header("retry-after").parse::<u32>().is_ok(), "{refused}");
    b.assert_status("active").await;
    c.assert_status("active").await;
}

#[apply(case)]
async fn a_long_paused_sandbox_that_holds_nothing_gives_up_its_namespaces() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let gateway = gateway("idle_to_disk = '1s'").await;
    let libc = "python3 -c 'import ctypes, sys; c = ctypes.CDLL(None); sys.exit";
    let (make_queue, find_queue) = (
        format!("{libc}(c.mq_open(b\"/q\", 66, 384, None) < 0)'"),
        format!("{libc}(c.mq_open(b\"/q\", 0) < 0)'"),
    );
    let (make_segment, find_segment) =
        (format!("{libc}(c.shmget(7, 4096, 896) < 0)'"), format!("{libc}(c.shmget(7, 0, 0) < 0)'"));
    let mut sandboxes = Vec::new();
    for (leave, find) in [
        ("echo kept >/tmp/file", "grep kept /tmp/file"),
        ("touch /dev/shm/file", "ls /dev/shm/file"),
        ("touch /dev/file", "ls /dev/file"),
        ("echo mine >/etc/hostname", "grep mine /etc/hostname"),
        ("sleep 900 &", "pgrep sleep"),
        (&make_queue, &find_queue),
        (&make_segment, &find_segment),
    ] {
        let sandbox = gateway.create(json!({})).await;
        sandbox.sh(leave).await;
        sandboxes.push((gateway.machine_pid(&sandbox.id), sandbox, find));
    }
    for (index, (machine, sandbox, find)) in sandboxes.iter().enumerate() {
        sandbox.reaches("paused_in", "disk").await;
        assert_eq!(host::is_alive(*machine), index > 0, "{find}");
    }
    let (held, bare) = (format!("{:?}", Census::of(&gateway).cgroups), &sandboxes[0].1.id);
    assert!(
        !held.contains(bare) && Census::of(&gateway).loop_devices.len() == sandboxes.len() - 1,
        "{held}"
    );
    for (_, sandbox, find) in &sandboxes {
        let woken = sandbox.act("activate").await.expect(200);
        assert_eq!(woken["activation"]["memory_preserved"], true, "{find}");
        sandbox.sh(find).await;
    }
}
