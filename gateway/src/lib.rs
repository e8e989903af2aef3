//! The HTTP edge: authentication, routes and metrics. Handlers only translate; what they ask
//! for happens in `simmer-pool`.

mod access;
mod call;
mod console;
mod e2b;
mod error;
mod exec;
mod guard;
mod interpreter;
mod mcp;
mod preview;
mod routes;
mod server;
mod table;
mod telemetry;

use std::sync::Arc;

use simmer_pool::Engine;
use simmer_store::AuditLog;

pub use crate::access::{Access, generate_key};
pub use crate::e2b::Tickets;
pub use crate::mcp::serve_mcp_stdio;
pub use crate::server::{Tls, serve};
pub use crate::telemetry::Telemetry;

pub struct App {
    pub engine: Arc<Engine>,
    pub access: Access,
    pub audit: AuditLog,
    pub telemetry: Telemetry,
    /// Whether only this host can connect.
    pub on_loopback: bool,
    pub has_tls: bool,
    /// In lower case. `localhost` works besides.
    pub preview_domain: String,
    pub tickets: Tickets,
}
