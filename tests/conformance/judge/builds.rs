//! Builds, and their cache.

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::support::{with, with_c};
use crate::harness::{Api, rounds};
use crate::lifecycle::support::team;

/// Each build of it prints another text, so two that print the same had one build.
const STAMPING: &str = r#"
[templates.test.languages.stamp]
file = "main.sh"
build = "mkdir out && head -c 16 /dev/urandom | md5sum | cut -c -32 >out/stamp && sh {file} && rm {file}"
run = "cat {dir}/out/stamp"
"#;

async fn stamp(api: &Api, more: Value) -> (String, bool) {
    let result = api.run(with(json!({"language": "stamp", "code": ""}), more)).await;
    (result.success().into(), result["compile"]["cached"].as_bool().unwrap())
}

#[apply(case)]
async fn equal_submissions_of_one_team_are_built_once() {
    let gateway = with_c().config(STAMPING).start().await;
    let all = join_all((0..rounds(100, 3)).map(|_| stamp(&gateway, json!({})))).await;
    let first = &all[0].0;
    assert!(all.iter().all(|(text, _)| text == first));
    assert_eq!(all.iter().filter(|(_, is_cached)| !is_cached).count(), 1);

    let (_, other) = team(&gateway, json!({"name": "other"})).await;
    for (api, more) in [
        (&other, json!({})),
        (&*gateway, json!({"code": ":"})),
        (&*gateway, json!({"files": {"a.h": ""}})),
    ] {
        let (text, is_cached) = stamp(api, more).await;
        assert!(text != *first && !is_cached);
    }
    assert_eq!(
        stamp(&gateway, json!({"stdin": "x", "env": {"A": "b"}})).await,
        (first.clone(), true)
    );
}

#[apply(case)]
async fn the_cache_is_bounded_and_a_build_has_limits_of_its_own() {
    let gateway = with_c().config(STAMPING).config("judge.cache_mib = 1").start().await;
    let large = json!({"code": "head -c 2M /dev/zero >out/large", "limits": {"file_bytes": 1, "memory_mib": 16}});
    assert_ne!(stamp(&gateway, large.clone()).await.0, stamp(&gateway, large).await.0);
    let huge = gateway.run(json!({"language": "stamp", "code": "truncate -s 65M out/huge"})).await;
    assert!(huge["exit_code"] == 1 && huge.stderr().contains("64 MiB"), "{huge}");

    let gateway = with_c().config(STAMPING).config("judge.build_timeout = '1s'").start().await;
    for _ in 0..2 {
        let late = gateway.run(json!({"language": "stamp", "code": "sleep 600"})).await;
        assert_eq!(
            [&late["compile"]["limit_hit"], &late["compile"]["cached"]],
            [&json!("timeout_s"), &json!(false)]
        );
    }
}

#[apply(case)]
async fn compiled_code_runs_on_every_route() {
    let gateway = with_c().start().await;
    let code = "\u{feff}#include <stdio.h>\n#include \"/srv/n.h\"\nint main(int n, char **v) { printf(\"%d %s %c\", N, v[1], getchar()); return !fopen(\"data\", \"r\"); }";
    let exec =
        json!({"language": "c", "code": code, "args": ["a b"], "stdin": "x", "user": "user"});
    let fresh = gateway
        .run(with(exec.clone(), json!({"files": {"/srv/n.h": "#define N 1", "data": ""}})))
        .await;
    assert_eq!(fresh.success(), "1 a b x");

    let sandbox = gateway.create(json!({})).await;
    for n in [2, 3] {
        sandbox
            .sh(&format!("echo '#define N {n}' >/srv/n.h; echo mine | tee main main.c data"))
            .await;
        assert_eq!(
            sandbox.stream(exec.clone()).await.finish().await.success(),
            format!("{n} a b x")
        );
    }
    assert_eq!(sandbox.connect(exec).await.finish().await["exit_code"], 0);
    assert_eq!(sandbox.sh("cat main main.c").await, "mine\nmine");
    sandbox.until("! ls -A /tmp | grep build").await;

    let broken = json!({"language": "c", "code": "oops("});
    for result in [gateway.run(broken.clone()).await, sandbox.stream(broken).await.finish().await] {
        assert!(
            result["exit_code"] == 1
                && result.stderr().contains("main.c")
                && result["usage"].is_null(),
            "{result}"
        );
        assert_eq!(result["compile"]["stderr"], result["stderr"]);
    }
}
