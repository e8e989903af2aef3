//! Which backend a data folder gets, and `simmer convert`, which changes that.

use anyhow::{Context, Result, bail, ensure};
use simmer_runtime::{Choice, firecracker, gvisor, rootless};
use simmer_store::{DataDir, Membership, Store};

use crate::config::{BackendChoice, Config, Location};
use crate::{host, trial};

/// The setting that names the backend whose sandboxes a store holds.
pub const SETTING: &str = "backend";

pub fn firecracker_tools(config: &Config) -> Result<firecracker::Tools> {
    ensure!(!crate::config::is_rootless(), "the firecracker backend needs root: run it with sudo");
    firecracker::Tools::find(&config.firecracker, &config.data_dir)
}

pub fn gvisor_tools(config: &Config) -> Result<gvisor::Tools> {
    ensure!(!crate::config::is_rootless(), "the gvisor backend needs root: run it with sudo");
    gvisor::Tools::find(&config.gvisor)
}

/// A named backend never falls back, so a host that lacks it fails here, before anything is made.
pub fn named(config: &Config) -> Result<Option<Choice>> {
    Ok(match config.backend {
        BackendChoice::Auto => None,
        BackendChoice::Namespace => Some(Choice::Namespace),
        BackendChoice::Gvisor => {
            Some(Choice::Gvisor(gvisor_tools(config).context("cannot use the gvisor backend")?))
        }
        BackendChoice::Firecracker => Some(Choice::Firecracker(
            firecracker_tools(config).context("cannot use the firecracker backend")?,
        )),
    })
}

/// `earlier` is the backend that the data folder, or its cluster, has used.
pub async fn choose(config: &Config, earlier: Option<String>) -> Result<Choice> {
    if let Some(choice) = named(config)? {
        return Ok(choice);
    } else if rootless::is_entered() {
        return Ok(Choice::Namespace);
    } else if earlier.as_deref() == Some("gvisor") {
        return Ok(Choice::Gvisor(gvisor_tools(config).context("this data folder uses gvisor")?));
    } else if earlier.as_deref() == Some("firecracker") {
        // A fault of the host must not quietly weaken its sandboxes.
        let advice = "this data folder uses firecracker: mend that, or name another with --backend";
        return Ok(Choice::Firecracker(firecracker_tools(config).context(advice)?));
    }
    match firecracker_tools(config) {
        Ok(tools) => return Ok(Choice::Firecracker(tools)),
        Err(error) => tracing::info!(reason = format!("{error:#}"), "not using firecracker"),
    }
    if earlier.is_none() {
        match working_gvisor(config).await {
            Ok(tools) => return Ok(Choice::Gvisor(tools)),
            Err(error) => tracing::info!(reason = format!("{error:#}"), "not using gvisor"),
        }
    }
    Ok(Choice::Namespace)
}

pub async fn working_gvisor(config: &Config) -> Result<gvisor::Tools> {
    let tools = gvisor_tools(config)?;
    trial::run(config, Choice::Gvisor(tools.clone())).await??;
    Ok(tools)
}

/// Reads the backend of a folder that has its own records. A cluster's are out of reach here.
pub async fn recorded(dir: &DataDir) -> Result<Option<String>> {
    if Membership::read(dir.path())?.is_some() || !simmer_store::has_records(dir.path()) {
        return Ok(None);
    }
    let store = Store::open(dir.path()).await?;
    let found = store.setting(SETTING).await;
    store.close().await;
    found
}

/// Both backends have the same disks, so only the sandboxes that still run need any work.
pub async fn convert(location: Location) -> Result<()> {
    let config = location.load()?;
    ensure!(
        config.backend == BackendChoice::Gvisor,
        "say where to: --backend gvisor is the only way"
    );
    ensure!(config.data_dir.join("format").exists(), "{:?} is not a data folder", config.data_dir);
    let dir = DataDir::open(&config.data_dir).context("stop the gateway first")?;
    match recorded(&dir).await?.as_deref() {
        Some("namespace") => {}
        Some(other) => {
            bail!("this data folder uses {other}, and only a namespace one can be converted")
        }
        None => bail!("only a folder that a single host has served from can be converted"),
    }
    working_gvisor(&config).await.context("cannot use the gvisor backend")?;

    let (old, mut stopped) = (host::open(&dir, &config, Choice::Namespace)?, 0);
    for id in old.backend.list()? {
        if let Some(machine) = old.backend.adopt(&id).await? {
            machine.set_frozen(true)?;
            machine.until_still().await?;
            machine.flush().await.with_context(|| format!("cannot flush the sandbox {id}"))?;
            machine.stop().await?;
            stopped += 1;
        }
        old.backend.clear(&id).await?;
    }
    let store = Store::open(dir.path()).await?;
    store.set_setting(SETTING, "gvisor").await?;
    store.close().await;
    println!(
        "{:?} now uses gvisor. {stopped} sandboxes were stopped, and will start from their files.",
        dir.path()
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_folder_that_had_microvms_never_falls_back() {
        let mut config = Config::default();
        config.firecracker.binary = Some("/nowhere".into());
        let refusal = choose(&config, Some("firecracker".into())).await.err().unwrap();
        assert!(refusal.to_string().contains("--backend"), "{refusal}");
    }
}
