//! Each limit holds, and the sandbox survives meeting it.
//!
//! Every program here is bounded, so a missing limit fails the test and not the host.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use reqwest::Method;
use serde_json::{Value, json};

use crate::harness::{
    Backend, Census, Gateway, Sandbox, backend, eventually, has_linux, host, not_on, only_on, skip,
};

#[apply(case)]
async fn one_vcpu_is_at_most_one_core() {
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    let code = "TIMEFORMAT='%R %U %S'
                time { for n in 1 2 3; do timeout 3 sh -c 'while :; do :; done' & done; wait; }";
    let result = sandbox.exec(json!({"language": "bash", "code": code})).await;
    let times: Vec<f64> = result.stderr().split_whitespace().flat_map(str::parse).collect();
    let [wall, user, system] = times[..] else { panic!("no times in {result}") };
    if has_linux("CPU clock for programs that leaves out the wait for a core") {
        assert!(user + system > 0.0 && user + system < wall * 1.2, "{result}");
    }
    let counted = result["usage"]["cpu_ms"].as_f64().unwrap() / 1000.0;
    assert!(counted > 0.0 && counted < wall * 1.2, "{result}");

    // A busy host would pass that with no limit at all.
    if backend() != Backend::Firecracker {
        let cgroups = Census::of(&gateway).cgroups;
        let files = cgroups.iter().flat_map(|c| [c.join("cpu.max"), c.join("cpu.cfs_quota_us")]);
        let quotas: Vec<_> = files.flat_map(fs::read_to_string).collect();
        let is_set = |quota: &String| quota.starts_with(|first: char| first.is_ascii_digit());
        assert!(quotas.iter().any(is_set), "no quota in {cgroups:?}: {quotas:?}");
    }
}

#[apply(case)]
async fn a_busy_sandbox_leaves_a_core_to_others_until_it_rests_or_forks() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let every_core = rustix::thread::sched_getaffinity(None).unwrap().count();
    if every_core == 1 {
        return skip("needs two cores");
    }
    let (mut gateway, busy) = Gateway::with_sandbox().await;
    let quiet = gateway.create(json!({})).await;
    // Beside other tests it would not get all of its share, and so would be left alone.
    for own in Census::of(&gateway).cgroups.iter().filter(|path| path.ends_with(&busy.id)) {
        for (name, weight) in [("cpu.weight", "10000"), ("cpu.shares", "102400")] {
            let file = own.with_file_name(name);
            assert!(!file.exists() || fs::write(&file, weight).is_ok(), "{file:?}");
        }
    }
    let spin = "for n in 1 2 3; do
                    timeout 120 sh -c 'until [ -e /tmp/rest ]; do :; done' >/dev/null 2>&1 &
                done";
    // Only this file shows the host's cores.
    let cores = r#"$(perl -ne 'print unpack "%32b*", pack "H*", $1 if /^Cpus_allowed:\s(.*)/ && (s/,//g, /\t(.*)/)' /proc/self/status)"#;
    let has_cores = async |count: u32| busy.until(&format!("[ {cores} = {count} ]")).await;
    for is_restarted in [false, true] {
        busy.sh(&format!("rm -f /tmp/rest; {spin}")).await;
        has_cores(every_core - 1).await;
        assert_eq!(quiet.sh(&format!("echo {cores}")).await, every_core.to_string());
        if is_restarted {
            gateway.kill();
            gateway.restart().await;
        }
        busy.sh("touch /tmp/rest").await;
        has_cores(every_core).await;
    }
    busy.sh(&format!("rm /tmp/rest; {spin}")).await;
    has_cores(every_core - 1).await;
    let fork = r#"for n in $(seq 40); do sleep 60 & all="$all $!"; done; sleep 0.2; kill $all"#;
    busy.until(&format!("{fork}; wait; [ {cores} = {every_core} ]")).await;
}

#[apply(case)]
async fn running_out_of_memory_ends_the_program_and_says_why() {
    let (_gateway, sandbox) = Gateway::with_sandbox().await;
    let code = "
held = []
while len(held) < 64:
    held.append(b'x' * (16 << 20))
    print(16 * len(held), flush=True)
";
    let hog = sandbox.exec(json!({"language": "python", "code": code})).await;
    assert!(hog["exit_code"] == 137 && hog["out_of_memory"] == true, "{hog}");
    assert!(hog.stderr().lines().last().is_some_and(|line| line.contains("memory")), "{hog}");
    let reached: u32 = hog.stdout().lines().last().unwrap_or("0").parse().unwrap();
    // There the agent looks now and then, and the host allows 160 MiB more.
    let most = if backend() == Backend::Gvisor { 256 + 160 } else { 256 };
    assert!((96..=most).contains(&reached), "held {reached} MiB of 256");

    let piped = sandbox.exec(json!({"command": "python3 -c \"b'x' * (900 << 20)\" | cat"})).await;
    assert!(piped["exit_code"] == 0 && piped["out_of_memory"] == true, "{piped}");

    assert_eq!(sandbox.sh("echo alive").await, "alive");
    let killed = sandbox.exec(json!({"command": "kill -9 $$"})).await;
    assert!(killed["exit_code"] == 137 && killed["out_of_memory"] == false, "{killed}");
}

#[apply(case)]
async fn a_background_process_that_is_killed_for_memory_is_reported() {
    let (_gateway, sandbox) = Gateway::with_sandbox().await;
    let holder = "import time; held = b'x' * (140 << 20); open('/tmp/up', 'w'); time.sleep(900)";
    sandbox.sh(&format!("python3 -c \"{holder}\" >/dev/null 2>&1 &")).await;
    sandbox.until("test -e /tmp/up").await;
    assert_eq!(sandbox.info().await["oom_kills"], 0);

    let fits = sandbox.exec(json!({"language": "python", "code": "b'x' * (125 << 20)"})).await;
    fits.success();
    assert!(fits["oom_kills"] == 1 && fits["out_of_memory"] == false, "{fits}");
    assert!(fits.stderr().contains("another process was killed"), "{fits}");
    sandbox.act("restart").await.expect(200);
    assert_eq!(sandbox.exec(json!({"command": "true"})).await["oom_kills"], 0);
    assert_eq!(sandbox.info().await["oom_kills"], 1);
}

#[apply(case)]
async fn running_out_of_processes_leaves_the_agent_answering() {
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    sandbox.sh("mkfifo /tmp/never").await;
    // Its place is for the exec that ends the others.
    let first = sandbox.stream(json!({"command": "read _ </tmp/never"})).await;
    let command = "for n in $(seq 300); do read _ </tmp/never & printf '%s ' $! >>/tmp/pids; done";
    let forks = sandbox.exec(json!({"command": command})).await;
    assert!(forks["exit_code"] != 0 && forks.stderr().contains("fork"), "{forks}");

    // The shell gave its own place back, so take what is left.
    let mut holders = Vec::new();
    let refusal = loop {
        let hold = json!({"command": "read _ </tmp/never"});
        let request = gateway.with_body(Method::POST, &sandbox.route("exec/stream"), &hold);
        let holder = request.send().await.unwrap();
        if holder.status() != 200 || holders.len() == 8 {
            break holder;
        }
        holders.push(holder);
    };
    assert_eq!(refusal.status(), 409);
    let refusal: Value = serde_json::from_slice(&refusal.bytes().await.unwrap()).unwrap();
    assert_eq!(refusal["error"]["code"], "sandbox_exhausted");
    let pids = sandbox.download("/tmp/pids").await.text();
    let started = pids.split_whitespace().count();
    assert!(started >= 100, "started {started} processes of 128: {pids}");
    let mut kill = format!("kill -9 {pids}");
    if has_linux("refusal of every fork past the limit") {
        assert!(started <= 128, "started {started} processes of 128: {pids}");
    } else {
        // The agent has ended some of them already.
        kill += " || :";
        eventually("the agent to end those past the limit", async || {
            let count = sandbox.download("/sys/fs/cgroup/pids/pids.current").await.text();
            (count.trim().parse::<u32>().unwrap() <= 128).then_some(()).ok_or(count)
        })
        .await;
    }
    drop((first, holders));
    sandbox.until(&kill).await;
    sandbox.until("echo alive | cat | cat").await;
}

#[apply(case)]
async fn a_full_disk_refuses_writes_until_space_is_freed() {
    let (_gateway, sandbox) = Gateway::with_sandbox().await;
    // Reserving blocks fills the disk without the cost of writing them.
    let command = "fallocate -l 400M /srv/fill; head -c 64M /dev/zero >/srv/rest";
    let filled = sandbox.exec(json!({"command": command})).await;
    assert!(filled["exit_code"] != 0 && filled.stderr().contains("No space left"), "{filled}");
    let used: u32 = sandbox.sh("du -sm /srv | cut -f1").await.parse().unwrap();
    assert!(
        (128..=256).contains(&used) || !has_linux("count of what a failed fallocate took"),
        "stored {used} MiB of 256"
    );
    sandbox.upload("/srv/more", vec![1; 256 << 10]).await.error(507, "disk_full");

    sandbox.sh("rm /srv/fill /srv/rest").await;
    sandbox.upload("/srv/more", vec![1; 256 << 10]).await.expect(200);
}

#[apply(case)]
async fn a_disk_that_is_written_in_bulk_leaves_the_hosts_cache_and_loses_nothing() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let (gateway, busy) = Gateway::with_sandbox().await;
    let file_system = rustix::fs::statfs(gateway.data()).unwrap().f_type;
    if ![0xef53, 0x5846_5342].contains(&file_system) {
        return skip("needs its folder on ext4 or XFS");
    }
    let is_direct = |sandbox: &Sandbox| {
        let read =
            |device: &str, name| fs::read_to_string(format!("/sys/block/{device}/loop/{name}"));
        let devices = host::names(Path::new("/sys/block"));
        let is_its = |device: &&String| {
            read(device, "backing_file").is_ok_and(|it| it.contains(&sandbox.id))
        };
        read(devices.iter().find(is_its).expect("a loop device"), "dio").unwrap() == "1\n"
    };
    let quiet = gateway.create(json!({})).await;
    quiet.sh("echo little >/srv/file; sync -f /srv").await;
    let rewrite = "head -c 1M /dev/urandom >/srv/seed
                   for n in $(seq 40); do cat /srv/seed; done | dd of=/srv/file bs=1M conv=notrunc,fsync";
    eventually("direct I/O", async || {
        busy.sh(rewrite).await;
        is_direct(&busy).then_some(()).ok_or("a cached disk".into())
    })
    .await;
    assert!(!is_direct(&quiet));

    // A snapshot reads through the cache, so the second must not find what the first left there.
    for _ in 0..2 {
        busy.sh(rewrite).await;
        let fork = gateway.create(json!({"from_snapshot": busy.snapshot().await})).await;
        assert_eq!(fork.sh("md5sum /srv/file").await, busy.sh("md5sum /srv/file").await);
    }
}

#[apply(case)]
async fn no_program_can_open_the_way_to_the_hosts_core_pattern() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    let code = "
import ctypes, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
assert ctypes.CDLL(None).syscall(160, resource.RLIMIT_CORE, bytes(16)) == 0
resource.setrlimit(resource.RLIMIT_NOFILE, (99, 99))
print(resource.getrlimit(resource.RLIMIT_CORE), resource.getrlimit(resource.RLIMIT_NOFILE))
";
    let exec = json!({"language": "python", "code": code});
    assert_eq!(sandbox.exec(exec.clone()).await.success(), "(1, 1) (99, 99)");
    assert_eq!(gateway.run(exec).await.success(), "(1, 1) (99, 99)");
}

#[apply(case)]
async fn the_host_gets_back_the_space_of_a_deleted_file() {
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    let image = gateway.data().join("sandboxes").join(&sandbox.id).join("disk");
    let mib = || fs::metadata(&image).unwrap().blocks() >> 11;
    let write =
        "cd /srv; for n in 1 2 3; do seq $n 50000 >kept$n; yes | head -c 24M >large$n; sync; done";
    let sums = sandbox.sh(&format!("{write}; md5sum kept*")).await;
    assert!(mib() >= 72);
    sandbox.sh("rm /srv/large*").await;
    eventually(
        "the image to shrink",
        async || if mib() < 16 { Ok(()) } else { Err(mib().to_string()) },
    )
    .await;
    // No cache may answer for the disk.
    sandbox.act("restart").await.expect(200);
    assert_eq!(sandbox.sh("cd /srv; md5sum kept*").await, sums);
}

#[apply(case)]
async fn a_sandbox_gets_few_of_the_hosts_terminals() {
    if !not_on(Backend::Gvisor, "no terminal is the host's") {
        return;
    }
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    let code = "
import os
try:
    for count in range(300):
        os.openpty()
except OSError:
    print(count)
";
    let exec = json!({"language": "python", "code": code});
    assert_eq!(sandbox.exec(exec.clone()).await.success(), "32");
    assert_eq!(gateway.run(exec).await.success(), "32");
}
