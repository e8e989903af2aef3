//! `simmer judge`

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use reqwest::Method;
use serde_json::{Value, json};

use super::{source, test_cases};
use crate::client;

#[derive(clap::Args)]
pub struct Args {
    /// The file of code
    solution: PathBuf,
    /// A folder of NAME.in files, each beside its NAME.ans or NAME.out
    cases: PathBuf,
    /// [default: from the solution's extension]
    #[arg(long)]
    language: Option<String>,
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
    /// The limit on each case's time [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// The limit on each case's CPU time
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    cpu_time: Option<Duration>,
    /// The limit on each case's memory
    #[arg(long, value_name = "N")]
    memory_mib: Option<u32>,
    /// [default: lines]
    #[arg(long, value_parser = ["exact", "lines", "tokens", "float"])]
    compare: Option<String>,
    /// How far a number may be off
    #[arg(long)]
    tolerance: Option<f64>,
    /// A program that is given the input, the output and the answer, and exits 0 to accept. Headers beside it go along
    #[arg(long, value_name = "FILE", conflicts_with_all = ["compare", "tolerance"])]
    checker: Option<PathBuf>,
    /// Skip the cases after the first that fails
    #[arg(long)]
    stop_on_failure: bool,
    /// Print each event as a line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    gateway: client::Args,
}

/// A program's text must not steer the terminal.
fn printable(text: &Value) -> String {
    text.as_str()
        .unwrap_or_default()
        .replace(|c: char| c.is_control() && c != '\n' && c != '\t', "?")
}

fn line(event: &Value, names: &[String]) -> String {
    let verdict = printable(&event["verdict"]);
    let Some(name) = event["index"].as_u64().and_then(|index| names.get(index as usize)) else {
        let built = &event["compile"];
        return if built.is_null() {
            verdict + "\n"
        } else {
            printable(&built["stdout"]) + &printable(&built["stderr"])
        };
    };
    let usage = event["usage"]["cpu_ms"].as_f64().zip(event["usage"]["peak_memory_kib"].as_f64());
    let usage =
        usage.map(|(ms, kib)| format!("{ms:8.1} ms {:7.1} MiB", kib / 1024.0)).unwrap_or_default();
    let last_line =
        |field| printable(&event[field]).lines().next_back().map(|text| format!("{text:.100}"));
    let cause = last_line("message")
        .or(last_line("signal"))
        .or(last_line("stderr"))
        .filter(|_| verdict != "accepted");
    let width = names.iter().map(|name| name.chars().count()).max().unwrap_or(0);
    format!("{name:width$}  {verdict:13}{usage}  {}", cause.unwrap_or_default())
        .trim_end()
        .to_owned()
        + "\n"
}

/// Exits 0 only if the solution is accepted.
pub async fn run(args: Args) -> Result<u8> {
    let mut request = source::read(&args.solution, args.language.as_deref())?;
    let (names, cases): (Vec<_>, Vec<_>) =
        test_cases::read(&args.cases, args.checker.is_none())?.into_iter().unzip();
    let seconds = |time: Option<Duration>| time.map(|it| it.as_secs_f64());
    request["cases"] = cases.into();
    request["template"] = json!(args.template);
    request["timeout_s"] = json!(seconds(args.timeout));
    request["limits"] =
        json!({"cpu_time_s": seconds(args.cpu_time), "memory_mib": args.memory_mib});
    request["compare"] = json!(args.compare);
    request["tolerance"] = json!(args.tolerance);
    request["checker"] = json!(args.checker.map(|path| source::read_checker(&path)).transpose()?);
    request["stop_on_failure"] = args.stop_on_failure.into();
    let response = args.gateway.call(Method::POST, "/judge/stream", Some(request)).await?;
    client::events(response, |event| {
        if let Some(error) = event.get("error") {
            bail!("{}", printable(error));
        }
        std::io::stdout().write_all(
            if args.json { format!("{event}\n") } else { line(&event, &names) }.as_bytes(),
        )?;
        Ok((event["finished"] == true).then(|| u8::from(event["verdict"] != "accepted")))
    })
    .await
}
