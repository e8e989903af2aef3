//! Starting real sandboxes in a temporary folder, since only that proves that a backend works.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use simmer_protocol::Program;
use simmer_runtime::agent::{Command, Event};
use simmer_runtime::{Choice, Lifetime, Machine, Spawn};
use simmer_store::DataDir;

use crate::config::Config;
use crate::host::{self, Opened};

/// The inner result is how opening a sandbox's network went.
pub async fn run(config: &Config, choice: Choice) -> Result<Result<()>> {
    ensure!(
        crate::config::is_rootless() || Path::new("/dev/loop-control").exists(),
        "there are no loop devices: run `modprobe loop`"
    );
    let allowed = fs::read_to_string("/proc/sys/user/max_user_namespaces").unwrap_or_default();
    ensure!(
        allowed.trim() != "0",
        "user namespaces are off: run `sysctl user.max_user_namespaces=65536`"
    );
    // The trial runs on the data folder's file system, which must be able to map ids and run
    // programs.
    let data_dir = std::path::absolute(&config.data_dir)?;
    let folder =
        tempfile::tempdir_in(data_dir.ancestors().find(|path| path.is_dir()).unwrap_or(&data_dir))?;
    let dir = DataDir::open(folder.path())?;
    let config = Config { cgroup_parent: config.cgroup_parent.clone(), ..Config::default() };
    let opened = host::open(&dir, &config, choice)?;
    let tried = try_sandboxes(&opened).await;
    opened.backend.shut_down().await;
    tried
}

async fn try_sandboxes(opened: &Opened) -> Result<Result<()>> {
    let image = opened.catalog.list()?.pop().context("there is no host template")?.image;
    let (prepared, mut network) = (opened.backend.clone().prepare(&image).await?, Ok(()));
    for lifetime in [Lifetime::Lasting, Lifetime::OneCall] {
        let how = Spawn::new(lifetime, false);
        let machine = prepared.spawn(&uuid::Uuid::new_v4().to_string(), how).await?;
        let ran = run_true(&*machine, image.prestart.context.clone()).await;
        network = network.and(machine.open_network().await.map(drop));
        ran.and(machine.destroy().await)?;
    }
    Ok(network)
}

async fn run_true(machine: &dyn Machine, context: simmer_protocol::Context) -> Result<()> {
    let command = Command::new(Program::Shell("true".into()), context);
    let command = Command { timeout: Some(Duration::from_secs(10)), ..command };
    let first = machine.agent().exec(command, None).await?.next().await?;
    ensure!(matches!(first, Event::Exit(exit) if exit.code == 0), "`true` failed in a sandbox");
    Ok(())
}
