//! Templates: the root file systems that sandboxes start from.
//!
//! ```text
//! templates/<name>/current -> <version>
//! templates/<name>/<version>/{template.json, rootfs/, what the backend derives}
//! ```
//!
//! A version never changes, since sandboxes lay their disks over it.

pub mod dockerfile;
mod host;
mod layers;
pub mod oci;
mod rootfs;
mod settings;
mod spec;
mod variables;

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use simmer_runtime::{Backend, Image, Layer, Resources, blocking, disk};

pub use crate::layers::{Layers, MAX_LAYERS, Stack, TooLarge};
pub use crate::settings::{MAX_POOL, Settings, check_env, check_name, check_path};
pub use crate::spec::{BuildSpec, MAX_STEPS, Step};
pub use crate::variables::expand;

pub const HOST: &str = "host";
const SETTINGS: &str = "template.json";
const ROOTFS: &str = "rootfs";
const CURRENT: &str = "current";

/// A failure that the caller's input caused.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

#[derive(Debug)]
pub struct Template {
    pub version: String,
    pub image: Image,
}

pub struct Catalog {
    dir: PathBuf,
    backend: Arc<dyn Backend>,
    /// The operator's settings, which win over those of an import.
    overrides: BTreeMap<String, Settings>,
}

impl Catalog {
    pub fn open(
        data_dir: &Path,
        backend: Arc<dyn Backend>,
        overrides: BTreeMap<String, Settings>,
    ) -> Result<Self> {
        let catalog = Self { dir: data_dir.join("templates"), backend, overrides };
        fs::create_dir_all(&catalog.dir)?;
        // A data folder under /usr would be on view in the host template.
        if catalog.backend.shares_host_files() && !data_dir.starts_with("/usr") {
            let skeleton = host::Skeleton::of_this_host();
            let version = skeleton.version();
            if !catalog.version_dir(HOST, &version).exists() {
                let draft = catalog.backend.host().scratch();
                skeleton.write(&draft.join(ROOTFS)).context("cannot make the host template")?;
                catalog.add_version(HOST, &version, &draft, &Settings::default())?;
            }
            catalog.make_current(HOST, &version)?;
        }
        Ok(catalog)
    }

    fn version_dir(&self, name: &str, version: &str) -> PathBuf {
        self.dir.join(name).join(version)
    }

    fn current(&self, name: &str) -> Option<String> {
        fs::read_link(self.dir.join(name).join(CURRENT)).ok()?.into_os_string().into_string().ok()
    }

    fn names(&self) -> Result<Vec<String>> {
        let entries = fs::read_dir(&self.dir)?.flatten();
        Ok(entries.filter_map(|entry| entry.file_name().into_string().ok()).collect())
    }

    /// The current version of every template that the backend can run.
    pub fn list(&self) -> Result<Vec<Template>> {
        let usable = |name: &String| name != HOST || self.backend.shares_host_files();
        let names = self.names()?.into_iter().filter(usable);
        names.filter_map(|name| Some(self.load(&name, &self.current(&name)?))).collect()
    }

    /// The operator's settings for a template.
    pub fn overrides(&self, name: &str) -> Settings {
        self.overrides.get(name).cloned().unwrap_or_default()
    }

    fn load(&self, name: &str, version: &str) -> Result<Template> {
        let dir = self.version_dir(name, version);
        let imported: Settings = serde_json::from_slice(&fs::read(dir.join(SETTINGS))?)
            .with_context(|| format!("the template {name:?} is damaged"))?;
        let settings = self.overrides(name).over(imported);
        let layers = match name {
            HOST => host::layers(&dir.join(ROOTFS)),
            _ => vec![Layer { name: "root".into(), lowers: vec![dir.join(ROOTFS)] }],
        };
        let (resources, prestart) = (settings.resources(), settings.prestart());
        let image = Image { name: name.into(), dir, layers, resources, prestart };
        Ok(Template { version: version.into(), image })
    }

    /// The image that an existing sandbox was made from.
    pub fn pinned(&self, name: &str, version: &str, resources: Resources) -> Result<Image> {
        let template = self.load(name, version);
        let template = template.with_context(|| format!("cannot open the template {name:?}"))?;
        Ok(Image { resources, ..template.image })
    }

    /// Makes a new version from a folder or a tar archive. On failure the current one stays.
    pub async fn import(
        self: &Arc<Self>,
        name: &str,
        source: &Path,
        settings: Settings,
    ) -> Result<Template> {
        check_name(name)?;
        settings.check()?;
        if name == HOST {
            return Err(Invalid(format!("{HOST:?} is the built-in template's name")).into());
        }
        let version = uuid::Uuid::new_v4().simple().to_string()[..16].to_owned();
        let (this, owned_name, source) = (self.clone(), name.to_owned(), source.to_owned());
        let template = blocking(move || {
            let draft = this.backend.host().scratch();
            fs::create_dir(&*draft)?;
            let workdir =
                this.overrides(&owned_name).over(settings.clone()).prestart().context.working_dir;
            rootfs::import(&source, &draft.join(ROOTFS), &workdir)?;
            this.add_version(&owned_name, &version, &draft, &settings)?;
            this.load(&owned_name, &version)
        })
        .await?;
        if let Err(error) = self.backend.prepare(&template.image).await {
            let dir = template.image.dir;
            blocking(move || disk::remove(&dir)).await?;
            return Err(error);
        }
        self.make_current(name, &template.version)?;
        Ok(template)
    }

    fn add_version(
        &self,
        name: &str,
        version: &str,
        draft: &Path,
        settings: &Settings,
    ) -> Result<()> {
        fs::write(draft.join(SETTINGS), serde_json::to_vec(settings)?)?;
        fs::create_dir_all(self.dir.join(name))?;
        // One flush of the file system costs less than one for each of a root's files.
        rustix::fs::syncfs(fs::File::open(draft)?)?;
        disk::commit(draft, &self.version_dir(name, version))
    }

    fn make_current(&self, name: &str, version: &str) -> Result<()> {
        if self.current(name).as_deref() == Some(version) {
            return Ok(());
        }
        let link = self.backend.host().scratch();
        symlink(version, &*link)?;
        fs::rename(&*link, self.dir.join(name).join(CURRENT))?;
        disk::sync(&self.dir.join(name))
    }

    /// Removes old versions, except the `(name, version)` pairs in use. Not during an import.
    pub fn collect(&self, in_use: &HashSet<(String, String)>) -> Result<()> {
        for name in self.names()? {
            for entry in fs::read_dir(self.dir.join(&name))?.flatten() {
                let version = entry.file_name().to_string_lossy().into_owned();
                let is_current =
                    version == CURRENT || self.current(&name).as_ref() == Some(&version);
                if !is_current && !in_use.contains(&(name.clone(), version)) {
                    disk::remove(&entry.path())?;
                }
            }
        }
        Ok(())
    }
}
