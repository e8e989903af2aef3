//! Where this host listens for the others.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, Result};
use tokio::net::{TcpListener, ToSocketAddrs, UdpSocket, lookup_host};

use crate::settings::Settings;

const PORT: u16 = 8786;
/// Reserved for documentation, so only a default route leads there.
const FAR_AWAY: &str = "192.0.2.1:9";

/// The address that a packet for `to` would come from. None is sent.
async fn source_towards(to: impl ToSocketAddrs) -> Option<IpAddr> {
    let to = lookup_host(to).await.ok()?.next()?;
    let socket = UdpSocket::bind(if to.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).await.ok()?;
    socket.connect(to).await.ok()?;
    Some(socket.local_addr().ok()?.ip()).filter(|source| !source.is_loopback())
}

/// Other hosts reach the database, so they most likely reach whatever reaches it.
async fn own_address(database: (String, u16), public: SocketAddr) -> IpAddr {
    match source_towards(database).await {
        Some(source) => source,
        None if public.ip().is_unspecified() => {
            source_towards(FAR_AWAY).await.unwrap_or(Ipv4Addr::LOCALHOST.into())
        }
        None => public.ip(),
    }
}

/// Also gives the address that others are told.
pub async fn listen(
    settings: &Settings,
    database: (String, u16),
    public: SocketAddr,
) -> Result<(TcpListener, String)> {
    let own = own_address(database, public).await;
    let listener = match settings.listen {
        Some(address) => TcpListener::bind(address).await,
        None => match TcpListener::bind((own, PORT)).await {
            Err(error) => {
                tracing::warn!(%error, "port {PORT} is taken, so other hosts must reach this on another");
                TcpListener::bind((own, 0)).await
            }
            bound => bound,
        },
    };
    let listener = listener.context("cannot listen for other hosts: see cluster.listen")?;
    let mut address = listener.local_addr()?;
    if address.ip().is_unspecified() {
        address.set_ip(own);
    }
    Ok((listener, settings.advertise.clone().unwrap_or_else(|| address.to_string())))
}
