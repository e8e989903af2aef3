//! How this host takes part in its cluster.

use std::net::SocketAddr;
use std::time::Duration;

#[derive(Debug, Clone)]
pub struct Settings {
    pub name: String,
    pub listen: Option<SocketAddr>,
    pub advertise: Option<String>,
    pub lease: Duration,
    pub drain_wait: Duration,
}
