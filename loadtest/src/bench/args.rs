//! The command line of `bench`.

use std::path::PathBuf;

use anyhow::ensure;
use clap::ValueEnum;

use super::sections::Section;
use super::workload::Workload;

#[derive(Debug, Clone, clap::Args)]
pub struct BenchArgs {
    /// A root file system with sh, python3, numpy and node; for firecracker it may be an archive
    #[arg(long, value_name = "DIR")]
    pub rootfs: PathBuf,

    /// A root with the packages of the template e2b-desktop; without it, `desktop` is left out
    #[arg(long, value_name = "DIR")]
    pub desktop_rootfs: Option<PathBuf>,

    /// Where the tables, JSON, plots and gateway logs go
    #[arg(long, value_name = "DIR", default_value = "bench-results")]
    pub out: PathBuf,

    #[arg(long, value_enum, default_value_t = Backend::Namespace)]
    pub backend: Backend,

    /// Run these sections [default: all that apply to the backend]
    #[arg(long, value_enum, value_delimiter = ',', value_name = "SECTIONS")]
    pub only: Vec<Section>,

    /// The workloads of `rate` and `latency` [default: all]
    #[arg(long, value_enum, value_delimiter = ',')]
    pub workloads: Vec<Workload>,

    /// The most tenant records in `cluster`, which it compares with a hundredth as many
    /// [default: 1000000, or 20000 with --quick]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1000..=100_000_000))]
    pub records: Option<u64>,

    /// Send far fewer requests, for a first look
    #[arg(long)]
    pub quick: bool,

    /// The CPU is emulated: send few requests, and give times only as ratios
    #[arg(long)]
    pub emulated: bool,

    /// Where the gateways' data folders go; its disk is the one measured
    #[arg(long, value_name = "DIR", default_value = "/var/tmp")]
    pub work_dir: PathBuf,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Backend {
    Namespace,
    Gvisor,
    Firecracker,
}

impl BenchArgs {
    pub fn validate(&self) -> anyhow::Result<()> {
        let firecracker = self.backend == Backend::Firecracker;
        ensure!(firecracker || !self.emulated, "--emulated needs --backend firecracker");
        ensure!(!self.sections().is_empty(), "none of these sections runs on this backend");
        ensure!(
            self.rootfs.is_dir() || (firecracker && self.rootfs.is_file()),
            "--rootfs {:?} is not a folder",
            self.rootfs
        );
        ensure!(rustix::process::geteuid().is_root(), "the benchmark needs root");
        Ok(())
    }

    pub fn sections(&self) -> Vec<Section> {
        let has_root = |section: &Section| {
            *section != Section::Desktop || self.desktop_rootfs.is_some() || !self.only.is_empty()
        };
        chosen(&self.only)
            .filter(|section| section.runs_on(self.backend) && has_root(section))
            .collect()
    }

    pub fn workloads(&self) -> Vec<Workload> {
        chosen(&self.workloads).collect()
    }

    /// A count or a time, for a full run or a short one.
    pub fn size<T>(&self, full: T, short: T) -> T {
        if self.quick || self.emulated { short } else { full }
    }
}

fn chosen<T: ValueEnum + Copy + PartialEq>(named: &[T]) -> impl Iterator<Item = T> {
    T::value_variants().iter().copied().filter(|value| named.is_empty() || named.contains(value))
}

/// A value as the command line spells it.
pub fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is hidden").get_name().to_owned()
}
