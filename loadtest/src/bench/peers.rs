//! The same programs on the same root file system, in other sandboxes and in none.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::thread::UnshareFlags;
use serde_json::json;

use super::pace::Pace;
use super::series::Series;
use super::workload::Workload;
use crate::outcome::{Answer, Failure, Outcome};
use crate::program::Program;

const PATH: &str = "/usr/local/bin:/usr/bin:/bin";
/// Without a sandbox, Python could otherwise leave caches in the root that only later runs have.
const ENV: [(&str, &str); 3] =
    [("PATH", PATH), ("HOME", "/root"), ("PYTHONDONTWRITEBYTECODE", "1")];
const LONGEST_RUN: Timespec = Timespec { tv_sec: 30, tv_nsec: 0 };

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Unsandboxed,
    Bubblewrap,
    Runc,
    Runsc,
}

/// `clients` each run one program after another, until `runs` or `duration` is reached.
#[derive(Debug, Clone, Copy)]
pub struct Batch {
    pub peer: Peer,
    pub workload: Workload,
    pub clients: u32,
    pub runs: u64,
    pub duration: Duration,
}

type Job = ([String; 3], Program);

#[derive(Clone)]
pub struct Peers {
    pub rootfs: PathBuf,
    /// Holds the runtimes' bundles and state.
    pub scratch: PathBuf,
    pub pace: Pace,
}

impl Peer {
    pub const ALL: [Self; 4] = [Self::Unsandboxed, Self::Bubblewrap, Self::Runc, Self::Runsc];

    pub fn label(self) -> &'static str {
        match self {
            Self::Unsandboxed => "no sandbox",
            Self::Bubblewrap => "bubblewrap",
            Self::Runc => "runc",
            Self::Runsc => "runsc",
        }
    }
}

impl Peers {
    /// Adds a round to `series`, and returns how long it took.
    pub async fn run(&self, batch: Batch, series: &mut Series) -> anyhow::Result<Duration> {
        let (name, flag) = batch.workload.command();
        let job = move |serial, elapsed| {
            let program = (serial < batch.runs && elapsed < batch.duration)
                .then(|| batch.workload.program(serial))?;
            Some(([name.into(), flag.into(), program.code.clone()], program))
        };
        self.run_each(batch.peer, batch.clients, job, series).await
    }

    /// `job` gives the command of each serial number, and what it must print, until there are no more.
    pub async fn run_each(
        &self,
        peer: Peer,
        clients: u32,
        job: impl Fn(u64, Duration) -> Option<Job> + Send + Sync + 'static,
        series: &mut Series,
    ) -> anyhow::Result<Duration> {
        let peers = self.clone();
        let (runs, elapsed) = tokio::task::spawn_blocking(move || {
            let (serials, start) = (AtomicU64::new(0), Instant::now());
            let next = || {
                job(serials.fetch_add(1, Relaxed), start.elapsed())
                    .filter(|_| peers.pace.check().is_ok())
            };
            std::thread::scope(|scope| {
                let spawn = |_| scope.spawn(|| peers.client(peer, next));
                let clients: Vec<_> = (0..clients).map(spawn).collect();
                let mut runs = Vec::new();
                for client in clients {
                    runs.extend(client.join().map_err(|_| anyhow!("a client panicked"))??);
                }
                anyhow::Ok((runs, start.elapsed()))
            })
        })
        .await?
        .with_context(|| format!("cannot run {}", peer.label()))?;
        series.add(runs, elapsed);
        self.pace.check().map(|()| elapsed)
    }

    /// Needs a thread of its own, whose root it may change.
    fn client(
        &self,
        peer: Peer,
        next: impl Fn() -> Option<Job>,
    ) -> anyhow::Result<Vec<(Duration, Outcome)>> {
        if peer == Peer::Unsandboxed {
            // Running chroot(8) instead would charge the baseline for a second exec.
            simmer_sys::process::unshare(UnshareFlags::FS)?;
            rustix::process::chroot(&self.rootfs)?;
            rustix::process::chdir("/")?;
        }
        let run = |(argv, program): Job| {
            let argv = argv.each_ref().map(String::as_str);
            match peer {
                Peer::Unsandboxed => time(unsandboxed(argv)?, &program),
                Peer::Bubblewrap => time(self.bubblewrap(argv), &program),
                Peer::Runc | Peer::Runsc => self.container(peer, argv, &program),
            }
        };
        std::iter::from_fn(next).map(run).collect()
    }

    fn bubblewrap(&self, argv: [&str; 3]) -> Command {
        let mut command = Command::new("bwrap");
        command.args(["--unshare-all", "--die-with-parent", "--ro-bind"]).arg(&self.rootfs);
        command.args(["/", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--clearenv"]);
        command.args(ENV.iter().flat_map(|(name, value)| ["--setenv", name, value]));
        command.args(["--chdir", "/"]).args(argv);
        command
    }

    fn runtime(&self, peer: Peer) -> Command {
        let mut command = Command::new(peer.label());
        command.arg("--root").arg(self.scratch.join(peer.label()));
        if peer == Peer::Runsc {
            // Its KVM platform is never used, since that hangs some cloud hosts.
            command.args(["--platform=systrap", "--network=none"]);
        }
        command
    }

    /// Times `runsc restore` alone, of a Python that holds 50 MiB.
    pub fn bare_restores(&self, count: u64) -> anyhow::Result<Series> {
        let id = format!("simmer-bench-{:016x}", rand::random::<u64>());
        let bundle = self.scratch.join(&id);
        fs::create_dir_all(bundle.join("image"))?;
        let hold = "import os, signal; held = os.urandom(50 << 20); signal.pause()";
        fs::write(
            bundle.join("config.json"),
            self.oci_config(["python3", "-c", hold]).to_string(),
        )?;
        let runsc = |words: &str| {
            let mut command = self.runtime(Peer::Runsc);
            // A detached sandbox would hold a pipe open.
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
            let status = command.current_dir(&bundle).args(words.split(' ')).arg(&id).status()?;
            anyhow::ensure!(status.success(), "runsc {words}: {status}");
            Ok(())
        };
        let mut series = Series::default();
        let mut measure = || {
            runsc("run --detach")?;
            std::thread::sleep(Duration::from_secs(2));
            runsc("checkpoint --compression=none --image-path=image")?;
            for _ in 0..count {
                runsc("delete --force")?;
                let start = Instant::now();
                runsc("restore --detach --image-path=image")?;
                series.add([(start.elapsed(), Ok(Answer::default()))], start.elapsed());
            }
            anyhow::Ok(())
        };
        measure().and(runsc("delete --force"))?;
        fs::remove_dir_all(&bundle)?;
        Ok(series)
    }

    /// Writing the bundle is not timed.
    fn container(
        &self,
        peer: Peer,
        argv: [&str; 3],
        program: &Program,
    ) -> anyhow::Result<(Duration, Outcome)> {
        let id = format!("simmer-bench-{:016x}", rand::random::<u64>());
        let bundle = self.scratch.join(&id);
        fs::create_dir(&bundle)?;
        fs::write(bundle.join("config.json"), self.oci_config(argv).to_string())?;
        let runtime = || self.runtime(peer);
        let mut run = runtime();
        run.args(["run", "--bundle"]).arg(&bundle).arg(&id);
        let timed = time(run, program);
        if !matches!(timed, Ok((_, Ok(_)))) {
            let _ = runtime().args(["delete", "--force", &id]).output();
        }
        fs::remove_dir_all(&bundle)?;
        timed
    }

    fn oci_config(&self, argv: [&str; 3]) -> serde_json::Value {
        let mounts = [("/proc", "proc"), ("/dev", "tmpfs"), ("/tmp", "tmpfs")]
            .map(|(at, kind)| json!({ "destination": at, "type": kind, "source": kind }));
        let namespaces = ["pid", "network", "ipc", "uts", "mount"].map(|n| json!({ "type": n }));
        json!({
            "ociVersion": "1.0.2",
            "process": {
                "user": { "uid": 0, "gid": 0 },
                "args": argv,
                "env": ENV.map(|(name, value)| format!("{name}={value}")),
                "cwd": "/",
                "noNewPrivileges": true,
            },
            "root": { "path": self.rootfs, "readonly": true },
            "mounts": mounts,
            "linux": { "namespaces": namespaces },
        })
    }
}

fn unsandboxed([name, args @ ..]: [&str; 3]) -> anyhow::Result<Command> {
    // With a bare name and a new PATH, the standard library falls back to a slow fork.
    let path = PATH.split(':').map(|folder| Path::new(folder).join(name)).find(|p| p.is_file());
    let mut command = Command::new(path.with_context(|| format!("the root has no {name}"))?);
    command.args(args).env_clear().envs(ENV);
    Ok(command)
}

/// Measures from the start of a process to its checked output.
fn time(mut command: Command, program: &Program) -> anyhow::Result<(Duration, Outcome)> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    let start = Instant::now();
    let mut child =
        command.spawn().with_context(|| format!("cannot start {:?}", command.get_program()))?;
    let outcome = if ends_in_time(&child)? {
        let output = child.wait_with_output()?;
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|b| String::from_utf8_lossy(b));
        program.check(output.status.code().unwrap_or(-1).into(), &stdout, &stderr)
    } else {
        child.kill()?;
        child.wait()?;
        Err(Failure::new(Failure::TIMEOUT, format!("no exit in {} s", LONGEST_RUN.tv_sec)))
    };
    Ok((start.elapsed(), outcome.map(|()| Answer::default())))
}

fn ends_in_time(child: &Child) -> std::io::Result<bool> {
    let exit = pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
    let wait = || poll(&mut [PollFd::new(&exit, PollFlags::IN)], Some(&LONGEST_RUN));
    Ok(rustix::io::retry_on_intr(wait)? > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_that_prints_the_wrong_thing_has_failed() {
        let program = Workload::Echo.program(1);
        let outcome = |code| time(unsandboxed(["sh", "-c", code]).unwrap(), &program).unwrap().1;
        assert!(outcome(&program.code).is_ok());
        assert_eq!(outcome("echo").unwrap_err().kind, Failure::WRONG_ANSWER);
    }
}
