//! HTTP written by hand, for requests that stop halfway or that no client would send.

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{Api, patience};

/// Dropping it hangs up.
pub struct Raw(BufReader<TcpStream>);

impl Raw {
    pub async fn connect(api: &Api) -> Self {
        Self(BufReader::new(TcpStream::connect(api.address()).await.expect("a connection")))
    }

    /// Sends the headers of a request that announces `length` bytes, and `body`.
    pub async fn request(api: &Api, method: &str, path: &str, length: usize, body: &[u8]) -> Self {
        let mut raw = Self::connect(api).await;
        let head = format!(
            "{method} {path} HTTP/1.1\r\nHost: simmer\r\nX-API-Key: {}\r\n\
             Content-Type: application/json\r\nContent-Length: {length}\r\n\r\n",
            api.key()
        );
        raw.send(&[head.as_bytes(), body].concat()).await;
        raw
    }

    pub async fn post(api: &Api, path: &str, body: &serde_json::Value) -> Self {
        let body = body.to_string();
        Self::request(api, "POST", path, body.len(), body.as_bytes()).await
    }

    /// A gateway may refuse and close before it has read everything, so errors mean nothing.
    pub async fn send(&mut self, bytes: &[u8]) {
        let _ = timeout(patience(), self.0.write_all(bytes)).await;
    }

    /// The reply's status, or `None` if the connection closes without one.
    pub async fn status(&mut self) -> Option<u16> {
        let mut line = String::new();
        let read = timeout(patience() * 2, self.0.read_line(&mut line)).await;
        read.expect("a reply or a closed connection").ok()?;
        line.split(' ').nth(1)?.parse().ok()
    }

    /// Reads what follows the status, and returns the headers in lower case.
    pub async fn finish_reply(&mut self) -> String {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert!(self.0.read_line(&mut head).await.unwrap() > 0, "cut off after {head:?}");
        }
        head.make_ascii_lowercase();
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
        self.0.read_exact(&mut body).await.unwrap();
        head
    }
}
