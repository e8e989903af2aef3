//! What the sections of one run share: a scratch folder, the imported template and known rates.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::{Context, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::args::{BenchArgs, name};
use super::folder::{self, DataFolder};
use super::gateway::Gateway;
use super::pace::Pace;
use super::peers::Peers;
use super::settings::Settings;
use super::workload::{Setup, Workload};

pub struct Bench {
    pub args: BenchArgs,
    pub pace: Pace,
    pub peers: Peers,
    /// The sustained rates measured so far, per second.
    pub rates: HashMap<(Workload, Setup), f64>,
    gateways: AtomicU32,
    imported: DataFolder,
    /// This is last, so that it is dropped after the folder within it.
    scratch: Scratch,
}

struct Scratch(PathBuf);

impl Bench {
    pub async fn prepare(args: BenchArgs) -> anyhow::Result<Self> {
        let pace = Pace::stopped_by_signals()?;
        // An overload holds thousands of connections.
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        fs::create_dir_all(args.out.join("logs"))
            .with_context(|| format!("cannot create {:?}", args.out))?;
        let scratch = Scratch::create(&args.work_dir)
            .with_context(|| format!("cannot work in {:?}", args.work_dir))?;
        let rootfs = args.rootfs.canonicalize()?;
        let imported = DataFolder::import(scratch.0.join("0"), args.backend, &rootfs).await?;
        // Writing the import back would otherwise disturb the first section.
        rustix::fs::syncfs(fs::File::open(&scratch.0)?)?;
        let peers = Peers { rootfs, scratch: scratch.peers(), pace: pace.clone() };
        let (rates, gateways) = (HashMap::new(), AtomicU32::new(1));
        Ok(Self { args, pace, peers, rates, gateways, imported, scratch })
    }

    pub async fn gateway(&self, settings: Settings) -> anyhow::Result<Gateway> {
        self.gateway_like(&self.imported, settings).await
    }

    /// A gateway with the template of `imported`.
    pub async fn gateway_like(
        &self,
        imported: &DataFolder,
        settings: Settings,
    ) -> anyhow::Result<Gateway> {
        self.pace.check()?;
        let number = self.gateways.fetch_add(1, Relaxed);
        let folder = imported.sibling(self.scratch.0.join(number.to_string()), settings)?;
        let log = self.args.out.join(format!("logs/{}-{number}.log", name(&self.args.backend)));
        Gateway::start(folder, log, &self.pace).await
    }

    /// A gateway that has been seen to serve `workload` in the way that `setup` says.
    pub async fn gateway_for(&self, workload: Workload, setup: Setup) -> anyhow::Result<Gateway> {
        let gateway = self.gateway(Settings::of(workload, setup)).await?;
        let case = format!("{} on {}", workload.label(), setup.label());
        let trial = gateway.client.exec(&["run"], &workload.program(0), None).await;
        let found = trial.with_context(|| case.clone())?;
        ensure!(
            (found.source == "cold") == (setup == Setup::Unpooled)
                && (found.prestarted == Some(true)) == (setup == Setup::Prestarted),
            "{case} was served as {found:?}"
        );
        gateway.settle(&self.pace).await?;
        Ok(gateway)
    }
}

impl Scratch {
    fn create(parent: &Path) -> std::io::Result<Self> {
        // Short, because socket paths below it are limited to 107 bytes.
        let path = parent.canonicalize()?.join(format!("simmer-{:04x}", rand::random::<u16>()));
        fs::create_dir(&path)?;
        let scratch = Self(path);
        fs::create_dir(scratch.peers())?;
        Ok(scratch)
    }

    fn peers(&self) -> PathBuf {
        self.0.join("peers")
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // This is not recursive, so that a data folder that could not be purged stays to be purged
        // later.
        let removed =
            folder::remove_tree(&self.peers()).and_then(|()| Ok(fs::remove_dir(&self.0)?));
        if let Err(error) = removed {
            eprintln!("warning: {:?} is left behind: {error:#}", self.0);
        }
    }
}
