//! Running `runsc` in a supervisor's namespaces.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::process::WaitOptions;
use rustix::thread::{CapabilitySet, ThreadNameSpaceType, UnshareFlags};
use serde_json::{Value, json};
use simmer_protocol::launch::{GVISOR_LOG, Gvisor, Runsc, SAVED, TO_RESTORE};
use simmer_sys::process::{Fork, execve, fork, reset_signals};

use super::{CHECKPOINTS, NETWORK, NO_ROOM, RUNSC, SENTRY_PID, SHARED, guest};
use crate::boot::confine;
use crate::boot::helper::enter;

/// gVisor's own overlay keeps names in the sentry's memory, so a crash would lose files. The
/// supervisor's cgroup has the limits. A checkpoint ends the connections that it cannot hold.
const FLAGS: &str = "--platform=systrap --root=/state --overlay2=none --ignore-cgroups \
    --file-access-mounts=exclusive --net-disconnect-ok --num-network-channels=1";
/// Each supervisor has one container, so all have this name.
const NAME: &str = "sandbox";

/// Root may also mount, trace and change limits here, since the kernel is the sandbox's own.
const CAPABILITIES: CapabilitySet = confine::KEPT
    .union(CapabilitySet::DAC_READ_SEARCH)
    .union(CapabilitySet::MKNOD)
    .union(CapabilitySet::SYS_ADMIN)
    .union(CapabilitySet::SYS_NICE)
    .union(CapabilitySet::SYS_PTRACE)
    .union(CapabilitySet::SYS_RESOURCE);

/// Nothing in it tells one sandbox of a template from another, so any may restore any's memory.
pub fn spec(Gvisor { sandbox, pids, .. }: &Gvisor) -> Value {
    let all: Vec<_> = CAPABILITIES.iter_names().map(|(name, _)| format!("CAP_{name}")).collect();
    let size = [sandbox.vcpu, sandbox.memory_mib, *pids].map(|number| number.to_string());
    let agent = [format!("{}/{}", crate::guest::SHARED, guest::AGENT), crate::guest::GVISOR.into()];
    // Shared memory outlives the processes that are killed for it, so it must not fill the limit.
    let shm = ["mode=1777".into(), format!("size={}m", sandbox.memory_mib / 2)];
    json!({
        "ociVersion": "1.0.2",
        "root": {"path": "/root"},
        "process": {
            "user": {"uid": 0, "gid": 0},
            "args": ([&agent[..], &size].concat()),
            "cwd": "/",
            "capabilities": {"bounding": all, "effective": all, "permitted": all},
            "rlimits": [{"type": "RLIMIT_NOFILE", "soft": 65536, "hard": 65536}],
        },
        "mounts": [
            {"destination": "/dev/shm", "type": "tmpfs", "options": shm},
            {"destination": crate::guest::CGROUPS, "type": "cgroup"},
            {
                "destination": crate::guest::SHARED,
                "type": "bind",
                "source": format!("/{SHARED}"),
                "options": ["rbind", "rslave"],
            },
        ],
        "linux": {
            "rootfsPropagation": "rslave",
            "namespaces": [
                {"type": "pid"},
                {"type": "mount"},
                {"type": "ipc"},
                {"type": "uts"},
                {"type": "network", "path": format!("/{NETWORK}")},
            ],
        },
    })
}

pub fn run(order: &Runsc, [supervisor]: [OwnedFd; 1]) -> Result<()> {
    // Only the sentry joins the cgroup, so a sandbox that is at its limits can still be saved.
    let cgroup = match order {
        Runsc::Boot(cgroup) | Runsc::Restore { cgroup, .. } => Some(enter(cgroup)?),
        Runsc::Save | Runsc::Resume => None,
    };
    if let Runsc::Restore { manifest, .. } = order {
        forget(manifest).context("cannot remove the manifest")?;
    }
    let namespaces = ThreadNameSpaceType::USER
        | ThreadNameSpaceType::MOUNT
        | ThreadNameSpaceType::PROCESS_ID
        | ThreadNameSpaceType::NETWORK
        | ThreadNameSpaceType::INTER_PROCESS_COMMUNICATION
        | ThreadNameSpaceType::HOST_NAME_AND_NIS_DOMAIN_NAME;
    rustix::thread::move_into_thread_name_spaces(supervisor.as_fd(), namespaces)
        .context("the sandbox has ended")?;
    // A gateway that was killed may have left a job that is still at work.
    let turn = File::open(GVISOR_LOG)?;
    turn.lock()?;
    let start = format!("--detach --pid-file=/{SENTRY_PID}");
    let call = |command: &str| call(command, cgroup.as_ref());
    match order {
        Runsc::Boot(_) => call(&format!("run {start}")),
        Runsc::Restore { .. } => {
            call(&format!("restore {start} --image-path=/{CHECKPOINTS}/{TO_RESTORE}"))
        }
        Runsc::Save => {
            call("pause")?;
            let save = |to: String| {
                call(&format!("checkpoint --leave-running --compression=none --image-path=/{to}"))
            };
            // A save resets connections as it goes, which changes objects that it has written
            // already, and an epoll that is restored from that never wakes. So a first save does
            // the resetting. It is given no room, which spares writing the memory twice.
            let _ = save(NO_ROOM.into());
            fs::read_dir(NO_ROOM)?.try_for_each(|file| fs::remove_file(file?.path()))?;
            save(format!("{CHECKPOINTS}/{SAVED}"))
        }
        Runsc::Resume => call("resume"),
    }
}

fn forget(manifest: &Path) -> io::Result<()> {
    if manifest.exists() {
        fs::remove_file(manifest)?;
        File::open(manifest.with_file_name("."))?.sync_all()?;
    }
    Ok(())
}

fn call(command: &str, cgroup: Option<&File>) -> Result<()> {
    let line = format!("/{RUNSC} {FLAGS} {command} {NAME}");
    let argv = line.split(' ').map(CString::new).collect::<Result<Vec<_>, _>>()?;
    let null = File::open("/dev/null")?;
    let mut log = File::options().read(true).write(true).truncate(true).open(GVISOR_LOG)?;
    let options = Fork {
        namespaces: UnshareFlags::empty(),
        sibling: false,
        cgroup: cgroup.map(AsFd::as_fd),
        descriptors: &[null.as_fd(), log.as_fd(), log.as_fd()],
    };
    let start = |_: Vec<OwnedFd>, argv: &Vec<CString>| {
        reset_signals();
        let error =
            confine::become_user(0).err().unwrap_or_else(|| execve(&argv[0], argv, &[]).into());
        eprintln!("{error:#}");
        127
    };
    let pid = fork(options, start, &argv).context("cannot start runsc")?;
    let status = rustix::process::waitpid(Some(pid), WaitOptions::empty())?;
    let mut printed = Vec::new();
    log.rewind()?;
    log.take(1000).read_to_end(&mut printed)?;
    let printed = String::from_utf8_lossy(&printed);
    let has_worked = status.is_some_and(|(_, status)| status.exit_status() == Some(0));
    ensure!(has_worked, "runsc failed: {}", printed.lines().next().unwrap_or("it was killed"));
    Ok(())
}
