//! The log on standard error: lines for a terminal, and JSON otherwise.

use std::io::IsTerminal;

use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt, registry};

use crate::traces::Traces;

/// The log is flushed when the result is dropped.
pub fn start(traces: Option<&Traces>) -> WorkerGuard {
    // A reader that falls behind must cost log lines, not stall requests.
    let (writer, flush) =
        NonBlockingBuilder::default().buffered_lines_limit(8192).finish(std::io::stderr());
    let filter =
        EnvFilter::try_from_env("SIMMER_LOG").unwrap_or_else(|_| "warn,simmer=info".into());
    let lines = fmt::layer().with_target(false).with_writer(writer);
    let lines = match std::io::stderr().is_terminal() {
        true => lines.boxed(),
        false => lines.json().flatten_event(true).boxed(),
    };
    match traces {
        Some(traces) => registry().with(lines.with_filter(filter)).with(traces.layer()).init(),
        None => registry().with(lines).with(filter).init(),
    }
    flush
}
