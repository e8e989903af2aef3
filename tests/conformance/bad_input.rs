//! Bad input gets a 4xx that names the cause, and each stated limit is where it is said to be.

use futures_util::future::join_all;
use reqwest::Method;
use serde_json::{Map, Value, json};

use crate::harness::{Gateway, Raw, Reply, eventually};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// An object of `count` entries, named `K0`, `K1` and so on.
fn entries(count: usize, value: &str) -> Value {
    Map::from_iter((0..count).map(|n| (format!("K{n}"), value.into()))).into()
}

/// `code`, and then a comment that brings it to `length` bytes.
fn padded(code: &str, comment: &str, length: usize) -> String {
    format!("{code} {comment}{}", "x".repeat(length - code.len() - comment.len() - 1))
}

fn long_path(length: usize) -> String {
    let folders = format!("/{}", "d".repeat(199)).repeat(20);
    format!("{folders}/{}", "f".repeat(length - folders.len() - 1))
}

#[apply(case)]
async fn malformed_requests_are_refused_before_they_cost_a_sandbox() {
    let gateway = Gateway::start().await;
    let members = gateway.sandbox_folders();
    let deep = "[".repeat(10_000);
    for body in [&b""[..], b"{", b"[]", b"{} {}", b"{\"command\": \"\xff\"}", deep.as_bytes()] {
        let request = gateway.request(Method::POST, "/run").body(body.to_vec());
        Reply::of(request.header("content-type", "application/json"))
            .await
            .error(400, "bad_request");
    }
    for (body, cause) in [
        (json!({}), "command"),
        (json!({"command": 1}), "command"),
        (json!({"command": ":", "surprise": 1}), "surprise"),
        (json!({"command": ":", "language": "bash", "code": ":"}), "command"),
        (json!({"language": "python"}), "code"),
        (json!({"language": "cobol", "code": ":"}), "cobol"),
        (json!({"command": "echo \0"}), "NUL"),
        (json!({"command": ":", "env": {"A": "\0"}}), "NUL"),
        (json!({"command": ":", "env": {"A=B": "c"}}), "env"),
        (json!({"command": ":", "working_dir": "/tmp\0"}), "NUL"),
        (json!({"command": ":", "files": {"a\0b": ""}}), "NUL"),
        (json!({"command": ":", "files": {"../escape": ""}}), ".."),
        (json!({"command": ":", "timeout_s": -1}), "timeout_s"),
        (json!({"command": ":", "timeout_s": 1e300}), "timeout_s"),
        (json!({"command": ":", "output_encoding": "hex"}), "hex"),
        (json!({"command": ":", "network": {"allow_out": ["yes..test"]}}), "yes..test"),
    ] {
        let reply = gateway.post("/run", body).await;
        assert!(reply.error(400, "bad_request").contains(cause), "no {cause:?}: {reply}");
    }
    for reply in [
        gateway.post("/sandboxes", json!({"surprise": 1})).await,
        gateway.get("/sandboxes?surprise=1").await,
    ] {
        assert!(reply.error(400, "bad_request").contains("surprise"), "{reply}");
    }
    for reply in [
        gateway.post("/run", json!({"command": ":", "template": "absent"})).await,
        gateway.post("/sandboxes", json!({"from_template": "absent"})).await,
    ] {
        assert!(reply.error(404, "not_found").contains("absent"), "{reply}");
    }
    let oversized = format!(r#"{{"command": ":", "stdin": "{}"}}"#, "x".repeat(8 * MIB));
    let mut call =
        Raw::request(&gateway, "POST", "/run", oversized.len(), oversized.as_bytes()).await;
    assert_eq!(call.status().await, Some(413));

    assert_eq!(gateway.sandbox_folders(), members);
}

#[apply(case)]
async fn an_exec_may_reach_each_limit_and_not_pass_it() {
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    let shell = |length| padded("echo ok", "#", length);
    let python = |length| padded("print('ok')", "#", length);
    let script = |length| padded("console.log('ok')", "//", length);
    let env =
        |count, length| json!({"command": "echo ok", "env": entries(count, &"x".repeat(length))});
    for exec in [
        json!({"command": shell(127 * KIB)}),
        json!({"language": "bash", "code": shell(127 * KIB)}),
        json!({"language": "python", "code": python(MIB)}),
        json!({"language": "javascript", "code": script(MIB)}),
        env(8, 127 * KIB - "K0=".len()),
        json!({"command": "echo ok", "timeout_s": 86_400}),
    ] {
        assert_eq!(sandbox.exec(exec).await.success(), "ok");
    }
    let most_files = json!({"command": "set -- K*; echo $#", "files": entries(256, "")});
    assert_eq!(gateway.run(most_files).await.success(), "256");

    for (exec, field) in [
        (json!({"command": shell(127 * KIB + 1)}), "command"),
        (json!({"language": "bash", "code": shell(MIB + 1)}), "code"),
        (json!({"language": "python", "code": python(MIB + 1)}), "code"),
        (json!({"language": "javascript", "code": script(MIB + 1)}), "code"),
        (env(1, 127 * KIB + 1), "env"),
        (env(9, 120 * KIB), "env"),
        (json!({"command": ":", "timeout_s": 86_401}), "timeout_s"),
        (json!({"command": ":", "files": entries(257, "")}), "files"),
    ] {
        let reply = gateway.post("/run", exec).await;
        let message = reply.json()["error"]["message"].to_string();
        assert!(matches!(reply.status, 400 | 413) && message.contains(field), "{field}: {reply}");
    }
}

#[apply(case)]
async fn transfers_are_bounded_in_path_size_and_number() {
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    for (path, cause) in [
        ("relative", "absolute"),
        ("/tmp/../etc/passwd", ".."),
        ("/tmp/a\0b", "NUL"),
        (&long_path(4096), "4095"),
    ] {
        for reply in [sandbox.upload(path, "text").await, sandbox.download(path).await] {
            assert!(reply.error(400, "bad_request").contains(cause), "no {cause:?}: {reply}");
        }
    }
    assert!(gateway.get(&sandbox.route("files")).await.error(400, "bad_request").contains("path"));
    for path in ["/tmp/two..dots", &long_path(4095)] {
        sandbox.upload(path, "text").await.expect(200);
        assert_eq!(sandbox.download(path).await.text(), "text");
    }

    let route = sandbox.route("files?path=/tmp/upload");
    let mut huge = Raw::request(&gateway, "POST", &route, (4 << 30) + 1, b"").await;
    assert_eq!(huge.status().await, Some(413));

    let stall = || Raw::request(&gateway, "POST", &route, 2, b"x");
    let mut stalled = join_all((0..128).map(|_| stall())).await;
    let probe = async |status| {
        let reply = sandbox.download("/tmp/two..dots").await;
        if reply.status == status { Ok(()) } else { Err(reply.to_string()) }
    };
    eventually("one call too many to be refused", async || {
        // An upload is itself refused if it comes while the probe holds the last place.
        stalled.push(stall().await);
        probe(429).await
    })
    .await;
    drop(stalled);
    eventually("the places to be given back", async || probe(200).await).await;
}
