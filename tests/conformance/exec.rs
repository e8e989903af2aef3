//! Buffered execs: what a program is given, and what becomes of it.

use base64::prelude::*;
use futures_util::future::join_all;
use serde_json::json;

use crate::harness::{Census, Gateway, Raw, eventually, host};

/// Leaves its process group, its session and its parent.
const RUNAWAY: &str = "(setsid sleep 600 </dev/null >/dev/null 2>&1 &)";

#[apply(case)]
async fn run_uses_a_fresh_sandbox_each_time() {
    let gateway = Gateway::start().await;
    let files = json!({"data/in.txt": "relative ", "/srv/in.txt": "absolute"});
    let command = "cat /home/user/data/in.txt /srv/in.txt; echo oops >&2; exit 3";
    let first = gateway.run(json!({"command": command, "files": files})).await;
    assert_eq!((first.stdout(), first.stderr()), ("relative absolute", "oops\n"));
    assert_eq!(first["exit_code"], 3);
    for flag in ["timed_out", "truncated", "out_of_memory"] {
        assert_eq!(first[flag], false, "{first}");
    }
    assert_eq!(first["activation"]["source"], "warm");
    assert!(first["activation"]["ms"].is_number(), "{first}");

    let code = "[[ ! -e /srv/in.txt ]] && echo clean";
    let second = gateway.run(json!({"language": "bash", "code": code, "network": null})).await;
    assert_eq!(second.success(), "clean");
    assert_eq!(gateway.get("/sandboxes").await.expect(200), json!([]));
}

#[apply(case)]
async fn background_children_live_on_and_orphans_are_reaped() {
    let (_gateway, sandbox) = Gateway::with_sandbox().await;
    // Had the first exec waited for its child, the second would find none.
    assert_eq!(sandbox.sh("sleep 45 & echo $! >/tmp/p; echo up").await, "up");
    sandbox.sh("kill -0 $(cat /tmp/p)").await;

    // More than a pipe holds, so the writer would block if nobody drained it.
    let writer = "until [ -e /tmp/go ]; do sleep 0.2; done; head -c 1M /dev/zero && >/tmp/wrote";
    assert_eq!(sandbox.sh(&format!("({writer}) & echo up")).await, "up");
    assert_eq!(sandbox.sh(">/tmp/go").await, "");
    sandbox.until("test -e /tmp/wrote").await;

    // A zombie keeps its entry in /proc.
    sandbox.sh("(sleep 600 & echo $! >/tmp/orphan); kill $(cat /tmp/orphan)").await;
    sandbox.until("test ! -e /proc/$(cat /tmp/orphan)").await;
}

#[apply(case)]
async fn input_and_output_are_exact() {
    let (_gateway, sandbox) = Gateway::with_sandbox().await;
    assert_eq!(sandbox.sh("cat").await, "");
    assert_eq!(sandbox.sh("cat <<END\nno final newline\nEND").await, "no final newline");

    // Past a pipe's capacity in both directions, so input and output must move together.
    let text = "naïve 🦀\r\n\0\t".repeat(20_000);
    let echoed = sandbox.exec(json!({"command": "cat", "stdin": text})).await;
    assert!(echoed.stdout() == text, "{echoed}");
    let ignored = sandbox.exec(json!({"command": "echo ok", "stdin": text})).await;
    assert_eq!(ignored.success(), "ok");

    let bytes: Vec<u8> = (0..=255).collect();
    let octal: String = bytes.iter().map(|byte| format!("\\{byte:03o}")).collect();
    let command = format!("printf '{octal}'; printf '\\377\\000' >&2");
    let exact = sandbox.exec(json!({"command": command, "output_encoding": "base64"})).await;
    assert_eq!(BASE64_STANDARD.decode(exact.stdout()).unwrap(), bytes);
    assert_eq!(BASE64_STANDARD.decode(exact.stderr()).unwrap(), [255, 0]);
    assert_eq!(sandbox.sh(r"printf 'a\377b'").await, "a\u{fffd}b");

    let killed = sandbox.exec(json!({"command": "kill -TERM $$"})).await;
    assert_eq!(killed["exit_code"], 143, "{killed}");
}

#[apply(case)]
async fn execs_run_side_by_side_and_keep_their_own_output() {
    let (_gateway, sandbox) = Gateway::with_sandbox().await;
    // None can end until all have started.
    let command = "read n; >/tmp/in.$n; \
                   until set -- /tmp/in.*; [ $# = 8 ]; do sleep 0.3; done; echo $n; exit $n";
    let execs =
        (0..8).map(|n| sandbox.exec(json!({"command": command, "stdin": format!("{n}\n")})));
    for (n, result) in join_all(execs).await.iter().enumerate() {
        assert_eq!(result.stdout(), format!("{n}\n"), "{result}");
        assert_eq!(result["exit_code"], n);
    }
}

#[apply(case)]
async fn user_folder_and_nearest_environment_apply_on_a_warm_claim() {
    let gateway = Gateway::start().await;
    let body = json!({"env_vars": {"B": "sandbox", "C": "sandbox"}});
    let created = gateway.post("/sandboxes", body).await.expect(201);
    assert_eq!(created["activation"]["source"], "warm", "{created}");
    let sandbox = gateway.sandbox(created["id"].as_str().unwrap());

    let nearest = sandbox.exec(json!({"command": "echo $A $B $C", "env": {"C": "command"}})).await;
    assert_eq!(nearest.success(), "image sandbox command");
    sandbox.upload("/opt/image/bin/tool", "#!/bin/sh\necho $C\n").await.expect(200);
    assert_eq!(sandbox.sh("chmod +x /opt/image/bin/tool; tool").await, "sandbox");

    let command = "echo $(id -u):$(id -g) $HOME $(pwd)";
    assert_eq!(sandbox.sh(command).await, "0:0 /root /home/user");
    for (user, expected) in [
        ("user", "1000:1000 /home/user /tmp"),
        ("1000", "1000:1000 /home/user /tmp"),
        ("user:root", "1000:0 /home/user /tmp"),
    ] {
        let exec = json!({"command": command, "user": user, "working_dir": "/tmp"});
        assert_eq!(sandbox.exec(exec).await.success(), expected, "as {user}");
    }
}

#[apply(case)]
async fn what_is_missing_is_named() {
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    for (exec, name) in [
        (json!({"command": "true", "working_dir": "/no/such/folder"}), "/no/such/folder"),
        (json!({"command": "true", "user": "no-such-user"}), "no-such-user"),
        (json!({"language": "python", "code": "1", "env": {"PATH": "/nowhere"}}), "python3"),
    ] {
        let reply = gateway.post(&sandbox.route("exec"), exec).await;
        assert!(reply.error(400, "bad_request").contains(name), "{reply}");
    }
    let missing = sandbox.exec(json!({"command": "no-such-program"})).await;
    assert_eq!(missing["exit_code"], 127);
    assert!(missing.stderr().contains("no-such-program"), "{missing}");
}

#[apply(case)]
async fn a_timeout_or_a_hang_up_ends_all_that_the_exec_started() {
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    sandbox.sh("tail -f /dev/null & echo $! >/tmp/bystander").await;
    let command = format!("trap '' TERM; {RUNAWAY}; echo started; sleep 600");

    // A slow host may not get as far as the runaway within a short limit.
    let mut limit = 0.25;
    eventually("a timeout after the runaway has started", async || {
        limit *= 2.0;
        let result = sandbox.exec(json!({"command": command, "timeout_s": limit})).await;
        assert!(result["timed_out"] == true && result["exit_code"] == 124, "{result}");
        if result.stdout() == "started\n" { Ok(()) } else { Err(result.to_string()) }
    })
    .await;
    sandbox.until("! pgrep -x sleep").await;

    let exec = json!({"command": command, "timeout_s": 3600});
    for route in ["exec", "exec/stream"] {
        let client = Raw::post(&gateway, &sandbox.route(route), &exec).await;
        sandbox.until("test $(pgrep -cx sleep) = 2").await;
        drop(client);
        sandbox.until("! pgrep -x sleep").await;
    }
    sandbox.sh("kill -0 $(cat /tmp/bystander)").await;
}

#[apply(case)]
async fn hanging_up_on_run_destroys_its_sandbox() {
    let gateway = Gateway::builder().no_pool().start().await;
    let exec = json!({"command": format!("{RUNAWAY}; echo up; sleep 600"), "timeout_s": 3600});
    let mut events = gateway.stream_at("/run/stream", exec).await;
    events.wait_for("up").await;
    let pids = Census::of(&gateway).processes;
    assert!(!pids.is_empty());
    drop(events);
    eventually("the sandbox to go", async || {
        let alive: Vec<_> = pids.iter().filter(|pid| host::is_alive(**pid)).collect();
        let left = [gateway.sandbox_folders(), gateway.resident_folders()].concat();
        if left.is_empty() && alive.is_empty() {
            Ok(())
        } else {
            Err(format!("{left:?} {alive:?}"))
        }
    })
    .await;
}
