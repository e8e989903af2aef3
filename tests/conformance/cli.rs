//! The commands, and the settings file.

use std::fs::{self, File};

use serde_json::json;

use crate::harness::{Census, Gateway, Scratch, eventually, host, run, simmer, skip};

#[apply(case)]
async fn run_passes_on_input_output_and_exit_code() {
    let gateway = Gateway::builder().no_pool().generated_key().start().await;
    let folder = Scratch::new();
    let (input, script) = (folder.join("input"), folder.join("script.py"));
    fs::write(&input, "piped\n").unwrap();
    fs::write(&script, "print(6 * 7)\n").unwrap();

    // Given only the data folder, it finds the URL and the key there.
    let mut command = simmer();
    command.env("SIMMER_DATA_DIR", gateway.data()).stdin(File::open(input).unwrap());
    let ran = run(command.args(["run", "-c", "cat; echo oops >&2; exit 3"]));
    assert_eq!((ran.code, &*ran.stdout, &*ran.stderr), (Some(3), "piped\n", "oops\n"));

    let python = run(gateway.cli().args(["run", "--language", "python"]).arg(script));
    assert_eq!(python.success(), "42\n");
    let late = run(gateway.cli().args(["run", "--timeout", "1s", "-c", "sleep 600"]));
    assert_eq!(late.code, Some(124), "{late}");
    run(gateway.cli().args(["run", "--template", "absent", "-c", ":"])).failure("absent");
}

#[apply(case)]
async fn purge_destroys_the_sandboxes_of_a_stopped_gateway_only() {
    let folder = Scratch::new();
    let data = folder.join("data");
    let mut gateway = Gateway::builder().no_pool().data_dir(&data).start().await;
    let sandbox = gateway.create(json!({})).await;
    let purge = |flags: &[&str]| run(simmer().args(["purge", "--data-dir"]).arg(&data).args(flags));
    let refused = purge(&["--yes"]);
    assert_eq!(refused.code, Some(1), "{refused}");
    sandbox.sh("sleep 600 &").await;

    let (held, pid) = (Census::of(&gateway), gateway.machine_pid(&sandbox.id));
    gateway.kill();
    purge(&[]).failure("--yes");
    assert!(host::is_alive(pid), "the sandbox died with its gateway");

    purge(&["--yes"]).success();
    eventually("its processes to end", async || {
        let alive: Vec<_> = held.processes.iter().filter(|&&pid| host::is_alive(pid)).collect();
        if alive.is_empty() { Ok(()) } else { Err(format!("{alive:?} run")) }
    })
    .await;
    assert!(!held.cgroups.iter().any(|cgroup| cgroup.exists()), "{:?}", held.cgroups);
    assert_eq!(gateway.sandbox_folders(), [""; 0]);

    gateway.restart().await;
    assert_eq!(gateway.get("/sandboxes").await.expect(200), json!([]));
    assert_eq!(gateway.get("/templates").await.text().matches(r#""name":"test""#).count(), 1);
}

#[apply(case)]
fn doctor_reports_on_both_backends() {
    let folder = Scratch::new();
    let report = run(simmer().arg("doctor").env("SIMMER_DATA_DIR", folder.join("data"))).success();
    let report = report.to_lowercase();
    assert!(report.contains("namespace") && report.contains("firecracker"), "{report}");
}

#[apply(case)]
async fn firecracker_is_refused_without_hardware_virtualisation() {
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap();
    if cpu.split_whitespace().any(|flag| flag == "vmx" || flag == "svm") {
        return skip("this CPU has hardware virtualisation");
    }
    let mut gateway = Gateway::builder().no_pool().flags(&["--backend", "firecracker"]).stopped();
    let message = gateway.refusal().await;
    assert!(message.contains("vmx") || message.contains("virtualisation"), "{message}");
}

#[apply(case)]
async fn settings_may_come_from_windows_but_may_not_have_unknown_keys() {
    let mut gateway = Gateway::builder().config("templates.test = { min = 0, max = 7 }").stopped();
    let settings = fs::read_to_string(gateway.config_file()).unwrap();
    fs::write(gateway.config_file(), format!("\u{feff}{}", settings.replace('\n', "\r\n")))
        .unwrap();
    gateway.restart().await;
    assert_eq!(gateway.pool("test").await["max"], 7);
    gateway.kill();

    gateway.configure("templates.test.memroy_mib = 512");
    let message = gateway.refusal().await;
    assert!(message.contains("memroy_mib"), "{message}");
}
