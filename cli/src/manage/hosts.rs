//! `simmer host`

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;

use super::{Args, Call, Output, table};
use crate::client::{self, escaped};

const COLUMNS: &str = "name status is_lead address version backend sandboxes warm memory_mib";
const POLL: Duration = Duration::from_millis(250);
/// Another host sees a drain begin only with a heartbeat or two.
const NOTICED: Duration = Duration::from_secs(5);

#[derive(clap::Subcommand)]
pub enum Host {
    /// List the hosts of the cluster
    List,
    /// Move a host's sandboxes to the others, and wait until they have gone
    Drain {
        /// [default: the host that gets the call]
        name: Option<String>,
        /// Stop waiting after this long, and fail. The drain goes on
        #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
        timeout: Option<Duration>,
    },
    /// Let a host take sandboxes again
    Undrain {
        /// [default: the host that gets the call]
        name: Option<String>,
    },
    /// Forget a host that is down
    Remove { name: String },
}

#[derive(Deserialize)]
struct Listed {
    name: String,
    status: String,
    is_self: bool,
    sandboxes: u64,
}

pub async fn run(Args { command, output }: Args<Host>) -> Result<()> {
    let named = async |name: Option<String>| match name {
        Some(name) => Ok(name),
        None => find(&output.gateway, None).await.map(|(host, _)| host.name),
    };
    let delete = |path: String| output.show(Call::new(Method::DELETE, path, ""));
    match command {
        Host::List if output.json => output.show(Call::new(Method::GET, "/hosts", "")).await,
        Host::List => list(&output.gateway).await,
        Host::Drain { name, timeout } => drain(&output, &named(name).await?, timeout).await,
        Host::Undrain { name } => delete(at(&named(name).await?) + "/drain").await,
        Host::Remove { name } => delete(at(&name)).await,
    }
}

fn at(name: &str) -> String {
    format!("/hosts/{}", escaped(name))
}

async fn hosts(gateway: &client::Args) -> Result<Vec<Value>> {
    Ok(gateway.call(Method::GET, "/hosts", None).await?.json().await?)
}

async fn list(gateway: &client::Args) -> Result<()> {
    let mut hosts = hosts(gateway).await?;
    for host in &mut hosts {
        let mib = |field: &str| host[field].as_u64().unwrap_or(0) >> 20;
        host["memory_mib"] = format!("{} of {}", mib("memory_used"), mib("memory_budget")).into();
    }
    print!("{}", table(&hosts.into(), COLUMNS));
    Ok(())
}

/// The host of that name, or else the one that answers, and its entry as the gateway gave it.
async fn find(gateway: &client::Args, name: Option<&str>) -> Result<(Listed, Value)> {
    for entry in hosts(gateway).await? {
        let host = Listed::deserialize(&entry).context("cannot read the list of hosts")?;
        if name.map_or(host.is_self, |name| name == host.name) {
            return Ok((host, entry));
        }
    }
    bail!("the host is not in `simmer host list`")
}

async fn drain(output: &Output, name: &str, timeout: Option<Duration>) -> Result<()> {
    output.gateway.call(Method::POST, &(at(name) + "/drain"), None).await?;
    let style = ProgressStyle::with_template("{wide_bar} {pos} of {len} sandboxes, {elapsed}")?;
    let bar = ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear);
    let (start, mut most) = (Instant::now(), 0);
    let (left, entry) = loop {
        let (host, entry) = find(&output.gateway, Some(name)).await?;
        if is_drained(&host, start.elapsed())? {
            break (host.sandboxes, entry);
        }
        ensure!(
            timeout.is_none_or(|timeout| start.elapsed() < timeout),
            "{name} is still draining, with {} left",
            sandboxes(host.sandboxes)
        );
        most = host.sandboxes.max(most);
        bar.set_length(most);
        bar.set_position(most - host.sandboxes);
        tokio::time::sleep(POLL).await;
    };
    drop(bar);
    match left {
        _ if output.json => println!("{entry}"),
        0 => println!("Drained {name}."),
        left => println!("Drained {name}, but {} could not move.", sandboxes(left)),
    }
    Ok(())
}

/// Fails if waiting longer would be of no use.
fn is_drained(Listed { name, status, .. }: &Listed, waited: Duration) -> Result<bool> {
    match status.as_str() {
        "drained" => Ok(true),
        "draining" => Ok(false),
        "up" if waited < NOTICED => Ok(false),
        "up" => bail!("{name} is up again: it was undrained or restarted"),
        status => bail!("{name} is {status}, and had not finished draining"),
    }
}

fn sandboxes(count: u64) -> String {
    format!("{count} sandbox{}", if count == 1 { "" } else { "es" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_ends_when_the_drain_cannot_finish() {
        let verdict = |status: &str, waited| {
            let host =
                Listed { name: "a".into(), status: status.into(), is_self: false, sandboxes: 1 };
            is_drained(&host, waited).ok()
        };
        assert_eq!(verdict("up", Duration::ZERO), Some(false));
        assert_eq!(verdict("draining", NOTICED * 100), Some(false));
        assert_eq!(verdict("drained", Duration::ZERO), Some(true));
        for status in ["up", "stopped", "down"] {
            assert_eq!(verdict(status, NOTICED), None, "{status}");
        }
    }
}
