//! Telling a job's caller that it has ended.

use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use simmer_egress::outbox::{Message, Outbox};

use super::queue::Jobs;
use super::work::{Callback, Work};

pub struct Callbacks {
    pub jobs: Arc<Jobs>,
    pub work: Arc<dyn Work>,
}

#[async_trait]
impl Outbox for Callbacks {
    fn is_shared(&self) -> bool {
        self.jobs.store.is_shared()
    }

    async fn changed(&self) {
        self.jobs.reportable.notified().await;
    }

    async fn next_due(&self) -> Result<Option<i64>> {
        self.jobs.store.next_callback_ms().await
    }

    async fn claim(&self, now: i64, again: i64, full: &[String]) -> Result<Option<Message>> {
        Ok(self.jobs.store.claim_callback(now, again, full).await?.map(|job| {
            let Callback { is_put, body, secret } = self.work.callback(&job);
            let (url, headers) = (job.callback_url.unwrap_or_default(), Vec::new());
            Message {
                id: job.id,
                lane: job.team_id,
                tries: job.callback_tries,
                url,
                is_put,
                body,
                secret,
                headers,
            }
        }))
    }

    async fn settle(&self, message: &Message, again: Option<i64>, _: Option<&str>) -> Result<()> {
        self.jobs.store.set_callback_due(&message.id, again).await
    }
}
