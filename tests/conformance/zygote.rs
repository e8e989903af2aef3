//! Pythons that are forked from a template's zygote.

use std::collections::HashSet;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Backend, Exec, Gateway, Scratch, eventually, host, only_on, rootfs, run};

fn python(code: &str) -> Value {
    json!({"language": "python", "code": code})
}

/// With no pool, only a zygote's child counts as started ahead.
async fn forked(gateway: &Gateway, exec: &Value) -> Exec {
    eventually("a zygote's child", async || {
        let result = gateway.run(exec.clone()).await;
        if result["activation"]["prestarted"] == true {
            return Ok(result);
        }
        Err(format!("{result} {}", gateway.pool("test").await))
    })
    .await
}

#[apply(case)]
async fn its_child_is_confined_exactly_as_a_new_process_is() {
    if !only_on(Backend::Namespace) {
        return;
    }
    for user in ["root", "user"] {
        let settings = format!(
            "templates.test = {{ user = '{user}', claim_cmd = 'readlink /proc/self/ns/* >/tmp/namespaces' }}"
        );
        let gateway = Gateway::builder().no_pool().config(&settings).start().await;
        let mut exec = python(include_str!("programs/confinement.py"));
        let child = forked(&gateway, &exec).await;
        // Python reads this as it starts, so a waiting one cannot be given it.
        exec["env"] = json!({"PYTHONSTARTUP": ""});
        let new = gateway.run(exec).await;
        assert_eq!(new["activation"]["prestarted"], false);

        let [child, mut new]: [Value; 2] =
            [child, new].map(|result| serde_json::from_str(result.success()).unwrap());
        new["variables"].as_object_mut().unwrap().remove("PYTHONSTARTUP");
        for (aspect, expected) in new.as_object().unwrap() {
            assert_eq!(child[aspect], *expected, "{aspect}, as {user}");
        }
        assert_eq!(child["foreign namespaces"], json!([]));
        assert_eq!(child["status"]["Seccomp"], "2");

        let calls = forked(&gateway, &python(include_str!("programs/denied_calls.py"))).await;
        assert!(!calls.success().contains("allowed"), "{calls}");
        let join = "import ctypes, os
libc = ctypes.CDLL(None)
print({libc.setns(os.open(f'/proc/self/ns/{n}', 0), 0) for n in os.listdir('/proc/self/ns')})";
        assert_eq!(forked(&gateway, &python(join)).await.success(), "{-1}");
    }
}

#[apply(case)]
async fn it_has_no_rights_on_the_host_and_sees_no_request() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let gateway = Gateway::builder().no_pool().start().await;
    let secret = "only-the-request-knows";
    let code = format!("import os; print('{secret}', input(), os.environ['TOKEN'])");
    let exec =
        json!({"language": "python", "code": code, "stdin": secret, "env": {"TOKEN": secret}});
    assert_eq!(forked(&gateway, &exec).await.success(), [secret; 3].join(" "));

    let [zygote] = gateway.residents("python3")[..] else { panic!("there is not one zygote") };
    assert!(host::status(zygote, "Uid").unwrap().parse::<u32>().unwrap() > 65535);
    assert_eq!(host::status(zygote, "Seccomp").as_deref(), Some("2"));
    for kind in ["user", "mnt", "net", "ipc"] {
        let link = |pid| std::fs::read_link(format!("/proc/{pid}/ns/{kind}")).unwrap();
        assert_ne!(link(zygote), link(gateway.pid()), "{kind}");
    }
    assert!(std::fs::write(format!("/proc/{zygote}/root/tmp/file"), "").is_err());

    let memory = std::fs::File::open(format!("/proc/{zygote}/mem")).unwrap();
    let mut has_driver = false;
    for line in host::proc_file(zygote, "maps").lines().filter(|line| line.contains(" rw-p ")) {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
        let mut bytes = vec![0; (end - start) as usize];
        std::os::unix::fs::FileExt::read_exact_at(&memory, &mut bytes, start).unwrap();
        assert!(memchr::memmem::find(&bytes, secret.as_bytes()).is_none(), "in {line}");
        has_driver |= memchr::memmem::find(&bytes, b"fork_into_sandboxes").is_some();
    }
    assert!(has_driver, "the search is blind");
}

#[apply(case)]
async fn its_children_have_the_imports_and_draw_their_own_numbers() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let settings = r#"templates.test.preload = ["numpy", "numpy.random", "random", "ssl"]"#;
    let gateway = Gateway::builder().no_pool().config(settings).start().await;
    let code = "import sys
assert 'numpy' in sys.modules
import numpy, random, ssl
print(numpy.random.random(), random.random(), ssl.RAND_bytes(8).hex())";
    let mut drawn = HashSet::new();
    for _ in 0..10 {
        let result = forked(&gateway, &python(code)).await;
        drawn.extend(result.success().split(' ').map(String::from));
    }
    assert_eq!(drawn.len(), 30);
    assert_eq!(gateway.pool("test").await["no_zygote"], Value::Null);
}

#[apply(case)]
async fn calls_go_on_when_it_or_a_launcher_is_killed() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let gateway = Gateway::builder().no_pool().start().await;
    for program in ["python3", "simmer-agent"] {
        forked(&gateway, &python("pass")).await;
        let waits = "import time; print('up', flush=True); time.sleep(1); print('whole')";
        let mut running = gateway.stream_at("/run/stream", python(waits)).await;
        running.wait_for("up").await;
        let killed = gateway.residents(program);
        assert!(!killed.is_empty());
        killed.iter().for_each(|pid| host::signal(*pid, Signal::KILL));

        assert_eq!(gateway.run(python("print(6 * 7)")).await.success(), "42");
        running.wait_for("whole").await;
        forked(&gateway, &python("pass")).await;
        assert!(gateway.residents(program).iter().any(|pid| !killed.contains(pid)));
    }
}

#[apply(case)]
async fn a_preload_that_cannot_be_forked_starts_in_each_sandbox_and_says_why() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let cases = [
        (
            "threads",
            "import threading as t, time; t.Thread(target=time.sleep, args=[999], daemon=True).start()",
            "starts a thread",
        ),
        (
            "spawns",
            "import subprocess; child = subprocess.Popen(['sleep', '999'])",
            "starts a process",
        ),
        ("opens", "file = open('/etc/passwd')", "keeps a file"),
        ("maps", "import mmap; shared = mmap.mmap(-1, 4096)", "shared memory"),
        ("draws", "import random; own = random.Random()", "random generator"),
        ("prints", "import sys; print('hello', file=sys.stderr)", "prints"),
        ("writes", "open('/tmp/cache', 'w').close()", "read-only"),
    ];
    // The Debian root, with these modules in the working directory.
    let root = Scratch::new();
    run(std::process::Command::new("cp").arg("-al").arg(rootfs().join(".")).arg(&*root)).success();
    for (module, source, _) in cases {
        std::fs::write(root.join(format!("home/user/{module}.py")), source).unwrap();
    }
    let mut gateway = Gateway::builder().stopped();
    let mut import = crate::harness::simmer();
    import.args(["template", "import", "test", "--backend", "namespace"]).arg(&*root);
    run(import.arg("--data-dir").arg(gateway.data())).success();

    for (module, _, reason) in cases {
        gateway.configure(&format!("templates.test.preload = ['{module}']"));
        gateway.restart().await;
        eventually(reason, async || {
            let pool = gateway.pool("test").await;
            let says = pool["no_zygote"].as_str().is_some_and(|text| text.contains(reason));
            if says && pool["error"].is_null() { Ok(()) } else { Err(pool.to_string()) }
        })
        .await;
        let exec = python(&format!("import {module}; print('fine')"));
        for _ in 0..3 {
            assert_eq!(gateway.run(exec.clone()).await.success(), "fine");
            gateway.pool_settles_at(1).await;
        }
        gateway.terminate().await;
    }
}
