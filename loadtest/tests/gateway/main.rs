//! The whole command, against a mock gateway.

mod mock;

use std::collections::BTreeSet;
use std::process::ExitCode;

use clap::Parser;
use mock::{Fault, KEY, MARKUP, Server};
use serde_json::{Value, json};

#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    args: simmer_loadtest::Args,
}

async fn loadtest<'a>(flags: impl IntoIterator<Item = &'a str>) -> anyhow::Result<ExitCode> {
    let cli = Cli::try_parse_from(std::iter::once("loadtest").chain(flags))?;
    tokio::spawn(simmer_loadtest::run_with_output(cli.args, std::io::sink())).await?
}

struct Results {
    server: Server,
    passed: bool,
    report: Value,
    html: String,
}

impl Results {
    async fn of(fault: Fault, flags: &str) -> Self {
        let (server, folder) = (Server::start(fault).await, tempfile::tempdir().unwrap());
        let [json, html] =
            ["r.json", "r.html"].map(|name| format!("{}/{name}", folder.path().display()));
        let common = ["--url", &server.url, "--api-key", KEY, "--json", &json, "--html", &html];
        let code = loadtest(common.into_iter().chain(flags.split(' '))).await.unwrap();
        assert!([ExitCode::SUCCESS, ExitCode::from(3)].contains(&code));
        let compared = loadtest(["compare", &json, &json, "--max-regression", "0%"]).await.unwrap();
        assert_eq!(compared, ExitCode::SUCCESS, "every result file equals itself");
        let [json, html] = [json, html].map(|path| std::fs::read_to_string(path).unwrap());
        assert!(!json.contains(KEY) && !html.contains(KEY));
        Self { server, passed: code == ExitCode::SUCCESS, report: json.parse().unwrap(), html }
    }

    fn figure(&self, pointer: &str) -> f64 {
        let value = self.report["measurement"].pointer(pointer).and_then(Value::as_f64);
        value.unwrap_or_else(|| panic!("no {pointer} in {}", self.report["measurement"]["errors"]))
    }

    fn survivors(&self) -> Vec<String> {
        self.server.state().sandboxes.keys().cloned().collect()
    }
}

#[tokio::test]
async fn each_request_has_its_own_code_and_is_filed_by_source() {
    let results = Results::of(Fault::None, "--rate 100 --duration 200ms --template web").await;
    assert!(results.passed);
    assert_eq!(results.figure("/latency_by_source/warm/count"), 16.0);
    assert_eq!(results.figure("/latency_by_source/cold/count"), 4.0);
    assert!((results.figure("/activation_by_source/cold/p50_ms") - 8.0).abs() < 0.01);
    let runs = &results.server.state().runs;
    assert_eq!(runs.iter().map(Value::to_string).collect::<BTreeSet<_>>().len(), 20);
    assert!(runs.iter().all(|run| run["template"] == "web"));
}

#[tokio::test]
async fn stdout_holds_either_the_table_or_only_json() {
    let server = Server::start(Fault::None).await;
    let printed = async |extra: &[&str]| {
        let flags = ["loadtest", "--url", &server.url, "--api-key", KEY, "--requests", "2"];
        let (cli, mut out) = (Cli::parse_from(flags.iter().chain(extra)), Vec::new());
        simmer_loadtest::run_with_output(cli.args, &mut out).await.unwrap();
        String::from_utf8(out).unwrap()
    };
    let table = printed(&[]).await;
    assert!(table.contains("2 ok, 0 failed") && table.contains("\nwarm "), "{table}");
    assert!(table.ends_with("PASSED\n"), "{table}");
    let json: Value = printed(&["--json", "-"]).await.parse().unwrap();
    assert_eq!(json["measurement"]["ok"], 2);
}

#[tokio::test]
async fn wrong_answers_fail_the_run_whatever_the_error_budget() {
    let flags = "--concurrency 2 --requests 12 --max-error-rate 100%";
    let results = Results::of(Fault::WrongAnswer, flags).await;
    assert!(!results.passed);
    assert_eq!(results.figure("/ok"), 9.0);
    assert_eq!(results.report["violations"], json!(["wrong answers: 3"]));
}

#[tokio::test]
async fn refusals_are_counted_and_never_retried() {
    for (budget, passed) in [("49%", false), ("50%", true)] {
        let flags = format!("--burst 10 --requests 10 --max-error-rate {budget}");
        let results = Results::of(Fault::Full, &flags).await;
        assert_eq!(results.passed, passed);
        assert_eq!(results.figure("/errors/HTTP 429/latency/count"), 5.0);
        assert_eq!(results.server.state().runs.len(), 10);
    }
}

#[tokio::test]
async fn a_stall_shows_in_every_request_that_was_due_during_it() {
    let results = Results::of(Fault::Stall, "--rate 200 --requests 20 --max-p50 100ms").await;
    assert!(results.figure("/latency/min_ms") >= 200.0);
    assert!(!results.passed);
}

#[tokio::test]
async fn every_scenario_passes_and_deletes_only_what_it_made() {
    for (scenario, created, evidence, count) in [
        ("lifecycle", 6, "/steps/delete/count", 6.0),
        ("tenants --tenants 5", 5, "/activation_by_source/resume (disk)/count", 6.0),
        ("pause --sandboxes 2", 2, "/latency_by_source/resume (memory)/count", 6.0),
        ("fork --fork-count 3", 4 + 18, "/activation_by_source/cold/count", 18.0),
        ("files --file-size 300kB", 4, "/steps/download/count", 6.0),
    ] {
        let flags = format!("--concurrency 3 --requests 6 --scenario {scenario}");
        let results = Results::of(Fault::None, &flags).await;
        assert!(results.passed, "{scenario}");
        assert_eq!(results.figure(evidence), count, "{scenario}");
        assert_eq!(results.server.state().created, 1 + created, "{scenario}");
        assert_eq!(results.survivors(), ["bystander"], "{scenario}");
    }
}

#[tokio::test]
async fn lost_data_is_a_wrong_answer() {
    for scenario in ["tenants --tenants 2", "pause", "fork", "files"] {
        let flags = format!("--concurrency 2 --requests 4 --scenario {scenario}");
        let results = Results::of(Fault::LosesData, &flags).await;
        assert_eq!(results.figure("/errors/wrong answer/latency/count"), 4.0, "{scenario}");
        assert_eq!(results.survivors(), ["bystander"], "{scenario}");
    }
}

#[tokio::test]
async fn programs_print_what_is_expected_in_every_installed_language() {
    for (language, program) in [("bash", "bash"), ("python", "python3"), ("javascript", "node")] {
        if std::process::Command::new(program).arg("--version").output().is_err() {
            eprintln!("skipping {language}: {program} is not installed");
            continue;
        }
        let flags = format!("--requests 1 --scenario pause --language {language} --prelude x=1");
        assert!(Results::of(Fault::None, &flags).await.passed, "{language}");
    }
}

#[tokio::test]
async fn a_sandbox_whose_create_reply_was_lost_is_still_deleted() {
    let results =
        Results::of(Fault::LosesReply, "--burst 3 --requests 3 --scenario lifecycle").await;
    assert_eq!(results.figure("/errors/HTTP 502/latency/count"), 3.0);
    assert_eq!(results.survivors(), ["bystander"]);

    let server = Server::start(Fault::LosesReply).await;
    let error = loadtest(["--url", &server.url, "--api-key", KEY, "--scenario", "fork"]).await;
    assert!(format!("{:#}", error.unwrap_err()).contains("cannot prepare the scenario: HTTP 502"));
    assert_eq!(server.state().sandboxes.len(), 1);
}

#[tokio::test]
async fn leftovers_fail_the_run() {
    let results = Results::of(Fault::RefusesDelete, "--requests 1 --scenario pause").await;
    assert!(!results.passed);
    assert!(results.report["violations"][0].as_str().unwrap().contains("4 not deleted"));
}

#[tokio::test]
async fn the_search_reports_the_best_rate_that_held() {
    // The trials at 20, 40 and 80 a second send 2, 4 and 8 requests.
    let flags = "--search --max-p99 1m --duration 100ms";
    let results = Results::of(Fault::FullAfter(6), flags).await;
    assert!(results.passed);
    assert_eq!(results.report["search"]["best_rate"], 40.0);
    assert_eq!(results.report["search"]["trials"][2]["errors"], 8);
    assert_eq!(results.figure("/requests"), 4.0);

    let nothing_holds = Results::of(Fault::FullAfter(0), flags).await;
    assert!(!nothing_holds.passed);
    assert_eq!(nothing_holds.report["search"]["best_rate"], Value::Null);
    assert!(!Results::of(Fault::WrongAnswer, flags).await.passed);
}

#[tokio::test]
async fn the_html_report_has_its_plots_and_keeps_text_as_text() {
    let flags = format!("--rate 20 --requests 8 --template {MARKUP}");
    let results = Results::of(Fault::WrongAnswer, &flags).await;
    let html = &results.html;
    assert!(!html.contains("<script") && !html.contains("src=") && !html.contains("href="));
    assert!(html.contains("template &lt;script&gt;") && html.contains("got &quot;&lt;script&gt;"));
    for plot in ["Latency by percentile", "Latency over time", "Requests over time"] {
        assert!(html.contains(&format!("<h2>{plot}</h2>\n<svg")), "{plot}");
    }
    assert!(html.contains("<h2>Pool depth</h2>\n<svg"));
}

#[tokio::test]
async fn a_key_that_cannot_see_the_pools_still_works() {
    let results = Results::of(Fault::NotAdmin, "--requests 2 --arrivals poisson").await;
    assert!(results.passed);
    assert!(results.html.contains("No pool depth"));
}

#[tokio::test]
async fn bad_input_is_named_before_any_load_is_sent() {
    let server = Server::start(Fault::None).await;
    for (flags, cause) in [
        ("--url URL --api-key wrong", "needs a valid key"),
        ("--url URL/elsewhere", "no gateway answers"),
        ("--url localhost:8787", "is not a URL"),
        ("--url http://me:secret@127.0.0.1:1", "must not hold a user"),
        ("--url URL --rate 0", "must be a number from"),
        ("--url URL --duration 5", "such as 500ms"),
        ("--url URL --rate 5 --concurrency 2", "cannot be used with"),
        ("--url URL --search", "--max-p99"),
        ("--url URL --burst 600", "--max-in-flight"),
        ("--url URL --json /no/such/folder/r.json", "no such folder"),
        ("compare /no/such/a.json /no/such/b.json", "cannot read \"/no/such/a.json\""),
    ] {
        let error = loadtest(flags.replace("URL", &server.url).split(' ')).await.unwrap_err();
        assert!(format!("{error:#}").contains(cause), "{flags}: {error:#}");
    }
    assert!(server.state().runs.is_empty());
}
