//! A registry that misbehaves on request.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use crate::images::{Image, digest};

pub struct Mock {
    pub host: String,
    /// The head of each request.
    pub requests: Arc<Mutex<Vec<String>>>,
}

impl Mock {
    /// `answer` gets a request's head and the body that is due. A reply that ends in `STALL`
    /// keeps its connection open.
    pub async fn start(
        image: &Image,
        mut answer: impl FnMut(&str, &[u8]) -> Vec<u8> + Send + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let host = listener.local_addr().unwrap().to_string();
        let blobs: Vec<_> = image.blobs().into_iter().map(|blob| (digest(&blob), blob)).collect();
        let (manifest, requests) = (image.manifest(), Arc::<Mutex<Vec<_>>>::default());
        let log = requests.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (mut stream, mut head) = (BufReader::new(stream), String::new());
                while stream.read_line(&mut head).await.is_ok_and(|length| length > 2) {}
                let blob = blobs.iter().find(|(digest, _)| head.contains(digest));
                let reply = answer(&head, blob.map_or(&manifest, |(_, blob)| blob));
                log.lock().push(head);
                tokio::spawn(async move {
                    let _ = stream.write_all(&reply).await;
                    if reply.ends_with(b"STALL") {
                        let _ = stream.fill_buf().await;
                    }
                });
            }
        });
        Self { host, requests }
    }

    pub fn count(&self, text: &str) -> usize {
        self.requests.lock().iter().filter(|head| head.contains(text)).count()
    }
}

/// `status` may go on with header lines.
pub fn reply(status: &str, body: &[u8]) -> Vec<u8> {
    let length = body.len();
    let head =
        format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n");
    [head.as_bytes(), body].concat()
}

pub fn ok(_: &str, body: &[u8]) -> Vec<u8> {
    reply("200 OK", body)
}
