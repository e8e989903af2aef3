//! Package managers and git work with no setting but where to fetch from.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use super::support::{REFUSED, add_secret, basic};
use super::world::World;
use crate::harness::{Backend, only_on, run, skip_part};

fn publish(world: &World, manager: &str) {
    let mut make = Command::new("bash");
    make.args(["-c", include_str!("../programs/packages.sh"), "-", manager]);
    run(make.env("GIT_CONFIG_GLOBAL", "/dev/null").current_dir(&*world.files)).success();
}

#[apply(case)]
async fn apt_installs_from_an_allowed_domain() {
    let world = World::new().await;
    publish(&world, "apt");
    let gateway = world.gateway().start().await;
    let sandbox = gateway.create(json!({"network": {"allow_out": ["a.test", "b.test"]}})).await;
    let install = "cd /etc/apt; rm -rf sources.list.d/* apt.conf.d/*proxy*; \
        printf 'deb [trusted=yes] %s/files/apt ./\\n' http://a.test https://b.test >sources.list; \
        apt-get update -o APT::Update::Error-Mode=any >&2 && apt-get install -y greeting >&2 && \
        cat /usr/share/greeting";
    assert_eq!(sandbox.sh(install).await, "from apt");
}

#[apply(case)]
async fn pip_npm_and_git_fetch_with_and_without_a_secret() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let world = World::new().await;
    let gateway = world.gateway().start().await;
    // TLS is ended for a.test and passed through for b.test, and each tool meets both.
    add_secret(&gateway, "token", "real-token", &["a.test"], json!({"type": "basic"})).await;
    fs::write(world.files.join("credentials"), basic("me", "real-token")).unwrap();
    let network = json!({"allow_out": ["a.test", "b.test"]});
    let settings =
        json!({"from_template": "host", "network": network, "secrets": {"TOKEN": "token"}});
    let sandbox = gateway.create(settings).await;

    let pip = "pip install -q --target . -i https://a.test/files/pip greeting && cat greeting.txt";
    let npm = "npm install --no-audit --registry https://b.test/files/npm greeting >&2 && \
        cat node_modules/greeting/greeting.txt";
    let clone =
        |url: &str| format!("rm -rf repo; git clone -q {url} repo && cat repo/greeting.txt");
    let git = [
        (&*clone("https://b.test/git/public"), "from git"),
        (&*clone("https://me:$TOKEN@a.test/git/private"), "from git"),
        (&*clone("https://me:$TOKEN@b.test/git/private"), REFUSED),
    ];
    for (tool, probes) in
        [("pip", &[(pip, "from pip")][..]), ("npm", &[(npm, "from npm")]), ("git", &git)]
    {
        if Path::new("/usr/bin").join(tool).exists() {
            publish(&world, tool);
            sandbox.check(probes).await;
        } else {
            skip_part(&format!("its {tool} part needs /usr/bin/{tool} on the host"));
        }
    }
}
