//! `simmer purge`

use anyhow::{Result, ensure};
use simmer_store::{DataDir, Membership, Store};

use crate::config::Location;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub location: Location,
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
    let mut count = 0;
    if config.data_dir.join("format").exists() {
        let dir = DataDir::open(&config.data_dir)?;
        // Any backend can destroy what another has left.
        let host = crate::host::open_backend(&dir, &config, simmer_runtime::Choice::Namespace)?;
        if Membership::read(dir.path())?.is_some() {
            count = simmer_sandboxes::purge(&*host, None).await?;
            println!("The records stay in PostgreSQL, and what was uploaded stays in storage.");
        } else {
            let store = Store::open(dir.path()).await.inspect_err(|_| host.close())?;
            count = simmer_sandboxes::purge(&*host, Some(&store)).await?;
            store.close().await;
        }
    } else {
        ensure!(config.data_dir.is_dir(), "there is no folder {:?}", config.data_dir);
    }
    println!("Destroyed {count} sandboxes.");
    Ok(())
}
