//! The `simmer` binary: commands, configuration and wiring.

mod backup;
mod client;
mod config;
mod doctor;
mod env;
mod host;
mod manage;
mod mcp;
mod progress;
mod purge;
mod remote;
mod serve;
mod template;
mod variables;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use tracing_subscriber::EnvFilter;

use crate::manage::{access, sandboxes};

/// Runs untrusted code in sandboxes that are already waiting.
#[derive(Parser)]
#[command(name = "simmer", version)]
enum Command {
    /// Start the gateway
    Serve(serve::Args),
    /// Run a script or a command in a fresh sandbox
    Run(remote::exec::Run),
    /// Open a shell in a sandbox
    Shell(remote::exec::Shell),
    /// Run a command in a lasting sandbox or a tenant
    Exec(remote::exec::Exec),
    /// Copy files to or from a sandbox
    Cp(remote::copy::Args),
    /// Reach a port in a sandbox from this machine
    PortForward(remote::forward::Args),
    /// Create, list, pause and fork lasting sandboxes
    Sandbox(manage::Args<sandboxes::Sandbox>),
    /// Create, list and delete tenants
    Tenant(manage::Args<sandboxes::Tenant>),
    /// List and size the pools
    Pool(manage::Args<sandboxes::Pool>),
    /// Keep keys that sandboxes use and never see
    Secret(manage::Args<access::Secret>),
    /// Create and revoke API keys
    Key(manage::Args<access::Key>),
    /// Create and list teams
    Team(manage::Args<access::Team>),
    /// Watch latency, pools and memory
    Top(manage::Output),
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
    /// Write a stopped gateway's data folder to a file
    Backup(backup::Args),
    /// Make a data folder from a backup
    Restore(backup::Args),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    Man { folder: PathBuf },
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
        Command::Run(args) => return remote::exec::run(args).await.map(Into::into),
        Command::Shell(args) => return remote::exec::shell(args).await.map(Into::into),
        Command::Exec(args) => return remote::exec::exec(args).await.map(Into::into),
        Command::Cp(args) => remote::copy::run(args).await?,
        Command::PortForward(args) => remote::forward::run(args).await?,
        Command::Sandbox(args) => args.output.show(args.command.call()?).await?,
        Command::Tenant(args) => args.output.show(args.command.call()?).await?,
        Command::Pool(args) => args.output.show(args.command.call()).await?,
        Command::Secret(args) => args.output.show(args.command.call()?).await?,
        Command::Key(args) => args.output.show(args.command.call()).await?,
        Command::Team(args) => args.output.show(args.command.call()).await?,
        Command::Top(output) => manage::top::run(output).await?,
        Command::Backup(args) => backup::backup(args).await?,
        Command::Restore(args) => backup::restore(args)?,
        Command::Completions { shell } => {
            clap_complete::generate(
                shell,
                &mut Command::command(),
                "simmer",
                &mut std::io::stdout(),
            );
        }
        Command::Man { folder } => {
            std::fs::create_dir_all(&folder)?;
            clap_mangen::generate_to(Command::command(), folder)?;
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_options_clash() {
        Command::command().debug_assert();
    }
}
