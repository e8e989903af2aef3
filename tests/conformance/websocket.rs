//! Live input, signals and terminals.

use futures_util::{SinkExt, StreamExt};
use rand::RngCore;
use reqwest::Method;
use serde_json::json;
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::Message;

use crate::harness::{Gateway, Reply, Socket, patience};

#[apply(case)]
async fn input_is_live_and_exact() {
    let (_gateway, sandbox) = Gateway::with_sandbox().await;
    let mut held_open = sandbox.connect(json!({"command": "echo ok"})).await;
    assert_eq!(held_open.finish().await["exit_code"], 0);
    assert_eq!(held_open.text(), "ok\n");

    let mut bytes = vec![0; 100_000];
    rand::rng().fill_bytes(&mut bytes);
    let mut cat = sandbox.connect(json!({"command": "cat; echo closed >&2"})).await;
    cat.input(b"first").await;
    cat.wait_for("first").await;
    cat.input(&bytes).await;
    cat.control(json!({"type": "stdin_close"})).await;
    assert_eq!(cat.finish().await["exit_code"], 0);
    assert!(cat.stdout[5..] == bytes, "{} bytes, or the wrong ones", cat.stdout.len());
    assert_eq!(cat.stderr, b"closed\n");
}

#[apply(case)]
async fn signals_and_hang_ups_reach_the_program() {
    let (_gateway, sandbox) = Gateway::with_sandbox().await;
    let command = "trap 'echo caught' USR1; echo up; while :; do sleep 0.2; done";
    let mut socket = sandbox.connect(json!({"command": command})).await;
    socket.wait_for("up").await;
    socket.control(json!({"type": "signal", "name": "SIGUSR1"})).await;
    socket.wait_for("caught").await;
    socket.control(json!({"type": "signal", "name": "SIGTERM"})).await;
    assert_eq!(socket.finish().await["exit_code"], 143);

    let socket = sandbox.connect(json!({"command": "setsid tail -f /dev/null & wait"})).await;
    sandbox.until("pgrep -x tail").await;
    drop(socket);
    sandbox.until("! pgrep -x tail").await;
}

#[apply(case)]
async fn a_terminal_has_a_size_and_takes_control_keys() {
    let (_gateway, sandbox) = Gateway::with_sandbox().await;
    let command = "trap 'stty size' WINCH; tty; stty size; while :; do sleep 0.2; done";
    let exec = json!({"command": command, "pty": {"cols": 100, "rows": 30}});
    let mut terminal = sandbox.connect(exec).await;
    terminal.wait_for("/dev/pts/").await;
    terminal.wait_for("30 100\r\n").await;
    terminal.control(json!({"type": "resize", "cols": 132, "rows": 43})).await;
    terminal.wait_for("43 132\r\n").await;
    terminal.input(b"\x03").await;
    assert_eq!(terminal.finish().await["exit_code"], 130);
}

#[apply(case)]
async fn an_oversized_message_ends_the_socket_and_reaches_nobody() {
    let (_gateway, sandbox) = Gateway::with_sandbox().await;
    let mut socket = sandbox.connect(json!({"command": "exec 3>/tmp/in; echo up; cat >&3"})).await;
    socket.wait_for("up").await;
    let refusal = async {
        // The gateway may close as soon as it has read the length.
        let _ = socket.stream.send(Message::binary(vec![0; (8 << 20) + 1])).await;
        while let Some(Ok(_)) = socket.stream.next().await {}
    };
    timeout(patience(), refusal).await.expect("the socket closes");
    assert_eq!(sandbox.sh("wc -c </tmp/in").await, "0");
}

#[apply(case)]
async fn a_named_terminal_is_left_and_rejoined() {
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    let open = async |query| {
        Socket::terminal(&gateway, &sandbox.route(&format!("terminals/main/connect{query}"))).await
    };
    let (mut socket, first) = open("").await;
    assert_eq!(first["rejoined"], false);
    socket.input(b"kept=42; echo set-$kept; until test -e /tmp/go; do sleep 0.1; done; echo unseen-$kept; touch /tmp/said\n").await;
    socket.wait_for("set-42").await;
    drop(socket);
    sandbox.pause().await;

    let look =
        || gateway.request(Method::GET, &sandbox.route("folders")).header("X-Simmer-Wake", "never");
    Reply::of(look()).await.error(409, "conflict");
    sandbox.assert_status("paused").await;
    sandbox.until("touch /tmp/go; test -e /tmp/said").await;
    Reply::of(look()).await.expect(200);

    let (mut socket, second) = open("?cols=100&rows=31").await;
    assert_eq!(second, json!({"pid": first["pid"], "rejoined": true}));
    socket.wait_for("unseen-42").await;
    socket.input(b"stty size; exit $kept\n").await;
    assert_eq!(socket.finish().await["exit_code"], 42);
    assert!(socket.text().contains("31 100"), "{}", socket.text());
    assert_eq!(open("").await.1["rejoined"], false);
}
