//! Spans for traces. They are below the level of the log, and cost nothing until `cli` exports them.

use std::time::{Duration, Instant};

use simmer_protocol::Exit;
use tracing::Span;
use tracing::field::Empty;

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
    pub fn begin(sandbox_id: &str) -> Self {
        Self(Open(tracing::debug_span!(
            target: TARGET,
            "execution",
            simmer.sandbox_id = sandbox_id,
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

/// Records how long each phase of a start takes.
pub struct Phases<'a> {
    template: &'a str,
    since: Instant,
}

impl<'a> Phases<'a> {
    pub fn new(template: &'a str) -> Self {
        Self { template, since: Instant::now() }
    }

    pub fn finish(&mut self, phase: &'static str) {
        let since = std::mem::replace(&mut self.since, Instant::now());
        let template = self.template.to_owned();
        metrics::histogram!("simmer_boot_seconds", "template" => template, "phase" => phase)
            .record(self.since - since);
    }
}
