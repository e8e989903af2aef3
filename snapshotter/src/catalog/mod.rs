//! Every version of every template.
//!
//! ```text
//! templates/<name>/current -> <version>
//! templates/<name>/<version>/{template.json, rootfs/ or built.json, what the backend derives}
//! ```
//!
//! A version never changes, since sandboxes lay their disks over it.

mod add;
mod backup;
mod collect;
mod share;

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use simmer_runtime::agent::service::Service;
use simmer_runtime::{Backend, Image, Layer, Resources, disk};
use tokio_util::sync::CancellationToken;

pub use self::collect::InUse;
pub use self::share::Package;
use crate::{Layers, Settings, Stack, host, with_tag};

pub const HOST: &str = "host";
pub const SYSTEM_PREFIX: &str = "superserve/";
const SETTINGS: &str = "template.json";
const BUILT: &str = "built.json";
const ROOTFS: &str = "rootfs";
const CURRENT: &str = "current";

#[derive(Debug)]
pub struct Template {
    pub version: String,
    /// The tag by which it was asked for, unless that is `default`.
    pub tag: Option<String>,
    pub image: Image,
    /// Its settings, with the operator's laid over them.
    pub settings: Settings,
    pub created_ms: u64,
    /// `None` for one that was imported.
    pub built: Option<Built>,
    pub in_use: InUse,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Built {
    /// `None` for one that every team may use.
    pub team_id: Option<String>,
    pub stack: Stack,
    /// Whether an admin's key asked for the build.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub by_admin: bool,
}

impl Built {
    /// Equal builds make one version.
    pub fn version(&self, settings: &Settings) -> Result<String> {
        Ok(Layers::key(None, &serde_json::to_string(&(self, settings))?)[..16].into())
    }
}

impl Template {
    /// Gives its key with its tag, which names its pool.
    pub fn tagged_key(&self) -> String {
        with_tag(&self.image.name, self.tag.as_deref())
    }

    /// `None` if every team may use it.
    pub fn team_id(&self) -> Option<&str> {
        self.built.as_ref()?.team_id.as_deref()
    }
}

pub struct Catalog {
    pub layers: Layers,
    /// Ends every wait for a template's `ready_cmd`.
    pub closing: CancellationToken,
    dir: PathBuf,
    backend: Arc<dyn Backend>,
    /// The operator's settings, which win over those of an import or a build.
    overrides: BTreeMap<String, Settings>,
    /// They are kept by version folder.
    users: Mutex<HashMap<PathBuf, Weak<()>>>,
}

impl Catalog {
    pub fn open(
        data_dir: &Path,
        backend: Arc<dyn Backend>,
        overrides: BTreeMap<String, Settings>,
    ) -> Result<Self> {
        let (dir, layers) = (data_dir.join("templates"), Layers::open(&data_dir.join("layers"))?);
        fs::create_dir_all(&dir)?;
        let (closing, users) = Default::default();
        let catalog = Self { layers, closing, dir, backend, overrides, users };
        // A data folder under /usr would be on view in the host template.
        if catalog.backend.shares_host_files() && !data_dir.starts_with("/usr") {
            catalog.add_host()?;
        }
        Ok(catalog)
    }

    fn folder(&self, name: &str) -> PathBuf {
        self.dir.join(name.replace('/', "+"))
    }

    pub fn current(&self, name: &str) -> Option<String> {
        fs::read_link(self.folder(name).join(CURRENT)).ok()?.into_os_string().into_string().ok()
    }

    fn names(&self) -> Result<Vec<String>> {
        let entries = fs::read_dir(&self.dir)?.flatten();
        Ok(entries
            .filter_map(|entry| Some(entry.file_name().to_str()?.replace('+', "/")))
            .collect())
    }

    /// The current version of every template that the backend can run.
    pub fn list(&self) -> Result<Vec<Template>> {
        let usable = |name: &String| name != HOST || self.backend.shares_host_files();
        let names = self.names()?.into_iter().filter(usable);
        names.filter_map(|name| Some(self.load(&name, &self.current(&name)?))).collect()
    }

    /// The operator's settings for a template.
    pub fn overrides(&self, name: &str) -> Settings {
        let short = || self.overrides.get(name.strip_prefix(SYSTEM_PREFIX)?);
        self.overrides.get(name).or_else(short).cloned().unwrap_or_default()
    }

    pub(crate) fn load(&self, name: &str, version: &str) -> Result<Template> {
        let (in_use, dir) = (self.in_use(name, version), self.folder(name).join(version));
        let read = || {
            let stored: Settings = serde_json::from_slice(&fs::read(dir.join(SETTINGS))?)?;
            anyhow::Ok((stored, read_built(&dir)?, fs::metadata(dir.join(SETTINGS))?.mtime()))
        };
        let (stored, built, created_s) =
            read().with_context(|| format!("the template {name:?} is damaged"))?;
        let settings = self.overrides(name).over(stored);
        let layers = match (name, &built) {
            (_, Some(built)) => root_of(self.layers.lowers(&built.stack)),
            (HOST, None) => host::layers(&dir.join(ROOTFS)),
            (_, None) => root_of(vec![dir.join(ROOTFS)]),
        };
        let is_admins = built.as_ref().is_none_or(|it| it.team_id.is_none() || it.by_admin);
        let image = Image { is_admins, ..self.image(name, dir, layers, &settings) };
        Ok(Template {
            version: version.into(),
            tag: None,
            created_ms: created_s as u64 * 1000,
            image,
            settings,
            built,
            in_use,
        })
    }

    fn image(&self, name: &str, dir: PathBuf, layers: Vec<Layer>, settings: &Settings) -> Image {
        let Settings { start_cmd, ready_cmd, .. } = settings.clone();
        let ready_within =
            settings.ready_timeout_s.map(|seconds| Duration::from_secs(seconds.into()));
        let service = Service {
            start_cmd,
            ready_cmd,
            ready_within,
            give_up: self.closing.child_token(),
            is_skipped: false,
        };
        let (resources, prestart) = (settings.resources(), settings.prestart());
        let (name, pooled, volumes) = (name.into(), resources, Vec::new());
        Image { name, dir, layers, resources, pooled, volumes, prestart, service, is_admins: false }
    }

    /// The image that an existing sandbox was made from.
    pub fn pinned(&self, name: &str, version: &str, resources: Resources) -> Result<Image> {
        Ok(Image { resources, ..self.load(name, version)?.image })
    }

    pub fn make_current(&self, name: &str, version: &str) -> Result<()> {
        if self.current(name).as_deref() == Some(version) {
            return Ok(());
        }
        let link = self.backend.scratch();
        symlink(version, &*link)?;
        fs::rename(&*link, self.folder(name).join(CURRENT))?;
        disk::sync(&self.folder(name))
    }

    /// Its versions are collected once nothing uses them.
    pub fn withdraw(&self, name: &str) -> Result<()> {
        if self.current(name).is_none() {
            return Ok(());
        }
        disk::remove(&self.folder(name).join(CURRENT))?;
        disk::sync(&self.folder(name))
    }
}

fn root_of(lowers: Vec<PathBuf>) -> Vec<Layer> {
    vec![Layer { name: "root".into(), lowers }]
}

fn read_built(version_dir: &Path) -> Result<Option<Built>> {
    match fs::read(version_dir.join(BUILT)) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        text => Ok(Some(serde_json::from_slice(&text?)?)),
    }
}
