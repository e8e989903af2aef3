//! Carrying a connection from the host to a port in the sandbox.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use simmer_protocol::{Failure, FailureKind, OWN_ADDRESS, Reply};
use tokio::io::{AsyncReadExt, copy_bidirectional_with_sizes, join};
use tokio::net::TcpStream;

use crate::server::{Reader, Writer};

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
    let mut host = join(reader.into_inner(), writer.into_inner());
    host.read_u8().await?;
    copy_bidirectional_with_sizes(&mut host, &mut server, BUFFER, BUFFER).await.map(drop)
}
