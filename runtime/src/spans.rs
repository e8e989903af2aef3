//! Spans for traces. They are below the level of the log, and cost nothing until `cli` exports them.

use std::time::Duration;

use simmer_protocol::Exit;
use tracing::Span;
use tracing::field::Empty;

use crate::Process;

pub const TARGET: &str = "traces";
/// An event here, with `took_us`, stands for a span that has just ended.
pub const ACTIVATION: &str = "activations";

/// A span that lasts until this is dropped, and not only until it was last entered.
pub struct Open(pub Span);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.in_scope(|| ());
    }
}

pub fn activation(template: &str, source: &str, took: Duration, woken_from: Option<&str>) {
    tracing::debug!(
        target: ACTIVATION,
        took_us = took.as_micros() as u64,
        simmer.template = template,
        simmer.source = source,
        simmer.woken_from = woken_from,
    );
}

/// One program's run.
pub struct Execution(Open);

impl Execution {
    pub fn begin(process: &Process) -> Self {
        Self(Open(tracing::debug_span!(
            target: TARGET,
            "execution",
            simmer.sandbox_id = process.id,
            simmer.prestarted = Empty,
            simmer.timed_out = Empty,
            simmer.out_of_memory = Empty,
            process.exit.code = Empty,
        )))
    }

    pub fn exited(&self, exit: &Exit, prestarted: bool) {
        let Open(span) = &self.0;
        span.record("simmer.prestarted", prestarted)
            .record("simmer.timed_out", exit.timed_out)
            .record("simmer.out_of_memory", exit.out_of_memory)
            .record("process.exit.code", exit.code);
    }
}
