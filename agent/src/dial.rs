//! Carrying a connection from the host to a port in the sandbox.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use simmer_protocol::{Failure, FailureKind, OWN_ADDRESS, Reply};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, copy_buf};
use tokio::net::TcpStream;

use crate::connection::{Reader, Writer};

const BUFFER: usize = 32 << 10;

async fn connect(port: u16) -> Option<TcpStream> {
    let addresses: [IpAddr; 3] =
        [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into(), OWN_ADDRESS.into()];
    for address in addresses {
        if let Ok(stream) = TcpStream::connect((address, port)).await {
            return Some(stream);
        }
    }
    None
}

pub async fn carry(port: u16, reader: Reader, mut writer: Writer) -> std::io::Result<()> {
    let Some(mut server) = connect(port).await else {
        let message = format!("nothing listens on port {port}");
        let failure = Failure { kind: FailureKind::NotFound, message };
        return writer.message(&Reply::Failed(failure)).await;
    };
    server.set_nodelay(true)?;
    writer.message(&Reply::Connected).await?;
    let mut from_host = BufReader::with_capacity(BUFFER, reader.into_inner());
    from_host.read_u8().await?;
    let (from_server, mut to_server) = server.split();
    let (mut from_server, mut to_host) =
        (BufReader::with_capacity(BUFFER, from_server), writer.into_inner());
    let up = async {
        // A server may answer and close before it has read everything.
        let _ = copy_buf(&mut from_host, &mut to_server).await;
        let _ = to_server.shutdown().await;
        std::future::pending().await
    };
    // Firecracker tells the host of no half-close, so the server's end must close it all.
    tokio::select! {
        ended = copy_buf(&mut from_server, &mut to_host) => ended.map(drop),
        never = up => never,
    }
}
