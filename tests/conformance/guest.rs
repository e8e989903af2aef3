//! From inside, a sandbox is an ordinary Linux machine of its own.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::json;

use crate::harness::{Gateway, has_linux};

#[apply(case)]
async fn it_behaves_like_an_ordinary_machine() {
    let (_gateway, sandbox) = Gateway::with_sandbox().await;
    let localhost = sandbox.sh("getent hosts localhost").await;
    assert!(localhost.starts_with("127.0.0.1") || localhost.starts_with("::1"), "{localhost}");
    sandbox.sh(r#"test "$(hostname)" = "$(cat /etc/hostname)" && getent hosts $(hostname)"#).await;
    assert_eq!(sandbox.sh("stat -fc %T /dev/shm /dev/pts").await, "tmpfs\ndevpts");
    assert_eq!(sandbox.sh("touch f && chown 1234 f && stat -c %u f").await, "1234");
    assert_eq!(sandbox.sh("mv /usr/share/doc /usr/share/moved && echo renamed").await, "renamed");

    let command = "set -e; touch /dev/shm/a /tmp/a ~/a; : <>/dev/ptmx; test ! -w /etc";
    sandbox.exec(json!({"command": command, "user": "user"})).await.success();
    if has_linux("sudo") {
        let command = "set -e; sudo -n true; sudo -n id -u >/dev/stdout";
        let user = sandbox.exec(json!({"command": command, "user": "user"})).await;
        assert_eq!((user.success(), user.stderr()), ("0", ""));
    }
}

#[apply(case)]
async fn the_clock_is_right_after_a_wait_in_the_pool() {
    let gateway = Gateway::start().await;
    tokio::time::sleep(Duration::from_secs(30)).await;
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
    let before = now();
    let result = gateway.run(json!({"command": "date +%s.%N"})).await;
    let after = now();
    assert_eq!(result["activation"]["source"], "warm");
    let guest: f64 = result.success().parse().unwrap();
    assert!(before - 1.0 <= guest && guest <= after + 1.0, "{guest} is not in {before}..{after}");
}

#[apply(case)]
async fn clones_share_no_identity_or_randomness() {
    let gateway = Gateway::start().await;
    let code = "
import random
print(open('/dev/urandom', 'rb').read(16).hex())
print(random.random())
for name in '/proc/sys/kernel/hostname', '/etc/machine-id', '/proc/sys/kernel/random/boot_id':
    print(open(name).read().strip())
";
    let exec = json!({"language": "python", "code": code});
    let first = gateway.run(exec.clone()).await;
    gateway.pool_settles_at(1).await;
    let second = gateway.run(exec).await;
    let pairs: Vec<_> = first.success().lines().zip(second.success().lines()).collect();
    assert_eq!(pairs.len(), 5, "{first}");
    assert!(pairs.iter().all(|(one, other)| one != other), "{pairs:#?}");
}

#[apply(case)]
async fn ping_reaches_loopback_and_nothing_else() {
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    let code = r"
import socket
for address in '127.0.0.1', '198.51.100.7':
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP) as echo:
        echo.settimeout(2)
        try:
            echo.sendto(b'\x08\0\0\0\0\0\0\1hello', (address, 0))
            print(echo.recv(99)[8:].decode())
        except OSError:
            print('no answer')";
    let ping = json!({"language": "python", "code": code, "user": "user"});
    assert_eq!(sandbox.exec(ping.clone()).await.success(), "hello\nno answer");
    assert_eq!(gateway.run(ping).await.success(), "hello\nno answer");

    if !has_linux("file capabilities") {
        return;
    }
    // Debian 12 marks its `ping` in this way, and the kernel refuses to start it without that right.
    let mark = r"import os, struct
os.setxattr('/tmp/true', 'security.capability', struct.pack('5I', 0x2000001, 1 << 13, 0, 0, 0))";
    sandbox.sh("cp /bin/true /tmp").await;
    sandbox.exec(json!({"language": "python", "code": mark})).await.success();
    sandbox.exec(json!({"command": "/tmp/true", "user": "user"})).await.success();
}
