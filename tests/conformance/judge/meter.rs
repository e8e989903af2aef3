//! What an exec used, its own limits, and bytes in and out.

use std::time::Instant;

use base64::prelude::*;
use futures_util::future::join_all;
use serde_json::{Value, json};

use super::support::{number, stretched, with};
use crate::harness::{Api, Backend, Builder, Exec, Gateway, backend, only_on};

const SPIN: &str = "import time\ndef spin(s):\n    end = time.process_time() + s\n    while time.process_time() < end: pass\n";

async fn python(api: &Api, route: &str, code: &str, more: Value) -> Exec {
    api.exec_at(
        route,
        with(json!({"language": "python", "code": format!("import os\n{SPIN}{code}")}), more),
    )
    .await
}

/// Neither figure depends on how fast or how busy the host is.
async fn usage_covers_every_process(api: &Api, route: &str, user: &str) {
    let children = "
shared = b's' * (40 << 20)
(ready, tell), children = os.pipe(), []
for _ in range(2):
    children.append(os.fork())
    if not children[-1]:
        own = b'x' * (40 << 20); spin(0.3); os.write(tell, b'1'); time.sleep(600)
os.read(ready, 1); os.read(ready, 1); time.sleep(WAIT)
print(sum(int(open(f'/proc/{p}/stat').read().split()[n]) for p in children for n in (13, 14)) * 10 + time.process_time() * 1000)
";
    let children = children.replace("WAIT", &stretched(0.5).to_string());
    let result =
        python(api, route, &children, json!({"user": user, "limits": {"cpu_time_s": 600}})).await;
    let (own_count, usage) = (result.success().parse::<f64>().unwrap(), &result["usage"]);
    // A program's own clock runs on in a guest while that waits for a core, so it spins for less.
    let least = if backend() == Backend::Namespace { 560.0 } else { 50.0 };
    assert!((least..own_count + stretched(100.0)).contains(&number(&usage["cpu_ms"])), "{result}");
    // Each of the three holds 80 MiB or 40, and what they share counts once.
    assert!((120.0..150.0).contains(&(number(&usage["peak_memory_kib"]) / 1024.0)), "{result}");
    assert!(number(&usage["wall_ms"]) >= 800.0 && result["limit_hit"].is_null(), "{result}");
}

async fn each_limit_is_named(api: &Api, route: &str) {
    for (limits, code, name) in [
        (
            json!({"cpu_time_s": stretched(0.3)}),
            "print('kept'); os.fork() and os.wait(); spin(600)",
            "cpu_time_s",
        ),
        (
            json!({"memory_mib": 50}),
            "print('kept'); held = b'x' * (80 << 20); time.sleep(600)",
            "memory_mib",
        ),
        (
            json!({"processes": 3}),
            "print('kept', flush=True); os.fork(); os.fork(); time.sleep(600)",
            "processes",
        ),
        (json!({"output_bytes": 5}), "while True: print('kept')", "output_bytes"),
        (
            json!({"file_bytes": 1000}),
            "print('kept'); open('/tmp/f', 'wb', 0).writelines([b'x' * 900] * 3)",
            "file_bytes",
        ),
    ] {
        let result = python(api, route, code, json!({"limits": limits})).await;
        assert_eq!((result.stdout(), &result["limit_hit"]), ("kept\n", &json!(name)), "{result}");
        assert!(result["exit_code"] != 0 && result["timed_out"] == false, "{result}");
        assert_eq!(result["out_of_memory"], name == "memory_mib", "{result}");
    }
    let late = api.exec_at(route, json!({"command": "sleep 600", "timeout_s": 0.2})).await;
    assert_eq!([&late["limit_hit"], &late["signal"]], ["timeout_s", "SIGKILL"], "{late}");
    for (command, signal) in [("kill -SEGV $$", json!("SIGSEGV")), ("exit 139", Value::Null)] {
        let result = api.exec_at(route, json!({"command": command})).await;
        assert_eq!(
            [&result["exit_code"], &result["signal"], &result["limit_hit"]],
            [&json!(139), &signal, &Value::Null]
        );
    }
}

#[apply(case)]
async fn a_fresh_sandbox_measures_and_limits() {
    let gateway = Gateway::start().await;
    usage_covers_every_process(&gateway, "/run", "user").await;
    each_limit_is_named(&gateway, "/run").await;
}

#[apply(case)]
async fn a_lasting_sandbox_charges_an_exec_nothing_of_others() {
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    // A microVM's kernel leaves no room for more.
    let mib = if backend() == Backend::Firecracker { 1 } else { 50 };
    let hold = format!("held = bytes(range(256)) * ({mib} << 12); os.fork() or time.sleep(600)");
    sandbox.sh(&format!("python3 -c 'import os, time; {hold}' >/dev/null 2>&1")).await;
    usage_covers_every_process(&gateway, &sandbox.route("exec"), "root").await;
    each_limit_is_named(&gateway, &sandbox.route("exec")).await;
    sandbox.until("test $(pgrep -c python3) = 1").await;
}

/// A guest's kernel takes its wait for a core of the host for work.
#[apply(case)]
async fn busy_sandboxes_are_charged_no_more_than_the_hosts_cores_can_give() {
    let gateway = Gateway::start().await;
    let sandboxes = join_all((0..4).map(|_| gateway.create(json!({})))).await;
    let spin = json!({"command": format!("timeout {} sh -c 'while :; do :; done'", stretched(1.0).min(5.0))});
    let (gateway, spin, began) = (&gateway, &spin, Instant::now());
    let charge = async |route: String| {
        number(&gateway.exec_at(&route, spin.clone()).await["usage"]["cpu_ms"])
    };
    let charges = join_all(sandboxes.iter().map(|it| charge(it.route("exec")))).await;
    let available =
        began.elapsed().as_millis() as f64 * simmer_sys::procfs::cores().unwrap() as f64;
    assert!(charges.iter().all(|ms| *ms > 0.0), "{charges:?}");
    assert!(charges.iter().sum::<f64>() < 1.2 * available, "{charges:?} of {available} ms");
}

#[apply(case)]
async fn without_root_an_exec_is_measured_and_limited_too() {
    if only_on(Backend::Namespace) {
        let gateway =
            Builder::without_root().config("templates.host = { min = 0, max = 0 }").start().await;
        usage_covers_every_process(&gateway, "/run", "root").await;
        each_limit_is_named(&gateway, "/run").await;
    }
}

#[apply(case)]
async fn neither_imports_nor_a_service_are_charged() {
    let service = r#"python3 -c 'held = b\"x\" * (60 << 20); open(\"/tmp/up\", \"w\"); import time; time.sleep(6000)'"#;
    let settings = format!(
        "[templates.test]\npreload = ['numpy']\nstart_cmd = \"{service}\"\nready_cmd = 'test -e /tmp/up'"
    );
    let gateway = Gateway::builder().config(&settings).start().await;
    let code = format!("import numpy, time\ntime.sleep({})", stretched(0.2));
    let limits = json!({"memory_mib": 24, "processes": 4, "file_bytes": 100});
    let result = gateway.run(json!({"language": "python", "code": code, "limits": limits})).await;
    assert!(
        result["activation"]["prestarted"] == true && result["limit_hit"].is_null(),
        "{result}"
    );
    let most_ms = if backend() == Backend::Gvisor { 120.0 } else { 40.0 };
    assert!(number(&result["usage"]["cpu_ms"]) < stretched(most_ms), "{result}");
}

#[apply(case)]
async fn bytes_go_in_and_files_come_out() {
    let gateway = Gateway::start().await;
    let all = BASE64_STANDARD.encode((0..=255).collect::<Vec<u8>>());
    let script = "#!/bin/sh\nmkdir -p out/a; cat >out/a/in.bin; cp data /tmp/copy; >out/empty; mkfifo out/pipe; truncate -s 65M big";
    let files = json!({"run.sh": {"base64": BASE64_STANDARD.encode(script), "mode": 0o755}, "data": {"base64": all}});
    let exec = json!({"command": "./run.sh", "stdin": {"base64": all}, "files": files});
    let result = gateway
        .run(with(exec.clone(), json!({"collect": ["out/**/*", "/tmp/cop?", "missing"]})))
        .await;
    let expected = json!({"out/a/in.bin": {"base64": all}, "out/empty": {"base64": ""}, "/tmp/copy": {"base64": all}});
    assert_eq!(
        (&result["files"], &result["files_truncated"]),
        (&expected, &json!(false)),
        "{result}"
    );
    let cut = gateway
        .stream_at("/run/stream", with(exec, json!({"collect": ["big", "./data"]})))
        .await
        .finish()
        .await;
    assert_eq!(
        (&cut["files"], &cut["files_truncated"]),
        (&json!({"./data": {"base64": all}}), &json!(true)),
        "{cut}"
    );

    for (more, cause) in [
        (json!({"stdin": {"base64": "*"}}), "stdin: it is not base64"),
        (json!({"files": {"a": {"base64": "", "mode": 755}}}), "in octal"),
        (json!({"collect": ["a**"]}), "collect"),
        (json!({"limits": {"memory_mib": 257}}), "sandbox's 256"),
        (json!({"limits": {"cpu_time_s": 0}}), "cpu_time_s"),
        (json!({"limits": {"memory": 1}}), "unknown field"),
    ] {
        let message = gateway
            .post("/run", with(json!({"command": "true"}), more))
            .await
            .error(400, "bad_request");
        assert!(message.contains(cause), "{message}");
    }
}
