//! Each verdict, from real toolchains.

use serde_json::{Value, json};

use super::support::{judge, on_host, stretched, verdicts, with_c};
use crate::harness::{Api, Gateway};

const C: &str = include_str!("../programs/verdicts.c");

/// The program does what the first letter of its input says.
async fn gives_each_verdict(api: &Api, language: &str, code: &str, memory_mib: u32) {
    let expected = [
        ("a", "accepted"),
        ("w", "wrong_answer"),
        ("t", "time_limit"),
        ("s", "time_limit"),
        ("m", "memory_limit"),
        ("o", "output_limit"),
        ("e", "runtime_error"),
        ("r", "accepted"),
    ];
    let cases: Vec<_> =
        expected.iter().map(|(letter, _)| json!({"stdin": letter, "expected": "42"})).collect();
    let limits = json!({"memory_mib": memory_mib, "output_bytes": 100_000});
    let body = json!({"language": language, "code": code, "cases": cases, "limits": limits, "timeout_s": stretched(if language == "java" { 3.0 } else { 1.5 })});
    let result = judge(api, body).await;
    let brief: Vec<_> = result["cases"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| (&it["usage"], format!("{:.300}", it["stderr"].to_string())))
        .collect();
    assert_eq!(verdicts(&result), expected.map(|it| it.1), "{}\n{brief:?}", result["compile"]);
    assert_eq!(result["verdict"], "wrong_answer");
    if language == "python" {
        return assert_eq!(result["compile"], Value::Null);
    }
    let broken =
        judge(api, json!({"language": language, "code": format!("{code} }} oops"), "cases": [{}]}))
            .await;
    assert_eq!(
        (&broken["verdict"], verdicts(&broken)),
        (&json!("compile_error"), vec!["skipped".into()])
    );
    assert!(broken["compile"]["stderr"].as_str().unwrap().contains("error"), "{broken}");
}

#[apply(case)]
async fn in_python() {
    let code = "
import sys, time
what = input()
while what == 't': pass
if what == 's': time.sleep(6000)
if what == 'm': held = b'x' * (100 << 20)
while what == 'o': print('x' * 1000)
assert what != 'e'
sys.setrecursionlimit(100000)
def down(n): return down(n - 1) if n else 42
print(41 if what == 'w' else down(10000 if what == 'r' else 0), ' ')
";
    gives_each_verdict(&*Gateway::start().await, "python", code, 64).await;
}

#[apply(case)]
async fn in_c() {
    gives_each_verdict(&*with_c().start().await, "c", C, 64).await;
}

#[apply(case)]
async fn a_program_cannot_stop_its_own_clock() {
    let code =
        "#include <unistd.h>\nint main() { if (!vfork()) { sleep(6000); _exit(0); } return 0; }";
    let body = json!({"language": "c", "code": code, "cases": [{}], "timeout_s": stretched(0.3)});
    assert_eq!(judge(&*with_c().start().await, body).await["verdict"], "time_limit");
}

#[apply(case)]
async fn in_cpp() {
    let Some(gateway) = on_host("g++").await else { return };
    gives_each_verdict(&gateway, "cpp", C, 64).await;
    let refused = "#include <vector>\nint main() { return std::vector<char>(1ULL << 46).size(); }";
    let result = judge(&gateway, json!({"language": "cpp", "code": refused, "cases": [{}]})).await;
    assert_eq!(result["verdict"], "memory_limit", "{result}");
}

#[apply(case)]
async fn in_java() {
    let Some(gateway) = on_host("javac").await else { return };
    let code = r#"
package contest;
public class Solution {
    static int down(int n) { return n == 0 ? 42 : down(n - 1); }
    static volatile Object garbage;
    public static void main(String[] args) throws Exception {
        int what = System.in.read();
        while (what == 't') {}
        if (what == 's') Thread.sleep(6000000);
        if (what == 'm') garbage = new long[50 << 20];
        while (what == 'o') System.out.println("é".repeat(1000));
        if (what == 'e') throw new IllegalStateException();
        for (int n = 0; n < 500; n++) garbage = new byte[1 << 20];
        System.out.println(what == 'w' ? 41 : down(what == 'r' ? 200000 : 0));
    }
}"#;
    gives_each_verdict(&gateway, "java", code, 160).await;
}
