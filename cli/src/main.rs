//! The `simmer` binary: commands, configuration and wiring.

mod client;
mod config;
mod doctor;
mod env;
mod host;
mod mcp;
mod purge;
mod run;
mod serve;
mod template;

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use tracing_subscriber::EnvFilter;

/// Runs untrusted code in sandboxes that are already waiting.
#[derive(Parser)]
#[command(name = "simmer", version)]
enum Command {
    /// Start the gateway
    Serve(serve::Args),
    /// Run a script or a command in a fresh sandbox
    Run(run::Args),
    /// Build, import and list templates
    #[command(subcommand)]
    Template(template::Command),
    /// Print the variables that point an SDK at the gateway, for `eval`
    Env(env::Args),
    /// Serve MCP tools on standard input and output
    Mcp(mcp::Args),
    /// Say what this host can do, and how to fix what it cannot
    Doctor(config::Location),
    /// Destroy every sandbox of a stopped gateway
    Purge(purge::Args),
    /// Put a gateway under load, and check every answer
    Loadtest(Box<simmer_loadtest::Args>),
}

fn main() -> ExitCode {
    let command = Command::parse();
    // A reader that falls behind must cost log lines, not stall requests.
    let (writer, _flush) = tracing_appender::non_blocking::NonBlockingBuilder::default()
        .buffered_lines_limit(8192)
        .finish(std::io::stderr());
    let filter =
        EnvFilter::try_from_env("SIMMER_LOG").unwrap_or_else(|_| "warn,simmer=info".into());
    let logs =
        tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(writer);
    if std::io::stderr().is_terminal() {
        logs.init();
    } else {
        logs.json().flatten_event(true).init();
    }
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(dispatch(command));
        runtime.shutdown_background();
        outcome
    });
    outcome.unwrap_or_else(|error| {
        eprintln!("simmer: {error:#}");
        ExitCode::FAILURE
    })
}

async fn dispatch(command: Command) -> Result<ExitCode> {
    match command {
        Command::Serve(args) => serve::run(args).await?,
        Command::Template(command) => template::run(command).await?,
        Command::Env(args) => env::run(args).await?,
        Command::Mcp(args) => mcp::run(args).await?,
        Command::Purge(args) => purge::run(args).await?,
        Command::Run(args) => return run::run(args).await,
        Command::Doctor(location) => return doctor::run(&location).await,
        Command::Loadtest(mut args) => {
            let data_dir = config::Location::from_environment().load()?.data_dir;
            args.url = args.url.or_else(|| client::stored(&data_dir, client::URL_FILE));
            args.api_key = args.api_key.or_else(|| client::stored(&data_dir, client::KEY_FILE));
            return simmer_loadtest::run(*args).await;
        }
    }
    Ok(ExitCode::SUCCESS)
}
