//! Server-sent events, and output that is too large to hold.

use std::time::Duration;

use base64::prelude::*;
use serde_json::json;

use crate::harness::{Gateway, host, patience};

const MIB: usize = 1 << 20;

#[apply(case)]
async fn events_arrive_live_and_split_no_character() {
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    let command = r"printf '\360\237'; sleep 0.3; printf '\246\200'; echo oops >&2; exit 3";
    let whole = gateway.stream_at("/run/stream", json!({"command": command})).await.finish().await;
    assert_eq!((whole.stdout(), whole.stderr()), ("🦀", "oops\n"));
    assert!(whole["exit_code"] == 3 && whole["timed_out"] == false, "{whole}");
    assert_eq!(whole["activation"]["source"], "cold");

    let command = r"printf '\377'; until [ -e /tmp/go ]; do sleep 0.2; done; printf '\000\376'";
    let mut events = sandbox.stream(json!({"command": command, "output_encoding": "base64"})).await;
    let mut bytes = Vec::new();
    while let Some(text) = events.next().await.expect("a last event")["stdout"].as_str() {
        bytes.extend(BASE64_STANDARD.decode(text).unwrap());
        sandbox.sh(">/tmp/go").await;
    }
    assert_eq!(bytes, [255, 0, 254]);
}

#[apply(case)]
async fn a_stream_says_so_when_its_sandbox_is_lost() {
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    let mut events = sandbox.stream(json!({"command": "echo up; sleep 600"})).await;
    events.wait_for("up").await;
    host::signal(gateway.machine_pid(&sandbox.id), rustix::process::Signal::KILL);
    let last = events.finish().await;
    assert!(last["exit_code"] == -1 && !last["error"].is_null(), "{last}");
}

#[apply(case)]
async fn a_flood_is_streamed_whole_in_flat_memory_and_truncated_when_buffered() {
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    let line = format!("{}\n", "x".repeat(1023));
    let command = format!("yes {} | head -c 32M; echo last >&2; >/tmp/done", line.trim_end());
    let flood = json!({"command": command, "timeout_s": patience().as_secs() * 3});
    let heap = || host::status(gateway.pid(), "RssAnon").unwrap().parse::<usize>().unwrap() << 10;
    let before = heap();

    let mut events = sandbox.stream(flood.clone()).await;
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!(sandbox.sh("ls /tmp/done || true").await, "", "the program outran its reader");
    let (mut stdout, mut stderr, mut peak) = (String::new(), String::new(), heap());
    let last = loop {
        let event = events.next().await.expect("a last event");
        if event["finished"] == true {
            break event;
        }
        let megabytes = stdout.len() / MIB;
        stdout += event["stdout"].as_str().unwrap_or_default();
        stderr += event["stderr"].as_str().unwrap_or_default();
        if stdout.len() / MIB > megabytes {
            peak = peak.max(heap());
        }
    };
    assert_eq!(last["exit_code"], 0, "{last}");
    assert!(stdout == line.repeat(32 << 10), "{} bytes, or the wrong ones", stdout.len());
    assert_eq!(stderr, "last\n");
    assert!(peak < before + 12 * MIB, "the gateway grew from {before} to {peak} bytes");

    let buffered = sandbox.exec(flood).await;
    assert!(buffered["truncated"] == true && buffered["exit_code"] == 0, "{buffered}");
    let kept = buffered.stdout().len() + buffered.stderr().len();
    assert!((MIB..=8 * MIB).contains(&kept), "kept {kept} bytes");
}
