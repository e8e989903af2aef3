//! What gVisor's processes may do on the host, its checkpoints, and the way over from `namespace`.

use std::path::Path;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Backend, Gateway, host, only_on, run, simmer};
use crate::lifecycle::support::{tenant, text};

/// Gives every process of a sandbox on the host.
fn processes(gateway: &Gateway, id: &str) -> Vec<u32> {
    let own = host::proc_file(gateway.machine_pid(id), "cgroup");
    let all = host::names(Path::new("/proc")).into_iter().filter_map(|name| name.parse().ok());
    all.filter(|pid| host::proc_file(*pid, "cgroup") == own).collect()
}

fn sentry(gateway: &Gateway, id: &str) -> u32 {
    let is_sentry = |pid: &u32| host::proc_file(*pid, "cmdline").starts_with("runsc-sandbox");
    processes(gateway, id).into_iter().find(is_sentry).expect("it has a sentry")
}

#[apply(case)]
async fn no_part_of_it_is_the_hosts_root_or_sees_the_hosts_files() {
    if !only_on(Backend::Gvisor) {
        return;
    }
    let (gateway, first) = Gateway::with_sandbox().await;
    let second = gateway.create(json!({})).await;
    assert!(first.sh("dmesg").await.contains("gVisor"));
    let user = |pid| host::status(pid, "Uid").unwrap();
    assert_ne!(user(sentry(&gateway, &first.id)), user(sentry(&gateway, &second.id)));
    for pid in processes(&gateway, &first.id) {
        assert!(user(pid).split('\t').all(|id| id.parse::<u32>().unwrap() >= 1 << 30), "{pid}");
        let seen =
            Path::new(&format!("/proc/{pid}/root")).join(&gateway.data().to_str().unwrap()[1..]);
        assert!(!seen.exists(), "{pid} sees the data folder");
    }
    let knock =
        "import socket; s = socket.create_connection(('169.254.0.21', 4)); print(s.recv(1))";
    assert_eq!(
        first.sh(&format!("python3 -c \"{knock}\"")).await,
        "b''",
        "the agent serves a program"
    );
}

#[apply(case)]
async fn it_shows_its_own_size() {
    if !only_on(Backend::Gvisor) {
        return;
    }
    let (_gateway, sandbox) = Gateway::with_sandbox().await;
    let ask = "nproc; free -m | awk '/Mem/ { print $2 }'; cd /sys/fs/cgroup; cat memory/memory.limit_in_bytes";
    assert_eq!(sandbox.sh(ask).await, format!("1\n256\n{}", 256 << 20));
}

#[apply(case)]
async fn a_brief_peak_of_memory_counts() {
    if !only_on(Backend::Gvisor) {
        return;
    }
    let code = "len(b'x' * (80 << 20))";
    let exec = json!({"language": "python", "code": code, "limits": {"memory_mib": 60}});
    let result = Gateway::start().await.run(exec).await;
    assert_eq!(result["activation"]["prestarted"], true, "{result}");
    assert_eq!(result["limit_hit"], "memory_mib", "{result}");
}

#[apply(case)]
async fn a_killed_sentry_loses_no_file() {
    if !only_on(Backend::Gvisor) {
        return;
    }
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    sandbox.mark("kept").await;
    sandbox.sh("echo unflushed >/tmp/late").await;
    host::signal(sentry(&gateway, &sandbox.id), Signal::KILL);
    sandbox.reaches("status", "paused").await;
    assert_eq!(sandbox.finds("kept", false).await["memory_preserved"], false);
    assert_eq!(sandbox.sh("cat /tmp/late").await, "unflushed");
}

#[apply(case)]
async fn what_cannot_be_saved_stays_whole_in_memory_and_says_why() {
    if !only_on(Backend::Gvisor) {
        return;
    }
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    sandbox.mark("whole").await;
    let holder =
        sandbox.sh("exec 5>/tmp/gone; rm /tmp/gone; sleep 999 >/dev/null 2>&1 & echo $!").await;
    let refusal = gateway.post(&sandbox.route("snapshot"), json!({})).await;
    assert!(refusal.error(409, "conflict").contains("deleted"), "{refusal}");
    sandbox.pause().await;
    let info = sandbox.info().await;
    assert_eq!(info["paused_in"], "memory", "{info}");
    assert!(text(&info, "warning").contains("deleted"), "{info}");
    sandbox.finds("whole", true).await;

    sandbox.sh(&format!("kill {holder}")).await;
    let all = processes(&gateway, &sandbox.id);
    sandbox.pause().await;
    assert_eq!(sandbox.info().await["paused_in"], "disk");
    assert!(!all.into_iter().any(host::is_alive), "a process outlived the pause");
    sandbox.finds("whole", true).await;
}

#[apply(case)]
async fn a_server_that_waits_on_epoll_answers_after_every_wake() {
    if !only_on(Backend::Gvisor) {
        return;
    }
    let (_gateway, sandbox) = Gateway::with_sandbox().await;
    let server = "let n = 0; require('http').createServer((_, out) => out.end(`${++n}`)).listen(8080, \
        () => require('net').connect(53, '169.254.0.22').on('error', () => {}))";
    let start =
        json!({"command": "node -e \"$SERVER\" >/dev/null 2>&1 &", "env": {"SERVER": server}});
    sandbox.exec(start).await.success();
    for count in 1..6 {
        let page = sandbox.sh("curl -sm 20 --retry 20 --retry-connrefused localhost:8080").await;
        assert_eq!(page, count.to_string());
        sandbox.pause().await;
    }
}

#[apply(case)]
async fn a_namespace_folder_is_converted_with_every_file() {
    if !only_on(Backend::Gvisor) {
        return;
    }
    let mut gateway = Gateway::builder().no_pool().flags(&["--backend", "namespace"]).start().await;
    gateway.post("/workspaces", json!({"name": "w"})).await.expect(201);
    let running = gateway.create(json!({"workspace": "w"})).await;
    running.mark("running").await;
    running.sh("echo work >/workspace/file").await;
    let snapshot = running.snapshot().await;
    tenant(&gateway, "acme").mark("tenant").await;
    let convert = |gateway: &Gateway| {
        run(simmer().args(["convert", "--backend", "gvisor", "--data-dir"]).arg(gateway.data()))
    };
    convert(&gateway).failure("stop the gateway first");
    gateway.kill();
    gateway.set_flags(&["--backend", "gvisor"]);
    assert!(gateway.refusal().await.contains("simmer convert"));

    assert!(convert(&gateway).success().contains("2 sandboxes were stopped"));
    convert(&gateway).failure("only a namespace one");
    gateway.set_flags(&["--backend", "auto"]);
    gateway.restart().await;
    let running = gateway.sandbox(&running.id);
    running.finds("running", false).await;
    assert_eq!(
        running.sh("dmesg | grep -c 'Starting gVisor'; cat /workspace/file").await,
        "1\nwork"
    );
    tenant(&gateway, "acme").finds("tenant", false).await;
    gateway.create(json!({"from_snapshot": snapshot})).await.finds("running", false).await;
}

#[apply(case)]
async fn auto_takes_it_only_for_a_new_folder() {
    if !only_on(Backend::Gvisor) {
        return;
    }
    let is_gvisor = |gateway: &Gateway| gateway.log().contains(r#""backend":"gvisor""#);
    assert!(is_gvisor(&Gateway::builder().no_pool().flags(&["--backend", "auto"]).start().await));
    let mut older = Gateway::builder().no_pool().flags(&["--backend", "namespace"]).start().await;
    older.terminate().await;
    older.set_flags(&["--backend", "auto"]);
    older.restart().await;
    assert!(!is_gvisor(&older));
}

#[apply(case)]
async fn closing_every_descriptor_works_or_is_said_to_be_missing() {
    let (_gateway, sandbox) = Gateway::with_sandbox().await;
    let code = "import ctypes, errno; c = ctypes.CDLL(None, use_errno=True); \
        print(c.close_range(9, ctypes.c_uint(-1), 0) == 0 or ctypes.get_errno() == errno.ENOSYS)";
    assert_eq!(sandbox.exec(json!({"language": "python", "code": code})).await.success(), "True");
}

#[apply(case)]
async fn a_program_that_keeps_forking_is_held_to_its_processes() {
    if !only_on(Backend::Gvisor) {
        return;
    }
    let size = "templates.test.pids = 32\ntemplates.test.memory_mib = 512";
    let gateway = Gateway::builder().no_pool().config(size).start().await;
    let code = "
import contextlib, os, time
children = 0
for _ in range(70):
    with contextlib.suppress(BlockingIOError):
        if os.fork() == 0:
            time.sleep(600)
        children += 1
while children >= 32:
    os.wait()
    children -= 1
print(children)
";
    let result = gateway.run(json!({"language": "python", "code": code})).await;
    let children: u32 = result.success().parse().unwrap();
    assert!((16..32).contains(&children) && result["oom_kills"] == 0, "{result}");
}
