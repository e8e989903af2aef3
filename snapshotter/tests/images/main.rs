//! Pulling images from a real registry, from files and from a mock. These need root.

mod files;
#[path = "../support/images.rs"]
mod images;
mod mock;
mod protocol;
mod registry;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde_json::json;
use simmer_snapshotter::Layers;
use simmer_snapshotter::oci::{self, Credentials, Pull, Pulled, Route, Source};

use crate::images::{Image, Tar};

struct Loopback(reqwest::Client);

#[async_trait::async_trait]
impl Route for Loopback {
    async fn client(&self, url: &reqwest::Url) -> Result<reqwest::Client> {
        ensure!(url.host_str() == Some("127.0.0.1"), "the route is closed");
        Ok(self.0.clone())
    }
}

struct Bench {
    folder: tempfile::TempDir,
    layers: Layers,
    options: Pull,
}

impl Bench {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]);
        let client = client.redirect(reqwest::redirect::Policy::none()).build().unwrap();
        let options = Pull {
            route: Arc::new(Loopback(client)),
            team: "red".into(),
            credentials: None,
            mirrors: Default::default(),
            insecure: Vec::new(),
            max_bytes: 64 << 20,
            progress: Arc::new(|line| println!("{line}")),
        };
        Self { layers: Layers::open(&folder.path().join("layers")).unwrap(), folder, options }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn log_in(&mut self, username: &str, password: &str) {
        let (username, password) = (username.into(), password.into());
        self.options.credentials = Some(Credentials { username, password });
    }

    /// In a task of its own, as a build would.
    fn start(&self, source: &str) -> tokio::task::JoinHandle<Result<Pulled>> {
        let source: Source = source.parse().unwrap();
        let (options, layers) = (self.options.clone(), self.layers.clone());
        tokio::spawn(async move { oci::pull(&source, options, &layers).await })
    }

    /// Pulls what must be a `sample` with this text.
    async fn pull(&self, source: &str, text: &str) -> Pulled {
        let pulled = self.start(source).await.unwrap().unwrap();
        let top = &self.layers.lowers(&pulled.stack)[0];
        assert_eq!(fs::read_to_string(top.join("etc/text")).unwrap(), text);
        assert_eq!(pulled.env["A"], "b=c");
        assert_eq!((pulled.workdir.as_deref(), pulled.user.as_deref()), (Some("/srv"), None));
        pulled
    }

    async fn refuse(&self, source: &str, cause: &str) -> anyhow::Error {
        let before = self.count("layers");
        let error = self.start(source).await.unwrap().unwrap_err();
        assert!(format!("{error:#}").contains(cause), "{error:#}");
        assert_eq!((self.count("layers"), self.count("layers/drafts")), (before, 0));
        error
    }

    fn count(&self, folder: &str) -> usize {
        fs::read_dir(self.path(folder)).unwrap().count()
    }
}

fn sample(text: &str) -> Image {
    let base = Tar::new().file("etc/text", "base").file("data", text.repeat(300_000));
    let defaults = json!({"Env": ["A=b=c"], "WorkingDir": "/srv", "User": ""});
    Image::new([base, Tar::new().file("etc/text", text)], defaults)
}
