//! The `simmer` binary: commands, configuration and wiring.

mod backends;
mod backup;
mod client;
mod cluster;
mod config;
mod doctor;
mod env;
mod host;
mod logs;
mod manage;
mod mcp;
mod progress;
mod purge;
mod remote;
mod rootless;
mod serve;
mod template;
mod traces;
mod trial;
mod variables;
mod wiring;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};

use crate::manage::{access, sandboxes, services, usage};
use crate::traces::Traces;

/// Runs untrusted code in sandboxes that are already waiting.
#[derive(Parser)]
#[command(name = "simmer", version)]
enum Command {
    /// Start the gateway
    Serve(serve::Args),
    /// Run a script or a command in a fresh sandbox
    Run(remote::exec::Run),
    /// Judge a solution on a folder of test cases
    Judge(remote::judge::Args),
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
    /// Keep processes running in a sandbox, and read their logs
    Service(manage::Args<services::Service>),
    /// Run commands in a sandbox at set times
    Schedule(manage::Args<services::Schedule>),
    /// Keep files that outlive sandboxes, and versions of them
    Workspace(manage::Args<manage::workspaces::Workspace>),
    /// Sum what sandboxes have used
    Usage(usage::Usage),
    /// List what has happened to sandboxes
    Events(usage::Events),
    /// Have events sent to your server
    Webhook(manage::Args<usage::Webhook>),
    /// List and size the pools
    Pool(manage::Args<sandboxes::Pool>),
    /// Keep keys that sandboxes use and never see
    Secret(manage::Args<access::Secret>),
    /// Create and revoke API keys
    Key(manage::Args<access::Key>),
    /// Manage teams and their quotas
    Team(manage::Args<access::Team>),
    /// List, drain and remove a cluster's hosts
    Host(manage::Args<manage::hosts::Host>),
    /// Watch latency, pools and memory, or the busiest tenants
    Top(manage::top::Args),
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
    /// Write the data folder to a file, whether or not its gateway runs
    Backup(backup::Backup),
    /// Make a data folder from a backup
    Restore(backup::Args),
    /// Move a stopped gateway's records into an empty PostgreSQL database
    Migrate(cluster::Migrate),
    /// Move a stopped gateway's data folder from the namespace backend to gvisor
    Convert(config::Location),
    /// Started by a gateway in a cluster
    #[command(hide = true)]
    Watchdog { data_dir: PathBuf },
    /// Print every route's method and path
    #[command(hide = true)]
    Routes,
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    Man { folder: PathBuf },
    /// Put a gateway under load, and check every answer
    Loadtest(Box<simmer_loadtest::Args>),
}

fn main() -> ExitCode {
    start(Command::parse()).unwrap_or_else(|error| {
        eprintln!("simmer: {error:#}");
        ExitCode::FAILURE
    })
}

/// Does first what must be done before there are threads.
fn start(command: Command) -> Result<ExitCode> {
    match &command {
        Command::Serve(args) => {
            let config = args.prepare()?;
            let traces = Traces::start(&config.traces)?;
            let serving = serve::run(args, &config, traces.is_some());
            return run(traces, serving).map(|()| ExitCode::SUCCESS);
        }
        Command::Watchdog { data_dir } => {
            return simmer_runtime::watchdog::watch(data_dir).map(|()| ExitCode::SUCCESS);
        }
        Command::Doctor(location) => {
            return run(None, doctor::run(location, rootless::enter(location)));
        }
        Command::Purge(purge::Args { location, .. })
        | Command::Backup(backup::Backup { gateway: client::Args { location, .. }, .. })
        | Command::Restore(backup::Args { location, .. }) => rootless::enter(location)?,
        _ => {}
    }
    run(None, dispatch(command))
}

fn run<T>(traces: Option<Traces>, work: impl Future<Output = Result<T>>) -> Result<T> {
    let _flush = logs::start(traces.as_ref());
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    traces.into_iter().for_each(Traces::flush);
    outcome
}

async fn dispatch(command: Command) -> Result<ExitCode> {
    match command {
        Command::Serve(_) | Command::Doctor(_) | Command::Watchdog { .. } => {
            unreachable!("`start` runs these")
        }
        Command::Migrate(args) => cluster::migrate(args).await?,
        Command::Convert(location) => backends::convert(location).await?,
        Command::Template(command) => template::run(command).await?,
        Command::Env(args) => env::run(args).await?,
        Command::Mcp(args) => mcp::run(args).await?,
        Command::Purge(args) => purge::run(args).await?,
        Command::Run(args) => return remote::exec::run(args).await.map(Into::into),
        Command::Judge(args) => return remote::judge::run(args).await.map(Into::into),
        Command::Shell(args) => return remote::exec::shell(args).await.map(Into::into),
        Command::Exec(args) => return remote::exec::exec(args).await.map(Into::into),
        Command::Cp(args) => remote::copy::run(args).await?,
        Command::PortForward(args) => remote::forward::run(args).await?,
        Command::Sandbox(args) => {
            args.output.show(args.command.with_id(&args.output.gateway).await?.call()?).await?
        }
        Command::Tenant(args) => args.output.show(args.command.call()?).await?,
        Command::Service(args) => services::service(args).await?,
        Command::Schedule(args) => {
            args.output.show(args.command.call(&args.output.gateway).await?).await?
        }
        Command::Workspace(args) => args.output.show(args.command.call()).await?,
        Command::Usage(args) => usage::usage(args).await?,
        Command::Events(args) => usage::events(args).await?,
        Command::Webhook(args) => args.output.show(args.command.call()).await?,
        Command::Pool(args) => args.output.show(args.command.call()).await?,
        Command::Secret(args) => args.output.show(args.command.call()?).await?,
        Command::Key(args) => args.output.show(args.command.call()).await?,
        Command::Team(args) => args.output.show(args.command.call()).await?,
        Command::Host(args) => manage::hosts::run(args).await?,
        Command::Top(args) => manage::top::run(args).await?,
        Command::Backup(args) => backup::backup(args).await?,
        Command::Restore(args) => backup::restore(args)?,
        Command::Routes => println!("{}", simmer_gateway::route_list().join("\n")),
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
        Command::Loadtest(mut args) => {
            let data_dir = config::Location::from_environment().load()?.data_dir;
            // A dialect's server may be a stranger's, which must not be sent this host's admin key.
            if !args.is_for_any_server() {
                args.url = args.url.or_else(|| client::stored(&data_dir, client::URL_FILE));
                args.api_key = args.api_key.or_else(|| client::stored(&data_dir, client::KEY_FILE));
            }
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
