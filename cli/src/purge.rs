//! `simmer purge`

use anyhow::{Result, ensure};
use simmer_runtime::Host;
use simmer_store::{DataDir, Store};

use crate::config::Location;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    location: Location,
    /// Confirm that every sandbox and tenant is to be destroyed, with its files
    #[arg(long)]
    yes: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let config = args.location.load()?;
    ensure!(
        args.yes,
        "this destroys every sandbox in {:?}, with its files: add --yes",
        config.data_dir
    );
    crate::host::require_root()?;
    let mut count = 0;
    if config.data_dir.join("format").exists() {
        let dir = DataDir::open(&config.data_dir)?;
        let store = Store::open(dir.path()).await?;
        count =
            simmer_pool::purge(&Host::open(dir.path(), config.cgroup_parent.as_deref())?, &store)
                .await?;
        store.close().await;
    } else {
        ensure!(config.data_dir.is_dir(), "there is no folder {:?}", config.data_dir);
    }
    println!("Destroyed {count} sandboxes.");
    Ok(())
}
