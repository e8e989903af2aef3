//! A `docker-registry` on loopback, and images made from folders with `tar` and `skopeo`.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, ensure};
use serde_json::json;

use super::folder::succeed;
use super::pace::Pace;

/// Dropping it stops the process.
pub struct Registry {
    host: String,
    process: Child,
}

impl Registry {
    pub async fn start(folder: &Path, pace: &Pace) -> anyhow::Result<Self> {
        let host = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
        let storage = json!({"filesystem": {"rootdirectory": folder.join("registry")}});
        let config = json!({"version": "0.1", "storage": storage, "http": {"addr": host}});
        let file = folder.join("registry.yml");
        fs::write(&file, config.to_string())?;
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(file).stdout(Stdio::null()).stderr(Stdio::null());
        let process = command.spawn().context("cannot start docker-registry")?;
        let (mut registry, mut wait) = (Self { host, process }, pace.wait_for("the registry"));
        while TcpStream::connect(&registry.host).is_err() {
            ensure!(registry.process.try_wait()?.is_none(), "docker-registry ended at start");
            wait.again().await?;
        }
        Ok(registry)
    }

    /// Stores `root` as an image of one gzipped layer, and returns its name.
    pub fn push(&self, root: &Path, scratch: &Path) -> anyhow::Result<String> {
        let name = format!("{}/root", self.host);
        pack(root, scratch, "--dest-tls-verify=false", &format!("docker://{name}"))?;
        Ok(name)
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Makes a root that has only these commands, and returns its size.
pub fn busybox_root(root: &Path, commands: &[&str]) -> anyhow::Result<u64> {
    fs::create_dir_all(root.join("bin"))?;
    for name in commands {
        symlink("busybox", root.join("bin").join(name))?;
    }
    fs::copy("/bin/busybox", root.join("bin/busybox")).context("cannot copy busybox")
}

/// Turns `root` into an OCI layout of one plain layer, and returns its name.
pub fn into_layout(root: &Path) -> anyhow::Result<String> {
    let name = format!("oci:{}:latest", root.with_extension("oci").display());
    let scratch = root.parent().context("the root has no parent")?;
    pack(root, scratch, "--dest-oci-accept-uncompressed-layers", &name)?;
    fs::remove_dir_all(root)?;
    Ok(name)
}

fn pack(root: &Path, scratch: &Path, flag: &str, destination: &str) -> anyhow::Result<()> {
    let layer = scratch.join("layer.tar");
    let mut tar = Command::new("tar");
    succeed(tar.args(["--numeric-owner", "-cf"]).arg(&layer).arg("-C").arg(root).arg("."))?;
    succeed(skopeo_copy(flag).arg(format!("tarball:{}", layer.display())).arg(destination))?;
    Ok(fs::remove_file(layer)?)
}

pub fn skopeo_copy(flag: &str) -> Command {
    let mut command = Command::new("skopeo");
    command.args(["--insecure-policy", "copy", "--quiet", flag]);
    command
}
