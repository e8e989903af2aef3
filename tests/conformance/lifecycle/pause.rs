//! Explicit pauses, and what a sandbox finds when it wakes.

use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tokio_tungstenite::tungstenite::Message;

use super::support::{NOTE, gateway, saves_memory};
use crate::harness::{Backend, Socket, eventually, host, only_on, patience, rounds};

#[apply(case)]
async fn processes_survive_and_every_kind_of_call_wakes() {
    let gateway = gateway().await;
    let sandbox = gateway.create(json!({})).await;
    sandbox.mark("kept").await;
    let machine = gateway.machine_pid(&sandbox.id);
    sandbox.act("resume").await.error(409, "conflict");
    assert_eq!(sandbox.act("activate").await.expect(200)["activation"]["source"], "active");

    sandbox.pause().await;
    sandbox.act("pause").await.error(409, "conflict");
    let info = sandbox.info().await;
    assert_eq!(info["status"], "paused", "{info}");
    if saves_memory() {
        assert_eq!(info["paused_in"], "disk", "{info}");
        let gone = async || if host::is_alive(machine) { Err("it runs".into()) } else { Ok(()) };
        eventually("the VMM to end", gone).await;
    }

    let resumed = sandbox.act("resume").await.expect(200);
    assert!(resumed["status"] == "active" && resumed["paused_in"].is_null(), "{resumed}");
    assert_eq!(resumed["activation"]["source"], "resume", "{resumed}");
    assert_eq!(resumed["activation"]["memory_preserved"], true, "{resumed}");
    assert_eq!(sandbox.finds("kept", true).await["source"], "active");

    sandbox.pause().await;
    assert_eq!(sandbox.act("activate").await.expect(200)["activation"]["source"], "resume");
    sandbox.pause().await;
    assert_eq!(sandbox.download(NOTE).await.text(), "kept\n");
    sandbox.assert_status("active").await;
}

#[apply(case)]
async fn callers_share_one_wake() {
    let gateway = gateway().await;
    let sandbox = gateway.create(json!({})).await;
    sandbox.mark("shared").await;
    sandbox.pause().await;

    // A second wake from the same image would lose what the first callers left in memory.
    let exec = json!({"command": "echo x >>/dev/shm/calls"});
    let results = join_all((0..8).map(|_| sandbox.exec(exec.clone()))).await;
    let sources: Vec<_> = results.iter().map(|result| &result["activation"]["source"]).collect();
    assert!(sources.iter().any(|source| *source == "resume"), "{sources:?}");
    assert!(sources.iter().all(|source| *source == "resume" || *source == "active"), "{sources:?}");
    assert_eq!(sandbox.sh("wc -l </dev/shm/calls").await, "8");
    sandbox.finds("shared", true).await;
}

/// Requires that `cat` still echoes, or that the last event says why not.
async fn goes_on_or_fails_clearly(mut socket: Socket) {
    let _ = socket.stream.send(Message::binary(&b"\0again\n"[..])).await;
    loop {
        match timeout(patience(), socket.stream.next()).await.expect("the old stream hangs") {
            Some(Ok(Message::Binary(_))) => return,
            Some(Ok(Message::Text(event))) => {
                let event: Value = serde_json::from_str(&event).unwrap();
                return assert!(event["exit_code"] == -1 && !event["error"].is_null(), "{event}");
            }
            Some(Ok(Message::Ping(_) | Message::Pong(_))) => {}
            other => panic!("the old stream ended with no last event: {other:?}"),
        }
    }
}

#[apply(case)]
async fn twenty_pauses_with_a_stream_open() {
    let gateway = gateway().await;
    let sandbox = gateway.create(json!({})).await;
    sandbox.mark("steady").await;
    for round in 0..rounds(20, 4) {
        note!("round {round}");
        let mut socket = sandbox.connect(json!({"command": "cat"})).await;
        socket.input(b"before\n").await;
        socket.wait_for("before\n").await;
        sandbox.pause().await;
        sandbox.act("resume").await.expect(200);
        assert_eq!(sandbox.sh("echo awake").await, "awake");
        goes_on_or_fails_clearly(socket).await;
    }
    sandbox.finds("steady", true).await;
}

#[apply(case)]
async fn clock_and_environment_are_right_after_thirty_seconds() {
    let gateway = gateway().await;
    let env_vars = json!({"B": "sandbox", "C": "sandbox"});
    let idle = gateway.create(json!({"env_vars": env_vars, "idle_pause_seconds": 0.5})).await;
    let paused = gateway.create(json!({"env_vars": env_vars})).await;
    paused.pause().await;
    idle.reaches("status", "paused").await;
    sleep(Duration::from_secs(30)).await;

    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    for (how, sandbox) in [("by idleness", idle), ("explicitly", paused)] {
        let exec =
            json!({"command": "date +%s.%N; echo $A $B $C ${PATH%%:*}", "env": {"C": "exec"}});
        let (before, result, after) = (now(), sandbox.exec(exec).await, now());
        assert_eq!(result["activation"]["source"], "resume", "paused {how}: {result}");
        let (clock, env) = result.success().split_once('\n').unwrap();
        assert_eq!(env, "image sandbox exec /opt/image/bin", "paused {how}");
        let clock: f64 = clock.parse().unwrap();
        let host = before - 1.0..=after + 1.0;
        assert!(host.contains(&clock), "paused {how}: {clock} is outside {host:?}");
    }
}

/// What each pause so far wrote. The VMM's own counters end with it, so the log is the witness.
fn written_bytes(log: &str) -> Vec<u64> {
    let lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let events = lines.map(|line| line.get("fields").unwrap_or(&line).clone());
    let saves = events.filter(|event| event["message"] == "saved memory");
    saves.map(|save| save["written_bytes"].as_u64().unwrap_or_else(|| panic!("{save}"))).collect()
}

#[apply(case)]
async fn a_repeat_pause_writes_only_what_changed() {
    const HELD: u64 = 48 << 20;
    if !only_on(Backend::Firecracker) {
        return;
    }
    let gateway = gateway().await;
    let sandbox = gateway.create(json!({})).await;
    let sum = sandbox.sh(&format!("yes | head -c {HELD} >/dev/shm/big; md5sum /dev/shm/big")).await;
    sandbox.pause().await;
    sandbox.sh("echo later >/dev/shm/small").await;
    sandbox.pause().await;

    let written = written_bytes(&gateway.log());
    let [.., first, second] = written[..] else { panic!("two pauses logged {written:?}") };
    assert!(first >= HELD && second < HELD / 2, "the pauses wrote {first} and {second} bytes");
    assert_eq!(
        sandbox.sh("md5sum /dev/shm/big; cat /dev/shm/small").await,
        format!("{sum}\nlater")
    );
}
