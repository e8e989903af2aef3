//! The flags that choose and shape a scenario.

use std::fmt;
use std::time::Duration;

use clap::value_parser;
use humantime::format_duration;

use crate::program::Language;
use crate::units;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Kind {
    /// A fresh sandbox for each request, through /run
    Run,
    /// Create a sandbox, exec in it, delete it
    Lifecycle,
    /// Exec as one of many tenants, some popular and some idle
    Tenants,
    /// Pause and resume a sandbox, then check its files
    Pause,
    /// Fork a sandbox, check each child, delete them
    Fork,
    /// Upload a file, download it and compare
    Files,
    /// Judge a new submission on many cases, through /judge
    Judge,
    /// The same with a call for each case, on any server of Judge0's dialect; --url is its base
    Judge0,
    /// The same for Piston's
    Piston,
    /// The same for SandboxFusion's
    Sandboxfusion,
}

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Scenario")]
pub struct Options {
    /// What each request does
    #[arg(long, value_enum, default_value_t = Kind::Run)]
    pub scenario: Kind,

    /// Template of the sandboxes; the dialects cannot name one [default: the gateway's]
    #[arg(long, value_name = "NAME")]
    pub template: Option<String>,

    /// Language of the generated programs
    #[arg(long, value_enum, default_value_t = Language::Sh)]
    pub language: Language,

    /// Code to run before each program, such as 'import numpy'; it must print nothing
    #[arg(long, value_name = "CODE")]
    pub prelude: Option<String>,

    /// judge and the dialects: cases for each submission
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = value_parser!(u32).range(1..=1000))]
    pub cases: u32,

    /// tenants: how many
    #[arg(long, value_name = "N", default_value_t = 20,
        value_parser = value_parser!(u32).range(1..=100_000))]
    pub tenants: u32,

    /// tenants: Zipf exponent of their popularity; 0 makes all equal
    #[arg(long, default_value = "1", value_parser = units::skew)]
    pub skew: f64,

    /// tenants: each is in turn busy and silent for this long; 0s for never silent
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = units::duration)]
    pub idle_gap: Duration,

    /// tenants: idle time after which the gateway pauses one; 0s for never
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = units::duration)]
    pub idle_pause: Duration,

    /// pause, fork, files: how many sandboxes take the requests in turn
    #[arg(long, value_name = "N", default_value_t = 4,
        value_parser = value_parser!(u32).range(1..=10_000))]
    pub sandboxes: u32,

    /// fork: children per request
    #[arg(long, value_name = "N", default_value_t = 2,
        value_parser = value_parser!(u32).range(1..=1000))]
    pub fork_count: u32,

    /// files: size of the file
    #[arg(long, value_name = "SIZE", default_value = "1MiB", value_parser = units::size)]
    pub file_size: usize,
}

impl Options {
    /// Whether the server need not be a gateway of ours.
    pub fn is_dialect(&self) -> bool {
        matches!(self.scenario, Kind::Judge0 | Kind::Piston | Kind::Sandboxfusion)
    }

    /// Gives the header in which such a server looks for a key.
    pub fn key_header(&self) -> &'static str {
        match self.scenario {
            Kind::Judge0 => "x-auth-token",
            Kind::Piston | Kind::Sandboxfusion => "authorization",
            _ => "x-api-key",
        }
    }

    pub fn file_bytes(&self) -> Option<usize> {
        (self.scenario == Kind::Files).then_some(self.file_size)
    }
}

/// Names every setting that affects the result, so that two runs can be told to be alike.
impl fmt::Display for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tenants, skew, sandboxes, fork_count, file_size, .. } = self;
        match self.scenario {
            Kind::Run => write!(f, "run"),
            Kind::Lifecycle => write!(f, "lifecycle"),
            Kind::Judge => write!(f, "judge ({} cases)", self.cases),
            Kind::Judge0 => write!(f, "judge0 ({} cases)", self.cases),
            Kind::Piston => write!(f, "piston ({} cases)", self.cases),
            Kind::Sandboxfusion => write!(f, "sandboxfusion ({} cases)", self.cases),
            Kind::Tenants => {
                let (gap, pause) =
                    (format_duration(self.idle_gap), format_duration(self.idle_pause));
                write!(f, "tenants ({tenants}, skew {skew}, idle gap {gap}, idle pause {pause})")
            }
            Kind::Pause => write!(f, "pause ({sandboxes} sandboxes)"),
            Kind::Fork => write!(f, "fork ({sandboxes} sandboxes, {fork_count} children)"),
            Kind::Files => write!(f, "files ({sandboxes} sandboxes, {file_size} bytes)"),
        }?;
        if self.scenario != Kind::Files {
            write!(f, ", {}", self.language.name())?;
            if let Some(prelude) = &self.prelude {
                write!(f, " after {prelude:?}")?;
            }
        }
        match &self.template {
            Some(template) => write!(f, ", template {template}"),
            None => Ok(()),
        }
    }
}
