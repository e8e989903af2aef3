//! What an earlier version stored opens whole, and what it paused wakes.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use memchr::memmem;
use reqwest::Method;
use serde_json::{Value, json};

use crate::harness::{
    Api, Backend, Gateway, Reply, Scratch, Seed, eventually, host, only_on, run, simmer,
};
use crate::lifecycle::support::{team, tenant, text};

/// Each is `format-N.tar.zst`, a backup, with `format-N.json`, what its gateway answered.
fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures")
}

/// Later versions may add fields, and nothing else.
fn includes(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            // A start resumes the sandboxes that the shutdown paused.
            let may_differ = |name: &str| {
                then.contains_key("paused_in") && ["status", "paused_in"].contains(&name)
            };
            then.iter().all(|(name, then)| {
                now.get(name).is_some_and(|now| may_differ(name) || includes(now, then))
            })
        }
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len() && now.iter().zip(then).all(|(now, then)| includes(now, then))
        }
        _ => now == then,
    }
}

async fn start_on(data: &Path) -> Gateway {
    let settings = "audit_retention = 'off'\ntemplates.host = { min = 0, max = 0 }";
    Gateway::builder().seed(Seed::Nothing).no_pool().config(settings).data_dir(data).start().await
}

async fn file(api: &Api, owner: &str, path: &str) -> String {
    let reply = api.get(&format!("{owner}/files?path={path}")).await;
    reply.expect(200);
    reply.text()
}

fn database_has(gateway: &Gateway, text: &str) -> bool {
    let files = ["simmer.db", "simmer.db-wal"]
        .into_iter()
        .flat_map(|name| fs::read(gateway.data().join(name)));
    files.into_iter().any(|bytes| memmem::find(&bytes, text.as_bytes()).is_some())
}

#[apply(case)]
async fn env_vars_are_never_stored_plain_and_outlive_a_new_key() {
    let mut gateway = Gateway::builder().seed(Seed::BusyBox).no_pool().start().await;
    let sandbox = gateway.create(json!({"env_vars": {"FIRST": "hush-1"}})).await;
    let more = json!({"from_snapshot": sandbox.snapshot().await, "env_vars": {"SECOND": "hush-2"}});
    let copy = gateway.create(more).await;
    sandbox.patch(json!({"env_vars": {"SECOND": "hush-3"}})).await;
    gateway.post("/secrets-key/rotate", Value::Null).await.expect(200);
    gateway.kill();
    assert!(database_has(&gateway, &copy.id) && !database_has(&gateway, "hush-"));
    gateway.restart().await;
    assert_eq!(copy.sh("echo $FIRST $SECOND").await, "hush-1 hush-2");
    assert_eq!(sandbox.sh("echo $FIRST $SECOND").await, "hush-3");
    assert_eq!(gateway.get("/secrets").await.expect(200), json!([]));
}

#[apply(case)]
async fn every_stored_format_opens_whole() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let names = host::names(&fixtures());
    let formats: Vec<_> = names.iter().filter_map(|name| name.strip_suffix(".tar.zst")).collect();
    for format in &formats {
        let (scratch, path) = (Scratch::new(), |end| fixtures().join(format!("{format}.{end}")));
        let data = scratch.join("data");
        run(simmer().arg("restore").arg(path("tar.zst")).arg("--data-dir").arg(&data)).success();
        let then: Value = serde_json::from_slice(&fs::read(path("json")).unwrap()).unwrap();
        let gateway = start_on(&data).await;
        let api = gateway.with_key(&text(&then, "key"));
        for (path, reply) in then["replies"].as_object().unwrap() {
            let now = api.get(path).await.expect(200);
            assert!(includes(&now, reply), "{format}: {path} gave {reply:#}\nand now {now:#}");
        }
        gateway.with_key(&text(&then, "revoked_key")).get("/sandboxes").await.expect(401);

        let sandbox = api.sandbox(&text(&then, "sandbox"));
        let with_token = api.anonymous(Method::GET, &sandbox.route("files?path=/note"));
        let with_token = with_token.header("X-Access-Token", text(&then, "token"));
        assert_eq!(Reply::of(with_token).await.text(), "after the snapshot");
        let copy = api.create(json!({"from_snapshot": then["snapshot"]})).await;
        assert_eq!(file(&api, &copy.path, "/note").await, "before the snapshot");
        assert_eq!(file(&api, "/tenants/acme", "/note").await, "the tenant's");
        assert_eq!(file(&api, "/tenants/acme", "/imported").await, "from the import");
        assert_eq!(file(&api, "/tenants/acme", "/built").await, "from the build");
        assert_eq!(file(&api, "/tenants/acme", "/workspace/note").await, "latest");
        let branch = json!({"name": "branch", "from_workspace": "w", "from_version": 1});
        api.post("/workspaces", branch).await.expect(201);
        let fresh = api.create(json!({"from_template": "app", "workspace": "branch"})).await;
        assert_eq!(file(&api, &fresh.path, "/workspace/note").await, "versioned");
        // This decrypts every value.
        gateway.post("/secrets-key/rotate", Value::Null).await.expect(200);
        eventually("no env_vars to be stored plain", async || {
            if database_has(&gateway, r#""B":"c""#) { Err("they are".into()) } else { Ok(()) }
        })
        .await;
    }
    let current = fs::read_to_string(Gateway::builder().no_pool().stopped().data().join("format"));
    let current = format!("format-{}", current.unwrap().trim());
    assert!(formats.contains(&&*current), "there is no fixture of {current}");
}

fn context_with(name: &str, content: &str) -> io::Result<Vec<u8>> {
    let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_size(content.len() as u64);
    header.set_mode(0o644);
    archive.append_data(&mut header, name, content.as_bytes())?;
    archive.into_inner()
}

#[apply(case)]
#[ignore = "writes the fixture of a new format"]
async fn write_fixture() {
    let scratch = Scratch::new();
    let (root, data) = (scratch.join("root"), scratch.join("data"));
    fs::create_dir(&root).unwrap();
    fs::write(root.join("imported"), "from the import").unwrap();
    let mut gateway = start_on(&data).await;
    let import = json!({"name": "test", "path": root, "disk_mib": 64, "memory_mib": 128});
    gateway.post("/templates/import", import).await.expect(201);
    let (team_id, api) = team(&gateway, json!({"name": "ours", "max_sandboxes": 9})).await;
    let revoked =
        gateway.post("/keys", json!({"name": "old", "team_id": team_id})).await.expect(201);
    gateway.delete(&format!("/keys/{}", text(&revoked, "id"))).await.expect(204);

    let upload = api.request(Method::POST, "/build-contexts");
    let context = Reply::of(upload.body(context_with("built", "from the build").unwrap())).await;
    let steps = json!([{"copy": {"sources": ["built"], "destination": "/"}}, {"env": {"key": "A", "value": "b"}}]);
    let spec = json!({"from": "template:test", "steps": steps});
    let recipe = json!({"name": "app", "build_spec": spec, "context": context.json()["id"]});
    api.post("/templates", recipe).await.expect(202);
    eventually("the build", async || {
        let found = api.get("/templates/app").await.expect(200);
        if found["status"] == "ready" { Ok(()) } else { Err(found.to_string()) }
    })
    .await;
    let secret = json!({"name": "s", "value": "not-a-real-key", "provider": "anthropic"});
    api.post("/secrets", secret).await.expect(201);
    api.post("/workspaces", json!({"name": "w", "size_mib": 16})).await.expect(201);
    let acme = tenant(&api, "acme");
    let settings = json!({
        "template": "app", "workspace": "w", "metadata": {"plan": "größer"}, "env_vars": {"B": "c"},
        "network": {"allow_out": ["*.example.test"]}, "secrets": {"KEY": "s"}, "idle_pause_seconds": 90,
    });
    api.put(&acme.path, settings).await.expect(200);
    api.post(&acme.route("preview-ports"), json!({"port": 3000, "access": "private"}))
        .await
        .expect(200);
    acme.upload("/note", "the tenant's").await.expect(200);
    acme.upload("/workspace/note", "versioned").await.expect(200);
    api.post("/workspaces/w/versions", json!({"label": "first"})).await.expect(201);
    acme.upload("/workspace/note", "latest").await.expect(200);
    let created = api.post("/sandboxes", json!({"name": "plain"})).await.expect(201);
    let sandbox = api.sandbox(&text(&created, "id"));
    sandbox.upload("/note", "before the snapshot").await.expect(200);
    let snapshot = sandbox.snapshot().await;
    sandbox.upload("/note", "after the snapshot").await.expect(200);
    gateway.terminate().await;
    // These are copied from the host, and are not ours to pass on.
    let forget = "cd templates/host/current/rootfs/etc && rm -rf ssl alternatives ld.so.*";
    run(Command::new("sh").args(["-c", forget]).current_dir(&data)).success();

    let format = fs::read_to_string(data.join("format")).unwrap();
    let path = |end| fixtures().join(format!("format-{}.{end}", format.trim()));
    run(simmer().arg("backup").arg(path("tar.zst")).arg("--data-dir").arg(&data)).success();
    // What a gateway answers about the backup, in which nothing is running.
    let restored = scratch.join("restored");
    run(simmer().arg("restore").arg(path("tar.zst")).arg("--data-dir").arg(&restored)).success();
    let gateway = start_on(&restored).await;
    let (reader, mut replies) = (gateway.with_key(api.key()), json!({}));
    let lists = "audit sandboxes tenants snapshots workspaces workspaces/w/versions secrets \
        templates/app templates/app/builds";
    for path in lists.split(' ').map(|list| format!("/{list}")) {
        replies[&path] = reader.get(&path).await.expect(200);
    }
    let facts = json!({
        "key": api.key(), "revoked_key": revoked["key"], "token": created["access_token"],
        "sandbox": sandbox.id, "snapshot": snapshot, "replies": replies,
    });
    fs::write(path("json"), format!("{facts:#}\n")).unwrap();
}

/// The binary under test, with an agent that differs in a byte that nothing reads.
fn with_another_agent(gateway: &Gateway, to: &Path) {
    let agent = fs::read(gateway.data().join("simmer-agent")).unwrap();
    let mut binary = fs::read(simmer().get_program()).unwrap();
    let start = memmem::find(&binary, &agent).expect("the agent is in the binary");
    const ELF_PADDING: usize = 15;
    binary[start + ELF_PADDING] ^= 1;
    // Copied by another process, since this one's children could inherit it open for writing.
    let draft = to.with_extension("draft");
    fs::write(&draft, binary).unwrap();
    fs::set_permissions(&draft, fs::Permissions::from_mode(0o755)).unwrap();
    run(Command::new("cp").arg(draft).arg(to)).success();
}

#[apply(case)]
async fn a_tenant_that_was_paused_under_an_older_agent_wakes() {
    let (mut gateway, scratch) = (Gateway::builder().no_pool().start().await, Scratch::new());
    gateway.terminate().await;
    let agent = |gateway: &Gateway| fs::read(gateway.data().join("simmer-agent")).unwrap();
    let older = env::var_os("SIMMER_TEST_OLDER_BIN").map(PathBuf::from).unwrap_or_else(|| {
        with_another_agent(&gateway, &scratch.join("simmer"));
        scratch.join("simmer")
    });
    // Nothing that format 1 lacks has been stored yet.
    fs::write(gateway.data().join("format"), "1\n").unwrap();
    gateway.set_binary(Some(older));
    gateway.restart().await;
    let (acme, older_agent) = (tenant(&gateway, "acme"), agent(&gateway));
    gateway.put(&acme.path, json!({"env_vars": {"KEPT": "whole"}})).await.expect(200);
    acme.mark("older").await;
    gateway.terminate().await;

    gateway.set_binary(None);
    gateway.restart().await;
    assert!(agent(&gateway) != older_agent, "both binaries have the same agent");
    assert_eq!(acme.finds("older", true).await["memory_preserved"], true);
    // An agent of format 1 would run the exec and ignore its limits.
    let limited = gateway
        .post(&acme.route("exec"), json!({"command": "echo 12345", "limits": {"output_bytes": 2}}))
        .await;
    assert!(limited.status == 409 || limited.json()["stdout"] == "12", "{limited}");
    acme.upload("/new", "written").await.expect(200);
    let sandbox = acme.by_id().await;
    sandbox.pause().await;
    let fork = gateway.post(&sandbox.route("fork"), json!({})).await.expect(201);
    assert_eq!(
        gateway.sandbox(&text(&fork[0], "id")).sh("echo $(cat /new) $KEPT").await,
        "written whole"
    );
}
