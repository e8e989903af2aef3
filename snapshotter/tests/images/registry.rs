use simmer_snapshotter::TooLarge;

use crate::images::{Registry, write_index};
use crate::{Bench, sample};

#[tokio::test]
async fn every_format_pulls_and_public_layers_are_shared() {
    let mut bench = Bench::new();
    let registry = Registry::start(&bench.path("registry"), None);
    bench.options.insecure.push(registry.host.clone());
    for (name, flag) in [
        ("gzip", "--format=oci"),
        ("zstd", "--dest-compress-format=zstd"),
        ("docker", "--format=v2s2"),
    ] {
        let image = registry.push(&sample(name).write(&bench.path(name)), name, &[flag]);
        let (first, second) = tokio::join!(bench.pull(&image, name), bench.pull(&image, name));
        assert_eq!(first, second);
        bench.options.team = name.into();
        assert_eq!(bench.pull(&format!("{image}@{}", first.digest), name).await, first);
    }
    let error = bench.refuse(&format!("{}/gzip:absent", registry.host), "manifest unknown").await;
    assert!(!error.is::<TooLarge>());

    bench.options.max_bytes = 1 << 20;
    let large = registry.push(&sample("large").write(&bench.path("large")), "large", &[]);
    for image in [large, format!("{}/gzip", registry.host)] {
        assert!(bench.refuse(&image, "1 MiB").await.is::<TooLarge>());
    }
}

#[tokio::test]
async fn an_index_gives_this_platform_or_lists_the_others() {
    let mut bench = Bench::new();
    let registry = Registry::start(&bench.path("registry"), None);
    bench.options.insecure.push(registry.host.clone());
    let (mut arm, ours) = (sample("arm"), sample("ours"));
    arm.config["architecture"] = "arm64".into();
    let both = write_index(&bench.path("both"), &[&arm, &ours]);
    bench.pull(&registry.push(&both, "both", &["--all"]), "ours").await;
    bench.pull(&registry.push(&both, "list", &["--all", "--format=v2s2"]), "ours").await;
    bench.refuse(&write_index(&bench.path("one"), &[&arm]), "only for [linux/arm64]").await;
    bench.refuse(&arm.write(&bench.path("arm")), "it is for linux/arm64").await;
}

#[tokio::test]
async fn private_layers_need_the_password_and_belong_to_one_team() {
    let mut bench = Bench::new();
    let registry = Registry::start(&bench.path("registry"), Some(("me", "secret")));
    bench.options.insecure.push(registry.host.clone());
    let image = registry.push(&sample("own").write(&bench.path("own")), "team/own:v1", &[]);
    bench.log_in("me", "wrong");
    bench.refuse(&image, "check the credentials").await;
    bench.log_in("me", "secret");
    let red = bench.pull(&image, "own").await;
    bench.options.team = "blue".into();
    let blue = bench.pull(&image, "own").await;
    assert!(blue.stack.iter().all(|key| !red.stack.contains(key)));
    bench.options.credentials = None;
    bench.refuse(&image, "asks for credentials").await;
}
