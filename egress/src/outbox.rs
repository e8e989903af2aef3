//! Sending messages to users' URLs: at least once, with a back-off, and signed as Standard Webhooks specifies.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use base64::prelude::*;
use hmac::{Hmac, KeyInit, Mac};
use reqwest::{Method, Url};
use sha2::Sha256;
use tokio::task::{Id, JoinSet};
use tokio::time::{sleep, timeout};

use crate::Egress;

const MAX_URL: usize = 2048;
const ANSWER_WITHIN: Duration = Duration::from_secs(10);
/// A message whose host was lost is tried again after this long.
const CLAIM_MS: i64 = 20_000;
/// The seconds before each further try.
const BACK_OFF: [i64; 8] = [1, 5, 30, 120, 600, 1800, 3600, 14_400];
const FOR_A_LANE: usize = 16;
const SECOND: Duration = Duration::from_secs(1);
/// Another host's messages are looked for this often.
const LOOK_EVERY: Duration = Duration::from_secs(10);

pub struct Message {
    /// It is the same in every try.
    pub id: String,
    /// A receiver that hangs holds up only the messages of its own lane.
    pub lane: String,
    /// This counts the present one.
    pub tries: i64,
    pub url: String,
    pub is_put: bool,
    pub body: String,
    pub secret: Vec<u8>,
    pub headers: Vec<(&'static str, String)>,
}

/// Where messages wait, durably. Times are in milliseconds since 1970.
#[async_trait]
pub trait Outbox: Send + Sync {
    /// Whether other hosts add to it too.
    fn is_shared(&self) -> bool;

    /// Resolves when this host may have added one.
    async fn changed(&self);

    async fn next_due(&self) -> Result<Option<i64>>;

    /// Takes one that is due, in a lane that is not `full`. Nobody takes it again before `again`.
    async fn claim(&self, now: i64, again: i64, full: &[String]) -> Result<Option<Message>>;

    /// Without `again`, it is done with.
    async fn settle(
        &self,
        message: &Message,
        again: Option<i64>,
        error: Option<&str>,
    ) -> Result<()>;
}

fn now_ms() -> i64 {
    simmer_protocol::unix_ms() as i64
}

/// Refuses an address that no message could reach. It is tested again at each delivery.
pub async fn check_receiver(egress: &Egress, url: &str) -> Result<()> {
    let is_fit = |it: &Url| url.len() <= MAX_URL && ["http", "https"].contains(&it.scheme());
    let parsed = Url::parse(url).ok().filter(is_fit);
    let parsed =
        parsed.with_context(|| format!("it must be an HTTP URL of at most {MAX_URL} bytes"))?;
    egress.dialer.client(&parsed, false).await.map(drop)
}

pub async fn keep_sending(egress: Arc<Egress>, outbox: Arc<dyn Outbox>) {
    let (mut tasks, mut lanes) = (JoinSet::new(), HashMap::<Id, String>::new());
    loop {
        let round = async {
            let Some(due_ms) = outbox.next_due().await? else { return Ok(None) };
            let mut busy = HashMap::<_, usize>::new();
            lanes.values().for_each(|lane| *busy.entry(lane.clone()).or_default() += 1);
            busy.retain(|_, count| *count >= FOR_A_LANE);
            let full: Vec<_> = busy.into_keys().collect();
            let Some(message) = outbox.claim(now_ms(), now_ms() + CLAIM_MS, &full).await? else {
                return Ok(Some(Duration::from_millis((due_ms - now_ms()).max(200) as u64)));
            };
            let lane = message.lane.clone();
            lanes.insert(tasks.spawn(deliver(egress.clone(), outbox.clone(), message)).id(), lane);
            anyhow::Ok(Some(Duration::ZERO))
        };
        let rest = round.await.unwrap_or(Some(SECOND)).unwrap_or(Duration::MAX);
        tokio::select! {
            biased;
            Some(ended) = tasks.join_next_with_id() => drop(lanes.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id))),
            () = outbox.changed() => {}
            () = sleep(if outbox.is_shared() { rest.min(LOOK_EVERY) } else { rest }) => {}
        }
    }
}

async fn deliver(egress: Arc<Egress>, outbox: Arc<dyn Outbox>, message: Message) {
    let sent = timeout(ANSWER_WITHIN, send(&egress, &message)).await;
    let sent = sent.context("the receiver did not answer in 10 s").flatten();
    let error = sent.err().map(|error| format!("{error:#}"));
    let again_s = error.as_ref().and(BACK_OFF.get(message.tries as usize - 1));
    if let Some(error) = &error {
        tracing::info!(id = message.id, error, again_s, "a callback or a webhook failed");
    }
    // If this fails, the claim runs out and the message is sent again.
    let again = again_s.map(|seconds| now_ms() + seconds * 1000);
    let _ = outbox.settle(&message, again, error.as_deref()).await;
}

async fn send(egress: &Egress, message: &Message) -> Result<()> {
    let Message { id, url, is_put, body, secret, headers, .. } = message;
    let (url, at) = (Url::parse(url)?, now_ms() / 1000);
    let client = egress.dialer.client(&url, false).await?;
    let request = client
        .request(if *is_put { Method::PUT } else { Method::POST }, url)
        .header("content-type", "application/json")
        .header("webhook-id", id)
        .header("webhook-timestamp", at)
        .header("webhook-signature", signature(secret, id, at, body));
    let request = headers.iter().fold(request, |it, (name, value)| it.header(*name, value));
    // The URL may hold a token.
    let answer = request.body(body.clone()).send().await.map_err(reqwest::Error::without_url)?;
    ensure!(answer.status().is_success(), "the receiver answered {}", answer.status());
    Ok(())
}

fn signature(secret: &[u8], id: &str, at: i64, body: &str) -> String {
    let mac = Hmac::<Sha256>::new_from_slice(secret).expect("HMAC takes a key of any length");
    let tag = mac.chain_update(format!("{id}.{at}.")).chain_update(body).finalize().into_bytes();
    format!("v1,{}", BASE64_STANDARD.encode(tag))
}

/// Gives a key in the form that libraries for Standard Webhooks take.
pub fn show_secret(secret: &[u8]) -> String {
    format!("whsec_{}", BASE64_STANDARD.encode(secret))
}
