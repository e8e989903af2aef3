//! What a sandbox cannot see or do.

use std::collections::BTreeMap;

use serde_json::json;

use crate::harness::{Backend, Gateway, backend, host, only_on, rootfs};

#[apply(case)]
async fn neighbours_share_no_files_or_processes() {
    let (gateway, first) = Gateway::with_sandbox().await;
    let places = "/tmp/secret /dev/shm/secret /usr/secret /home/user/secret";
    first.sh(&format!("touch {places}; rm /etc/debian_version; ipcmk -S 1; sleep 600 &")).await;
    let look = format!("ls {places} 2>/dev/null | wc -l; pgrep -cx sleep; ipcs -s | grep -c ^0x");
    first.until("pgrep -x sleep").await;
    assert_eq!(first.sh(&look).await, "4\n1\n1");

    let second = gateway.create(json!({})).await;
    assert_eq!(second.exec(json!({"command": look})).await.stdout(), "0\n0\n0\n");
    second.sh("test -e /etc/debian_version").await;
}

#[apply(case)]
async fn nothing_of_the_host_shows() {
    let gateway = Gateway::builder().no_pool().env("HOST_ONLY", "host-secret").start().await;
    let sandbox = gateway.create(json!({})).await;
    let data = gateway.data().display();
    sandbox.sh(&format!("test ! -e {data} && test ! -e /proc/1/root{data}")).await;
    // A link must resolve in the sandbox even when the gateway asks for the file.
    sandbox.sh(&format!("ln -s {data}/url /tmp/link")).await;
    sandbox.download("/tmp/link").await.error(404, "not_found");
    for home in ["root", "home"] {
        let seen = sandbox.sh(&format!("LC_ALL=C ls -A /{home}")).await;
        assert_eq!(Vec::from_iter(seen.lines()), host::names(&rootfs().join(home)), "in /{home}");
    }

    let command = "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline";
    let processes = sandbox.exec(json!({"command": command})).await;
    assert!(processes.stdout().contains("A=image"), "{processes}");
    for secret in ["host-secret", gateway.key(), "--listen"] {
        assert!(!processes.stdout().contains(secret), "{secret} shows in {processes}");
    }
    assert_eq!(sandbox.sh("ls /proc/$$/fd; true").await, "0\n1\n2");
}

#[apply(case)]
async fn its_loopback_is_its_own() {
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    let devices = sandbox.sh(r"sed -n 's/^ *\([^:]*\):.*/\1/p' /proc/net/dev | sort -r").await;
    assert_eq!(devices, if backend() == Backend::Namespace { "lo" } else { "lo\neth0" });
    // A refusal shows both that loopback is up and that it is not the gateway's.
    let code = format!("exec 3<>/dev/tcp/{}", gateway.address().replace(':', "/"));
    let attempt = sandbox.exec(json!({"language": "bash", "code": code})).await;
    assert!(attempt.stderr().contains("Connection refused"), "{attempt}");
}

#[apply(case)]
async fn a_shared_kernel_refuses_dangerous_calls_and_devices() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let (_gateway, sandbox) = Gateway::with_sandbox().await;
    sandbox.sh(r"grep -q '^Seccomp:.2' /proc/self/status").await;
    let code = include_str!("programs/denied_calls.py");
    let result = sandbox.exec(json!({"language": "python", "code": code})).await;
    let outcomes: BTreeMap<String, String> = serde_json::from_str(result.success()).unwrap();
    assert_eq!(outcomes.len(), 9);
    for (call, outcome) in &outcomes {
        // A filter cannot read the flags of clone3, so a quota of no namespaces stops that.
        let by_quota = outcome == "ENOSPC" && (call.starts_with("clone") || call == "unshare");
        assert!(outcome == "EPERM" || outcome == "ENOSYS" || by_quota, "{call}: {outcome}");
    }

    let harmless = ["null", "zero", "full", "random", "urandom", "tty", "pts/ptmx"];
    for device in sandbox.sh(r"find /dev \( -type b -o -type c \) -printf '%P\n'").await.lines() {
        assert!(harmless.contains(&device), "/dev/{device} is there");
    }
    let node = sandbox.exec(json!({"command": "mknod /dev/another-zero c 1 5"})).await;
    assert!(node.stderr().contains("not permitted"), "{node}");
    sandbox.sh("test ! -w /proc/sys/kernel/core_pattern").await;
}

#[apply(case)]
async fn root_inside_is_an_unprivileged_range_of_its_own_outside() {
    if !only_on(Backend::Namespace) {
        return;
    }
    // Two gateways, because ranges must differ across the whole host.
    let (gateway, first) = Gateway::with_sandbox().await;
    let second = gateway.create(json!({})).await;
    let (other_gateway, third) = Gateway::with_sandbox().await;
    let mut ranges = Vec::new();
    for (gateway, sandbox) in [(&gateway, first), (&gateway, second), (&other_gateway, third)] {
        assert_eq!(sandbox.sh("id -u").await, "0");
        let pid = gateway.machine_pid(&sandbox.id);
        let map = host::proc_file(pid, "uid_map");
        let numbers: Vec<u64> = map.split_whitespace().flat_map(str::parse).collect();
        let [0, base, length] = numbers[..] else { panic!("the uid map is {map:?}") };
        assert!(base > 65535, "the uid map is {map:?}");
        assert_eq!(host::proc_file(pid, "gid_map"), map);
        assert_eq!(host::status(pid, "Uid"), Some(base.to_string()));
        ranges.push((base, base + length));
    }
    ranges.sort();
    assert!(ranges.windows(2).all(|pair| pair[0].1 <= pair[1].0), "{ranges:?} overlap");
}
