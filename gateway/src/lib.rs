//! The HTTP edge: authentication, routes and metrics. Handlers only translate; what they ask
//! for happens in the crates beneath.

mod access;
mod api;
mod bounded;
mod call;
mod cluster;
mod connection_limit;
mod console;
mod desktop;
mod dispatch;
mod e2b;
mod egress;
mod error;
mod exec;
mod guard;
mod headers;
mod interpreter;
mod job_work;
mod json_error;
mod judging;
mod mcp;
mod mounts;
mod ops;
mod preview;
mod reference;
mod router;
mod routes;
mod runners;
mod server;
mod table;
mod telemetry;
mod unread;

use std::sync::Arc;

use simmer_cluster::{Cluster, Reporter};
use simmer_egress::Egress;
use simmer_judge::Runner;
use simmer_pool::{Admission, Pools};
use simmer_runtime::Backend;
use simmer_sandboxes::{
    Backups, Contents, Creator, Directory, DiskWatch, Mounter, Registry, Resizer, Sandboxes,
    Services, Snapshots, Upgrader, Webhooks, Workspaces,
};
use simmer_snapshotter::{Builder, TemplateIndex};
use simmer_store::{AuditLog, UsageLog};

pub use crate::access::{Access, generate_key};
pub use crate::cluster::Routing;
pub use crate::console::Console;
pub use crate::e2b::translate_event;
pub use crate::mcp::serve_mcp_stdio;
pub use crate::server::{Tls, serve};
pub use crate::telemetry::Telemetry;

/// What reads strangers' bytes, for `simmer-fuzz`.
#[doc(hidden)]
pub mod parsers {
    pub use crate::access::Signer;
    pub use crate::e2b::{Form, Requests};
}

/// Every route's method and path.
pub fn route_list() -> Vec<String> {
    api::table().lines()
}

/// What handlers can reach. Nothing beneath the gateway sees this.
pub struct App {
    pub backend: Arc<dyn Backend>,
    pub egress: Arc<Egress>,
    pub templates: Arc<TemplateIndex>,
    pub builder: Arc<Builder>,
    pub pools: Arc<Pools>,
    pub runner: Runner,
    pub admission: Arc<Admission>,
    pub registry: Arc<Registry>,
    pub directory: Arc<dyn Directory>,
    pub sandboxes: Arc<Sandboxes>,
    pub creator: Arc<Creator>,
    pub snapshots: Arc<Snapshots>,
    pub workspaces: Arc<Workspaces>,
    pub contents: Arc<Contents>,
    pub upgrader: Arc<Upgrader>,
    pub resizer: Arc<Resizer>,
    pub mounter: Arc<Mounter>,
    pub services: Services,
    pub webhooks: Arc<Webhooks>,
    pub backups: Arc<Backups>,
    pub disk: Arc<DiskWatch>,
    pub reporter: Arc<Reporter>,
    pub cluster: Option<Arc<Cluster>>,
    pub access: Access,
    pub audit: AuditLog,
    pub usage: UsageLog,
    pub telemetry: Telemetry,
    /// Whether only this host can connect.
    pub on_loopback: bool,
    pub has_tls: bool,
    pub max_connections: usize,
    /// This is in lower case. `localhost` works too.
    pub preview_domain: String,
    pub host_name: String,
    pub local_servers: preview::LocalServers,
    pub console: Console,
    pub routing: Routing,
}

impl App {
    /// Brings every gauge up to date.
    fn report_gauges(&self) {
        self.registry.report_gauges();
        self.pools.report_gauges();
        self.admission.report();
        self.disk.report_gauges();
        if let Some(cluster) = &self.cluster {
            cluster.membership.report_gauges();
        }
    }
}
