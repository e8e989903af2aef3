//! Limits, freezing and killing, on pure v2 and on hybrid hosts.
//!
//! ```text
//! simmer-<inode>/          one per data folder
//!   <sandbox id>/         limits (on a hybrid host, a folder in each v1 controller instead), and helpers
//!     run/                the processes; frozen and killed as one
//! ```

use std::collections::HashSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use simmer_protocol::launch::{Placement, ZYGOTE_GROUP};
use simmer_sys::procfs::Stat;

use crate::Resources;

const MACHINE_FILE: &str = "cgroups.json";
const PERIOD_US: u32 = 100_000;

/// The same cgroup in each hierarchy.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Cgroup {
    unified: PathBuf,
    legacy: Option<Legacy>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Legacy {
    cpu: PathBuf,
    memory: PathBuf,
    pids: PathBuf,
}

/// Says which kind of hierarchy this host has, or why it will not do.
pub fn check_cgroups() -> Result<&'static str> {
    Ok(if Cgroup::of_host(None)?.legacy.is_some() { "hybrid" } else { "v2" })
}

fn write(folder: &Path, file: &str, value: impl ToString) -> Result<()> {
    let path = folder.join(file);
    let write = |mut file: fs::File| io::Write::write_all(&mut file, value.to_string().as_bytes());
    fs::File::options()
        .write(true)
        .open(&path)
        .and_then(write)
        .with_context(|| format!("cannot write {path:?}"))
}

impl Cgroup {
    /// Where a gateway's cgroups go: below `parent` in v2, and below its own in v1.
    fn of_host(parent: Option<&Path>) -> Result<Self> {
        let mounts = fs::read_to_string("/proc/self/mounts")?;
        let own = fs::read_to_string("/proc/self/cgroup")?;
        let mounts: Vec<Vec<&str>> = mounts.lines().map(|row| row.split(' ').collect()).collect();
        let lists = |list: &str, name: &str| list.split(',').any(|item| item == name);
        let root =
            mounts.iter().find(|row| row[2] == "cgroup2").context("no cgroup2 is mounted")?;
        let parent = parent.map_or(Path::new(""), |path| path.strip_prefix("/").unwrap_or(path));
        let unified = Path::new(root[1]).join(parent);
        let offered = fs::read_to_string(unified.join("cgroup.controllers"))
            .with_context(|| format!("{unified:?} is not a cgroup"))?;
        if ["cpu", "memory", "pids"].iter().all(|c| offered.split_whitespace().any(|o| o == *c)) {
            return Ok(Self { unified, legacy: None });
        }
        let legacy = |name: &str| -> Result<PathBuf> {
            let Some(mount) = mounts.iter().find(|row| row[2] == "cgroup" && lists(row[3], name))
            else {
                bail!("the {name} cgroup controller is not available");
            };
            let own = own.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
                lists(controllers, name).then(|| Path::new(mount[1]).join(path))
            });
            Ok(own.filter(|path| path.exists()).unwrap_or_else(|| mount[1].into()))
        };
        let legacy =
            Legacy { cpu: legacy("cpu")?, memory: legacy("memory")?, pids: legacy("pids")? };
        Ok(Self { unified, legacy: Some(legacy) })
    }

    /// The root of one data folder's cgroups.
    pub fn open_root(data_dir: &Path, parent: Option<&Path>) -> Result<Self> {
        // Unlike its path, this follows a folder that is moved, and differs for a copy.
        let folder = rustix::fs::stat(data_dir)?;
        let name = format!("simmer-{:x}-{:x}", folder.st_dev, folder.st_ino);
        // The last gateway's sandboxes are still where it put them, whatever our settings say.
        let (note, earlier) = (data_dir.join(MACHINE_FILE), Self::noted(data_dir));
        let root = match earlier.filter(|root| root.unified.ends_with(&name) && root.exists()) {
            Some(root) => root,
            None => {
                let parent = Self::of_host(parent)?;
                parent.delegate()?;
                let root = parent.child(&name);
                fs::write(&note, serde_json::to_vec(&root)?)?;
                fs::write(data_dir.join("cgroup-name"), &name)?;
                root
            }
        };
        for folder in root.folders() {
            fs::create_dir_all(folder).with_context(|| format!("cannot create {folder:?}"))?;
        }
        root.delegate()?;
        root.leave_the_host_processes()?;
        // Every address is local in a sandbox's namespace, so the kernel would answer a ping to any.
        if let Err(error) = simmer_sys::bpf::confine_ping(fs::File::open(&root.unified)?.as_fd()) {
            tracing::warn!(%error, "a sandbox's ping to any address will seem to be answered");
        }
        Ok(root)
    }

    /// Sandboxes' own limits add up to more than the kernel's tables hold.
    fn leave_the_host_processes(&self) -> Result<()> {
        let read = |name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok();
        let tables = ["pid_max", "threads-max"].into_iter().filter_map(read);
        let Some(most) = tables.filter_map(|text| text.trim().parse::<u64>().ok()).min() else {
            return Ok(());
        };
        write(self.legacy.as_ref().map_or(&self.unified, |it| &it.pids), "pids.max", most / 4 * 3)
    }

    /// The root that the folder's last gateway used.
    pub fn noted(data_dir: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(data_dir.join(MACHINE_FILE)).ok()?).ok()
    }

    fn delegate(&self) -> Result<()> {
        match self.legacy {
            Some(_) => Ok(()),
            None => write(&self.unified, "cgroup.subtree_control", "+cpu +memory +pids"),
        }
    }

    pub fn child(&self, name: &str) -> Self {
        let legacy = self.legacy.as_ref().map(|Legacy { cpu, memory, pids }| Legacy {
            cpu: cpu.join(name),
            memory: memory.join(name),
            pids: pids.join(name),
        });
        Self { unified: self.unified.join(name), legacy }
    }

    pub fn children(&self) -> Vec<String> {
        let entries = self.folders().flat_map(subfolders);
        entries.filter_map(|path| Some(path.file_name()?.to_str()?.to_owned())).collect()
    }

    fn legacy_folders(&self) -> impl Iterator<Item = &Path> {
        self.legacy.iter().flat_map(|legacy| [&*legacy.cpu, &*legacy.memory, &*legacy.pids])
    }

    fn folders(&self) -> impl Iterator<Item = &Path> {
        self.legacy_folders().chain([&*self.unified])
    }

    fn exists(&self) -> bool {
        self.unified.exists()
    }

    fn run(&self) -> PathBuf {
        self.unified.join("run")
    }

    pub fn create(&self, limits: &Resources, background: bool) -> Result<Placement> {
        for folder in self.folders().chain([&*self.run()]) {
            fs::create_dir(folder).with_context(|| format!("cannot create {folder:?}"))?;
        }
        self.set_size(limits)?;
        write(self.legacy.as_ref().map_or(&self.unified, |it| &it.pids), "pids.max", limits.pids)?;
        let oom_counter = match &self.legacy {
            Some(legacy) => legacy.memory.join("memory.oom_control"),
            None => self.unified.join("memory.events"),
        };
        // The agent makes a cgroup per exec, and each of those has a process or is about to go.
        write(&self.unified, "cgroup.max.descendants", limits.pids + 1024)?;
        let legacy = self.legacy_folders().map(|folder| folder.join("tasks")).collect();
        if background {
            self.set_background(true)?;
        }
        Ok(Placement { unified: self.run(), legacy, oom_counter, background })
    }

    fn set_size(&self, limits: &Resources) -> Result<()> {
        let (bytes, quota) = (u64::from(limits.memory_mib) << 20, limits.vcpu * PERIOD_US);
        self.limit_memory(bytes)?;
        // Swap, where there is any, may hold one more copy: that is what frees a paused sandbox.
        let Some(Legacy { cpu, memory, .. }) = &self.legacy else {
            let _ = write(&self.unified, "memory.swap.max", bytes);
            return write(&self.unified, "cpu.max", format!("{quota} {PERIOD_US}"));
        };
        let _ = write(memory, "memory.memsw.limit_in_bytes", 2 * bytes);
        // V1 refuses a quota above an ancestor's, which then binds in its place.
        let is_above = |error: &io::Error| error.kind() == ErrorKind::InvalidInput;
        match write(cpu, "cpu.cfs_quota_us", quota) {
            Err(error) if error.downcast_ref().is_some_and(is_above) => Ok(()),
            written => written,
        }
    }

    /// Returns false, and changes nothing, if its programs hold more than they would be allowed.
    pub fn resize(&self, limits: &Resources) -> Result<bool> {
        if self.memory_used() >= Some(u64::from(limits.memory_mib) << 20) {
            return Ok(false);
        }
        // V1 refuses a limit above the one that includes swap.
        if let Some(legacy) = &self.legacy {
            let _ = write(&legacy.memory, "memory.memsw.limit_in_bytes", -1);
        }
        self.set_size(limits).map(|()| true)
    }

    pub fn limit_memory(&self, bytes: u64) -> Result<()> {
        match &self.legacy {
            Some(legacy) => write(&legacy.memory, "memory.limit_in_bytes", bytes),
            None => write(&self.unified, "memory.max", bytes),
        }
    }

    /// Lets a zygote start a process among this sandbox's. It needs the right to write both where
    /// the process is born and where that cgroup and its own meet, which is the root.
    pub fn admit_zygotes(&self) -> Result<()> {
        for folder in [&*self.run(), self.unified.parent().context("it has no parent")?] {
            let file = folder.join("cgroup.procs");
            chown(&file, None, Some(ZYGOTE_GROUP))
                .and_then(|()| fs::set_permissions(&file, fs::Permissions::from_mode(0o664)))
                .with_context(|| format!("cannot delegate {file:?}"))?;
        }
        Ok(())
    }

    /// A background cgroup gets the CPU only when no other sandbox wants it.
    pub fn set_background(&self, background: bool) -> Result<()> {
        let folder = self.legacy.as_ref().map_or(&self.unified, |legacy| &legacy.cpu);
        write(folder, "cpu.idle", u8::from(background))
    }

    /// A slowed cgroup has a tenth of its CPU time. Its quota stays, so nothing has to be remembered.
    pub fn set_slowed(&self, slowed: bool) {
        let period = if slowed { 10 * PERIOD_US } else { PERIOD_US };
        // It fails only if the sandbox has ended.
        let _ = match (&self.legacy, self.vcpus()) {
            (_, None) => Ok(()),
            (Some(legacy), _) => write(&legacy.cpu, "cpu.cfs_period_us", period),
            (None, Some(vcpus)) => {
                write(&self.unified, "cpu.max", format!("{} {period}", vcpus * PERIOD_US))
            }
        };
    }

    pub fn set_frozen(&self, frozen: bool) -> Result<()> {
        write(&self.run(), "cgroup.freeze", u8::from(frozen))
    }

    /// Freezes it whatever `set_frozen` says. It fails only if the sandbox does not run.
    pub fn set_fenced(&self, fenced: bool) {
        let _ = write(&self.unified, "cgroup.freeze", u8::from(fenced));
    }

    fn has_line(&self, file: &str, line: &str) -> bool {
        fs::read_to_string(self.run().join(file)).is_ok_and(|text| text.lines().any(|l| l == line))
    }

    /// Whether it has been told to freeze.
    pub fn is_frozen(&self) -> bool {
        self.has_line("cgroup.freeze", "1")
    }

    /// Whether every thread has come to rest since.
    pub fn is_still(&self) -> bool {
        self.has_line("cgroup.events", "frozen 1")
    }

    pub fn holds(&self, pid: i32) -> bool {
        self.has_line("cgroup.procs", &pid.to_string())
    }

    /// Whether `pid` is within the sandbox's limits, outside the part that freezes.
    pub fn has_beside(&self, pid: i32) -> bool {
        self.has_line("../cgroup.procs", &pid.to_string())
    }

    /// Charges a kernel thread to the sandbox, outside the part that freezes.
    pub fn charge(&self, pid: i32) -> Result<()> {
        self.folders().try_for_each(|folder| write(folder, "cgroup.procs", pid))
    }

    /// Before Linux 6.12, KVM puts a thread that cannot freeze beside each VMM.
    pub fn move_kernel_threads_aside(&self) -> Result<()> {
        let is_kernels =
            |id: &i32| Stat::read(Path::new("/proc"), *id).is_some_and(|it| it.is_kernel_thread());
        self.threads().into_iter().filter(is_kernels).try_for_each(|id| self.charge(id))
    }

    /// Drops the page cache, and swaps out the rest if the host can.
    pub fn reclaim(&self) {
        // Both report an error when something had to stay, which is the usual case.
        let _ = match &self.legacy {
            Some(legacy) => write(&legacy.memory, "memory.force_empty", 0),
            None => write(&self.unified, "memory.reclaim", "1T"),
        };
    }

    /// Gives the bytes in use, less page cache that the kernel can drop.
    pub fn memory_used(&self) -> Option<u64> {
        self.memory().map(|(used, _)| used)
    }

    /// Gives the bytes in use, and bytes of such page cache.
    pub fn memory(&self) -> Option<(u64, u64)> {
        let (folder, usage, prefix) = match &self.legacy {
            Some(legacy) => (&legacy.memory, "memory.usage_in_bytes", "total_"),
            None => (&self.unified, "memory.current", ""),
        };
        let usage: u64 = fs::read_to_string(folder.join(usage)).ok()?.trim().parse().ok()?;
        let stat = fs::read_to_string(folder.join("memory.stat")).ok()?;
        let cached =
            stat.lines().filter_map(|line| match line.strip_prefix(prefix)?.split_once(' ')? {
                ("active_file" | "inactive_file", bytes) => bytes.parse::<u64>().ok(),
                _ => None,
            });
        let cached = cached.sum();
        Some((usage.saturating_sub(cached), cached))
    }

    /// This is zero once it is gone.
    pub fn cpu_time(&self) -> Duration {
        let stat = fs::read_to_string(self.unified.join("cpu.stat")).unwrap_or_default();
        let us = stat.lines().find_map(|line| line.strip_prefix("usage_usec ")?.parse().ok());
        Duration::from_micros(us.unwrap_or(0))
    }

    /// `None` if it has no quota of its own.
    pub fn vcpus(&self) -> Option<u32> {
        let file = match &self.legacy {
            Some(legacy) => legacy.cpu.join("cpu.cfs_quota_us"),
            None => self.unified.join("cpu.max"),
        };
        let quota: u32 = fs::read_to_string(file).ok()?.split_whitespace().next()?.parse().ok()?;
        Some(quota.div_ceil(PERIOD_US))
    }

    pub fn threads(&self) -> HashSet<i32> {
        let (mut folders, mut threads) = (vec![self.run()], HashSet::new());
        while let Some(folder) = folders.pop() {
            let listed = fs::read_to_string(folder.join("cgroup.threads")).unwrap_or_default();
            threads.extend(listed.lines().filter_map(|line| line.parse::<i32>().ok()));
            folders.extend(subfolders(&folder));
        }
        threads
    }

    pub fn kill(&self) {
        // It fails only if the cgroup is gone.
        let _ = write(&self.unified, "cgroup.kill", 1);
    }

    /// Fails with `ResourceBusy` while a process remains.
    pub fn remove(&self) -> io::Result<()> {
        self.folders().try_for_each(remove_tree)
    }

    pub fn remove_if_empty(&self) {
        if self.children().is_empty() {
            let _ = self.remove();
        }
    }
}

fn subfolders(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|e| e.path())
}

fn remove_tree(folder: &Path) -> io::Result<()> {
    match fs::remove_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {
            subfolders(folder).try_for_each(|child| remove_tree(&child))?;
            fs::remove_dir(folder)
        }
        other => other,
    }
}
