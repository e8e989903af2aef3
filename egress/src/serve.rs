//! Serving the connections and DNS queries that arrive on a sandbox's sockets.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use simmer_runtime::{EgressSockets, Machine};
use tokio::net::{TcpListener, UdpSocket};
use tokio::task::JoinSet;

use crate::gate::Gate;
use crate::threads::CARRIERS;
use crate::{dns, proxy};

/// Serves the machine until it ends.
pub async fn serve(gate: &Arc<Gate>, machine: &Arc<dyn Machine>) -> Result<()> {
    let EgressSockets { connections, dns, steering } = machine.open_network().await?;
    let _carriers = CARRIERS.enter();
    let connections = TcpListener::from_std(connections)?;
    let dns = dns.map(UdpSocket::from_std).transpose()?;
    let (gate, machine) = (gate.clone(), machine.clone());
    tokio::spawn(async move {
        let serve_dns = async {
            match dns {
                Some(socket) => dns::serve_datagrams(&gate, socket).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            () = machine.ended() => {}
            () = accept(&gate, connections) => {}
            () = serve_dns => {}
        }
        tokio::task::spawn_blocking(|| drop(steering));
    });
    Ok(())
}

async fn accept(gate: &Arc<Gate>, listener: TcpListener) {
    let mut open = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            biased;
            Some(_) = open.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        let Ok((stream, _)) = accepted else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let permit = gate.egress.all_connections.clone().try_acquire_owned().ok();
        let permit = permit.filter(|_| open.len() < gate.egress.max_connections);
        open.spawn(proxy::serve(gate.clone(), stream, permit));
    }
}
