//! The gateway under test, with a ledger of everything that the test has made on it.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::future::join_all;
use reqwest::Method;
use serde::Deserialize;
use serde_json::json;

use super::options::{Kind, Options};
use crate::client::{self, Client};
use crate::outcome::{Activation, Failure};
use crate::program::Program;

/// The metadata key that marks a sandbox with the id of the run that made it.
const MARK: &str = "loadtest";
const SWEEP_PAGE: &str = "100";
const RETRIES: u32 = 4;

/// Something to delete: its collection in the API, and its id or key.
type Resource = (&'static str, String);

pub struct Target {
    pub client: Client,
    pub(super) options: Options,
    run_id: String,
    ledger: Mutex<BTreeSet<Resource>>,
}

#[derive(Deserialize)]
pub(super) struct Sandbox {
    pub id: String,
    pub activation: Activation,
}

impl Target {
    pub fn new(client: Client, options: Options) -> Self {
        let run_id = format!("loadtest-{:016x}", rand::random::<u64>());
        Self { client, options, run_id, ledger: Mutex::default() }
    }

    pub fn run_id(&self) -> &str {
        &self.run_id
    }

    pub(super) fn program(&self, serial: u64) -> Program {
        let program = Program::sum(self.options.language, serial);
        match &self.options.prelude {
            Some(prelude) => program.after(prelude),
            None => program,
        }
    }

    pub(super) async fn create_sandbox(&self) -> Result<Sandbox, Failure> {
        let mut body = json!({ "metadata": { MARK: self.run_id } });
        if let Some(template) = &self.options.template {
            body["from_template"] = template.as_str().into();
        }
        let sandbox: Sandbox = client::json(self.client.post(&["sandboxes"]).json(&body)).await?;
        self.own("sandboxes", &sandbox.id);
        Ok(sandbox)
    }

    pub(super) async fn exec(&self, id: &str, program: &Program) -> Result<Activation, Failure> {
        self.client.exec(&["sandboxes", id, "exec"], program, None).await
    }

    pub(super) fn own(&self, collection: &'static str, id: &str) {
        self.ledger().insert((collection, id.to_owned()));
    }

    pub(super) async fn delete(&self, collection: &'static str, id: &str) -> Result<(), Failure> {
        client::call(self.client.request(Method::DELETE, &[collection, id])).await?;
        self.ledger().remove(&(collection, id.to_owned()));
        Ok(())
    }

    /// Deletes every sandbox and tenant that this run made, and nothing else.
    pub async fn clean_up(&self) -> anyhow::Result<()> {
        let swept = async {
            self.delete_owned().await?;
            if !matches!(
                self.options.scenario,
                Kind::Lifecycle | Kind::Pause | Kind::Fork | Kind::Files
            ) {
                return Ok(());
            }
            // A create whose reply was lost is in no ledger, but its sandbox carries the mark.
            let mut seen = BTreeSet::new();
            loop {
                let mut marked = patiently(|| self.marked_sandboxes()).await?;
                marked.retain(|id| seen.insert(id.clone()));
                if marked.is_empty() {
                    return anyhow::Ok(());
                }
                marked.iter().for_each(|id| self.own("sandboxes", id));
                self.delete_owned().await?;
            }
        };
        swept.await.with_context(|| format!("cannot clean up after {}", self.run_id))
    }

    async fn delete_owned(&self) -> anyhow::Result<()> {
        let owned: Vec<_> = self.ledger().iter().cloned().collect();
        let mut last_failure = None;
        for batch in owned.chunks(super::CHORES_AT_ONCE) {
            let results = join_all(batch.iter().map(|resource| self.discard(resource))).await;
            last_failure = results.into_iter().find_map(Result::err).or(last_failure);
            // A gateway that hangs would cost a whole timeout for every batch.
            if last_failure.as_ref().is_some_and(|failure| failure.kind == Failure::TIMEOUT) {
                break;
            }
        }
        match last_failure {
            Some(failure) => bail!("{} not deleted: {failure}", self.ledger().len()),
            None => Ok(()),
        }
    }

    async fn discard(&self, resource: &Resource) -> Result<(), Failure> {
        match patiently(|| self.delete(resource.0, &resource.1)).await {
            Err(failure) if failure.has_status(404) => {
                self.ledger().remove(resource);
                Ok(())
            }
            result => result,
        }
    }

    async fn marked_sandboxes(&self) -> Result<Vec<String>, Failure> {
        #[derive(Deserialize)]
        struct Listed {
            id: String,
            #[serde(default)]
            metadata: HashMap<String, String>,
        }
        let filter = format!("metadata.{MARK}");
        let query = [(filter.as_str(), self.run_id()), ("limit", SWEEP_PAGE)];
        let listed: Vec<Listed> =
            client::json(self.client.get(&["sandboxes"]).query(&query)).await?;
        // Checked again here: a filter that got lost on the way must not cost anyone a sandbox.
        let ours =
            listed.into_iter().filter(|listed| listed.metadata.get(MARK) == Some(&self.run_id));
        Ok(ours.map(|listed| listed.id).collect())
    }

    fn ledger(&self) -> MutexGuard<'_, BTreeSet<Resource>> {
        self.ledger.lock().expect("no holder of the ledger panics")
    }
}

/// Waits out a 429, since the test itself may have just used up the key's rate limit.
async fn patiently<T, Fut>(call: impl Fn() -> Fut) -> Result<T, Failure>
where
    Fut: Future<Output = Result<T, Failure>>,
{
    for _ in 0..RETRIES {
        match call().await {
            Err(failure) if failure.has_status(429) => {
                tokio::time::sleep(Duration::from_secs(1)).await
            }
            result => return result,
        }
    }
    call().await
}
