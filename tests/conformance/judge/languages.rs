//! Which languages a template has, and that each shipped one works.

use std::env;

use serde_json::json;

use super::support::{judge, with_c};
use crate::cluster::support::metric;
use crate::harness::{Gateway, Seed, skip};
use crate::lifecycle::support::{column, tenant};

/// Each prints twice the number that it reads, and then its first argument.
const PROGRAMS: &[(&str, &str)] = &[
    ("bash", "read n; echo $((n * 2)) $1"),
    (
        "c",
        "#include <math.h>\n#include <stdio.h>\nint main(int c, char **v) { double n; scanf(\"%lf\", &n); printf(\"%.0f %s\", sqrt(4 * n * n), v[1]); }",
    ),
    (
        "cpp",
        "#include <bits/stdc++.h>\nint main(int, char **v) { int n; std::cin >> n; std::cout << n * 2 << ' ' << v[1]; }",
    ),
    (
        "csharp",
        "class P { static void Main(string[] a) { System.Console.Write(int.Parse(System.Console.ReadLine()) * 2 + \" \" + a[0]); } }",
    ),
    (
        "go",
        "package main\nimport (\"fmt\"; \"os\")\nfunc main() { var n int; fmt.Scan(&n); fmt.Println(n*2, os.Args[1]) }",
    ),
    (
        "java",
        "class A { public static void main(String[] a) { System.out.print(new java.util.Scanner(System.in).nextInt() * 2 + \" \" + a[0]); } }",
    ),
    ("javascript", "console.log(require('fs').readFileSync(0, 'utf8') * 2, process.argv[2])"),
    ("lua", "print(io.read('n') * 2 .. ' ' .. arg[1])"),
    ("perl", "print <STDIN> * 2, ' ', $ARGV[0]"),
    ("php", "<?php echo fgets(STDIN) * 2, ' ', $argv[1];"),
    ("python", "import sys; print(int(input()) * 2, sys.argv[1])"),
    ("r", "cat(scan(file('stdin'), quiet = TRUE) * 2, commandArgs(TRUE))"),
    ("ruby", "puts \"#{STDIN.gets.to_i * 2} #{ARGV[0]}\""),
    (
        "rust",
        "fn main() { let n: i32 = std::io::stdin().lines().next().unwrap().unwrap().parse().unwrap(); print!(\"{} {}\", n * 2, std::env::args().nth(1).unwrap()) }",
    ),
    (
        "typescript",
        "import { readFileSync } from 'fs';\nconst n: number = +readFileSync(0, 'utf8');\nconsole.log(n * 2, process.argv[2]);",
    ),
];

#[apply(case)]
async fn a_template_lists_what_it_has_and_names_what_it_lacks() {
    let gateway = with_c().start().await;
    let all = gateway.get("/languages").await.expect(200);
    assert_eq!(column(&all, "name"), ["bash", "c", "javascript", "perl", "python"]);
    // A sandbox for each language would take longer than Judge0's and Piston's clients wait.
    assert_eq!(metric(&gateway, "simmer_turn_wait_seconds_count").await, 1.0);
    let own = gateway
        .run(json!({"command": "python3 -c 'import platform; print(platform.python_version())'"}))
        .await;
    assert_eq!(all[4]["version"], own.success());

    for (language, cause) in [("cpp", "g++"), ("ruby", "ruby"), ("cobol", "knows bash, c, cpp")] {
        let exec = json!({"language": language, "code": "x"});
        let judged = json!({"language": language, "code": "x", "cases": [{}]});
        for (route, body) in
            [("/run", &exec), ("/judge", &judged), (&*format!("/tenants/{language}/exec"), &exec)]
        {
            let message = gateway.post(route, body.clone()).await.error(400, "bad_request");
            assert!(message.contains(cause), "{message}");
        }
    }
    // These would fail as a wrong program does.
    for (language, cause) in [("pytest", "pytest"), ("sql", "sqlite3")] {
        let judged = json!({"language": language, "code": "x", "cases": [{}]});
        let message = gateway.post("/judge", judged).await.error(400, "bad_request");
        assert!(message.contains(cause), "{message}");
    }
    gateway.get(&tenant(&gateway, "cobol").path).await.error(404, "not_found");
}

#[apply(case)]
async fn a_built_template_adds_a_language() {
    let gateway = Gateway::builder().seed(Seed::BusyBox).no_pool().start().await;
    let recipe = |awk| json!({"name": "t", "build_spec": {"from": "template:test"}, "languages": {"awk": awk}});
    let message = gateway
        .post("/templates", recipe(json!({"file": "../a", "run": "a"})))
        .await
        .error(400, "bad_request");
    assert!(message.contains("languages.awk.file"), "{message}");
    gateway
        .post("/templates", recipe(json!({"file": "main.awk", "run": "awk -f {file}"})))
        .await
        .expect(202);
    crate::harness::eventually("the build", async || {
        let found = gateway.get("/templates/t").await.expect(200);
        if found["status"] == "ready" { Ok(()) } else { Err(found.to_string()) }
    })
    .await;
    let body = json!({"template": "t", "language": "awk", "code": "{ print $2 }", "cases": [{"stdin": "a b", "expected": "b"}]});
    assert_eq!(judge(&gateway, body).await["verdict"], "accepted");
}

#[apply(case)]
async fn a_version_command_that_ends_its_shell_hides_no_other_language() {
    let language =
        |name, version| format!("{name} = {{ file = 'a', run = 'true', version = {version:?} }}\n");
    let languages = [
        language("a1", "echo \"it's\" 1.5; exit"),
        language("a2", "kill -9 $$"),
        language("a3", "echo 'unclosed"),
        language("a4", "echo warning 0.1 >&2; echo 4.0"),
    ];
    let settings = format!("[templates.test.languages]\n{}", languages.concat());
    let gateway = Gateway::builder().config(&settings).start().await;
    let all = gateway.get("/languages").await.expect(200);
    assert_eq!(column(&all, "name")[..3], ["a1", "a4", "bash"]);
    assert_eq!(column(&all, "version")[..2], ["1.5", "4.0"]);
}

#[apply(case)]
async fn every_shipped_language_runs() {
    let Ok(root) = env::var("SIMMER_TEST_JUDGE_ROOTFS") else {
        return skip("it needs 2 GB of toolchains: run `make languages`");
    };
    let gateway = Gateway::builder().no_pool().start().await;
    gateway
        .post(
            "/templates/import",
            json!({"name": "all", "path": root, "user": "user", "memory_mib": 1024}),
        )
        .await
        .expect(201);
    let listed = gateway.get("/languages?template=all").await.expect(200);
    assert_eq!(listed.as_array().unwrap().len(), PROGRAMS.len() + 2, "{listed}");
    assert!(column(&listed, "version").iter().all(|version| version.contains('.')), "{listed}");
    let case = json!({"stdin": "21\n", "args": ["a b"], "expected": "42 a b"});
    let others = [
        ("sql", "select 6 * 7;", json!({"expected": "42"})),
        ("pytest", "def test_it(): pass", json!({})),
    ];
    for (language, code, case) in
        PROGRAMS.iter().map(|(name, code)| (*name, *code, case.clone())).chain(others)
    {
        // These are as tight as any dialect's defaults.
        let limits = json!({"memory_mib": 125, "processes": 60, "file_bytes": 1 << 20});
        let result = judge(&gateway, json!({"template": "all", "language": language, "code": code, "cases": [case], "limits": limits})).await;
        assert_eq!(result["verdict"], "accepted", "{language}: {result}");
    }
}
