//! Whether this host can run Firecracker, and with which files.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::StatVfsMountFlags;
use serde::Deserialize;

use crate::disk;
use crate::hardware::{cpu_field, cpu_fingerprint, find_program};

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub binary: Option<PathBuf>,
    pub jailer: Option<PathBuf>,
    pub kernel: Option<PathBuf>,
    pub modules: Option<PathBuf>,
    /// Added to the guest kernel's command line.
    #[serde(default)]
    pub boot_args: String,
}

/// Proof that the host passed every check. Nothing starts a VMM without it.
#[derive(Debug)]
pub struct Tools {
    pub version: String,
    pub kernel: PathBuf,
    pub(super) boot_args: String,
    pub(super) binary: PathBuf,
    pub(super) jailer: PathBuf,
    pub(super) modules: Option<PathBuf>,
    /// All that must be unchanged for saved memory to be restored.
    pub(super) fingerprint: String,
}

/// Looks at the CPU's flags before anything else, and never opens `/dev/kvm`: some hosts have a
/// paravirtual one, on which ordinary guests hang.
fn check_hardware() -> Result<()> {
    let info = fs::read_to_string("/proc/cpuinfo")?;
    ensure!(
        cpu_field(&info, "flags").split(' ').any(|flag| flag == "vmx" || flag == "svm"),
        "the CPU reports no hardware virtualisation (vmx or svm): \
         use a bare-metal host, or turn on nested virtualisation for this VM"
    );
    ensure!(
        Path::new("/dev/kvm").exists(),
        "/dev/kvm is missing: run `modprobe kvm_intel` or `modprobe kvm_amd`"
    );
    Ok(())
}

fn locate(setting: Option<&Path>, name: &str) -> Result<(PathBuf, String)> {
    let wanted = setting.unwrap_or(Path::new(name));
    let Some(program) = find_program(wanted) else {
        bail!("{wanted:?} was not found: put `{name}` from a Firecracker release on PATH");
    };
    let banner = disk::run(Command::new(&program).arg("--version"))?;
    let version = banner.split_whitespace().find_map(|word| word.strip_prefix('v'));
    Ok((program.canonicalize()?, version.context("it printed no version")?.to_owned()))
}

fn numbers(version: &str) -> Vec<u32> {
    version.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect()
}

fn newest_cloud_kernel() -> Option<PathBuf> {
    let names =
        fs::read_dir("/boot").ok()?.flatten().filter_map(|e| e.file_name().into_string().ok());
    let kernels = names.filter(|name| name.starts_with("vmlinuz-") && name.contains("cloud"));
    kernels.max_by_key(|name| numbers(name)).map(|name| Path::new("/boot").join(name))
}

fn modules_beside(kernel: &Path) -> Option<PathBuf> {
    let (_, release) = kernel.file_name()?.to_str()?.split_once('-')?;
    let root = kernel.parent()?.parent()?;
    ["lib", "usr/lib"]
        .iter()
        .map(|lib| root.join(lib).join("modules").join(release))
        .find(|p| p.is_dir())
}

impl Tools {
    /// What works less well here than the docs promise.
    pub fn caveats(&self) -> impl Iterator<Item = &'static str> + use<> {
        let untested = "this Firecracker is newer than 1.16, the only one tested: \
            pause and wake a sandbox twice before you rely on it";
        let hidden = "kernel threads are out of sight in this PID namespace, \
            so a guest's timer thread is outside its CPU limit";
        let sees_threads = fs::read_to_string("/proc/2/comm").is_ok_and(|it| it == "kthreadd\n");
        let is_newer = numbers(&self.version) >= vec![1, 17];
        is_newer.then_some(untested).into_iter().chain((!sees_threads).then_some(hidden))
    }

    pub fn find(settings: &Settings, data_dir: &Path) -> Result<Self> {
        check_hardware()?;
        let mount = data_dir.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok());
        let barred = StatVfsMountFlags::NODEV | StatVfsMountFlags::NOEXEC;
        ensure!(
            mount.is_none_or(|mount| !mount.f_flag.intersects(barred)),
            "{data_dir:?} is mounted nodev or noexec, and the jailer needs devices and programs there"
        );
        let (binary, version) = locate(settings.binary.as_deref(), "firecracker")?;
        let (jailer, jailer_version) = locate(settings.jailer.as_deref(), "jailer")?;
        ensure!(
            version == jailer_version,
            "firecracker is {version} but jailer is {jailer_version}: take both from one release"
        );
        // Earlier versions stall vsock after a restore, or corrupt diff snapshots.
        ensure!(numbers(&version) >= vec![1, 16, 1], "Firecracker {version} is older than 1.16.1");
        let kernel = settings.kernel.clone().or_else(newest_cloud_kernel).context(
            "no guest kernel: install a cloud kernel of Linux 5.18 or later, or set firecracker.kernel",
        )?;
        let kernel = kernel.canonicalize().with_context(|| format!("cannot find {kernel:?}"))?;
        let modules = settings.modules.clone().or_else(|| modules_beside(&kernel));

        let fingerprint = format!(
            "firecracker {version}; {}; linux {}",
            cpu_fingerprint()?,
            rustix::system::uname().release().to_string_lossy(),
        );
        Ok(Self {
            version,
            kernel,
            boot_args: settings.boot_args.clone(),
            binary,
            jailer,
            modules,
            fingerprint,
        })
    }
}
