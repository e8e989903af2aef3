//! Each kind of step, the cache, and what a step may not do.

use serde_json::json;

use super::oci::Tar;
use super::roots::{CAPABLE, Layout, busybox, capable_grep, debian_program};
use super::support::{RANDOM, spec, with};
use crate::lifecycle::support::gateway;
use crate::network::world::{A, World};

/// Changes of every kind that a layer has to record.
const CHANGES: &str = "set -e; cd /srv
    rm deleted; rm -r emptied; mkdir emptied; echo new >emptied/new
    mv before after; rm -r was-folder; echo file >was-folder; rm was-file; mkdir was-file
    echo made >made; ln made twin; ln old old-twin; ln -s made link
    chmod 600 private; chown 1234:1234 given; echo >setuid; chmod 4755 setuid
    echo literal >'odd name\n'; touch -d @86400 dated
    /usr/bin/cp --preserve=mode,xattr /capable/grep /srv/grep
    sleep 987654 >/dev/null 2>&1 &";

#[apply(case)]
async fn every_kind_of_step_leaves_its_mark() {
    let gateway = gateway().await;
    let files = "deleted emptied/old before/inner/kept was-folder/old was-file old private given";
    // BusyBox cannot write a capability.
    let base = debian_program(capable_grep(busybox()), "/usr/bin/cp");
    let base = files.split(' ').fold(base, |tar, name| tar.file(&format!("srv/{name}"), name));
    let image = Layout::new([base], json!({"Env": ["PATH=/bin"]}));
    let files = ["a.txt", "b.txt", "c.md", "tree/deep/leaf"];
    let context = files.iter().fold(Tar::new(), |tar, name| tar.file(name, format!("{name}\n")));
    let context = gateway.context(context.symlink("tree/link", "deep/leaf")).await;
    let steps = json!([
        {"run": CHANGES},
        {"env": {"key": "PATH", "value": "/opt/bin:$PATH"}},
        {"env": {"key": "PLAIN", "value": "a 'b' $PATH"}},
        {"workdir": "/app/work"},
        {"copy": {"sources": ["*.txt"], "destination": "texts/"}},
        {"copy": {"sources": ["tree"], "destination": "/app/tree", "owner": "guest"}},
        {"copy": {"sources": ["c.??"], "destination": "renamed", "mode": 0o604}},
        {"user": {"name": "app"}},
        {"run": "echo $(id -un) $PWD $PATH $(ps | grep -c '[9]87654') >~/seen"},
    ]);
    let fields = with(spec(&image.name, steps), json!({"context": context}));
    gateway.build("app", fields).await.ready();

    let sandbox = gateway.create(json!({"from_template": "app"})).await;
    let one_inode = |a, b| format!("stat -c %i /srv/{a} /srv/{b} | uniq | wc -l");
    sandbox
        .shows(&[
            ("ls -d /srv/deleted /srv/before 2>/dev/null", ""),
            ("ls -A /srv/emptied", "new"),
            ("cat /srv/after/inner/kept", "before/inner/kept"),
            ("stat -c %F /srv/was-folder /srv/was-file", "regular file directory"),
            (&one_inode("made", "twin"), "1"),
            (&one_inode("old", "old-twin"), "1"),
            ("cat /srv/twin /srv/odd* /srv/old-twin", "made literal old"),
            ("readlink /srv/link; stat -c %Y /srv/dated", "made 86400"),
            ("cd /srv; stat -c '%u %a' private given setuid", "0 600 1234 755 0 4755"),
            ("cat /srv/given", "given"),
            ("/srv/grep CapEff /proc/self/status", CAPABLE),
            ("echo $PLAIN", "a 'b' $PATH"),
            ("ls texts; cat texts/b.txt", "a.txt b.txt b.txt"),
            ("cat /app/tree/link; stat -c %U /app/tree/deep/leaf", "tree/deep/leaf guest"),
            ("cat renamed; stat -c '%U %a' renamed", "c.md root 604"),
            ("cat /home/app/seen", "app /app/work /opt/bin:/bin 0"),
            ("echo $(id -un) $PWD $PATH $HOME", "app /app/work /opt/bin:/bin /home/app"),
        ])
        .await;
}

#[apply(case)]
async fn a_rebuild_runs_only_the_steps_from_the_first_that_changed() {
    let (gateway, image) = (gateway().await, Layout::edition("one"));
    let steps = |last: &str| {
        let first = format!("echo {RANDOM} | tee /first");
        spec(&image.name, json!([{"run": first}, {"run": format!("echo {last} {RANDOM} >/last")}]))
    };
    let marks = async || {
        let printed = gateway.sh_in("app", "cat /first /last").await;
        printed.lines().map(String::from).collect::<Vec<_>>()
    };
    gateway.build("app", steps("old")).await.ready();
    let built = marks().await;
    assert_eq!(gateway.rebuild("app", json!({})).await.ready().printed("stdout"), "");
    assert_eq!(marks().await, built);

    gateway.rebuild("app", steps("new")).await.ready();
    let changed = marks().await;
    assert!(changed[0] == built[0] && changed[1].starts_with("new"), "{built:?} {changed:?}");

    gateway.rebuild("app", json!({"no_cache": true})).await.ready();
    let fresh = marks().await;
    assert!(fresh[0] != changed[0] && fresh[1] != changed[1], "{changed:?} {fresh:?}");
    assert!(fresh[1].starts_with("new"), "{fresh:?}");
    // What `no_cache` made is the cache from now on.
    gateway.rebuild("app", json!({})).await.ready();
    assert_eq!(marks().await, fresh);
}

#[apply(case)]
async fn a_template_builds_on_an_imported_one_and_on_a_built_one() {
    let gateway = gateway().await;
    let steps = json!([
        {"env": {"key": "B", "value": "child"}},
        {"run": "rm /etc/debian_version"},
        {"user": {"name": "app", "sudo": true}},
        {"run": "echo $A $B >~/child"},
    ]);
    gateway.build("child", spec("template:test", steps)).await.ready();
    let steps = json!([{"run": "id -un >~/grandchild"}]);
    gateway.build("grandchild", spec("template:child", steps)).await.ready();
    gateway.put("/pools/child", json!({"min": 1, "max": 1})).await.expect(200);
    let target = async || {
        let (metrics, series) =
            (gateway.get("/metrics").await.text(), "simmer_pool_target{template=\"child\"} ");
        metrics.lines().find_map(|line| line.strip_prefix(series)).map(String::from)
    };
    assert_eq!(target().await.as_deref(), Some("1"));
    gateway.delete("/templates/child").await.expect(204);
    assert_eq!(target().await.as_deref(), Some("0"));

    let sandbox = gateway.create(json!({"from_template": "grandchild"})).await;
    sandbox
        .shows(&[
            ("cat ~/child ~/grandchild; echo $A $B", "image child app image child"),
            ("sudo -n id -un", "root"),
            ("ls /etc/debian_version 2>/dev/null", ""),
        ])
        .await;
    gateway.sh_in("test", "test -e /etc/debian_version && ! id app").await;
}

#[apply(case)]
async fn steps_obey_the_network_rules_and_the_limits() {
    let (world, image) = (World::new().await, Layout::edition("one"));
    let gateway = world.gateway().start().await;
    // The hog is bounded at twice the memory, and the file at twice the disk.
    let probes = "wget -qO- http://a.test; echo
        for host in b.test 10.0.0.5; do wget -qO- http://$host || echo refused $host; done
        fallocate -l 2G /fill || echo disk is full; rm -f /fill
        exec dd if=/dev/zero of=/dev/null bs=512M count=1";
    let steps = json!([{"run": probes}]);
    let rules = json!({"network": {"allow_out": ["a.test", "10.0.0.5"]}});
    let ended = gateway.build("app", with(spec(&image.name, steps), rules)).await;
    let printed = ended.printed("stdout");
    for line in [A, "refused b.test", "refused 10.0.0.5", "disk is full"] {
        assert!(printed.contains(line), "no {line:?} in {printed}");
    }
    ended.failed("step_failed", &["memory"]);
    assert_eq!(world.dialled(), [A]);
}
