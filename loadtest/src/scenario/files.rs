//! File transfer: up, down again, and compared byte for byte.

use bytes::Bytes;
use rand::RngCore;
use reqwest::RequestBuilder;

use crate::client::{self, Client};
use crate::outcome::{Answer, Failure, Outcome};

/// Each upload replaces the last, so a long test does not fill the sandbox's disk.
pub const PATH: &str = "/tmp/loadtest.bin";
const VARIANTS: usize = 1 << 16;

/// Random bytes, seen through a window that slides: each request sends a different file, and the
/// generator copies nothing.
pub struct Payload(Bytes);

impl Payload {
    pub fn new(size: usize) -> Self {
        let mut bytes = vec![0; size + VARIANTS];
        rand::rng().fill_bytes(&mut bytes);
        Self(bytes.into())
    }

    pub fn variant(&self, serial: u64) -> Bytes {
        let offset = serial as usize % VARIANTS;
        self.0.slice(offset..offset + self.0.len() - VARIANTS)
    }
}

pub async fn round_trip(client: &Client, id: &str, path: &str, content: Bytes) -> Outcome {
    let (route, query) = (["sandboxes", id, "files"], [("path", path)]);
    let mut answer = Answer::default();
    let upload = client.post(&route).query(&query).body(content.clone());
    answer.step("upload", client::call(upload)).await?;
    answer.step("download", compare(client.get(&route).query(&query), &content)).await?;
    Ok(answer)
}

async fn compare(download: RequestBuilder, content: &[u8]) -> Result<(), Failure> {
    let mut response = client::send(download).await?;
    let mut rest = content;
    while let Some(chunk) = response.chunk().await? {
        let matched = content.len() - rest.len();
        rest = rest.strip_prefix(&chunk[..]).ok_or_else(|| {
            Failure::wrong_answer(format!("the download differs at or after byte {matched}"))
        })?;
    }
    match rest.len() {
        0 => Ok(()),
        missing => Err(Failure::wrong_answer(format!("the download lacks {missing} bytes"))),
    }
}
