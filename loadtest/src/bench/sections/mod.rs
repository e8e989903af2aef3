//! The sections of the benchmark, one to a file.

mod activation;
mod burst;
mod cluster;
mod customers;
mod desktop;
mod endurance;
mod files;
mod gvisor;
mod holder;
mod idle;
mod images;
mod judging;
mod latency;
mod neighbours;
mod network;
mod overload;
mod rate;
mod tenants;

use super::Bench;
use super::args::Backend;
use super::findings::Findings;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Section {
    /// The highest sustained rate, and CPU time per request
    Rate,
    /// Request to output, beside no sandbox, bubblewrap, runc and runsc
    Latency,
    /// Cases a second, cached builds, the figures of usage, and verdicts under load
    Judging,
    /// 100 requests at once
    Burst,
    /// Five times the sustained rate
    Overload,
    /// The gateway's memory over 100,000 runs
    Endurance,
    /// 100 MiB up and down
    Files,
    /// Claims with rules and a secret, and traffic through the gateway
    Network,
    /// One tenant's tail while another spins, forks, allocates, fills its disk or floods
    Neighbours,
    /// Pulls and builds, and claims of a large image and of a web server
    Images,
    /// The cost of waking a tenant, and of keeping 1,000 paused
    Tenants,
    /// An upgrade, a mount, a month's usage, and how well CPU is counted
    Customers,
    /// With --desktop-rootfs: a first screenshot, and a click beside xdotool and scrot
    Desktop,
    /// The gateway's CPU with 10,000 tenants that are long paused
    Idle,
    /// The cost of a paused tenant whose process holds 50 MiB
    Holder,
    /// Warm, cold, woken from memory and woken from disk
    Activation,
    /// On gvisor: claims, rates and wakes beside `runsc` itself, and the cost of system calls
    Gvisor,
    /// Forwarding, uploads and routing among many records, on PostgreSQL and SeaweedFS
    Cluster,
}

impl Section {
    pub fn title(self) -> &'static str {
        match self {
            Self::Rate => "Sustained rate",
            Self::Latency => "Latency",
            Self::Judging => "Judging",
            Self::Burst => "Burst",
            Self::Overload => "Overload",
            Self::Endurance => "Endurance",
            Self::Files => "Files",
            Self::Network => "Network",
            Self::Neighbours => "Noisy neighbours",
            Self::Images => "Images",
            Self::Tenants => "Tenants",
            Self::Customers => "Upgrades, mounts and usage",
            Self::Desktop => "Desktop",
            Self::Idle => "Long-paused tenants",
            Self::Holder => "A tenant that holds 50 MiB",
            Self::Activation => "Activation",
            Self::Gvisor => "gVisor",
            Self::Cluster => "Cluster",
        }
    }

    pub fn runs_on(self, backend: Backend) -> bool {
        match self {
            Self::Holder | Self::Activation => true,
            Self::Gvisor => backend == Backend::Gvisor,
            _ => backend == Backend::Namespace,
        }
    }

    pub(super) async fn run(self, bench: &mut Bench, found: &mut Findings) -> anyhow::Result<()> {
        match self {
            Self::Rate => rate::run(bench, found).await,
            Self::Latency => latency::run(bench, found).await,
            Self::Judging => judging::run(bench, found).await,
            Self::Burst => burst::run(bench, found).await,
            Self::Overload => overload::run(bench, found).await,
            Self::Endurance => endurance::run(bench, found).await,
            Self::Files => files::run(bench, found).await,
            Self::Network => tokio::task::block_in_place(|| network::run(bench, found)),
            Self::Neighbours => tokio::task::block_in_place(|| neighbours::run(bench, found)),
            Self::Images => images::run(bench, found).await,
            Self::Tenants => tenants::run(bench, found).await,
            Self::Customers => customers::run(bench, found).await,
            Self::Desktop => desktop::run(bench, found).await,
            Self::Idle => idle::run(bench, found).await,
            Self::Holder => holder::run(bench, found).await,
            Self::Activation => activation::run(bench, found).await,
            Self::Gvisor => gvisor::run(bench, found).await,
            Self::Cluster => tokio::task::block_in_place(|| cluster::run(bench, found)),
        }
    }
}
