//! Load generator, peer comparison and reports.
//!
//! A [`driver`] calls an operation on a schedule and gathers the outcomes in a [`measurement`].
//! Neither knows about HTTP: the scenarios supply operations that call a gateway.

mod args;
mod bench;
pub mod client;
mod compare;
pub mod driver;
mod execute;
pub mod measurement;
pub mod outcome;
pub mod plot;
pub mod program;
mod report;
mod scenario;
pub mod schedule;
pub mod search;
pub mod stats;
pub mod table;
mod thresholds;
mod units;
mod watch;

use std::io::Write;
use std::process::ExitCode;

pub use args::Args;
use futures_util::future::LocalBoxFuture;

/// Apart from 1 and 2, so that a script can tell a slow gateway from a test that never ran.
const THRESHOLD_MISSED: u8 = 3;
const INTERRUPTED: u8 = 130;

/// Runs `simmer loadtest`. It is boxed so that it is compiled here, and not with the binary.
pub fn run(args: Args) -> LocalBoxFuture<'static, anyhow::Result<ExitCode>> {
    Box::pin(run_with_output(args, std::io::stdout()))
}

/// This is like [`run`], but prints to `out`.
pub async fn run_with_output(args: Args, mut out: impl Write) -> anyhow::Result<ExitCode> {
    match &args.command {
        Some(args::Command::Compare(compare)) => {
            let comparison = compare::files(compare)?;
            print(&mut out, &comparison.text)?;
            return Ok(exit_code(comparison.regressions.is_empty()));
        }
        Some(args::Command::Bench(bench)) => return bench::run(bench, &mut out).await,
        None => {}
    }

    args.validate()?;
    let report = execute::load_test(&args).await?;
    // The files matter more than the table, so a closed stdout must not prevent them.
    let printed = if args.json_to_stdout() { Ok(()) } else { print(&mut out, &report.to_text()) };
    match &args.json {
        Some(_) if args.json_to_stdout() => print(&mut out, &report.to_json()?)?,
        Some(path) => report::save(path, &report.to_json()?)?,
        None => {}
    }
    if let Some(path) = &args.html {
        report::save(path, &report.to_html()?)?;
    }
    printed?;
    if report.interrupted {
        return Ok(ExitCode::from(INTERRUPTED));
    }
    Ok(exit_code(report.violations.is_empty()))
}

fn exit_code(passed: bool) -> ExitCode {
    if passed { ExitCode::SUCCESS } else { ExitCode::from(THRESHOLD_MISSED) }
}

/// Unlike `print!`, survives `| head`.
fn print(out: &mut impl Write, text: &str) -> std::io::Result<()> {
    match out.write_all(text.as_bytes()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}
