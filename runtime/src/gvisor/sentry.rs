//! One gVisor sandbox: starting it, saving it, and its side of the [`Machine`] contract.
//!
//! The sentry passes every write on to the host's mount at once. So its disks are flushed and
//! copied as a namespace sandbox's are, and they never depend on its memory.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use simmer_protocol::launch::{
    self, GVISOR_LOG, GVISOR_SHARED, Job, Placement, Runsc, volume_name,
};

use super::{Gvisor, Tools, checkpoint};
use crate::agent::Agent;
use crate::host::JAIL;
use crate::machine::CannotSave;
use crate::mounted::{Mounted, describe};
use crate::process::InProcess;
use crate::restore::forget_memory;
use crate::saved::{self, MANIFEST, Manifest, WORKSPACE};
use crate::{
    Control, Image, Machine, Process, Resources, Sandboxes, Volume, blocking, disk, helper, network,
};

/// What the sentry may use beyond its programs' memory.
const OWN_MEMORY_MIB: u32 = 160;

/// The host's limits are only a backstop, since to reach one ends the whole sandbox. Each program
/// is also a process on the host, with a thread for each core and one of the sentry's.
fn with_overhead(own: Resources) -> Resources {
    let memory_mib = own.memory_mib + OWN_MEMORY_MIB + own.pids / 2;
    Resources { memory_mib, pids: own.pids * 4 + 512, ..own }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    Boot,
    Restore { background: bool },
}

pub struct Sentry {
    mounted: Mounted,
    fingerprint: String,
}

impl Sentry {
    pub fn new(mounted: Mounted, tools: &Tools) -> Self {
        let mut file = mounted.process.file.lock();
        let fingerprint = file.fingerprint.get_or_insert(tools.fingerprint.clone()).clone();
        drop(file);
        Self { mounted, fingerprint }
    }

    /// Mounts what the sandbox's folder holds, and starts nothing in it yet.
    pub async fn launch(
        Gvisor { host, tools }: &Gvisor,
        id: &str,
        image: &Image,
        how: Start,
    ) -> Result<(Self, Placement)> {
        let (own_host, name, limits) =
            (host.clone(), id.to_owned(), with_overhead(image.resources));
        let (id_base, cgroup) = blocking(move || {
            let dir = own_host.dir(&name);
            fs::create_dir_all(dir.join(JAIL))?;
            if how != Start::Boot {
                checkpoint::unpack(&dir)?;
            }
            own_host.reserve(&name, &limits, how == Start::Restore { background: true })
        })
        .await?;
        let job = Job::Gvisor(launch::Gvisor {
            sandbox: describe(host, id, image, id_base, cgroup.clone()),
            pids: image.resources.pids,
            runsc: tools.runsc.clone(),
            checkpoints: JAIL.into(),
            boots: how == Start::Boot,
        });
        let process = Process::launch(host, id, id_base, job, Vec::new()).await?;
        let sentry = Self::new(Mounted::new(process), tools);
        let finish = async {
            sentry.process().in_network(network::set_up_tap).await?;
            for volume in &image.volumes {
                sentry.share(volume).await?;
            }
            Ok(())
        };
        match finish.await {
            Ok(()) => Ok((sentry, cgroup)),
            Err(error) => Err(sentry.process().abandon(error).await),
        }
    }

    async fn share(&self, volume: &Volume) -> Result<()> {
        self.mounted.mount(volume, format!("{GVISOR_SHARED}/{}", volume_name(volume.slot))).await
    }

    async fn runsc(&self, order: Runsc) -> Result<()> {
        let (agent, given) = (self.process().host.agent.clone(), [self.process().descriptor()?]);
        let outcome = blocking(move || helper::run(&agent, &Job::Runsc(order), &given)).await?;
        outcome.failure.map_or(Ok(()), Err)
    }

    async fn reach_agent(&self) -> Result<()> {
        // It is opened first, since it goes with the supervisor.
        let log =
            fs::File::open(format!("/proc/{}/root{GVISOR_LOG}", self.process().file.lock().pid));
        let reached = self.process().wait_for("the agent", 1, || self.agent().answers()).await;
        reached.with_context(|| {
            let printed =
                log.and_then(|log| std::io::read_to_string(std::io::Read::take(log, 2000)));
            format!("it printed {:?}", printed.unwrap_or_default().trim())
        })
    }

    pub async fn boot(&self, cgroup: Placement, volumes: &[Volume]) -> Result<()> {
        self.runsc(Runsc::Boot(cgroup)).await?;
        self.reach_agent().await?;
        self.agent().renew(self.id(), false).await?;
        for volume in volumes {
            self.agent().mount(volume).await?;
        }
        self.process().limit_loop_disks();
        self.process().write_machine_file().await
    }

    /// Sets saved memory running. If this fails, no program has run.
    pub async fn load(&self, cgroup: Placement) -> Result<()> {
        self.process().limit_loop_disks();
        self.process().write_machine_file().await?;
        self.runsc(Runsc::Restore { cgroup, manifest: self.process().dir.join(MANIFEST) }).await
    }

    /// Whether a save or a restore has begun and not ended.
    pub fn is_unsettled(&self) -> bool {
        let dir = &self.process().dir;
        checkpoint::being_saved(dir).exists() || checkpoint::being_restored(dir).exists()
    }

    /// Completes a restore, or sets the sandbox running wherever a save has left it.
    pub async fn go_on(&self) -> Result<()> {
        if !self.is_unsettled() {
            return Ok(());
        }
        let dir = self.process().dir.clone();
        let [saved, restored] =
            [checkpoint::being_saved, checkpoint::being_restored].map(|it| it(&dir));
        if saved.exists() {
            let dir = dir.clone();
            blocking(move || forget_memory(&dir).and_then(|()| disk::sync(&dir))).await?;
            // This fails if the save never paused it. The agent's answer is what counts.
            let _ = self.runsc(Runsc::Resume).await;
            self.agent().reset();
        }
        self.reach_agent().await?;
        self.agent().renew(self.id(), true).await?;
        blocking(move || {
            forget_memory(&dir)?;
            disk::remove(&saved).and(disk::remove(&restored))
        })
        .await
    }

    /// Leaves the sandbox paused, whether or not its memory is then in the folder `to`.
    async fn save_memory(&self, to: &Path) -> Result<()> {
        self.process().check_room_to_save()?;
        let (dir, to) = (self.process().dir.clone(), to.to_owned());
        fs::create_dir(checkpoint::being_saved(&dir))?;
        self.runsc(Runsc::Save).await.map_err(|error| match disk::is_full(&error) {
            true => error,
            false => CannotSave(format!("{error:#}")).into(),
        })?;
        blocking(move || checkpoint::pack(&dir, &to)).await
    }

    /// Leaves the sandbox paused with its folder complete, or else running.
    async fn save_in_place(&self) -> Result<()> {
        let (dir, manifest) = (self.process().dir.clone(), Manifest::of_memory(&self.fingerprint));
        let save = async {
            self.save_memory(&dir).await?;
            self.flush().await?;
            blocking(move || saved::seal_in_place(&dir, manifest)).await
        };
        match save.await {
            Ok(()) => Ok(()),
            Err(error) => self.go_on().await.and(Err(error)),
        }
    }

    async fn save_copy(&self, to: &Path) -> Result<()> {
        let while_paused = async {
            self.save_memory(to).await?;
            self.copy_disks(to).await
        };
        while_paused.await.and(self.go_on().await)?;
        let (to, manifest) = (to.to_owned(), Manifest::of_memory(&self.fingerprint));
        blocking(move || saved::seal_snapshot(&to, manifest)).await
    }
}

impl InProcess for Sentry {
    fn process(&self) -> &Process {
        &self.mounted.process
    }
}

#[async_trait]
impl Machine for Sentry {
    fn agent(&self) -> &Arc<Agent> {
        &self.mounted.agent
    }

    async fn make_durable(&self) -> Result<()> {
        self.mounted.make_durable().await
    }

    async fn attach(&self, volume: &Volume) -> Result<()> {
        self.share(volume).await?;
        self.agent().mount(volume).await?;
        self.mounted.note(volume).await
    }

    async fn review_files(&self, dropped: Vec<String>) -> Result<Vec<String>> {
        self.mounted.review_files(dropped).await
    }

    async fn flush(&self) -> Result<()> {
        self.mounted.flush().await
    }

    async fn has_failed_disk(&self) -> bool {
        self.mounted.has_failed_disk().await
    }

    async fn hibernate(&self) -> Result<()> {
        self.process().with_frozen(false, self.save_in_place()).await?;
        self.stop().await
    }

    async fn snapshot(&self, to: &Path) -> Result<()> {
        self.process().with_frozen(false, self.save_copy(to)).await
    }

    async fn copy_disks(&self, to: &Path) -> Result<()> {
        self.mounted.copy(saved::disks_in(to)).await
    }

    async fn copy_workspace(&self, to: &Path) -> Result<()> {
        self.mounted.copy(vec![(WORKSPACE, to.into())]).await
    }
}
