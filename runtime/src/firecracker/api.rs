//! Firecracker's HTTP API, on its Unix socket.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde_json::Value;

use crate::agent::connect_unix;

/// Writing a snapshot of a large guest to a slow disk is the longest call.
const REPLY_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Api(pub PathBuf);

impl Api {
    pub async fn is_listening(&self) -> bool {
        connect_unix(&self.0).await.is_ok()
    }

    pub async fn put(&self, path: &str, body: impl Serialize) -> Result<()> {
        self.call(Method::PUT, path, serde_json::to_vec(&body)?).await.map(drop)
    }

    pub async fn patch(&self, path: &str, body: impl Serialize) -> Result<()> {
        self.call(Method::PATCH, path, serde_json::to_vec(&body)?).await.map(drop)
    }

    pub async fn is_paused(&self) -> Result<bool> {
        Ok(self.call(Method::GET, "/", Vec::new()).await?["state"] == "Paused")
    }

    async fn call(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Value> {
        let request =
            Request::builder().method(&method).uri(path).body(Full::new(Bytes::from(body)))?;
        let exchange = async {
            let stream = TokioIo::new(connect_unix(&self.0).await?);
            let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
            tokio::spawn(connection);
            let (head, body) = sender.send_request(request).await?.into_parts();
            let body = Limited::new(body, 64 << 10).collect().await.map_err(anyhow::Error::msg)?;
            let reply: Value = serde_json::from_slice(&body.to_bytes()).unwrap_or_default();
            if !head.status.is_success() {
                bail!("{}", reply["fault_message"].as_str().unwrap_or(head.status.as_str()));
            }
            Ok(reply)
        };
        let reply = tokio::time::timeout(REPLY_TIMEOUT, exchange).await;
        reply
            .unwrap_or_else(|late| Err(late.into()))
            .with_context(|| format!("{method} {path} failed"))
    }
}
