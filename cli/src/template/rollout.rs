//! `simmer template rollout`

use std::cell::Cell;

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};
use reqwest::Method;
use serde_json::{Value, json};
use simmer_snapshotter::{split_tag, with_tag};

use crate::client::{self, escaped};

#[derive(clap::Args)]
pub struct Args {
    name: String,
    /// Move the tenants of this other template
    #[arg(long, value_name = "NAME")]
    from: Option<String>,
    /// How many to upgrade at a time
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=64))]
    parallel: u16,
    /// Upgrade each when it next wakes
    #[arg(long)]
    at_next_wake: bool,
    /// Under this path, let the template's changed files replace tenants' own
    #[arg(long, value_name = "PATH")]
    drop: Vec<String>,
    /// How many may fail before the rest are left alone
    #[arg(long, default_value_t = 0, value_name = "COUNT")]
    max_failures: usize,
    #[command(flatten)]
    gateway: client::Args,
}

impl Args {
    async fn get(&self, path: &str) -> Result<Value> {
        Ok(self.gateway.call(Method::GET, path, None).await?.json().await?)
    }

    /// Gives the keys of the tenants that do not have this version, or that may have files to drop.
    async fn behind(&self, template: &Value) -> Result<Vec<String>> {
        let (mut keys, mut after) = (Vec::new(), Some(String::new()));
        let own = with_tag(template["name"].as_str().unwrap_or_default(), split_tag(&self.name).1);
        let name = self.from.as_deref().unwrap_or(&own);
        while let Some(key) = after {
            let page = self.get(&format!("/tenants?limit=1000&after={}", escaped(&key))).await?;
            let is_behind = |it: &&Value| {
                it["template"] == name
                    && (name != own
                        || !self.drop.is_empty()
                        || it["template_version"] != template["version"])
            };
            let tenants = page["tenants"].as_array().into_iter().flatten().filter(is_behind);
            keys.extend(tenants.filter_map(|it| it["key"].as_str().map(String::from)));
            after = page["next"].as_str().map(String::from);
        }
        Ok(keys)
    }

    /// Says what became of it.
    async fn upgrade(&self, key: &str) -> Result<String> {
        let body =
            json!({"template": self.name, "drop": self.drop, "at_next_wake": self.at_next_wake});
        let tenant = format!("/tenants/{}", escaped(key));
        let is_deleted =
            async || self.get(&tenant).await.is_err_and(|it| client::is_not_found(&it));
        let reply: Value =
            match self.gateway.call(Method::POST, &format!("{tenant}/upgrade"), Some(body)).await {
                Err(_) if is_deleted().await => return Ok("has been deleted".into()),
                answer => answer?.json().await?,
            };
        Ok(match reply["hiding_count"].as_u64() {
            _ if self.at_next_wake => "will be upgraded when it next wakes".into(),
            _ if reply["upgraded"] == false => "needed no change".into(),
            Some(0) => "upgraded".into(),
            _ => format!(
                "upgraded; {} of its files hide changed ones, such as {}",
                reply["hiding_count"], reply["hiding"][0]
            ),
        })
    }
}

pub async fn run(args: Args) -> Result<()> {
    let template = args.get(&super::route(&args.name)).await?;
    let version = template["version"].as_str().context("the template has no successful build")?;
    let keys = args.behind(&template).await?;
    let (total, finished, failed) = (keys.len(), Cell::new(0), Cell::new(0));
    println!("{total} tenants are to get version {version}.");
    let (args, finished, failed) = (&args, &finished, &failed);
    let upgrade = async |key: &String| {
        if failed.get() > args.max_failures {
            return;
        }
        let outcome = args.upgrade(key).await.inspect_err(|_| failed.set(failed.get() + 1));
        finished.set(finished.get() + 1);
        let outcome = outcome.unwrap_or_else(|error| format!("FAILED: {:?}", error.to_string()));
        println!("[{}/{total}] {key:?} {outcome}", finished.get());
    };
    // The first goes alone, so that a broken version disturbs only one.
    let (first, rest) = keys.split_at(total.min(1));
    for batch in [first, rest] {
        stream::iter(batch).for_each_concurrent(usize::from(args.parallel), &upgrade).await;
    }
    let (failed, left) = (failed.get(), total - finished.get());
    ensure!(failed == 0, "{failed} failed, and {left} were left alone; run this again to go on");
    Ok(())
}
