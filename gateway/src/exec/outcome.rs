//! How an exec has ended, as replies say it.

use std::collections::BTreeMap;

use serde::Serialize;
use simmer_judge::Compile;
use simmer_pool::Activation;
use simmer_protocol::{Cost, Exit, Limit};
use utoipa::ToSchema;

use super::output::Encoding;
use crate::call::timestamp;
use crate::error::{ApiError, Result};

/// Linux's names, in the order of their numbers from 1.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT \
    CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

pub fn signal_number(name: &str) -> Option<i32> {
    let short = name.strip_prefix("SIG").unwrap_or(name);
    (1..).zip(SIGNALS.split(' ')).find(|(_, known)| *known == short).map(|(number, _)| number)
}

pub fn signal_name(number: i32) -> String {
    let known = (1..).zip(SIGNALS.split(' ')).find(|(known, _)| *known == number);
    known.map_or_else(|| format!("SIG{number}"), |(_, name)| format!("SIG{name}"))
}

#[derive(Serialize, ToSchema)]
#[schema(as = Activation)]
pub struct ActivationReply {
    /// `warm`, `cold`, `resume` or `active`.
    source: &'static str,
    /// The time from the request's arrival to a ready sandbox.
    ms: f64,
    /// `memory`, `disk` or `storage`.
    #[serde(skip_serializing_if = "Option::is_none")]
    woken_from: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    memory_preserved: Option<bool>,
    /// Its host was lost. It has what was written before this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    recovered_from: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) prestarted: Option<bool>,
}

impl From<Activation> for ActivationReply {
    fn from(activation: Activation) -> Self {
        let Activation { source, took, woken_from, memory_preserved, recovered_from_ms } =
            activation;
        let recovered_from = recovered_from_ms.map(timestamp);
        let (ms, woken_from) =
            (took.as_micros() as f64 / 1000.0, woken_from.map(|place| place.name()));
        Self {
            source: source.name(),
            ms,
            woken_from,
            memory_preserved,
            recovered_from,
            prestarted: None,
        }
    }
}

/// This covers all of a program's processes.
#[derive(Serialize, ToSchema)]
#[schema(as = ExecUsage)]
pub struct Usage {
    cpu_ms: f64,
    wall_ms: f64,
    peak_memory_kib: u64,
}

impl From<Cost> for Usage {
    fn from(Cost { cpu_us, wall_us, peak_memory_kib }: Cost) -> Self {
        Self { cpu_ms: cpu_us as f64 / 1000.0, wall_ms: wall_us as f64 / 1000.0, peak_memory_kib }
    }
}

#[derive(Default, Serialize, ToSchema)]
pub struct Measures {
    /// This is null if the program did not run.
    usage: Option<Usage>,
    /// The name of the signal that ended it.
    signal: Option<String>,
    /// A key of `limits`, or `timeout_s`.
    limit_hit: Option<&'static str>,
}

impl From<Exit> for Measures {
    fn from(exit: Exit) -> Self {
        let name = |limit| match limit {
            Limit::Timeout | Limit::Starved => "timeout_s",
            Limit::Cpu => "cpu_time_s",
            Limit::Memory => "memory_mib",
            Limit::Processes => "processes",
            Limit::Output => "output_bytes",
            Limit::File => "file_bytes",
        };
        Self {
            usage: exit.cost.map(Usage::from),
            signal: exit.signal.map(signal_name),
            limit_hit: exit.limit.map(name),
        }
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = Compile)]
pub struct CompileReply {
    stdout: String,
    stderr: String,
    exit_code: i32,
    /// If so, the rest is what the first build gave.
    cached: bool,
    #[serde(flatten)]
    measures: Measures,
}

impl From<&Compile> for CompileReply {
    fn from(Compile { output, is_cached }: &Compile) -> Self {
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| Encoding::Utf8.whole(it));
        Self {
            stdout,
            stderr,
            exit_code: output.exit.code,
            cached: *is_cached,
            measures: output.exit.into(),
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Collected {
    pub base64: String,
}

#[derive(Default, Serialize, ToSchema)]
pub struct Outcome {
    pub exit_code: i32,
    pub timed_out: bool,
    pub out_of_memory: bool,
    /// The sandbox's processes that were killed for memory meanwhile, the program included.
    pub oom_kills: u64,
    #[serde(flatten)]
    pub measures: Measures,
    /// There is none after a failed build.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub activation: Option<ActivationReply>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compile: Option<CompileReply>,
    /// What `collect` has found.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub files: Option<BTreeMap<String, Collected>>,
    /// Whether any that it named was left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub files_truncated: Option<bool>,
}

/// Gives a stream's last event.
pub fn finished(outcome: Result<impl Serialize>) -> String {
    let mut event = match outcome {
        Ok(outcome) => serde_json::json!(outcome),
        Err(ApiError { code, message, .. }) => {
            serde_json::json!({"exit_code": -1, "error": message, "code": code.name()})
        }
    };
    event["finished"] = true.into();
    event.to_string()
}
