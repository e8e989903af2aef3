//! How cases are run, compared and reported.

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::support::{judge, python, stretched, verdicts, with, with_c};
use crate::harness::{Backend, Gateway, Raw, backend, emulated, eventually, rounds, skip_part};
use crate::lifecycle::support::team;

#[apply(case)]
async fn no_case_sees_another_or_any_answer() {
    let gateway = Gateway::start().await;
    let code = r#"
import glob, os, sys
places = ['seen', '/tmp/seen', '/dev/shm/seen']
found = [place for place in places if os.path.exists(place)]
for place in places: open(place, 'w')
secret = b'tluser eht'[::-1]
for path in glob.glob('.*') + glob.glob('*') + glob.glob('/tmp/*') + glob.glob('/proc/*/environ') + glob.glob('/proc/*/cmdline'):
    try: found += [path] * (secret in open(path, 'rb').read())
    except OSError: pass
print(found or secret.decode(), sys.argv[1], open('given').read())
open('given', 'w').write('changed')
"#;
    let cases: Vec<_> = (0..rounds(40, 3))
        .map(|n| json!({"args": [n.to_string()], "expected": format!("the result {n} as given")}))
        .collect();
    let result =
        judge(&gateway, with(python(code, cases.into()), json!({"files": {"given": "as given"}})))
            .await;
    assert_eq!(result["verdict"], "accepted", "{result}");
}

#[apply(case)]
async fn outputs_are_compared_as_asked() {
    let gateway = Gateway::start().await;
    let cases = json!(["1 2\n", "1 2", "1\n2", "1 2.0001"].map(|it| json!({"expected": it})));
    for (more, accepted) in [
        (json!({"compare": "exact"}), 1),
        (json!({}), 2),
        (json!({"compare": "tokens"}), 3),
        (json!({"tolerance": 0.001}), 4),
    ] {
        let result = judge(&gateway, with(python("print(1, 2)", cases.clone()), more)).await;
        assert_eq!(
            verdicts(&result),
            [0, 1, 2, 3].map(|n| if n < accepted { "accepted" } else { "wrong_answer" })
        );
    }
}

#[apply(case)]
async fn a_checker_decides_in_a_sandbox_of_its_own() {
    let gateway = with_c().start().await;
    let checker = "
import os, sys
given, output, answer = (open(path).read().strip() for path in sys.argv[1:])
assert not os.path.exists('/tmp/submitted')
print(given, output, answer)
sys.exit(int(given))
";
    let body = |inputs: &[&str], checker: Value| {
        let cases: Vec<_> =
            inputs.iter().map(|it| json!({"stdin": it, "expected": "hidden"})).collect();
        with(
            python("open('/tmp/submitted', 'w'); print('out')", cases.into()),
            json!({"checker": checker, "timeout_s": 600}),
        )
    };
    let checker = json!({"language": "python", "code": checker});
    let result = judge(&gateway, body(&["0", "1"], checker.clone())).await;
    assert_eq!(verdicts(&result), ["accepted", "wrong_answer"], "{result}");
    assert_eq!(result["cases"][1]["message"], "1 out hidden\n");
    // Neither is the submission's fault, so neither is a verdict.
    assert!(
        gateway
            .post("/judge", body(&["3"], checker))
            .await
            .error(400, "bad_request")
            .contains("checker failed on case 0")
    );
    let broken = body(&["0"], json!({"language": "c", "code": "oops("}));
    assert!(
        gateway
            .post("/judge", broken)
            .await
            .error(400, "bad_request")
            .contains("checker does not compile")
    );
}

#[apply(case)]
async fn a_stream_gives_verdicts_as_they_come_and_a_failure_can_skip_the_rest() {
    let gateway = Gateway::start().await;
    let code = "import time; time.sleep(float(input()))";
    let mut events = gateway
        .stream_at(
            "/judge/stream",
            with(
                python(code, json!([{"stdin": "6000"}, {"stdin": "0"}])),
                json!({"timeout_s": 6000}),
            ),
        )
        .await;
    let first = events.next().await.unwrap();
    assert_eq!([&first["index"], &first["verdict"]], [&json!(1), &json!("accepted")], "{first}");
    drop(events);
    eventually("the first case to end with the call", async || {
        let metrics = gateway.get("/metrics").await.text();
        metrics.contains("simmer_sandboxes{state=\"ephemeral\"} 0").then_some(()).ok_or(metrics)
    })
    .await;

    let cases = json!([{"stdin": "0"}, {"stdin": "0.5", "expected": "no"}, {"stdin": "crash"}, {"stdin": "0"}]);
    let mut events = gateway
        .stream_at("/judge/stream", with(python(code, cases), json!({"stop_on_failure": true})))
        .await;
    for verdict in ["accepted", "wrong_answer", "skipped", "skipped"] {
        assert_eq!(events.next().await.unwrap()["verdict"], verdict);
    }
    assert_eq!(events.next().await, Some(json!({"finished": true, "verdict": "wrong_answer"})));
}

#[apply(case)]
async fn waiting_for_a_turn_or_a_core_is_no_time_limit() {
    let gateway = Gateway::builder().config("judge.parallel = 24").start().await;
    // On a small host these wait for a core far longer than their limit.
    let code = format!(
        "import time\nend = time.process_time() + {}\nwhile time.process_time() < end: pass",
        stretched(0.1)
    );
    let body = with(
        python(&code, vec![json!({}); rounds(48, 3) as usize].into()),
        json!({"timeout_s": stretched(0.3)}),
    );
    let result = judge(&gateway, body).await;
    assert_eq!(result["verdict"], "accepted", "{result}");

    let (_, small) = team(&gateway, json!({"name": "small", "max_sandboxes": 2})).await;
    let calls = (0..rounds(6, 2)).map(|_| judge(&small, python("pass", json!([{}, {}, {}]))));
    assert!(join_all(calls).await.iter().all(|result| result["verdict"] == "accepted"));
    let (_, none) = team(&gateway, json!({"name": "none", "max_sandboxes": 0})).await;
    none.post("/judge", python("pass", json!([{}]))).await.error(429, "too_many_sandboxes");
}

#[apply(case)]
async fn a_team_whose_cases_sleep_holds_up_no_other() {
    let gateway = Gateway::builder().config("judge.parallel = 2").start().await;
    let (_, loud) = team(&gateway, json!({"name": "loud"})).await;
    let mut cases = vec![json!({"stdin": "6000"}); 50];
    cases[0] = json!({"stdin": "0"});
    let mut flood = loud
        .stream_at(
            "/judge/stream",
            with(
                python("import time; time.sleep(int(input()))", cases.into()),
                json!({"timeout_s": 6000}),
            ),
        )
        .await;
    flood.next().await.unwrap();
    assert_eq!(judge(&gateway, python("pass", json!([{}, {}]))).await["verdict"], "accepted");
}

#[apply(case)]
async fn a_call_takes_a_thousand_cases_and_large_ones_and_no_more() {
    let gateway = Gateway::start().await;
    let message = gateway
        .post("/judge", python("", vec![json!({}); 1001].into()))
        .await
        .error(400, "bad_request");
    assert!(message.contains("cases: it has more than 1000"), "{message}");
    assert_eq!(
        Raw::request(&gateway, "POST", "/judge", (256 << 20) + 1, b"{").await.status().await,
        Some(413)
    );
    let count = if backend() == Backend::Namespace && !emulated() { 1000 } else { 8 };
    if count < 1000 {
        skip_part("all but 8 of the cases, since each costs a restore or is emulated");
    }
    let mut cases: Vec<_> =
        (0..count).map(|n| json!({"stdin": n.to_string(), "expected": n.to_string()})).collect();
    let large = "0123456789".repeat(2 << 20);
    cases[7] = json!({"stdin": large, "expected": large});
    let result =
        judge(&gateway, json!({"language": "bash", "code": "exec cat", "cases": cases})).await;
    let (all, large) = (verdicts(&result), &result["cases"][7]);
    assert_eq!((all.len(), all.iter().find(|it| *it != "accepted")), (count, None));
    // The input passed through the agent, and is not the program's memory.
    assert!(
        large["truncated"] == true && large["usage"]["peak_memory_kib"].as_u64() < Some(10_000),
        "{}",
        large["usage"]
    );
}
