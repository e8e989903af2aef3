//! The operator's HTTP proxy.

use std::io;
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hickory_resolver::TokioResolver;
use percent_encoding::percent_decode_str;
use reqwest::Url;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const MAX_HEAD: usize = 16 << 10;

pub struct Proxy {
    url: Url,
    pub host: String,
    /// A header line, or nothing.
    credentials: String,
}

impl Proxy {
    pub fn parse(text: &str) -> Result<Self> {
        let url = Url::parse(text)?;
        ensure!(url.scheme() == "http", "it is not an http URL");
        let host = url.host_str().context("no host")?.trim_matches(['[', ']']).into();
        let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let encoded = STANDARD.encode(percent_decode_str(&pair).collect::<Vec<_>>());
        let credentials = match &*pair {
            ":" => String::new(),
            _ => format!("Proxy-Authorization: Basic {encoded}\r\n"),
        };
        Ok(Self { url, host, credentials })
    }

    pub fn for_reqwest(&self) -> reqwest::Result<reqwest::Proxy> {
        reqwest::Proxy::all(self.url.clone())
    }

    /// The name is looked up with no final dot, since the operator's name for it may rely on a
    /// search domain.
    pub async fn addresses(&self, resolver: &TokioResolver) -> io::Result<Vec<SocketAddr>> {
        let found = resolver.lookup_ip(self.host.as_str()).await.map_err(io::Error::other)?;
        Ok(found.iter().map(|address| (address, self.url.port().unwrap_or(80)).into()).collect())
    }

    pub async fn tunnel(&self, resolver: &TokioResolver, to: SocketAddr) -> io::Result<TcpStream> {
        let mut stream = TcpStream::connect(&*self.addresses(resolver).await?).await?;
        let request = format!("CONNECT {to} HTTP/1.1\r\nHost: {to}\r\n{}\r\n", self.credentials);
        stream.write_all(request.as_bytes()).await?;
        // A byte at a time, since what follows is the server's.
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_HEAD {
            head.push(stream.read_u8().await?);
        }
        match head.split(|byte| *byte == b' ').nth(1) {
            Some([b'2', ..]) if head.len() < MAX_HEAD => Ok(stream),
            _ => Err(io::Error::other("the upstream proxy refused")),
        }
    }
}
