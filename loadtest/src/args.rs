//! The command line.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use clap::value_parser;

use crate::driver::Plan;
use crate::schedule::{Arrivals, Load};
use crate::{bench, compare, scenario, thresholds, units};

const DEFAULT_DURATION: Duration = Duration::from_secs(10);
/// With `--requests` alone the count ends the run, and this only keeps it bounded.
const DURATION_WHEN_COUNTING: Duration = Duration::from_secs(600);
const DEFAULT_REQUESTS: u64 = 1_000_000;

/// Put load on a gateway, check every answer and report the latency.
#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    pub(crate) command: Option<Command>,

    /// The gateway [default: the data folder's, or http://127.0.0.1:8787]
    #[arg(long, env = "SIMMER_URL")]
    pub url: Option<String>,

    /// API key; an admin key adds pool depth to the report
    #[arg(long, env = "SIMMER_API_KEY", hide_env_values = true, value_name = "KEY")]
    pub api_key: Option<String>,

    /// Write the results as JSON; `-` prints them instead of the table
    #[arg(long, value_name = "FILE")]
    pub(crate) json: Option<PathBuf>,

    /// Write a self-contained HTML report
    #[arg(long, value_name = "FILE")]
    pub(crate) html: Option<PathBuf>,

    /// Hide the progress bar
    #[arg(long, short)]
    pub(crate) quiet: bool,

    #[command(flatten)]
    pub(crate) load: LoadArgs,

    #[command(flatten)]
    pub(crate) scenario: scenario::Options,

    #[command(flatten)]
    pub(crate) thresholds: thresholds::Thresholds,
}

impl Args {
    /// Whether the scenario speaks a dialect that other servers do too.
    pub fn is_for_any_server(&self) -> bool {
        self.scenario.is_dialect()
    }
}

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Compare two result files written with --json
    Compare(compare::CompareArgs),
    /// Start gateways and measure them beside other sandboxes and against targets (needs root)
    Bench(bench::BenchArgs),
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Load")]
pub(crate) struct LoadArgs {
    /// Open loop: requests per second, however slow the answers are
    #[arg(long, default_value = "20", value_parser = units::rate)]
    pub rate: f64,

    /// Spacing of open-loop requests
    #[arg(long, value_enum, default_value_t = Arrivals::Constant)]
    pub arrivals: Arrivals,

    /// Closed loop: N clients that each wait for an answer before asking again
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000),
        conflicts_with_all = ["rate", "arrivals", "burst", "burst_gap", "search", "max_rate", "max_in_flight"])]
    pub concurrency: Option<u32>,

    /// Send N requests at once, every --burst-gap
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000),
        conflicts_with_all = ["rate", "arrivals", "search", "max_rate"])]
    pub burst: Option<u32>,

    /// Time from the start of one burst to the next
    #[arg(long, value_name = "TIME", default_value = "2s", requires = "burst",
        value_parser = units::positive_duration)]
    pub burst_gap: Duration,

    /// Find the highest rate that meets --max-p99 and the other thresholds, starting at --rate
    #[arg(long, requires = "max_p99", conflicts_with_all = ["min_goodput", "requests"])]
    pub search: bool,

    /// The highest rate that the search tries
    #[arg(long, value_name = "RATE", default_value = "10000", requires = "search",
        value_parser = units::rate)]
    pub max_rate: f64,

    /// How long to send; in a search, per rate [default: 10s, or 10m with --requests]
    #[arg(long, value_name = "TIME", value_parser = units::positive_duration)]
    pub duration: Option<Duration>,

    /// Stop after N requests [default: 1000000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=100_000_000))]
    pub requests: Option<u64>,

    /// A request that is due while N are unanswered counts as an error
    #[arg(long, value_name = "N", default_value_t = 512,
        value_parser = value_parser!(u32).range(1..=100_000))]
    pub max_in_flight: u32,

    /// A request that takes longer counts as an error
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = units::positive_duration)]
    pub timeout: Duration,
}

impl LoadArgs {
    pub fn plan(&self) -> Plan {
        let load = match (self.concurrency, self.burst) {
            (Some(clients), _) => Load::Closed { clients },
            (None, Some(size)) => Load::Burst { size, gap: self.burst_gap },
            (None, None) => Load::Open { rate: self.rate, arrivals: self.arrivals },
        };
        let fallback = self.requests.map_or(DEFAULT_DURATION, |_| DURATION_WHEN_COUNTING);
        Plan {
            load,
            duration: self.duration.unwrap_or(fallback),
            max_requests: self.requests.unwrap_or(DEFAULT_REQUESTS),
            max_in_flight: self.max_in_flight,
            timeout: self.timeout,
        }
    }
}

impl Args {
    pub(crate) fn json_to_stdout(&self) -> bool {
        self.json.as_deref() == Some(Path::new("-"))
    }

    /// Catches, before any load is sent, what would otherwise spoil a finished run.
    pub(crate) fn validate(&self) -> anyhow::Result<()> {
        let LoadArgs { burst, max_in_flight, search, rate, max_rate, .. } = self.load;
        ensure!(
            burst.is_none_or(|size| size <= max_in_flight),
            "--burst is larger than --max-in-flight ({max_in_flight}); raise that too"
        );
        ensure!(!search || rate <= max_rate, "--rate ({rate}) is above --max-rate ({max_rate})");
        ensure!(self.json.is_none() || self.json != self.html, "--json and --html name one file");
        for path in self.json.iter().chain(&self.html) {
            let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
            ensure!(folder.is_none_or(Path::is_dir), "cannot write {path:?}: no such folder");
            ensure!(!path.is_dir(), "cannot write {path:?}: it is a folder");
        }
        Ok(())
    }
}
