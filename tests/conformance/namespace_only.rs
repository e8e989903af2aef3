//! The built-in `host` template, and the load generator against a real gateway.

use std::path::Path;

use serde_json::json;

use crate::harness::{Backend, Gateway, only_on, run, skip_part};

#[apply(case)]
async fn the_host_template_is_a_private_view_of_usr_and_nothing_else() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let gateway = Gateway::builder().no_pool().start().await;
    let sandbox = gateway.create(json!({"from_template": "host"})).await;
    assert_eq!(sandbox.download("/usr/bin/env").await.body, std::fs::read("/usr/bin/env").unwrap());
    let hidden = "find /usr/local /usr/src /root /home /opt /srv -type f 2>/dev/null | head";
    assert_eq!(sandbox.sh(hidden).await, "");
    sandbox.sh(&format!("test ! -e {}", gateway.data().display())).await;
    let own_id = sandbox.sh("cat /etc/machine-id").await;
    assert_ne!(own_id, std::fs::read_to_string("/etc/machine-id").unwrap_or_default().trim());

    let probe = format!("/usr/bin/simmer-probe-{}", sandbox.id);
    assert_eq!(sandbox.sh(&format!("echo mine >{probe}; cat {probe}")).await, "mine");
    assert!(!Path::new(&probe).exists(), "{probe} reached the host");
    let command = format!("test ! -e {probe}");
    gateway.run(json!({"template": "host", "command": command})).await.success();

    assert_eq!(sandbox.sh("su user -c 'id -un'").await, "user");
    assert_eq!(
        sandbox
            .sh("cd /etc; ls -d shadow ssh/*key* apt/sources.list fstab 2>/dev/null; true")
            .await,
        ""
    );
    if Path::new("/usr/bin/javac").exists() {
        let source =
            "class A { public static void main(String[] a) { System.out.println(6 * 7); } }";
        assert_eq!(
            sandbox.sh(&format!("echo '{source}' >A.java && javac A.java && java A")).await,
            "42"
        );
    } else {
        skip_part("its Java part needs a JDK on the host");
    }

    if !Path::new("/usr/bin/sudo").exists() {
        return skip_part("its sudo half needs sudo on the host");
    }
    let sudo = sandbox.exec(json!({"command": "id -un; sudo -n id -un", "user": "user"})).await;
    assert_eq!(sudo.success(), "user\nroot");
}

#[apply(case)]
async fn every_load_test_scenario_passes_and_cleans_up() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let gateway = Gateway::start().await;
    for scenario in [
        "run --duration 1s",
        "run --duration 1s --language python",
        "lifecycle --duration 1s",
        "tenants --duration 3s --tenants 3 --idle-gap 1s --idle-pause 200ms",
        "pause --duration 1s --sandboxes 2",
        "fork --duration 1s --sandboxes 2",
        "files --duration 1s --sandboxes 2 --file-size 64KiB",
    ] {
        let mut loadtest = gateway.cli();
        loadtest.args(["loadtest", "--rate", "8", "--json", "-", "--scenario"]);
        // It exits 0 only if some requests were answered, and all of them correctly.
        let report = run(loadtest.args(scenario.split(' '))).success();
        assert!(report.contains("latency_by_source"), "{scenario}: {report}");
        assert_eq!(gateway.get("/sandboxes").await.expect(200), json!([]), "after {scenario}");
    }
}
