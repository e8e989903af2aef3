//! Pulls from a real registry, and from Docker's archives.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::oci::{Registry, skopeo_copy};
use super::roots::Layout;
use super::support::{editions, layers, spec, too_slow, with};
use crate::harness::{Gateway, Scratch, host};
use crate::lifecycle::support::{gateway, team};

const PASSWORD: &str = "registry-password-0123";

#[apply(case)]
async fn images_come_from_a_registry_a_mirror_or_an_archive() {
    if too_slow() {
        return;
    }
    let folder = Scratch::new();
    let registry = Registry::start(&folder.join("registry"), None);
    let mirrors = format!("images.mirrors = {{ 'docker.io' = 'http://{}' }}", registry.host);
    let gateway = Gateway::builder().no_pool().config(&mirrors).start().await;
    let pushed = |edition, name, flag| registry.push(&Layout::edition(edition).name, name, &[flag]);
    pushed("mirrored", "library/tiny:1", "--format=v2s2");
    let archive = format!("docker-archive:{}/saved.tar", folder.display());
    skopeo_copy(&Layout::edition("saved").name, &format!("{archive}:app:v1"), &[]);

    for (edition, from) in [
        ("gzip", pushed("gzip", "team/app:v1", "--format=oci")),
        ("zstd", pushed("zstd", "team/app:v2", "--dest-compress-format=zstd")),
        ("mirrored", "tiny:1".into()),
        ("saved", archive),
    ] {
        gateway.build(edition, spec(&from, json!([]))).await.ready();
        assert_eq!(gateway.sh_in(edition, "cat /edition").await, edition);
    }

    // A tag is looked up again at each build.
    pushed("moved", "team/app:v1", "--format=oci");
    gateway.rebuild("gzip", json!({})).await.ready();
    assert_eq!(gateway.sh_in("gzip", "cat /edition").await, "moved");
    let absent = spec(&format!("{}/team/app:v3", registry.host), json!([]));
    gateway.build("absent", absent).await.failed("image_pull_failed", &["v3", "404"]);

    // The operator named the mirror, so any team may use it, and they share its layers.
    let (before, (_, member)) = (layers(&gateway), team(&gateway, json!({"name": "red"})).await);
    member.build("own", spec("tiny:1", json!([]))).await.ready();
    assert!(layers(&gateway).iter().all(|key| before.contains(key)), "a layer was not shared");
    assert_eq!(member.sh_in("own", "cat /edition").await, "mirrored");
}

#[apply(case)]
async fn a_private_image_needs_a_login_and_an_opened_address() {
    if too_slow() {
        return;
    }
    let (mut gateway, folder) = (gateway().await, Scratch::new());
    let registry = Registry::start(&folder.join("registry"), Some(("me", PASSWORD)));
    let image = registry.push(&Layout::edition("private").name, "app", &[]);
    let anonymous = || spec(&image, json!([]));
    let login = |password| json!({"credentials": {"username": "me", "password": password}});
    let (_, red) = team(&gateway, json!({"name": "red"})).await;
    let (_, blue) = team(&gateway, json!({"name": "blue"})).await;

    let requests = || fs::read_to_string(folder.join("registry/log")).unwrap();
    let before = requests();
    let closed = red.build("app", with(anonymous(), login(PASSWORD))).await;
    closed.failed("image_pull_failed", &["closed"]);
    assert_eq!(requests(), before, "the closed registry was reached");
    gateway.build("app", anonymous()).await.failed("image_pull_failed", &["credentials"]);

    let auth = BASE64_STANDARD.encode(format!("me:{PASSWORD}"));
    let config = folder.join("config.json");
    fs::write(&config, json!({"auths": {&registry.host: {"auth": auth}}}).to_string()).unwrap();
    gateway.terminate().await;
    let settings =
        format!("egress.open = ['{}']\nimages.docker_config = {config:?}", registry.host);
    gateway.configure(&settings);
    gateway.restart().await;
    // One has its login stored, and the other finds Docker's.
    for api in [&red, &gateway] {
        api.rebuild("app", json!({})).await.ready();
        assert_eq!(api.sh_in("app", "cat /edition").await, "private");
    }
    assert_eq!(editions(&gateway), ["private"; 2], "each team has its own layers");

    // Neither those layers nor Docker's file serve another team.
    blue.build("app", anonymous()).await.failed("image_pull_failed", &["credentials"]);
    blue.rebuild("app", login("wrong")).await.failed("image_pull_failed", &["401"]);

    let mut shown = gateway.log();
    for path in ["/templates/app", "/templates/app/builds", "/audit"] {
        shown += &red.get(path).await.expect(200).to_string();
    }
    assert!(!shown.contains(PASSWORD), "{shown}");
    for path in host::walk(gateway.data()) {
        let is_small = path.symlink_metadata().is_ok_and(|f| f.is_file() && f.len() < 16 << 20);
        let bytes = if is_small { fs::read(&path).unwrap_or_default() } else { Vec::new() };
        assert!(!String::from_utf8_lossy(&bytes).contains(PASSWORD), "{path:?} has the password");
    }
}

#[apply(case)]
async fn a_credential_helper_gives_the_default_teams_login() {
    if too_slow() {
        return;
    }
    let folder = Scratch::new();
    let registry = Registry::start(&folder.join("registry"), Some(("me", PASSWORD)));
    let image = registry.push(&Layout::edition("private").name, "app", &[]);
    let (config, helper) = (folder.join("config.json"), folder.join("docker-credential-test"));
    fs::write(&config, json!({"credsStore": "test"}).to_string()).unwrap();
    let answer = json!({"Username": "me", "Secret": PASSWORD});
    fs::write(
        &helper,
        format!("#!/bin/sh\n[ \"$1 $(cat)\" = 'get {}' ] && echo '{answer}'", registry.host),
    )
    .unwrap();
    fs::set_permissions(&helper, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let path = format!("{}:{}", folder.display(), std::env::var("PATH").unwrap());
    let builder = crate::harness::Gateway::builder().no_pool().env("PATH", &path);
    let gateway = builder.config(&format!("images.docker_config = {config:?}")).start().await;
    gateway.build("app", spec(&image, json!([]))).await.ready();
    assert_eq!(gateway.sh_in("app", "cat /edition").await, "private");
}
