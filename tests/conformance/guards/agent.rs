//! An agent that stalls, floods or talks nonsense costs only its own sandbox.

use std::fs::{self, File};
use std::os::fd::AsRawFd;

use futures_util::future::join_all;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::harness::{Backend, Gateway, Reply, Sandbox, Seed, backend, host, rounds};
use crate::lifecycle::support::{only_folders_of, seed};

/// What the stand-in sends on any request: an opening, and then one thing over and over.
#[derive(Clone, Default)]
struct Script {
    opening: Vec<u8>,
    refrain: Vec<u8>,
    /// It then holds the connection in silence, and does not close it.
    stalls: bool,
}

fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[..], &[kind], payload].concat()
}

fn message(reply: Value) -> Vec<u8> {
    frame(0, reply.to_string().as_bytes())
}

fn started() -> Vec<u8> {
    message(json!({"started": {"prestarted": false}}))
}

async fn perform(
    mut stream: UnixStream,
    script: Script,
    calls: watch::Sender<usize>,
) -> Option<()> {
    let mut request = [0; 4096];
    let mut length = stream.read(&mut request).await.ok()?;
    if request[..length].starts_with(b"CONNECT ") {
        stream.write_all(b"OK 1\n").await.ok()?;
        length = stream.read(&mut request).await.ok()?;
    }
    calls.send_modify(|count| *count += usize::from(length > 0));
    stream.write_all(&script.opening).await.ok()?;
    // At most 8 GiB, should the gateway never hang up.
    for _ in 0..if script.refrain.is_empty() { 0 } else { 1 << 16 } {
        stream.write_all(&script.refrain).await.ok()?;
    }
    while script.stalls && stream.read(&mut request).await.ok()? > 0 {}
    Some(())
}

/// Listens where the gateway looks for a sandbox's agent, until it is dropped.
struct StandIn {
    script: watch::Sender<Script>,
    calls: watch::Sender<usize>,
    _task: JoinSet<()>,
}

impl StandIn {
    /// Only a gateway that starts after this has no connection to the real agent.
    fn replace(gateway: &Gateway, sandbox: &Sandbox) -> Self {
        let name = if backend() == Backend::Firecracker { "vsock.sock" } else { "agent.sock" };
        let files = host::walk(&gateway.data().join("sandboxes").join(&sandbox.id));
        let socket = files.iter().find(|path| path.ends_with(name)).expect("the agent's socket");
        fs::remove_file(socket).unwrap();
        // The whole path is too long for a socket.
        let folder = File::open(socket.parent().unwrap()).unwrap();
        let listener = UnixListener::bind(format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()));
        let (listener, mut task) = (listener.unwrap(), JoinSet::new());
        let (script, calls) = (watch::Sender::<Script>::default(), watch::Sender::new(0));
        let (current, counter) = (script.subscribe(), calls.clone());
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                connections.spawn(perform(stream, current.borrow().clone(), counter.clone()));
            }
        });
        Self { script, calls, _task: task }
    }

    fn says(&self, opening: Vec<u8>, refrain: Vec<u8>) {
        self.script.send_replace(Script { opening, refrain, stalls: false });
    }
}

/// A sandbox with a stand-in, and an honest one.
async fn scene() -> (Gateway, StandIn, Sandbox, Sandbox) {
    let mut gateway = Gateway::builder().seed(Seed::BusyBox).no_pool().start().await;
    let (hostile, honest) = (gateway.create(json!({})).await, gateway.create(json!({})).await);
    gateway.kill();
    let stand_in = StandIn::replace(&gateway, &hostile);
    gateway.restart().await;
    (gateway, stand_in, hostile, honest)
}

/// One call for each way in which the gateway reads an agent.
async fn calls(sandbox: &Sandbox) -> Vec<Reply> {
    let request = |method, rest: &str| sandbox.api.request(method, &sandbox.route(rest));
    let all = [
        request(Method::POST, "exec").json(&json!({"command": ":"})),
        request(Method::POST, "files?path=/f").body("text"),
        request(Method::GET, "files?path=/f"),
        request(Method::GET, "folders?path=/"),
        request(Method::POST, "code").json(&json!({"code": "1"})),
        request(Method::GET, "ports/80/connect")
            .header("Connection", "upgrade")
            .header("Upgrade", "tcp"),
    ];
    join_all(all.map(Reply::of)).await
}

fn peak_mib(gateway: &Gateway) -> u64 {
    host::status(gateway.pid(), "VmHWM").unwrap().parse::<u64>().unwrap() >> 10
}

#[apply(case)]
async fn nonsense_fails_its_own_calls() {
    let (gateway, stand_in, hostile, honest) = scene().await;
    let item = |length: u64| message(json!({"item": {"length": length}}));
    let mut answers = vec![
        Vec::new(),
        vec![0xff; 64],
        frame(9, b"kind"),
        frame(0, "[".repeat(100_000).as_bytes()),
        frame(1, b"cut off")[..8].into(),
        [started(), started()].concat(),
        item(u64::MAX),
        [item(2), frame(1, b"longer than it said")].concat(),
        [item(1), frame(1, b"?")].concat(),
    ];
    let mut random = StdRng::seed_from_u64(seed());
    let noise = |_| [started(), (0..200).map(|_| random.random_range(0..4)).collect()].concat();
    answers.extend((0..rounds(30, 2)).map(noise));
    for answer in answers {
        stand_in.says(answer, Vec::new());
        calls(&hostile).await.iter().for_each(|reply| drop(reply.error(502, "sandbox_failed")));
    }
    assert_eq!(honest.sh("echo fine").await, "fine");
    hostile.delete().await;
    only_folders_of(&gateway, std::slice::from_ref(&honest.id)).await;
}

#[apply(case)]
async fn a_flood_ends_and_is_not_kept() {
    let (gateway, stand_in, hostile, honest) = scene().await;
    honest.sh("true").await;
    let before = peak_mib(&gateway);
    let count = json!({"execution_count": 1}).to_string();
    let cell = [message(json!({"item": {"length": count.len()}})), frame(1, count.as_bytes())];
    for refrain in [frame(1, &[b'x'; 128 << 10]), frame(2, b"").repeat(1000)] {
        stand_in.says(started(), refrain.clone());
        let exec = json!({"command": ":", "timeout_s": 0.3});
        let route = hostile.route("exec");
        let (flooded, beside) = tokio::join!(gateway.post(&route, exec), honest.sh("echo fine"));
        assert!(flooded.error(502, "sandbox_failed").contains("after the timeout"), "{flooded}");
        assert_eq!(beside, "fine");

        stand_in.says(cell.concat(), refrain);
        gateway.get(&hostile.route("folders?path=/")).await.error(502, "sandbox_failed");
    }
    let grown = peak_mib(&gateway) - before;
    assert!(grown < 48, "the gateway grew by {grown} MiB");
    hostile.delete().await;
}

#[apply(case)]
async fn a_stall_holds_up_no_other_call_and_no_delete() {
    let (gateway, stand_in, hostile, honest) = scene().await;
    // The first call after a start may ask it about its disks.
    calls(&hostile).await;
    stand_in.script.send_replace(Script { stalls: true, ..Script::default() });
    stand_in.calls.send_replace(0);
    let meanwhile = async {
        stand_in.calls.subscribe().wait_for(|count| *count >= 6).await.unwrap();
        assert_eq!(honest.sh("echo fine").await, "fine");
        assert_eq!(gateway.run(json!({"command": "echo fresh"})).await.success(), "fresh");
        hostile.assert_status("active").await;
        hostile.delete().await;
    };
    let (stalled, ()) = tokio::join!(calls(&hostile), meanwhile);
    stalled.iter().for_each(|reply| drop(reply.error(409, "interrupted")));
    only_folders_of(&gateway, std::slice::from_ref(&honest.id)).await;
}
