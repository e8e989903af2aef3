//! The commands that people type, against a real gateway.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Gateway, Scratch, host, run, simmer};

fn piped(command: &mut Command) -> (Child, BufReader<std::process::ChildStdout>) {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let output = BufReader::new(child.stdout.take().unwrap());
    (child, output)
}

fn line(output: &mut impl BufRead) -> String {
    output.lines().next().expect("a line").unwrap()
}

#[apply(case)]
async fn a_program_answers_its_input_as_it_comes_and_gets_ctrl_c() {
    let gateway = Gateway::builder().no_pool().start().await;
    let script =
        r#"trap 'echo caught; exit 7' INT; read a; echo "got $a"; while :; do sleep 0.1; done"#;
    let (mut child, mut output) = piped(gateway.cli().args(["run", "-c", script]));
    writeln!(child.stdin.as_ref().unwrap(), "one").unwrap();
    assert_eq!(line(&mut output), "got one");
    host::signal(child.id(), Signal::INT);
    assert_eq!((line(&mut output), child.wait().unwrap().code()), ("caught".into(), Some(7)));
}

#[apply(case)]
async fn a_tenant_is_set_up_used_and_reached_from_the_command_line() {
    let (gateway, home) = (Gateway::builder().no_pool().start().await, Scratch::new());
    let cli = |words: &[&str]| run(gateway.cli().current_dir(&*home).args(words));
    fs::write(home.join(".env"), "\u{feff}# note\r\nA=\"one two\"\r\n").unwrap();
    let table = cli(&["tenant", "set", "a/b", "--env-file", ".env", "-m", "plan=pro"]).success();
    assert!(table.starts_with("key") && table.contains("a/b"), "{table}");
    assert_eq!(
        cli(&["exec", "a/b", "sh", "-c", "echo \"$A\" \"$0\"", "it's"]).success(),
        "one two it's\n"
    );
    let listed = cli(&["sandbox", "list", "-m", "plan=pro", "--json"]).success();
    let listed: Value = serde_json::from_str(&listed).unwrap();
    assert_eq!(listed[0]["tenant"], "a/b");
    let id = listed[0]["id"].as_str().unwrap();

    fs::create_dir_all(home.join("site/deep")).unwrap();
    fs::write(home.join("site/deep/page"), b"\0\xffpage").unwrap();
    cli(&["cp", "site", "a/b:/srv/site"]).failure("add -r");
    cli(&["cp", "-r", "site", "a/b:/srv/site"]).success();
    cli(&["cp", ".env", &format!("{id}:/srv/site/")]).success();
    cli(&["cp", "-r", "a/b:/srv/site", "back"]).success();
    cli(&["cp", "a/b:/srv/site/deep/page", "."]).success();
    cli(&["cp", "a/b:/absent", "page"]).failure("/absent");
    for (copy, original) in
        [("page", "site/deep/page"), ("back/deep/page", "page"), ("back/.env", ".env")]
    {
        assert_eq!(fs::read(home.join(copy)).unwrap(), fs::read(home.join(original)).unwrap());
    }

    fs::set_permissions(home.join("page"), PermissionsExt::from_mode(0o600)).unwrap();
    std::os::unix::fs::symlink("page", home.join("link")).unwrap();
    cli(&["cp", "a/b:/srv/site/.env", "link"]).success();
    assert_eq!(fs::read(home.join("page")).unwrap(), fs::read(home.join(".env")).unwrap());
    assert_eq!(fs::metadata(home.join("page")).unwrap().permissions().mode() & 0o777, 0o600);

    let server = "import os, socket\ns = socket.create_server(('127.0.0.1', 900))\n\
        if not os.fork(): c = s.accept()[0]; c.sendall(b'hello\\n'); c.sendall(c.recv(9).upper())";
    cli(&["exec", id, "python3", "-c", server]).success();
    cli(&["sandbox", "pause", id]).success();
    let (mut forwarder, mut output) = piped(gateway.cli().args(["port-forward", "a/b", "0:900"]));
    let mut stream =
        BufReader::new(TcpStream::connect(line(&mut output).split(' ').next().unwrap()).unwrap());
    let greeting = line(&mut stream);
    stream.get_mut().write_all(b"abc").unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    forwarder.kill().and_then(|()| forwarder.wait()).unwrap();
    assert_eq!((&*greeting, &*answer), ("hello", "ABC"));

    assert!(cli(&["exec", "-t", id, "tty"]).success().starts_with("/dev/pts/"));
    assert!(cli(&["top"]).success().contains("1 active"));
    cli(&["tenant", "delete", "a/b"]).success();
    cli(&["sandbox", "get", id]).failure("there is no sandbox");
}

#[apply(case)]
async fn secrets_keys_and_pools_are_managed_from_the_command_line() {
    let (gateway, home) = (Gateway::builder().no_pool().start().await, Scratch::new());
    let json = |command: &mut Command| -> Value {
        serde_json::from_str(&run(command.arg("--json")).success()).unwrap()
    };
    fs::write(home.join("value"), "real-value\r\n").unwrap();
    let create = ["secret", "create", "api", "--host", "api.test", "--header", "X-Key"];
    let secret =
        json(gateway.cli().args(create).stdin(fs::File::open(home.join("value")).unwrap()));
    assert_eq!((&secret["auth_type"], &secret["hosts"]), (&json!("api-key"), &json!(["api.test"])));
    assert_eq!(json(gateway.cli().args(["pool", "set", "test", "--max", "3"]))["max"], 3);

    let team = json(gateway.cli().args(["team", "create", "acme"]));
    let key = json(gateway.cli().args(["key", "create", "--team", team["id"].as_str().unwrap()]));
    let as_acme = |words: &[&str]| {
        run(gateway.cli().args(words).args(["--api-key", key["key"].as_str().unwrap()]))
    };
    assert_eq!(as_acme(&["secret", "list", "--json"]).success(), "[]\n");
    as_acme(&["pool", "list"]).failure("set SIMMER_API_KEY");
    run(gateway.cli().args(["key", "revoke", key["id"].as_str().unwrap()])).success();
    as_acme(&["secret", "list"]).failure("revoked");

    let id = team["id"].as_str().unwrap();
    json(gateway.cli().args(["team", "set", id, "--max-sandboxes", "3", "--max-disk-mib", "9"]));
    let team = json(gateway.cli().args(["team", "set", id, "--max-disk-mib", "none"]));
    assert_eq!([&team["max_sandboxes"], &team["max_disk_mib"]], [&json!(3), &json!(null)]);
    run(gateway.cli().args(["team", "delete", id])).success();
}

#[apply(case)]
async fn a_backup_restores_tenants_into_another_folder() {
    let (mut gateway, home) = (Gateway::builder().no_pool().stopped(), Scratch::new());
    // Other tests link to the seed's files, and tar takes a new link for a change.
    let unshare = "cp -a templates own && rm -r templates && mv own templates";
    run(Command::new("sh").args(["-c", unshare]).current_dir(gateway.data())).success();
    gateway.restart().await;
    run(gateway.cli().args(["exec", "kept", "echo precious >/root/file"])).success();
    let (file, data) = (home.join("backup.tar.zst"), home.join("data"));
    let backup = |gateway: &Gateway| {
        let mut command = gateway.cli();
        command.env_remove("SIMMER_DATA_DIR").env("SIMMER_CONFIG", home.join("simmer.toml"));
        run(command.arg("backup").arg(&file).args(["--backend", crate::harness::backend().name()]))
    };
    fs::write(home.join("simmer.toml"), format!("data_dir = {:?}", gateway.data())).unwrap();
    gateway.kill();
    backup(&gateway).success();
    drop(gateway);

    let restore = |file| run(simmer().arg("restore").arg(file).arg("--data-dir").arg(&data));
    let (whole, cut) = (fs::read(&file).unwrap(), home.join("cut"));
    fs::write(&cut, &whole[..whole.len() - 9]).unwrap();
    restore(&cut).failure("not a whole backup");
    restore(&file).success();
    restore(&file).failure("not empty");
    let gateway = Gateway::builder().no_pool().data_dir(&data).start().await;
    assert_eq!(run(gateway.cli().args(["exec", "kept", "cat /root/file"])).success(), "precious\n");
}

#[apply(case)]
async fn a_script_takes_arguments_and_a_sandbox_command_takes_a_tenants_key() {
    let (gateway, home) = (Gateway::start().await, Scratch::new());
    let cli = |words: &[&str]| run(gateway.cli().current_dir(&*home).args(words)).success();
    for (name, code) in [
        ("X.PY", "import sys; print(*sys.argv[1:], sep='|')"),
        ("x.mjs", "import { argv } from 'process'; console.log(argv.slice(2).join('|'))"),
        ("x.sh", "IFS='|'; echo \"$*\""),
    ] {
        fs::write(home.join(name), code).unwrap();
        assert_eq!(cli(&["run", name, "--", "-a", "", "b=c d"]), "-a||b=c d\n", "{name}");
    }
    let like_an_id = "7c9e6679-7425-40de-944b-e07fc1f90ae7";
    cli(&["tenant", "set", like_an_id]);
    assert_eq!(cli(&["exec", like_an_id, "echo in"]), "in\n");
    cli(&["sandbox", "delete", like_an_id]);
    cli(&["tenant", "set", "acme"]);
    cli(&["sandbox", "pause", "acme"]);
    assert_eq!(gateway.get("/tenants/acme").await.expect(200)["status"], "paused");
}
