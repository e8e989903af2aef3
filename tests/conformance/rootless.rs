//! A gateway that an ordinary user runs, with the `host` template.

use std::fs;
use std::os::unix::fs::chown;
use std::path::Path;

use serde_json::{Value, json};

use crate::harness::{
    Backend, Builder, ORDINARY_USER, Sandbox, Scratch, eventually, host, only_on, run, simmer,
    simmer_as_owner_of,
};
use crate::lifecycle::support::{only_folders_of, tenant, text};
use crate::network::world::{A, B, World};

/// Counts up in a file for as long as it runs, with no parent or session to find it by.
const TICKER: &str =
    "(setsid sh -c 'while :; do echo >>/tmp/ticks; sleep 0.02; done' >/dev/null 2>&1 &)";
const TICKS_ON: &str = "was=$(wc -l </tmp/ticks); sleep 0.2; test $(wc -l </tmp/ticks) -gt $was";

fn builder() -> Builder {
    Builder::without_root().config("idle_pause = 'off'\ntemplates.host = { min = 0, max = 0 }")
}

async fn act(sandbox: &Sandbox, verb: &str, body: Value) -> Value {
    let reply = sandbox.api.post(&sandbox.route(verb), body).await;
    assert!(reply.status < 300, "{reply}");
    reply.json()
}

/// The states of the processes in the PID namespace of `agent`.
fn states(agent: u32) -> Vec<String> {
    let namespace = |pid: &u32| fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
    let (own, all) = (namespace(&agent), host::names(Path::new("/proc")));
    let pids = all.iter().flat_map(|name| name.parse()).filter(|pid| namespace(pid) == own);
    pids.filter_map(|pid| host::status(pid, "State")).collect()
}

#[apply(case)]
async fn it_runs_code_from_a_pool_and_says_what_it_does_not_limit() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let gateway = builder().config("templates.host = { min = 1, max = 1 }").start().await;
    assert_eq!(host::status(gateway.pid(), "Uid"), Some(ORDINARY_USER.to_string()));
    assert!(gateway.log().contains("memory, CPU and disk space are not limited"));
    let exec = json!({"command": "cat note; id -un; echo x >/dev/null", "files": {"note": "hi "}});
    let result = gateway.run(exec).await;
    assert_eq!((result.success(), &result["activation"]["source"]), ("hi root", &json!("warm")));

    let acme = tenant(&gateway, "acme");
    acme.sh("mkdir -p /usr/local/bin deep/er && chmod 0 deep/er deep").await;
    acme.upload("/usr/local/bin/data", "bytes").await.expect(200);
    assert_eq!(acme.download("/usr/local/bin/data").await.text(), "bytes");
    let slow = acme.exec(json!({"command": format!("{TICKER}; sleep 600"), "timeout_s": 1})).await;
    assert_eq!(slow["exit_code"], 124, "{slow}");
    acme.until(&format!("test -s /tmp/ticks && ! {{ {TICKS_ON}; }}")).await;
    let id = text(&acme.info().await, "sandbox_id");
    acme.delete().await;
    assert!(!gateway.sandbox_folders().contains(&id));
}

#[apply(case)]
async fn processes_are_limited_for_each_sandbox_apart() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let gateway = builder().config("templates.host.pids = 24").start().await;
    let (first, second) = (gateway.create(json!({})).await, gateway.create(json!({})).await);
    let sleepers = |count| format!("for i in $(seq {count}); do sleep 600 >/dev/null 2>&1 & done");
    first.sh(&sleepers(15)).await;
    second.sh(&sleepers(15)).await;
    let over = first.exec(json!({"command": sleepers(15), "timeout_s": 5})).await;
    assert!(over.stderr().contains("fork"), "{over}");
    assert!(states(gateway.machine_pid(&first.id)).len() <= 24);
}

#[apply(case)]
async fn the_users_own_files_and_processes_are_out_of_reach() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let gateway = builder().generated_key().env("HOST_ONLY", "host-secret").start().await;
    let (sandbox, neighbour) = (gateway.create(json!({})).await, gateway.create(json!({})).await);
    neighbour.sh("touch /tmp/neighbour; sleep 600 >/dev/null 2>&1 &").await;
    let (data, agent) = (gateway.data().display(), gateway.data().join("simmer-agent"));
    let hidden = format!("{data} /proc/1/root{data} /proc/self/cwd/../../..{data} /tmp/neighbour");
    assert_eq!(sandbox.sh(&format!("ls -d {hidden} 2>/dev/null; true")).await, "");
    assert_eq!(sandbox.sh("find /usr/local /usr/src /root /home -type f").await, "");
    sandbox.sh(&format!("ln -s {data}/admin.key /tmp/key; ln -s {data} /tmp/data")).await;
    sandbox.download("/tmp/key").await.error(404, "not_found");
    let processes = sandbox.exec(json!({"command": "cat /proc/*/environ /proc/*/cmdline"})).await;
    for secret in ["host-secret", "--listen", "sleep"] {
        assert!(!processes.stdout().contains(secret), "{secret} shows in {processes}");
    }
    sandbox.sh("grep -q '^Seccomp:.2' /proc/self/status && ! unshare -U true").await;
    sandbox.sh("kill -9 -1; true").await;
    neighbour.sh("grep -qx sleep /proc/*/comm").await;

    // The agent's binary is the user's, and a waiting child of the agent leads to it.
    let pid = gateway.machine_pid(&sandbox.id);
    let changed =
        fs::set_permissions(format!("/proc/{pid}/exe"), agent.metadata().unwrap().permissions());
    assert_eq!(changed.unwrap_err().kind(), std::io::ErrorKind::ReadOnlyFilesystem);

    // Neither a copy nor a removal follows the links.
    let fork = gateway.sandbox(&text(&act(&sandbox, "fork", json!({})).await[0], "id"));
    fork.sh("test -L /tmp/key && test ! -e /tmp/key && test ! -e /tmp/data").await;
    sandbox.delete().await;
    assert_eq!(fs::read_to_string(gateway.data().join("admin.key")).unwrap().trim(), gateway.key());
}

#[apply(case)]
async fn sandboxes_pause_outlive_the_gateway_and_are_purged() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let mut gateway = builder().config("templates.host = { min = 1, max = 1 }").start().await;
    let sandbox = gateway.create(json!({})).await;
    sandbox.sh(&format!("echo kept >note; rm /etc/sudoers; {TICKER}")).await;
    let agent = gateway.machine_pid(&sandbox.id);
    act(&sandbox, "pause", json!({})).await;
    eventually("every process to stop", async || {
        let states = states(agent);
        // A shell waits in the kernel for a child of `vfork` that was stopped.
        let is_still = states.iter().all(|state| ["T", "Z", "D"].contains(&&**state));
        (states.len() >= 2 && is_still).then_some(()).ok_or(format!("{states:?}"))
    })
    .await;
    let woken = sandbox.exec(json!({"command": "cat note"})).await;
    assert_eq!((woken.success(), &woken["activation"]["source"]), ("kept", &json!("resume")));
    sandbox.until(TICKS_ON).await;

    gateway.terminate().await;
    gateway.restart().await;
    sandbox.reaches("status", "active").await;
    sandbox.until(TICKS_ON).await;
    let member = gateway.sandbox_folders().into_iter().find(|id| *id != sandbox.id).unwrap();
    let member = gateway.machine_pid(&member);
    gateway.kill();
    gateway.configure("templates.host = { min = 0, max = 0 }");
    gateway.restart().await;
    sandbox.until(TICKS_ON).await;
    only_folders_of(&gateway, std::slice::from_ref(&sandbox.id)).await;
    assert!(!host::is_alive(member), "the last gateway's pool was left running");

    // As after a reboot.
    gateway.kill();
    host::signal(agent, rustix::process::Signal::KILL);
    eventually("its end", async || (!host::is_alive(agent)).then_some(()).ok_or("it runs".into()))
        .await;
    gateway.restart().await;
    assert_eq!(sandbox.sh("test ! -e /etc/sudoers && cat note").await, "kept");

    let agent = gateway.machine_pid(&sandbox.id);
    gateway.terminate().await;
    let purge = ["purge", "--yes", "--data-dir"];
    run(simmer().args(purge).arg(gateway.data())).failure("was made without root");
    let purged = run(simmer_as_owner_of(gateway.data()).args(purge).arg(gateway.data())).success();
    assert_eq!(purged.trim(), "Destroyed 1 sandboxes.");
    assert!(!host::is_alive(agent) && gateway.sandbox_folders().is_empty());
}

#[apply(case)]
async fn snapshots_and_backups_keep_files_and_their_removal() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let mut gateway = builder().start().await;
    let sandbox = gateway.create(json!({})).await;
    sandbox.sh("echo first >note; rm -r /etc/sudoers /etc/pam.d; mkdir /etc/pam.d").await;
    let look = "cat note; ls /etc/pam.d; ls /etc/sudoers 2>/dev/null; true";
    let snapshot = text(&act(&sandbox, "snapshot", json!({})).await, "id");
    sandbox.sh("echo second >note").await;
    assert_eq!(gateway.create(json!({"from_snapshot": snapshot})).await.sh(look).await, "first");

    gateway.terminate().await;
    let (data, file) = (gateway.data().to_owned(), gateway.data().with_file_name("backup"));
    let home = data.parent().unwrap();
    let command =
        |verb| run(simmer_as_owner_of(home).arg(verb).arg(&file).env("SIMMER_DATA_DIR", &data));
    command("backup").success();
    run(simmer_as_owner_of(home).args(["purge", "--yes", "--data-dir"]).arg(&data)).success();
    fs::remove_dir_all(&data).unwrap();
    command("restore").success();
    gateway.restart().await;
    let fork = gateway.sandbox(&text(&act(&sandbox, "fork", json!({})).await[0], "id"));
    assert_eq!([fork.sh(look).await, sandbox.sh(look).await], ["second"; 2]);
    act(&sandbox, "rollback", json!({"snapshot_id": snapshot})).await;
    assert_eq!(sandbox.sh(look).await, "first");
}

#[apply(case)]
async fn the_network_goes_through_the_proxy_also_after_a_restart() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let world = World::new().await;
    let mut gateway = builder().config(&world.egress()).start().await;
    let greet = |host| json!({"language": "bash", "code": format!("exec 3<>/dev/tcp/{host}/25; echo hello >&3; head -1 <&3")});
    let closed = gateway.run(greet(A)).await;
    assert!(closed["exit_code"] != 0 && world.dialled().is_empty(), "{closed}");
    let rules = json!({"allow_out": [A, "a.test", "10.0.0.1"]});
    let sandbox = gateway.create(json!({"network": rules})).await;
    for _ in 0..2 {
        for (host, heard) in [(A, A), ("a.test", A), (B, ""), ("10.0.0.1", "")] {
            assert_eq!(sandbox.exec(greet(host)).await.stdout().trim(), heard, "from {host}");
        }
        assert_eq!(world.dialled(), [A]);
        gateway.kill();
        gateway.restart().await;
    }
}

#[apply(case)]
async fn what_needs_root_is_refused_by_name() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let gateway = builder().start().await;
    for (path, body) in [
        ("/run", json!({"command": "true", "user": "user"})),
        ("/workspaces", json!({"name": "shared"})),
        ("/templates/import", json!({"name": "mine", "path": "/usr"})),
        ("/templates", json!({"name": "mine", "build_spec": {"from": "host"}})),
    ] {
        let message = gateway.post(path, body).await.error(400, "bad_request");
        assert!(message.contains("needs a gateway that runs as root"), "{path}: {message}");
    }
    for (builder, cause) in [
        (
            builder().config("templates.host.memory_mib = 64"),
            "templates.host.memory_mib needs root",
        ),
        (builder().env("HOME", "/usr/share"), "HOME is below /usr"),
        (builder().config("cgroup_parent = 'mine'"), "cgroup_parent needs root"),
        (builder().flags(&["--backend", "firecracker"]), "firecracker backend needs root"),
    ] {
        let said = builder.stopped().refusal().await;
        assert!(said.contains(cause), "{said}");
    }
}

#[apply(case)]
async fn it_listens_beyond_loopback_only_when_told_to() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let _world = World::new().await;
    let open = || builder().flags(&["--listen", "0.0.0.0:0"]);
    let said = open().stopped().refusal().await;
    assert!(said.contains("--expose-without-limits"), "{said}");
    let gateway = open().flags(&["--expose-without-limits"]).start().await;
    assert!(gateway.url().starts_with("http://0.0.0.0:"), "{}", gateway.url());
}

#[apply(case)]
fn doctor_tries_a_sandbox_and_names_what_is_missing() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let home = Scratch::new();
    chown(&*home, Some(ORDINARY_USER), Some(ORDINARY_USER)).unwrap();
    let report = run(simmer_as_owner_of(&home).arg("doctor")).success();
    for line in ["ok    namespace backend", "ok    network", "are not limited", "need root"] {
        assert!(report.contains(line), "no {line:?} in {report}");
    }
    assert_eq!(host::names(&home), [""; 0]);
}
