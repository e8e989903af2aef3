//! Starting a VMM, and booting or restoring its guest.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use firecracker_rs_sdk::models::{BootSource, MachineConfiguration, VM_STATE_RESUMED, Vsock};
use futures_util::TryFutureExt;
use rustix::fs::{MemfdFlags, SealFlags};
use serde_json::json;
use simmer_protocol::launch::{Job, TAP, volume_name};
use simmer_protocol::{OWN_HARDWARE_ADDRESS, SLOTS};

use super::Vm;
use crate::bulk_throttle::BULK_RATE;
use crate::firecracker::jail::{BASE, Jail, LOADED, VSOCK};
use crate::firecracker::kernel::{INITRAMFS, KERNEL};
use crate::firecracker::{Firecracker, pages, template};
use crate::saved::{DISK, MANIFEST, MEMORY, SHARED_MEMORY, STATE, WORKSPACE};
use crate::{Image, Process, Resources, Sandboxes, blocking, disk};

/// The watchdogs are off because a frozen guest sees its clock leap. Huge pages would make
/// every first touch, and so every snapshot, 512 times as large.
const BOOT_ARGS: &str = "console=ttyS0 quiet loglevel=1 reboot=k panic=1 pci=off nowatchdog \
    rcupdate.rcu_cpu_stall_suppress=1 transparent_hugepage=never i8042.noaux i8042.nomux \
    i8042.nopnp i8042.dumbkbd audit=0 cryptomgr.notests";

/// What a VMM may use beyond its guest's memory.
const VMM_MEMORY_MIB: u32 = 128;
const LOG_BYTES: usize = 32 << 10;

/// A file that cannot grow bounds what a guest prints, and needs no reader.
fn bounded_log() -> Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let log = File::from(rustix::fs::memfd_create("firecracker", flags)?);
    log.set_len(LOG_BYTES as u64)?;
    rustix::fs::fcntl_add_seals(&log, SealFlags::GROW)?;
    Ok(log)
}

fn furnish(jail: &Jail, dir: &Path, image: &Image, boot_files: Option<&Path>) -> Result<()> {
    fs::create_dir_all(&jail.root)?;
    jail.share(&template::base_drive(image), BASE)?;
    jail.give(&dir.join(DISK), DISK)?;
    jail.give(&dir.join(STATE), STATE)?;
    match dir.join(WORKSPACE) {
        workspace if workspace.exists() => jail.give(&workspace, WORKSPACE)?,
        _ => jail.give_placeholder(WORKSPACE)?,
    }
    for slot in (0..SLOTS).map(Some) {
        match image.volumes.iter().find(|volume| volume.slot == slot) {
            Some(volume) => jail.share(&volume.image, &volume_name(slot))?,
            None => jail.give_placeholder(&volume_name(slot))?,
        }
    }
    match boot_files {
        Some(files) => [KERNEL, INITRAMFS].iter().try_for_each(|f| jail.share(&files.join(f), f)),
        None if dir.join(MEMORY).exists() => jail.give(&dir.join(MEMORY), LOADED),
        None => jail.share(&dir.join(SHARED_MEMORY), LOADED),
    }
}

impl Vm {
    /// Starts a VMM with no guest yet, in a jail that holds `boot_files` or else saved memory.
    pub async fn launch(
        backend: &Firecracker,
        id: &str,
        image: &Image,
        background: bool,
        boot_files: Option<PathBuf>,
    ) -> Result<Self> {
        let (host, tools, name) = (backend.host.clone(), backend.tools.clone(), id.to_owned());
        let (guest, image) = (image.resources, image.clone());
        let limits =
            Resources { memory_mib: guest.memory_mib + VMM_MEMORY_MIB, pids: 128, ..guest };
        let (uid, cgroup, argv) = blocking(move || {
            let (uid, cgroup) = host.reserve(&name, &limits, background)?;
            let dir = host.dir(&name);
            let jail = Jail::at(&dir, &name, &tools, uid);
            furnish(&jail, &dir, &image, boot_files.as_deref())?;
            Ok((uid, cgroup, jail.command(&dir, &name, &tools)?))
        })
        .await?;
        let log = bounded_log()?;
        let path = format!("/proc/{}/fd/{}", std::process::id(), log.as_raw_fd());
        let job = Job::Confine { cgroup, argv, log: path.into() };
        let process = Process::launch(&backend.host, id, uid, job, Vec::new()).await?;
        let vm = Self { log: Some(log), ..Self::new(process, &backend.tools) };
        let listening = vm.process.wait_for("the VMM", 1, || vm.api.is_listening());
        match vm.process.add_tap().and_then(|()| listening).await {
            Ok(()) => Ok(vm),
            Err(error) => Err(vm.abandon(error).await),
        }
    }

    /// Stops a VM that failed to start, and adds its last words to the cause.
    pub async fn abandon(&self, cause: anyhow::Error) -> anyhow::Error {
        let mut log = vec![0; LOG_BYTES];
        let _ = self.log.as_ref().map(|file| file.read_at(&mut log, 0));
        let log = String::from_utf8_lossy(&log);
        let log = log.trim_end_matches('\0').trim();
        let cause = match log.is_empty() || cause.is::<crate::saved::Damaged>() {
            true => cause,
            false => {
                cause.context(format!("it printed {:?}", &log[..log.floor_char_boundary(2000)]))
            }
        };
        self.process.abandon(cause).await
    }

    pub async fn boot(
        &self,
        Image { resources, volumes, .. }: &Image,
        extra_args: &str,
    ) -> Result<()> {
        let machine = MachineConfiguration {
            vcpu_count: resources.vcpu as isize,
            mem_size_mib: resources.memory_mib as isize,
            track_dirty_pages: Some(true),
            cpu_template: None,
            smt: None,
            huge_pages: None,
        };
        self.api.put("/machine-config", machine).await?;
        let source = BootSource {
            kernel_image_path: KERNEL.into(),
            initrd_path: Some(INITRAMFS.into()),
            boot_args: Some(format!("{BOOT_ARGS} SIMMER_PIDS={} {extra_args}", resources.pids)),
        };
        self.api.put("/boot-source", source).await?;
        let slots = (0..SLOTS).map(|slot| volume_name(Some(slot)));
        for name in [BASE, DISK, WORKSPACE].map(String::from).into_iter().chain(slots) {
            // Only `Writeback`, which the SDK's model misspells, passes a guest's flush on.
            let drive = json!({
                "drive_id": name,
                "path_on_host": name,
                "is_root_device": false,
                "is_read_only": name != DISK && name != WORKSPACE,
                "cache_type": "Writeback",
                "rate_limiter": {"bandwidth": {"size": BULK_RATE / 10, "refill_time": 100}},
            });
            self.api.put(&format!("/drives/{name}"), drive).await?;
        }
        self.api
            .put("/vsock", Vsock { guest_cid: 3, uds_path: VSOCK.into(), vsock_id: None })
            .await?;
        let address = OWN_HARDWARE_ADDRESS.map(|byte| format!("{byte:02x}")).join(":");
        let card = json!({"iface_id": "eth0", "host_dev_name": TAP, "guest_mac": address});
        self.api.put("/network-interfaces/eth0", card).await?;
        self.api.put("/actions", json!({"action_type": "InstanceStart"})).await?;
        self.charge_timer_thread();
        self.reach_agent(10).await?;
        self.agent.renew(&self.process.id, false).await?;
        for volume in volumes {
            self.agent.mount(volume).await?;
        }
        self.limit_writes();
        self.process.write_machine_file().await
    }

    /// Loads saved memory, and leaves the guest paused.
    pub async fn load(&self) -> Result<()> {
        let snapshot = json!({
            "snapshot_path": STATE,
            "mem_backend": {"backend_type": "File", "backend_path": LOADED},
            "track_dirty_pages": true,
        });
        self.api.put("/snapshot/load", snapshot).await?;
        self.charge_timer_thread();
        Ok(())
    }

    pub async fn preload(&self, snapshot: &Path) -> Result<()> {
        let (pid, snapshot) = (self.process.file.lock().pid, snapshot.to_owned());
        blocking(move || pages::preload(pid, &snapshot)).await
    }

    /// Lets a loaded guest run, with a new clock, entropy and identity.
    pub async fn go_on(&self) -> Result<()> {
        self.process.write_machine_file().await?;
        self.forget_saved().await?;
        self.api.patch("/vm", VM_STATE_RESUMED).await?;
        self.reach_agent(1).await?;
        self.agent.renew(&self.process.id, true).await?;
        self.limit_writes();
        Ok(())
    }

    /// Once the guest runs, its disk no longer fits the saved memory.
    pub(super) async fn forget_saved(&self) -> Result<()> {
        let dir = self.process.dir.clone();
        if !dir.join(MANIFEST).exists() {
            return Ok(());
        }
        blocking(move || disk::remove(&dir.join(MANIFEST)).and_then(|()| disk::sync(&dir))).await
    }

    pub(super) async fn reach_agent(&self, step_ms: u64) -> Result<()> {
        self.process.wait_for("the guest", step_ms, || self.agent.answers()).await
    }

    /// KVM emulates the guest's timer chip in a kernel thread, outside the VMM's cgroup.
    fn charge_timer_thread(&self) {
        let (group, pid) = (self.process.group.clone(), self.process.file.lock().pid);
        // Moving a thread waits for an RCU grace period, so nothing waits for this.
        tokio::task::spawn_blocking(move || {
            let threads = fs::read_to_string("/proc/2/task/2/children").unwrap_or_default();
            let name = format!("kvm-pit/{pid}\n");
            let is_timer = |thread: &&str| {
                fs::read_to_string(format!("/proc/{thread}/comm")).is_ok_and(|comm| comm == name)
            };
            let timer = threads.split_whitespace().rev().find(is_timer)?;
            group.cgroup()?.charge(timer.parse().ok()?).ok()
        });
    }
}
