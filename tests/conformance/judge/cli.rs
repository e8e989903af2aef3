//! `simmer judge`, and the load test's scenarios for judging.

use std::fs;

use super::support::with_c;
use crate::harness::{Gateway, Scratch, patience, run};

#[apply(case)]
async fn a_folder_of_cases_is_judged_as_people_save_it() {
    let (gateway, folder) = (with_c().start().await, Scratch::new());
    let solution = "#include <stdio.h>\r\nint main() { int n = 0; scanf(\"%d\", &n); printf(\"%d\\n\", n * 2); return 0; }";
    fs::create_dir(folder.join("secret")).unwrap();
    for (name, text) in [
        ("a.C", solution),
        ("2.in", "\u{feff}2\r\n"),
        ("2.ans", "4\r\n"),
        ("._2.in", "?"),
        ("10.IN", "10"),
        ("10.OUT", "20"),
    ] {
        fs::write(folder.join(name), text).unwrap();
    }
    let judge = || {
        run(gateway
            .cli()
            .args(["judge", "a.C", ".", "--stop-on-failure", "--timeout", "10m"])
            .current_dir(&*folder))
    };
    let starts = |text: &str| {
        text.lines()
            .map(|line| line.split_whitespace().take(2).collect::<Vec<_>>().join(" "))
            .collect::<Vec<_>>()
    };
    assert_eq!(starts(&judge().success()), ["2 accepted", "10 accepted", "accepted"]);
    fs::write(folder.join("secret/1.in"), "1").unwrap();
    judge().failure("has no .ans or .out");
    fs::write(folder.join("secret/1.ans"), "3").unwrap();
    let wrong = judge();
    assert_eq!(
        (wrong.code, &starts(&wrong.stdout)[2..]),
        (Some(1), &["secret/1 wrong_answer".to_owned(), "wrong_answer".into()][..])
    );
    assert_eq!(run(gateway.cli().args(["run", "a.C"]).current_dir(&*folder)).success().trim(), "0");

    fs::write(folder.join("check.c"), "#include \"kit.h\"\nint main() { return OK; }").unwrap();
    fs::write(folder.join("kit.h"), "#define OK 0").unwrap();
    let checked = ["judge", "a.C", "secret", "--checker", "check.c", "--timeout", "10m"];
    run(gateway.cli().args(checked).current_dir(&*folder)).success();
}

#[apply(case)]
async fn the_load_test_judges_in_every_dialect() {
    let gateway = Gateway::start().await;
    for scenario in ["judge", "judge0", "piston", "sandboxfusion"] {
        let url = format!("{}/{}", gateway.url(), if scenario == "judge" { "" } else { scenario });
        let mut test = gateway.cli();
        test.args([
            "loadtest",
            "--scenario",
            scenario,
            "--url",
            &url,
            "--cases",
            "2",
            "--requests",
            "2",
            "--json",
            "-",
        ]);
        let report = run(test.args(["--timeout", &format!("{}s", patience().as_secs())])).success();
        let report: serde_json::Value = serde_json::from_str(&report).unwrap();
        assert!(report.to_string().contains("\"ok\":2,"), "{report}");
    }
}
