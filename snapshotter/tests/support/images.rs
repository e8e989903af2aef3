//! Test images, and a real registry to hold them. Needs `skopeo`, `htpasswd` and `docker-registry`.

// Each suite that includes this file uses a part of it.
#![allow(dead_code)]

use std::env;
use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

/// A layer's tar archive. Names go in PAX records, which the builder does not vet.
pub struct Tar(Builder<Vec<u8>>);

impl Tar {
    pub fn new() -> Self {
        Self(Builder::new(Vec::new()))
    }

    /// A root with a shell and the usual tools, from the host's `busybox-static`.
    pub fn busybox() -> Self {
        let tar = Self::new().file("bin/busybox", busybox_program());
        let names = run(Command::new("busybox").arg("--list"));
        let names = names.lines().filter(|name| *name != "busybox");
        names.fold(tar, |tar, name| tar.symlink(&format!("bin/{name}"), "busybox"))
    }

    /// Sets a PAX record, such as `uid` or `SCHILY.xattr.user.a`, on the next entry.
    pub fn with(mut self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.0.append_pax_extensions([(key, value.as_ref())]).unwrap();
        self
    }

    pub fn entry(self, kind: EntryType, path: &str, mode: u32, data: &[u8]) -> Self {
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_mtime(1_000_000_000);
        header.set_size(data.len() as u64);
        header.set_cksum();
        let mut this = self.with("path", path);
        this.0.append(&header, data).unwrap();
        this
    }

    pub fn file(self, path: &str, data: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, 0o755, data.as_ref())
    }

    pub fn folder(self, path: &str) -> Self {
        self.entry(EntryType::Directory, path, 0o755, b"")
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.with("linkpath", target).entry(EntryType::Symlink, path, 0o777, b"")
    }

    pub fn hard_link(self, path: &str, target: &str) -> Self {
        self.with("linkpath", target).entry(EntryType::Link, path, 0o755, b"")
    }

    pub fn bytes(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }
}

pub fn busybox_program() -> Vec<u8> {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).find_map(|folder| fs::read(folder.join("busybox")).ok());
    found.expect("a static busybox is on PATH")
}

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

pub fn descriptor(kind: &str, bytes: &[u8]) -> Value {
    let kind = format!("application/vnd.oci.image.{kind}");
    json!({"mediaType": kind, "digest": digest(bytes), "size": bytes.len()})
}

/// An image with plain layers.
pub struct Image {
    pub layers: Vec<Vec<u8>>,
    pub config: Value,
}

impl Image {
    /// `defaults` holds `Env`, `WorkingDir` and `User`.
    pub fn new(layers: impl IntoIterator<Item = Tar>, defaults: Value) -> Self {
        let layers: Vec<_> = layers.into_iter().map(Tar::bytes).collect();
        let diff_ids: Vec<_> = layers.iter().map(|layer| digest(layer)).collect();
        let rootfs = json!({"type": "layers", "diff_ids": diff_ids});
        let config =
            json!({"os": "linux", "architecture": "amd64", "config": defaults, "rootfs": rootfs});
        Self { layers, config }
    }

    pub fn manifest(&self) -> Vec<u8> {
        let layers = self.layers.iter().map(|layer| descriptor("layer.v1.tar", layer));
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": descriptor("config.v1+json", self.config.to_string().as_bytes()),
            "layers": layers.collect::<Vec<_>>(),
        });
        manifest.to_string().into()
    }

    pub fn blobs(&self) -> Vec<Vec<u8>> {
        [&self.layers[..], &[self.config.to_string().into(), self.manifest()]].concat()
    }

    /// Writes an OCI layout, and returns its name as a source.
    pub fn write(&self, dir: &Path) -> String {
        write_layout(dir, self.blobs(), descriptor("manifest.v1+json", &self.manifest()))
    }
}

/// Writes an OCI layout with one image for each platform, and returns its name as a source.
pub fn write_index(dir: &Path, images: &[&Image]) -> String {
    let entries = images.iter().map(|image| {
        let mut entry = descriptor("manifest.v1+json", &image.manifest());
        entry["platform"] = json!({"os": "linux", "architecture": image.config["architecture"]});
        entry
    });
    let index = json!({"schemaVersion": 2, "manifests": entries.collect::<Vec<_>>()}).to_string();
    let top = descriptor("index.v1+json", index.as_bytes());
    let blobs = images.iter().flat_map(|image| image.blobs()).chain([index.into()]);
    write_layout(dir, blobs.collect(), top)
}

fn write_layout(dir: &Path, blobs: Vec<Vec<u8>>, mut top: Value) -> String {
    fs::create_dir_all(dir.join("blobs/sha256")).unwrap();
    for blob in blobs {
        fs::write(dir.join("blobs").join(digest(&blob).replace(':', "/")), blob).unwrap();
    }
    top["annotations"] = json!({"org.opencontainers.image.ref.name": "latest"});
    let index = json!({"schemaVersion": 2, "manifests": [top]});
    fs::write(dir.join("index.json"), index.to_string()).unwrap();
    fs::write(dir.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
    format!("oci:{}:latest", dir.display())
}

pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn skopeo_copy(from: &str, to: &str, flags: &[&str]) {
    run(Command::new("skopeo").args(["--insecure-policy", "copy"]).args(flags).args([from, to]));
}

/// A `docker-registry` on loopback, which speaks plain HTTP.
pub struct Registry {
    /// With its port.
    pub host: String,
    login: Option<String>,
    process: Child,
}

impl Registry {
    /// Keeps its files in `dir`. With a name and password, it asks for basic auth.
    pub fn start(dir: &Path, login: Option<(&str, &str)>) -> Self {
        fs::create_dir_all(dir).unwrap();
        let host = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let mut config = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": dir}},
            "http": {"addr": host},
        });
        if let Some((name, password)) = login {
            let path = dir.join("htpasswd");
            run(Command::new("htpasswd").args(["-cbB", "-C4"]).arg(&path).args([name, password]));
            config["auth"] = json!({"htpasswd": {"realm": "test", "path": path}});
        }
        fs::write(dir.join("config.yml"), config.to_string()).unwrap();
        let log = File::create(dir.join("log")).unwrap();
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(dir.join("config.yml"));
        let process = command.stdout(log.try_clone().unwrap()).stderr(log).spawn();
        let login = login.map(|(name, password)| format!("--dest-creds={name}:{password}"));
        let mut this = Self { host, login, process: process.expect("docker-registry is on PATH") };
        for _ in 0..3000 {
            if TcpStream::connect(&this.host).is_ok() {
                return this;
            } else if this.process.try_wait().unwrap().is_some() {
                break;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        panic!("the registry did not start: {}", fs::read_to_string(dir.join("log")).unwrap());
    }

    /// Copies `source` in as `name`, with flags for `skopeo`, and returns its full name.
    pub fn push(&self, source: &str, name: &str, flags: &[&str]) -> String {
        let name = format!("{}/{name}", self.host);
        let flags =
            [flags, &["--dest-tls-verify=false"], self.login.as_deref().as_slice()].concat();
        skopeo_copy(source, &format!("docker://{name}"), &flags);
        name
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
