//! `simmer run`

use std::io::{IsTerminal, Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use reqwest::Method;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde_json::{Value, json};

use crate::{client, config};

#[derive(clap::Args)]
pub struct Args {
    /// A .py, .js or .sh file
    #[arg(required_unless_present = "command")]
    script: Option<PathBuf>,
    /// A shell command, or with --language, code
    #[arg(short, long, conflicts_with = "script", allow_hyphen_values = true)]
    command: Option<String>,
    /// [default: from the script's extension]
    #[arg(long, value_parser = ["python", "javascript", "bash"])]
    language: Option<String>,
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
    #[arg(long, default_value = "30s", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Wait for standard input, even if none comes in the first half second
    #[arg(short = 'i', long)]
    stdin: bool,
    #[command(flatten)]
    gateway: client::Args,
}

fn request(args: &Args) -> Result<Value> {
    let mut request = match (&args.script, &args.language) {
        (None, None) => json!({"command": args.command}),
        (None, Some(language)) => json!({"language": language, "code": args.command}),
        (Some(script), language) => {
            let language = match (language, script.extension().and_then(|e| e.to_str())) {
                (Some(language), _) => language,
                (None, Some("py")) => "python",
                (None, Some("js" | "cjs")) => "javascript",
                (None, Some("sh" | "bash")) => "bash",
                _ => bail!("cannot tell the language of {script:?}: give --language"),
            };
            let code =
                config::read_text(script).with_context(|| format!("cannot read {script:?}"))?;
            json!({"language": language, "code": code.replace("\r\n", "\n")})
        }
    };
    request["template"] = json!(args.template);
    request["timeout_s"] = json!(args.timeout.as_secs_f64());
    request["output_encoding"] = json!("base64");
    if args.stdin || has_input() {
        let mut input = String::new();
        // A byte past what a request can hold gets the gateway's own refusal.
        let read = std::io::stdin().take((8 << 20) + 1).read_to_string(&mut input);
        read.context("standard input must be UTF-8 text")?;
        request["stdin"] = json!(input);
    }
    Ok(request)
}

/// Whether input is being piped in. A pipe that stays silent may just have been left open.
fn has_input() -> bool {
    let (stdin, wait) = (std::io::stdin(), Timespec { tv_sec: 0, tv_nsec: 500_000_000 });
    !stdin.is_terminal()
        && poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&wait)).is_ok_and(|ready| ready > 0)
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let response = args.gateway.call(Method::POST, "/run/stream", Some(request(&args)?)).await?;
    client::events(response, |event| show(&event, args.timeout)).await
}

fn show(event: &Value, timeout: Duration) -> Result<Option<ExitCode>> {
    let streams: [(_, &mut dyn Write); 2] =
        [("stdout", &mut std::io::stdout()), ("stderr", &mut std::io::stderr())];
    for (name, stream) in streams {
        let data = STANDARD.decode(event[name].as_str().unwrap_or_default())?;
        if stream.write_all(&data).and_then(|()| stream.flush()).is_err() {
            return Ok(Some(ExitCode::from(141))); // As SIGPIPE would end a local program.
        }
    }
    if let Some(error) = event["error"].as_str() {
        bail!("{error}");
    }
    if event["timed_out"] == true {
        eprintln!(
            "simmer: timed out after {}; raise --timeout",
            humantime::format_duration(timeout)
        );
    }
    Ok(event["exit_code"].as_u64().map(|code| ExitCode::from(code as u8)))
}
