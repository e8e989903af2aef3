//! What a step reads from outside its stage: files to copy, downloads, and what it mounts.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::path::PathBuf;

use crate::plan::{Copy, Mount, MountKind};
use crate::selection::{InlineFile, Selection, Wanted, select};
use crate::{Stack, check_path, context, expand};
use anyhow::{Context as _, Result, bail, ensure};
use reqwest::Url;
use sha2::{Digest, Sha256};
use simmer_protocol::{BuildTask, CopyTask, Env, absolute};
use simmer_runtime::{blocking, disk};

use super::caches;
use super::job::Job;
use super::sandbox::{Action, Work};

const MAX_REDIRECTS: usize = 10;

pub fn secrets_label(template_id: &str) -> String {
    format!("build secrets {template_id}")
}

/// One step's view of its build.
pub struct Inputs<'a> {
    pub job: &'a Job,
    /// The step's own, counted from 0.
    pub number: usize,
    pub sources: &'a HashMap<String, Stack>,
    pub variables: Env,
    pub working_dir: &'a str,
}

impl Inputs<'_> {
    pub fn expand(&self, text: &str) -> Result<String> {
        Ok(expand(text, &self.variables)?)
    }

    fn expand_any(&self, text: &Option<String>) -> Result<Option<String>> {
        text.as_deref().map(|text| self.expand(text)).transpose()
    }

    pub fn path(&self, field: &str, text: &str) -> Result<String> {
        let path = absolute(self.working_dir, &self.expand(text)?);
        Ok(check_path(field, &path).map(|()| path)?)
    }

    fn mode(&self, text: &Option<String>) -> Result<Option<u32>> {
        let parse = |text: String| {
            let mode = u32::from_str_radix(&text, 8).ok().filter(|mode| *mode <= 0o7777);
            mode.with_context(|| format!("the mode {text:?} is not an octal number up to 7777"))
        };
        self.expand_any(text)?.map(parse).transpose()
    }

    fn max_bytes(&self) -> u64 {
        self.job.tools.images.max_mib.saturating_mul(1 << 20)
    }

    /// Selects files from the stage or image `from`, or else from the context.
    async fn select(&self, from: &Option<String>, mut wanted: Wanted) -> Result<Selection> {
        let (template, layers) = (&self.job.template, self.job.tools.catalog.layers.clone());
        if let Some(from) = from {
            (wanted.stack, wanted.keeps_owners) = (self.sources[from].clone(), true);
        } else if !wanted.paths.is_empty() {
            let id = template
                .recipe
                .step_contexts
                .get(&self.number)
                .or(template.recipe.context.as_ref());
            wanted.stack = vec![context::key(
                &template.team_id,
                id.context("the build has no context to copy from")?,
            )];
        }
        wanted.max_bytes = self.max_bytes();
        blocking(move || select(&layers, &wanted)).await
    }

    pub async fn copy(&self, copy: &Copy) -> Result<Work> {
        let mut wanted = Wanted {
            keeps_links: copy.keeps_links,
            keeps_parents: copy.keeps_parents,
            excluded: copy.excluded.iter().map(|it| self.expand(it)).collect::<Result<_>>()?,
            unpacks: copy.is_add && copy.unpacks != Some(false),
            ..Wanted::default()
        };
        for source in &copy.sources {
            let source = self.expand(source)?;
            match Url::parse(&source)
                .ok()
                .filter(|url| copy.is_add && ["http", "https"].contains(&url.scheme()))
            {
                Some(url) => wanted.files.push(self.download(url, copy).await?),
                None => wanted.paths.push(source),
            }
        }
        for (name, text) in &copy.documents {
            wanted.files.push(InlineFile::of_text(
                &self.job.tools.catalog.layers,
                name,
                &self.expand(text)?,
                0o644,
            )?);
        }
        let Selection { archive, digest, is_one_file } = self.select(&copy.from, wanted).await?;
        let is_folder =
            matches!(self.expand(&copy.destination)?.rsplit('/').next(), Some("" | "."));
        let task = CopyTask {
            destination: self.path("destination", &copy.destination)?,
            is_one_file: is_one_file && !is_folder,
            owner: self.expand_any(&copy.owner)?,
            mode: self.mode(&copy.mode)?,
        };
        Ok(Work {
            actions: vec![Action::of_build(BuildTask::Copy(task), Some(archive))],
            inputs: vec![digest],
            ..Work::default()
        })
    }

    async fn download(&self, mut url: Url, copy: &Copy) -> Result<InlineFile> {
        let name =
            url.path().rsplit('/').find(|part| !part.is_empty()).unwrap_or("download").to_owned();
        // The rest of it may hold a password.
        let what = format!("cannot fetch {name} from {}", url.host_str().unwrap_or_default());
        let (job, mut redirects) = (self.job, 0..MAX_REDIRECTS);
        let fetch = async {
            let mut response = loop {
                let client = job.tools.egress.dialer.client(&url, job.is_admin).await?;
                let response =
                    client.get(url.clone()).send().await.map_err(reqwest::Error::without_url)?;
                match response
                    .headers()
                    .get("location")
                    .filter(|_| response.status().is_redirection())
                {
                    Some(_) if redirects.next().is_none() => bail!("it redirects too often"),
                    Some(location) => url = url.join(location.to_str()?)?,
                    None => break response,
                }
            };
            ensure!(response.status().is_success(), "the server answers {}", response.status());
            let (mut file, mut hash, mut room) =
                (job.tools.catalog.layers.scratch_file()?, Sha256::new(), self.max_bytes());
            while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
                room = room
                    .checked_sub(chunk.len() as u64)
                    .context("it is larger than images.max_mib")?;
                hash.update(&chunk);
                disk::check_room(&file).and_then(|()| file.write_all(&chunk))?;
            }
            let found = format!("sha256:{}", hex::encode(hash.finalize()));
            ensure!(
                self.expand_any(&copy.checksum)?.is_none_or(|sum| sum == found),
                "its checksum is {found}"
            );
            Ok(file)
        };
        Ok(InlineFile {
            file: fetch.await.context(what)?,
            name,
            mode: 0o600,
            unpacks: copy.unpacks == Some(true),
        })
    }

    /// Adds to `work` what puts the mounts' contents in place. The sandbox has no right to mount,
    /// and is thrown away afterwards.
    pub async fn mount_all(&self, mounts: &[Mount], work: &mut Work) -> Result<()> {
        // A mount empties its folder, so it must come before those inside it.
        let length = |mount: &&Mount| {
            let path = mount.target.as_deref().and_then(|it| self.path("", it).ok());
            path.map_or(usize::MAX, |path| path.len())
        };
        let mut mounts: Vec<_> = mounts.iter().collect();
        mounts.sort_by_cached_key(length);
        for mount in mounts {
            self.mount(mount, work).await?;
        }
        Ok(())
    }

    async fn mount(&self, mount: &Mount, work: &mut Work) -> Result<()> {
        let [uid, gid] =
            [&mount.uid, &mount.gid].map(|id| self.expand(id.as_deref().unwrap_or("0")));
        let (owner, mode) = (format!("{}:{}", uid?, gid?), self.mode(&mount.mode)?);
        let (id, source) = (self.expand_any(&mount.id)?, self.expand_any(&mount.source)?);
        let mut target =
            mount.target.as_deref().map(|it| self.path("a mount's target", it)).transpose()?;
        work.inputs.push(format!(
            "{:?} {target:?} {id:?} {source:?} {owner} {mode:?} {:?}",
            mount.kind, mount.env
        ));
        let files = Wanted { paths: vec![source.clone().unwrap_or_default()], ..Wanted::default() };
        let (selection, folder) = match mount.kind {
            MountKind::Tmpfs => (None, Some((owner.clone(), 0o1777))),
            MountKind::Bind => {
                let selection = self.select(&mount.from, files).await?;
                work.inputs.push(selection.digest.clone());
                let folder = (!selection.is_one_file).then(|| (owner.clone(), 0o755));
                (Some(selection), folder)
            }
            MountKind::Cache => {
                let file = self.cache(id.as_ref().or(target.as_ref()));
                let kept = caches::open(&file).map(|archive| Selection {
                    archive,
                    digest: String::new(),
                    is_one_file: false,
                });
                work.caches.extend(target.clone().map(|target| (target, file)));
                let first = match kept.is_none() && mount.from.is_some() {
                    true => Some(self.select(&mount.from, files).await?),
                    false => None,
                };
                (kept.or(first), Some((owner.clone(), mode.unwrap_or(0o755))))
            }
            MountKind::Secret => {
                let variable = self.expand_any(&mount.env)?;
                let of_target =
                    target.as_deref().and_then(|it| it.rsplit('/').next()).map(String::from);
                let id = id.or(source).or(of_target).or(variable.clone()).unwrap_or_default();
                let Some(value) = self.secrets().remove(&id) else {
                    ensure!(!mount.is_required, "the build was given no secret {id:?}");
                    return Ok(());
                };
                target =
                    target.or_else(|| variable.is_none().then(|| absolute("/run/secrets", &id)));
                work.secret_variables.extend(variable.map(|name| (name, value.clone())));
                let file = InlineFile::of_text(
                    &self.job.tools.catalog.layers,
                    "secret",
                    &value,
                    mode.unwrap_or(0o400),
                )?;
                work.secrets.push(value);
                (
                    Some(
                        self.select(&None, Wanted { files: vec![file], ..Wanted::default() })
                            .await?,
                    ),
                    None,
                )
            }
        };
        let Some(path) = target else { return Ok(()) };
        ensure!(path != "/", "a mount cannot cover the root");
        work.set_up.push(Action::of_build(BuildTask::Clear { path: path.clone(), folder }, None));
        if let Some(Selection { archive, is_one_file, .. }) = selection {
            let owner = (mount.kind == MountKind::Secret).then_some(owner);
            let task = CopyTask { destination: path.clone(), is_one_file, owner, mode: None };
            work.set_up.push(Action::of_build(BuildTask::Copy(task), Some(archive)));
        }
        work.mounted.push(path);
        Ok(())
    }

    fn secrets(&self) -> BTreeMap<String, String> {
        let template = &self.job.template;
        let kept =
            self.job.tools.egress.vault.kept(&template.team_id, &secrets_label(&template.id));
        kept.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default()
    }

    fn cache(&self, id: Option<&String>) -> PathBuf {
        let template = &self.job.template;
        let identity = serde_json::json!([template.team_id, template.recipe.cache_salt, id]);
        caches::path(&self.job.tools.data_dir, &identity.to_string())
    }
}
