//! A waiting interpreter gives what a new one would.

use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::{Exec, Gateway, Sandbox, eventually};

/// Runs on a waiting interpreter. The pool may need a quiet moment to start one of this language.
async fn prestarted(gateway: &Gateway, exec: &Value) -> Exec {
    eventually("a waiting interpreter", async || {
        gateway.pool_settles_at(1).await;
        let result = gateway.run(exec.clone()).await;
        if result["activation"]["prestarted"] == true {
            return Ok(result);
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
        Err(result.to_string())
    })
    .await
}

/// Runs `code` both ways, requires the same output and exit code, and returns both results.
async fn compare(gateway: &Gateway, reference: &Sandbox, language: &str, code: &str) -> [Exec; 2] {
    let context = json!({"stdin": "naïve\n", "env": {"GREETING": "a=b c"}, "working_dir": "/tmp"});
    let (mut as_code, mut as_command) = (context.clone(), context);
    (as_code["language"], as_code["code"]) = (language.into(), code.into());
    let program = if language == "python" { "python3 -c" } else { "node -e" };
    as_command["command"] = format!("exec {program} '{}'", code.replace('\'', r"'\''")).into();

    let waiting = prestarted(gateway, &as_code).await;
    let new = reference.exec(as_command).await;
    assert_eq!(waiting.stdout(), new.stdout(), "{code}\n=> {waiting}");
    assert_eq!(waiting["exit_code"], new["exit_code"], "{code}\n=> {waiting}");
    [waiting, new]
}

#[tokio::test]
async fn waiting_python_behaves_like_python_dash_c() {
    let gateway = Gateway::start().await;
    let reference = gateway.create(json!({})).await;
    let thread = "import threading; threading.Timer(0.3, print, ['from a thread']).start()";
    for (code, exit_code, shown) in [
        (include_str!("programs/surroundings.py"), 0, "naïve"),
        (include_str!("programs/farewell.py"), 0, "finaliser"),
        (thread, 0, "from a thread"),
        ("print('before'); raise SystemExit(7)", 7, "before"),
        ("def fail():\n    1 / 0\nfail()", 1, "ZeroDivisionError"),
        ("def broken(:", 1, "SyntaxError"),
    ] {
        let [waiting, new] = compare(&gateway, &reference, "python", code).await;
        assert_eq!(waiting.stderr(), new.stderr(), "{code}");
        assert_eq!(waiting["exit_code"], exit_code, "{waiting}");
        assert!([waiting.stdout(), waiting.stderr()].concat().contains(shown), "{waiting}");
    }

    gateway.pool_settles_at(1).await;
    let code = "import sys; print(sys.path[1])";
    let exec = json!({"language": "python", "code": code, "env": {"PYTHONPATH": "/srv"}});
    let read_at_start = gateway.run(exec).await;
    assert_eq!(read_at_start.success(), "/srv");
    assert_ne!(read_at_start["activation"]["prestarted"], true);
}

#[tokio::test]
async fn waiting_node_behaves_like_node_dash_e() {
    let settings = r#"templates.test.interpreters = ["javascript"]"#;
    let gateway = Gateway::builder().config(settings).start().await;
    let reference = gateway.create(json!({})).await;
    let code = include_str!("programs/surroundings.js");
    let [waiting, _] = compare(&gateway, &reference, "javascript", code).await;
    assert!(waiting.stdout().ends_with("promise\ntimer\nexit handler 3\n"), "{waiting}");

    // Stack traces name Node's own frames, so only their start can match.
    let code = "console.log(Math.random()); throw new RangeError('thrown')";
    let exec = json!({"language": "javascript", "code": code});
    let (first, second) = (prestarted(&gateway, &exec).await, prestarted(&gateway, &exec).await);
    assert_eq!(first["exit_code"], 1, "{first}");
    assert!(first.stderr().contains("RangeError: thrown\n    at [eval]:1"), "{first}");
    assert_ne!(first.stdout(), second.stdout(), "clones draw the same numbers");
}

#[tokio::test]
async fn preloaded_modules_draw_fresh_numbers_and_yield_to_local_files() {
    let settings = r#"templates.test.preload = ["numpy", "numpy.random", "random"]"#;
    let gateway = Gateway::builder().config(settings).start().await;
    let code = "
import sys
assert 'numpy' in sys.modules
import numpy, random
print(numpy.random.random(), random.random())
";
    let exec = json!({"language": "python", "code": code});
    let (first, second) = (prestarted(&gateway, &exec).await, prestarted(&gateway, &exec).await);
    let pairs: Vec<_> = first.success().split(' ').zip(second.success().split(' ')).collect();
    assert!(pairs.len() == 2 && pairs.iter().all(|(one, other)| one != other), "{pairs:?}");

    gateway.pool_settles_at(1).await;
    let files = json!({"numpy.py": "print('the local one')"});
    let exec = json!({"language": "python", "code": "import numpy", "files": files});
    assert_eq!(gateway.run(exec).await.success(), "the local one");
}
