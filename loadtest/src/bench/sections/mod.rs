//! The sections of the benchmark, one to a file.

mod activation;
mod burst;
mod cluster;
mod endurance;
mod files;
mod holder;
mod idle;
mod images;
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
    /// The gateway's CPU with 10,000 tenants that are long paused
    Idle,
    /// The cost of a paused tenant whose process holds 50 MiB
    Holder,
    /// Warm, cold, woken from memory and woken from disk
    Activation,
    /// Forwarding, uploads and routing among many records, on PostgreSQL and SeaweedFS
    Cluster,
}

impl Section {
    pub fn title(self) -> &'static str {
        match self {
            Self::Rate => "Sustained rate",
            Self::Latency => "Latency",
            Self::Burst => "Burst",
            Self::Overload => "Overload",
            Self::Endurance => "Endurance",
            Self::Files => "Files",
            Self::Network => "Network",
            Self::Neighbours => "Noisy neighbours",
            Self::Images => "Images",
            Self::Tenants => "Tenants",
            Self::Idle => "Long-paused tenants",
            Self::Holder => "A tenant that holds 50 MiB",
            Self::Activation => "Activation",
            Self::Cluster => "Cluster",
        }
    }

    pub fn runs_on(self, backend: Backend) -> bool {
        backend == Backend::Namespace || matches!(self, Self::Holder | Self::Activation)
    }

    pub(super) async fn run(self, bench: &mut Bench, found: &mut Findings) -> anyhow::Result<()> {
        match self {
            Self::Rate => rate::run(bench, found).await,
            Self::Latency => latency::run(bench, found).await,
            Self::Burst => burst::run(bench, found).await,
            Self::Overload => overload::run(bench, found).await,
            Self::Endurance => endurance::run(bench, found).await,
            Self::Files => files::run(bench, found).await,
            Self::Network => tokio::task::block_in_place(|| network::run(bench, found)),
            Self::Neighbours => tokio::task::block_in_place(|| neighbours::run(bench, found)),
            Self::Images => images::run(bench, found).await,
            Self::Tenants => tenants::run(bench, found).await,
            Self::Idle => idle::run(bench, found).await,
            Self::Holder => holder::run(bench, found).await,
            Self::Activation => activation::run(bench, found).await,
            Self::Cluster => tokio::task::block_in_place(|| cluster::run(bench, found)),
        }
    }
}
