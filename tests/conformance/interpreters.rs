//! Code runs as a file does, on a waiting interpreter or a new one.

use std::fs;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::{
    Backend, Exec, Gateway, Scratch, emulated, eventually, only_on, rootfs, rounds,
};

const INPUT: &str = "naïve\nsecond\nthird\n";
const FILES: [(&str, &str); 6] = [
    ("helper.py", "NAME = 'helper'"),
    ("main.py", "NAME = 'own-main'"),
    ("helper.cjs", "module.exports = 'cjs-helper'"),
    ("helper.mjs", "export default 'esm-helper'"),
    ("node_modules/package/index.js", "module.exports = 'package'"),
    ("data.txt", "beside\n"),
];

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

/// What `program` gives for a file of this name, in a chroot of the template's root.
fn in_a_chroot(program: &str, name: &str, code: &str) -> Exec {
    let home = Scratch::new();
    fs::create_dir_all(home.join("user/node_modules/package")).unwrap();
    for (path, text) in FILES.into_iter().chain([(name, code), ("../input", INPUT)]) {
        fs::write(home.join("user").join(path), text).unwrap();
    }
    // Files take the output, since Node cuts short what it writes to a pipe.
    let script = r#"mount --bind "$1" "$0/home" && mount -t proc proc "$0/proc" && mount --rbind /dev "$0/dev" &&
        mount -t tmpfs tmp "$0/tmp" && mount -t tmpfs shm "$0/dev/shm" && exec <"$1/input" >"$1/out" 2>"$1/err" &&
        exec chroot "$0" env -i -C /home/user PATH=/usr/bin LANG=C.UTF-8 'GREETING=a=b c' "$2" "/home/user/$3""#;
    let mut command = Command::new("unshare");
    command
        .args(["--mount", "--net", "sh", "-c", script])
        .arg(rootfs())
        .arg(&*home)
        .args([program, name]);
    let exit_code = command.status().unwrap().code();
    let [stdout, stderr] = ["out", "err"].map(|name| fs::read_to_string(home.join(name)).unwrap());
    Exec(json!({"exit_code": exit_code, "stdout": stdout, "stderr": stderr}))
}

/// `kinds` are the first words of those in `ordinary.txt` to compare.
async fn compare_programs(language: &str, kinds: &[&str]) {
    let waits = language != "bash";
    let settings = format!("templates.test.interpreters = {:?}", &[language][..waits.into()]);
    let gateway = Gateway::builder().config(&settings).start().await;
    let lasting = gateway.create(json!({})).await;
    for (path, text) in FILES {
        lasting.upload(&format!("/home/user/{path}"), text).await.expect(200);
    }
    let programs = include_str!("programs/ordinary.txt").split("\n=== ").skip(1);
    let is_wanted = |text: &&str| kinds.iter().any(|kind| text.starts_with(kind));
    let programs: Vec<_> = programs.filter(is_wanted).collect();
    let count = rounds(programs.len() as u64, 3) as usize;
    for text in programs.iter().step_by(programs.len() / count) {
        let (title, code) = text.split_once('\n').unwrap();
        let [kind, exit_code, word] = title.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{title}")
        };
        let (program, extension) = match kind {
            "python" => ("python3", "py"),
            "javascript" => ("node", "cjs"),
            "module" => ("node", "mjs"),
            _ => ("bash", "sh"),
        };
        let plain = in_a_chroot(program, &format!(".simmer-code-1.{extension}"), code);
        assert_eq!(plain["exit_code"].to_string(), exit_code, "{code}\n=> {plain}");
        assert!([plain.stdout(), plain.stderr()].concat().contains(word), "{code}\n=> {plain}");

        let mut exec = json!({"language": language, "code": code, "stdin": INPUT, "env": {"GREETING": "a=b c"}});
        let new = lasting.exec(exec.clone()).await;
        exec["files"] = FILES.into_iter().collect();
        let fresh = if waits { prestarted(&gateway, &exec).await } else { gateway.run(exec).await };
        // Node's stack traces go on into its own frames, and then the driver's.
        let own = |result: &Exec| result.stderr().split("    at ").next().map(String::from);
        for result in [new, fresh] {
            assert!(result.stdout() == plain.stdout(), "{code}\n=> {result}\nand not {plain}");
            assert!(own(&result) == own(&plain), "{code}\n=> {result}\nand not {plain}");
            assert_eq!(result["exit_code"], plain["exit_code"], "{code}\n=> {result}");
        }
    }
    assert_eq!(lasting.sh("ls -A | grep -c simmer || true").await, "0");
}

#[apply(case)]
async fn python_programs_behave_as_from_a_file() {
    compare_programs("python", &["python"]).await;
}

#[apply(case)]
async fn javascript_programs_behave_as_from_a_file() {
    compare_programs("javascript", &["javascript", "module"]).await;
}

#[apply(case)]
async fn bash_programs_behave_as_from_a_file() {
    compare_programs("bash", &["bash"]).await;
}

#[apply(case)]
async fn node_starts_from_a_snapshot_that_no_program_finds() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let gateway = Gateway::builder().no_pool().start().await;
    let code = "const fs = require('fs');
        const open = fs.readdirSync('/proc/self/fd').map((fd) => { try { return fs.readlinkSync(`/proc/self/fd/${fd}`) } catch {} });
        const used = fs.readFileSync('/proc/self/environ').includes('snapshot-blob');
        console.log(used, open.join().includes('snapshot'), process.env.NODE_OPTIONS, Math.random())";
    let from_snapshot = async || {
        eventually("a snapshot", async || {
            let result = gateway.run(json!({"language": "javascript", "code": code})).await;
            result
                .success()
                .strip_prefix("true false undefined ")
                .map(String::from)
                .ok_or(result.to_string())
        })
        .await
    };
    assert_ne!(from_snapshot().await, from_snapshot().await, "they draw the same numbers");
}

#[apply(case)]
async fn a_variable_that_is_read_at_start_gets_a_new_interpreter() {
    let gateway = Gateway::start().await;
    let code = "import sys; print(sys.path[1])";
    let exec = json!({"language": "python", "code": code, "env": {"PYTHONPATH": "/srv"}});
    let read_at_start = gateway.run(exec).await;
    assert_eq!(read_at_start.success(), "/srv");
    assert_ne!(read_at_start["activation"]["prestarted"], true);
}

#[apply(case)]
async fn what_python_has_printed_comes_at_once_and_outlives_a_timeout() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.create(json!({})).await;
    sandbox.sh("true").await;
    for lines in [1, 1000] {
        let code = format!(
            "import time\nfor n in range({lines}): print(n)\nprint(end='last'); time.sleep(900)"
        );
        let exec = json!({"language": "python", "code": code, "timeout_s": if emulated() { 15 } else { 2 }});
        let printed: String = (0..lines).map(|n| format!("{n}\n")).chain(["last".into()]).collect();
        let (fresh, lasting) = tokio::join!(gateway.run(exec.clone()), sandbox.exec(exec));
        for result in [fresh, lasting] {
            assert!(result["exit_code"] == 124 && result.stdout() == printed, "{result}");
        }
    }
    let crash = sandbox
        .exec(json!({"language": "python", "code": "import os; print('before'); os.abort()"}))
        .await;
    assert_eq!(crash.stdout(), "before\n");

    let code = "import time\nfor n in range(1000): print(n)\ntime.sleep(900)";
    for exec in [
        json!({"language": "python", "code": code}),
        json!({"command": format!("python3 -c '{code}'")}),
    ] {
        gateway.stream_at("/run/stream", exec).await.wait_for("999").await;
    }
}

#[apply(case)]
async fn code_replaces_no_file_and_runs_wherever_it_is_put() {
    let (_gateway, sandbox) = Gateway::with_sandbox().await;
    let name = json!({"language": "bash", "code": "echo $0"});
    let first = sandbox.exec(name.clone()).await.success().to_owned();
    sandbox.upload(&first, "mine").await.expect(200);
    assert_ne!(sandbox.exec(name.clone()).await.success(), first);
    assert_eq!(sandbox.download(&first).await.text(), "mine");

    let here = json!({"language": "python", "code": "import os; print(os.getcwd())", "working_dir": "/proc"});
    assert_eq!(sandbox.exec(here).await.success(), "/proc");
    sandbox.sh("rm -rf /home/user").await;
    assert_eq!(sandbox.exec(name).await.success(), first);
    assert_eq!(sandbox.sh("ls -A /home/user /dev/shm | grep -c simmer || true").await, "0");
}

#[apply(case)]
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

#[apply(case)]
async fn javascript_cells_have_modules_and_keep_their_own_output() {
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    sandbox
        .upload("/home/user/own.mjs", "export default 5; export const six = 6")
        .await
        .expect(200);
    let later = "const later = async (text, ms) => { await new Promise((go) => setTimeout(go, ms)); console.log(text); return ms }";
    for (code, stdout, value) in [
        ("import {EOL} from \"node:os\"; EOL.length", "", "1"),
        (
            "// import the library\nconst imported = 1\nimport os from 'os'\nos.EOL.length + imported",
            "",
            "2",
        ),
        (
            "import five, {\n six as b } from './own.mjs'\nimport * as all from './own.mjs'\nfive + b + all.six",
            "",
            "17",
        ),
        (
            "export const text = `import x from 'y'; import(`; (await import('os')).EOL + text",
            "",
            "\"\\nimport x from 'y'; import(\"",
        ),
        (&format!("{later}; later('own', 100)"), "own\n", "100"),
        ("later('stray', 500); setTimeout(console.log, 500, 'stray'); 0", "", "0"),
        ("later('next', 1000)", "next\n", "1000"),
    ] {
        let cell = json!({"language": "javascript", "code": code, "timeout_s": 300});
        let cell = gateway.post(&sandbox.route("code"), cell).await.expect(200);
        assert!(
            cell["stdout"] == stdout && cell["results"][0]["formats"]["text/plain"] == value,
            "{code}\n=> {cell}"
        );
    }
}
