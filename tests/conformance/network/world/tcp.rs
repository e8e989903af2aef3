//! An echo server on port 7, one that speaks first on 25, and an HTTP proxy on 3128.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpSocket, TcpStream};

use super::Mocks;

pub const GREETING: u16 = 25;

pub async fn start(mocks: &Arc<Mocks>) {
    listen(mocks, 7, |stream, _| echo(stream));
    listen(mocks, GREETING, async |mut stream, at| {
        stream.write_all(format!("{}\n", at.ip()).as_bytes()).await?;
        echo(stream).await
    });
    let shared = mocks.clone();
    listen(mocks, 3128, move |stream, _| tunnel(stream, shared.clone()));
}

/// Serves a port on every address, and keeps account of its connections.
pub fn listen<F>(
    mocks: &Arc<Mocks>,
    port: u16,
    serve: impl Fn(TcpStream, SocketAddr) -> F + Send + 'static,
) where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    let socket = TcpSocket::new_v6().unwrap();
    socket.bind(SocketAddr::from(([0_u16; 8], port))).unwrap();
    let (listener, mocks) = (socket.listen(1024).unwrap(), mocks.clone());
    tokio::spawn(async move {
        loop {
            let (stream, _) = listener.accept().await.unwrap();
            let at = SocketAddr::new(stream.local_addr().unwrap().ip().to_canonical(), port);
            let _ = stream.set_nodelay(true);
            mocks.dialled.lock().unwrap().push(at);
            mocks.open.lock().unwrap().push(at);
            let (served, mocks) = (serve(stream, at), mocks.clone());
            tokio::spawn(async move {
                let _ = served.await;
                let mut open = mocks.open.lock().unwrap();
                let index = open.iter().position(|other| *other == at).unwrap();
                open.swap_remove(index);
            });
        }
    });
}

async fn echo(mut stream: TcpStream) -> io::Result<()> {
    let (mut from, mut to) = stream.split();
    tokio::io::copy(&mut from, &mut to).await.map(drop)
}

async fn tunnel(stream: TcpStream, mocks: Arc<Mocks>) -> io::Result<()> {
    let (mut client, mut head) = (BufReader::new(stream), String::new());
    while client.read_line(&mut head).await? > 2 {}
    mocks.tunnels.lock().unwrap().push(head.clone());
    let target = head.strip_prefix("CONNECT ").and_then(|rest| rest.split(' ').next());
    // Only an address will do: a name would be looked up by the real host's resolver.
    let Some(target) = target.and_then(|target| target.parse::<SocketAddr>().ok()) else {
        return client.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await;
    };
    let mut server = TcpStream::connect(target).await?;
    // A greeting may come in the same packet as the proxy's reply.
    let mut reply = b"HTTP/1.1 200 Connection established\r\n\r\n".to_vec();
    if target.port() == GREETING {
        BufReader::new(&mut server).read_until(b'\n', &mut reply).await?;
    }
    client.write_all(&reply).await?;
    tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop)
}
