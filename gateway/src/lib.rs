//! The HTTP edge: authentication, routes and metrics. Handlers only translate; what they ask
//! for happens in `simmer-pool`.

mod access;
mod call;
mod cluster;
mod console;
mod e2b;
mod egress;
mod error;
mod exec;
mod guard;
mod interpreter;
mod mcp;
mod places;
mod preview;
mod routes;
mod server;
mod table;
mod telemetry;
mod unread;

use std::sync::Arc;

use simmer_pool::Engine;
use simmer_store::AuditLog;

pub use crate::access::{Access, generate_key};
pub use crate::cluster::Routing;
pub use crate::console::Console;
pub use crate::e2b::Tickets;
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
    routes::table().lines()
}

pub struct App {
    pub engine: Arc<Engine>,
    pub access: Access,
    pub audit: AuditLog,
    pub telemetry: Telemetry,
    /// Whether only this host can connect.
    pub on_loopback: bool,
    pub has_tls: bool,
    pub max_connections: usize,
    /// In lower case. `localhost` works besides.
    pub preview_domain: String,
    /// A cluster may have had to change it.
    pub host_name: String,
    pub tickets: Tickets,
    pub local_servers: preview::LocalServers,
    pub console: Console,
    pub routing: Routing,
}
