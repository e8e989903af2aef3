//! Making versions: of the host, from an imported root, and from a build's layers.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use simmer_runtime::{blocking, disk};

use super::{BUILT, Built, Catalog, HOST, InUse, ROOTFS, SETTINGS, Template, root_of};
use crate::{Invalid, Layers, Settings, Stack, check_name, host, rootfs};

impl Catalog {
    fn add_version(
        &self,
        name: &str,
        version: &str,
        settings: &Settings,
        fill: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Template> {
        let (_in_use, dir) = (self.in_use(name, version), self.folder(name).join(version));
        if !dir.exists() {
            let draft = self.backend.scratch();
            fs::create_dir(&*draft)?;
            fill(&draft)?;
            fs::write(draft.join(SETTINGS), serde_json::to_vec(settings)?)?;
            fs::create_dir_all(self.folder(name))?;
            // One flush of the file system costs less than one for each of a root's files.
            rustix::fs::syncfs(fs::File::open(&*draft)?)?;
            disk::commit(&draft, &dir)?;
            disk::sync(&self.dir)?;
        }
        self.load(name, version)
    }

    pub(super) fn add_host(&self) -> Result<()> {
        let skeleton = host::Skeleton::of_this_host();
        let write = |draft: &Path| skeleton.write(&draft.join(ROOTFS));
        let added = self.add_version(HOST, &skeleton.version(), &Settings::default(), write);
        self.make_current(HOST, &added.context("cannot make the host template")?.version)
    }

    /// Makes a new version from a folder or a tar archive. On failure the current one stays.
    pub async fn import(
        self: &Arc<Self>,
        name: &str,
        source: &Path,
        settings: Settings,
    ) -> Result<Template> {
        self.backend.check_takes_images()?;
        check_name(name)?;
        settings.check()?;
        if name == HOST {
            return Err(Invalid(format!("{HOST:?} is the built-in template's name")).into());
        }
        if self
            .current(name)
            .is_some_and(|version| self.folder(name).join(version).join(BUILT).exists())
        {
            return Err(Invalid(format!("{name:?} is a built template's name")).into());
        }
        let version = uuid::Uuid::new_v4().simple().to_string()[..16].to_owned();
        let (this, owned_name, source) = (self.clone(), name.to_owned(), source.to_owned());
        let template = blocking(move || {
            let workdir =
                this.overrides(&owned_name).over(settings.clone()).prestart().context.working_dir;
            let import = |draft: &Path| rootfs::import(&source, &draft.join(ROOTFS), &workdir);
            this.add_version(&owned_name, &version, &settings, import)
        })
        .await?;
        if let Err(error) = self.backend.clone().prepare(&template.image).await {
            let dir = template.image.dir;
            blocking(move || disk::remove(&dir)).await?;
            return Err(error);
        }
        self.make_current(name, &template.version)?;
        Ok(template)
    }

    /// The version is named after what is in it, so an unchanged build finds its own. It is not
    /// yet current. Blocks.
    pub fn add_built(&self, name: &str, built: &Built, settings: &Settings) -> Result<Template> {
        let write = |draft: &Path| Ok(fs::write(draft.join(BUILT), serde_json::to_vec(built)?)?);
        self.add_version(name, &built.version(settings)?, settings, write)
    }

    /// The stack, with a layer on top that has what every sandbox expects. A stack must never be
    /// mounted without, since its mount points could be links to the host's files. Blocks.
    pub fn completed(&self, mut stack: Stack, workdir: &str) -> Result<Stack> {
        let key = Layers::key(stack.last().map(String::as_str), &format!("complete {workdir}"));
        if !self.layers.touch(&key) {
            self.layers.add(&stack, &key, || rootfs::complete(workdir))?;
        }
        stack.push(key);
        Ok(stack)
    }

    /// What a build that starts from `template` lays its steps on. Blocks.
    pub fn stack_of(&self, template: &Template) -> Result<Stack> {
        if let Some(built) = &template.built {
            return Ok(built.stack.clone());
        }
        if template.image.name == HOST {
            return Err(Invalid(
                "no template can be built on host, which changes with the host".into(),
            )
            .into());
        }
        let key =
            Layers::key(None, &format!("import {} {}", template.image.name, template.version));
        if !self.layers.touch(&key) {
            self.layers.link_in(&key, &template.image.dir.join(ROOTFS))?;
        }
        Ok(vec![key])
    }

    /// This is for a build's own sandbox. The backend keeps what it derives in `dir`.
    pub fn unfinished(
        &self,
        name: &str,
        dir: &Path,
        stack: &Stack,
        settings: &Settings,
    ) -> Template {
        let settings = Settings {
            start_cmd: None,
            ready_cmd: None,
            ..self.overrides(name).over(settings.clone())
        };
        let image = self.image(name, dir.into(), root_of(self.layers.lowers(stack)), &settings);
        Template {
            version: String::new(),
            tag: None,
            image,
            settings,
            created_ms: 0,
            built: None,
            in_use: InUse::default(),
        }
    }
}
