//! Each limit holds, and the sandbox survives meeting it.
//!
//! Every program here is bounded, so a missing limit fails the test and not the host.

use std::fs;

use serde_json::json;

use crate::harness::{Backend, Census, Gateway, backend};

#[tokio::test]
async fn one_vcpu_is_at_most_one_core() {
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    let code = "TIMEFORMAT='%R %U %S'
                time { for n in 1 2 3; do timeout 3 sh -c 'while :; do :; done' & done; wait; }";
    let result = sandbox.exec(json!({"language": "bash", "code": code})).await;
    let times: Vec<f64> = result.stderr().split_whitespace().flat_map(str::parse).collect();
    let [wall, user, system] = times[..] else { panic!("no times in {result}") };
    assert!(user + system > 0.0 && user + system < wall * 1.2, "{result}");

    // A busy host would pass that with no limit at all.
    if backend() == Backend::Firecracker {
        assert_eq!(sandbox.sh("nproc").await, "1");
    } else {
        let cgroups = Census::of(&gateway).cgroups;
        let files = cgroups.iter().flat_map(|c| [c.join("cpu.max"), c.join("cpu.cfs_quota_us")]);
        let quotas: Vec<_> = files.flat_map(fs::read_to_string).collect();
        let is_set = |quota: &String| quota.starts_with(|first: char| first.is_ascii_digit());
        assert!(quotas.iter().any(is_set), "no quota in {cgroups:?}: {quotas:?}");
    }
}

#[tokio::test]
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
    assert!((96..=256).contains(&reached), "held {reached} MiB of 256");

    assert_eq!(sandbox.sh("echo alive").await, "alive");
    let killed = sandbox.exec(json!({"command": "kill -9 $$"})).await;
    assert!(killed["exit_code"] == 137 && killed["out_of_memory"] == false, "{killed}");
}

#[tokio::test]
async fn running_out_of_processes_leaves_the_agent_answering() {
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    let command = "mkfifo /tmp/never
                   for n in $(seq 300); do read _ </tmp/never & printf '%s ' $! >>/tmp/pids; done";
    let forks = sandbox.exec(json!({"command": command})).await;
    assert!(forks["exit_code"] != 0 && forks.stderr().contains("fork"), "{forks}");

    // The shell gave its own place back, so take what is left.
    let mut holders = Vec::new();
    let refusal = loop {
        let probe = gateway.post(&sandbox.route("exec"), json!({"command": ":"})).await;
        if probe.status != 200 || holders.len() == 8 {
            break probe;
        }
        let hold = json!({"command": "echo up; read _ </tmp/never"});
        let mut holder = sandbox.stream(hold).await;
        holder.wait_for("up").await;
        holders.push(holder);
    };
    refusal.error(409, "sandbox_exhausted");
    let pids = sandbox.download("/tmp/pids").await.text();
    let started = pids.split_whitespace().count();
    assert!((100..=128).contains(&started), "started {started} processes of 128: {pids}");

    drop(holders);
    sandbox.until(&format!("kill -9 {pids}")).await;
    sandbox.until("echo alive | cat | cat").await;
}

#[tokio::test]
async fn a_full_disk_refuses_writes_until_space_is_freed() {
    let (_gateway, sandbox) = Gateway::with_sandbox().await;
    // Reserving blocks fills the disk without the cost of writing them.
    let command = "fallocate -l 400M /srv/fill; head -c 64M /dev/zero >/srv/rest";
    let filled = sandbox.exec(json!({"command": command})).await;
    assert!(filled["exit_code"] != 0 && filled.stderr().contains("No space left"), "{filled}");
    let used: u32 = sandbox.sh("du -sm /srv | cut -f1").await.parse().unwrap();
    assert!((128..=256).contains(&used), "stored {used} MiB of 256");
    sandbox.upload("/srv/more", vec![1; 256 << 10]).await.error(507, "disk_full");

    sandbox.sh("rm /srv/fill /srv/rest").await;
    sandbox.upload("/srv/more", vec![1; 256 << 10]).await.expect(200);
}
