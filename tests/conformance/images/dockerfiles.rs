//! Dockerfiles, by the sections of their reference.

use std::io::Write;
use std::process::Command;

use serde_json::json;

use super::oci::{Tar, digest};
use super::roots::{Layout, busybox};
use super::support::{RANDOM, too_slow};
use crate::harness::run;
use crate::lifecycle::support::gateway;
use crate::network::world::{A, World};

#[apply(case)]
async fn stages_hand_down_and_copy_and_only_those_that_are_needed_run() {
    let (gateway, image, other) = (gateway().await, Layout::edition("one"), Layout::edition("two"));
    let (from, other) = (&image.name, &other.name);
    let dockerfile = format!(
        r#"ARG VERSION=1.2-slim
FROM {from} AS Builder
ARG VERSION
RUN mkdir -p /out/a && echo ${{VERSION}} >/out/a/v && chown guest /out/a/v && ln -s a/v /out/link
ENV SHORT=${{VERSION%%-*}}
ONBUILD ENV TRIGGERED=yes
FROM absent.test/unneeded AS unneeded
FROM builder AS final
COPY --from=0 /out /copied/
COPY --from={other} --chown=guest --chmod=600 /edition /second
FROM {from}
RUN exit 9
"#
    );
    let fields =
        json!({"dockerfile": dockerfile, "target": "final", "build_args": {"VERSION": "3.4-full"}});
    gateway.build("app", fields).await.ready();
    let checks = [
        ("cat /copied/link; readlink /copied/link; stat -c %U /copied/a/v", "3.4-full a/v guest"),
        ("cat /edition; echo; cat /second; stat -c ' %U %a' /second", "one two guest 600"),
        ("echo $SHORT $TRIGGERED ${VERSION-unset}", "3.4 yes unset"),
    ];
    gateway.create(json!({"from_template": "app"})).await.shows(&checks).await;
    gateway
        .rebuild("app", json!({"target": ""}))
        .await
        .failed("step_failed", &["line 12: RUN exit 9"]);
}

#[apply(case)]
async fn mounts_are_there_for_one_step_and_a_secret_is_kept_nowhere() {
    let (gateway, image) = (gateway().await, Layout::edition("one"));
    let context = gateway.context(Tar::new().file("src/input", "bound")).await;
    let dockerfile = |mark: &str| {
        format!(
            "FROM {}
RUN --mount=type=cache,target=/var/cache/tool --mount=source=src,target=/src --mount=type=tmpfs,target=/edition \\
    --mount=type=secret,id=token,required --mount=type=secret,id=token,env=TOKEN --mount=type=secret,id=absent \\
    --mount=type=secret,id=token,target=/m2/settings --mount=type=cache,target=/m2 test -s /m2/settings && \\
    echo {mark} >>/var/cache/tool/runs && echo gone >/edition/file && echo shown $TOKEN && \\
    echo $(cat /var/cache/tool/runs /src/input) $(ls /run/secrets) $(wc -c </run/secrets/token) ${{#TOKEN}} {RANDOM} >/seen",
            image.name
        )
    };
    let fields = json!({"dockerfile": dockerfile("first"), "context": context, "build_secrets": {"token": "hush-hush"}});
    assert_eq!(gateway.build("app", fields).await.ready().printed("stdout"), "shown ****\n");
    gateway.rebuild("app", json!({"dockerfile": dockerfile("second")})).await.ready();
    let seen = gateway
        .sh_in("app", "cat /seen /edition; ls -d /src /run/secrets /var/cache/tool; true")
        .await;
    assert!(seen.starts_with("first second bound token 9 9 ") && seen.ends_with("\none"), "{seen}");

    // Another value is the same step to the cache.
    gateway.rebuild("app", json!({"build_secrets": {"token": "hush-other"}})).await.ready();
    assert!(seen.starts_with(&gateway.sh_in("app", "cat /seen").await));
    let mut search = Command::new("grep");
    search.args(["-rl", "hush-"]).current_dir(gateway.data());
    assert_eq!(
        run(search.args(["layers", "builds", "build-caches", "simmer.db", "simmer.db-wal"])).code,
        Some(1)
    );
    gateway
        .rebuild("app", json!({"build_secrets": {}}))
        .await
        .failed("step_failed", &["no secret \"token\""]);
}

#[apply(case)]
async fn copy_and_add_take_every_kind_of_source() {
    if too_slow() {
        return;
    }
    let (world, image) = (World::new().await, Layout::edition("one"));
    let gateway = world.gateway().start().await;
    std::fs::write(world.files.join("tool"), "fetched").unwrap();
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    packed.write_all(&Tar::new().file("deep/inner", "unpacked").bytes()).unwrap();
    let files = Tar::new()
        .file("package.json", "{}")
        .file("x.tgz", packed.finish().unwrap())
        .file("fake.tar", "plain");
    let files = files
        .file("a/b/keep.txt", "kept")
        .file("a/b/drop.md", "")
        .symlink("d/relative", "../package.json");
    let context = gateway
        .context(files.symlink("d/absolute", "/fake.tar").symlink("broken/link", "nowhere"))
        .await;
    let from = format!("FROM --platform=linux/x86_64 {}\nWORKDIR /app\nARG WHO=world", image.name);
    let sum = digest(b"fetched");
    let dockerfile = format!(
        "{from}
COPY ../package.json yarn.lock* ./
COPY d/* followed/
COPY broken kept/
COPY --parents a/b/*.txt /parents/
COPY --exclude=*/*.md a /some/
COPY <<ONE <<'TWO' texts/
hello $WHO
ONE
hello $WHO
TWO
ADD x.tgz fake.tar added/
ADD --checksum={sum} http://a.test/files/tool /opt/
RUN --network=none ! wget -qO- http://a.test
RUN wget -qO online http://a.test
VOLUME /data
HEALTHCHECK CMD false
STOPSIGNAL SIGINT"
    );
    gateway.build("app", json!({"dockerfile": dockerfile, "context": context})).await.ready();
    let checks = [
        ("cat package.json online", &*format!("{{}}{A}")),
        ("stat -c %F followed/*; cat followed/*", "regular file regular file plain{}"),
        (
            "readlink kept/link; find /parents /some -type f",
            "nowhere /parents/a/b/keep.txt /some/b/keep.txt",
        ),
        ("cat texts/ONE texts/TWO", "hello world hello $WHO"),
        ("cat added/deep/inner added/fake.tar; ls added | wc -l", "unpackedplain2"),
        ("cat /opt/tool; stat -c ' %a' /opt/tool", "fetched 600"),
    ];
    gateway.create(json!({"from_template": "app"})).await.shows(&checks).await;

    for (line, cause) in [
        ("ADD http://10.0.0.5/files/tool /", "closed"),
        ("ADD --checksum=sha256:00 http://a.test/files/tool /", &*sum),
        ("COPY broken/* /", "leads nowhere"),
        ("COPY absent /", "no \"absent\""),
    ] {
        // An admin's build may reach closed addresses.
        let key = gateway.post("/keys", json!({})).await.expect(201);
        let (member, text) = (
            gateway.with_key(key["key"].as_str().unwrap()),
            format!("FROM template:app\n\n{line}"),
        );
        let name = format!("bad-{}", line.len());
        member
            .build(&name, json!({"dockerfile": text, "context": context}))
            .await
            .failed("step_failed", &["line 3", cause]);
    }
}

#[apply(case)]
async fn an_image_hands_down_its_shell_entry_point_and_triggers() {
    if too_slow() {
        return;
    }
    let defaults = json!({
        "Shell": ["/bin/env", "VIA=its-shell", "/bin/sh", "-c"],
        "Entrypoint": ["/bin/sh", "-c", "echo $0 >/tmp/started; exec sleep 3000"],
        "Cmd": ["default"],
        "OnBuild": ["RUN echo $VIA >/triggered"],
    });
    let (gateway, image) = (gateway().await, Layout::new([busybox()], defaults));
    let build = async |name, rest: &str| {
        gateway
            .build(name, json!({"dockerfile": format!("FROM {}\n{rest}", image.name)}))
            .await
            .ready();
        gateway.sh_in(name, "echo $(cat /triggered /ran /tmp/started)").await
    };
    assert_eq!(build("plain", "").await, "its-shell");
    let rest =
        "SHELL [\"/bin/env\", \"VIA=ours\", \"sh\", \"-c\"]\nRUN echo $VIA >/ran\nCMD [\"app.py\"]";
    assert_eq!(build("cmd", rest).await, "its-shell ours app.py");
    let rest = r#"ENTRYPOINT ["sh", "-c", "echo $0 >/tmp/started; exec sleep 3000"]"#;
    assert_eq!(build("entry", rest).await, "its-shell sh");
}

#[apply(case)]
async fn a_copy_from_a_stage_keeps_hard_links() {
    let (gateway, image) = (gateway().await, Layout::edition("one"));
    let dockerfile = format!(
        "FROM {0} AS first\nRUN mkdir /tools && echo tool >/tools/a && ln /tools/a /tools/b\n\
         FROM {0}\nCOPY --from=first /tools /copied\nRUN test /copied/a -ef /copied/b",
        image.name
    );
    gateway.build("app", json!({"dockerfile": dockerfile, "no_cache": true})).await.ready();
    assert_eq!(gateway.sh_in("app", "cat /copied/b").await, "tool");
}
