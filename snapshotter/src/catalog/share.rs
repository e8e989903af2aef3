//! Sending versions to object storage, and fetching those that other hosts have sent.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use simmer_runtime::{blocking, disk};

use super::{CURRENT, Catalog, HOST, Template, read_built};
use crate::{Blob, Storage};

/// A version that the cluster has had holds this file. One without was made before this host
/// joined.
const SHARED: &str = "shared";

/// A version's files in object storage.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Package {
    /// It has Firecracker's base drive, which saved memory needs block for block.
    folder: Blob,
    /// They are kept by key.
    pub layers: BTreeMap<String, Blob>,
}

impl Catalog {
    /// The name and version of each that this host has and the cluster never had.
    pub fn unshared(&self) -> Result<Vec<(String, String)>> {
        let mut found = Vec::new();
        for name in self.names()?.into_iter().filter(|name| name != HOST) {
            let entries = fs::read_dir(self.folder(&name))?.flatten();
            let versions = entries.filter_map(|entry| entry.file_name().into_string().ok());
            let is_new = |version: &String| version != CURRENT && !self.is_shared(&name, version);
            found.extend(versions.filter(is_new).map(|version| (name.clone(), version)));
        }
        Ok(found)
    }

    pub fn is_shared(&self, name: &str, version: &str) -> bool {
        self.folder(name).join(version).join(SHARED).exists()
    }

    /// The host that shares a version also hears of it, so two calls may overlap. An empty file needs no draft.
    pub fn mark_shared(&self, name: &str, version: &str) -> Result<()> {
        let dir = self.folder(name).join(version);
        fs::File::create(dir.join(SHARED))?.sync_all()?;
        disk::sync(&dir)
    }

    /// Sends a version with its layers and the `extra` ones, less those that are `known` already.
    pub async fn pack(
        &self,
        storage: &Arc<Storage>,
        scope: &str,
        (name, version): (&str, &str),
        extra: Vec<String>,
        known: impl Fn(&str) -> Option<Blob>,
    ) -> Result<Package> {
        let dir = self.folder(name).join(version);
        let stack = read_built(&dir)?.into_iter().flat_map(|built| built.stack);
        let mut layers = BTreeMap::new();
        for key in
            stack.chain(extra.into_iter().filter(|key| self.layers.has(key))).collect::<Vec<_>>()
        {
            let (scope, folder) = (format!("layers/{key}"), self.layers.folder(&key));
            let blob = match known(&key) {
                Some(blob) => blob,
                None => storage.upload_tree(&scope, &folder, self.backend.scratch()).await?,
            };
            layers.insert(key, blob);
        }
        Ok(Package {
            folder: storage.upload_tree(scope, &dir, self.backend.scratch()).await?,
            layers,
        })
    }

    /// Fetches what this host lacks of a version. Layers must not be collected meanwhile.
    pub async fn unpack(
        &self,
        storage: &Arc<Storage>,
        (name, version): (&str, &str),
        package: &Package,
    ) -> Result<Template> {
        let _in_use = self.in_use(name, version);
        let layers = package.layers.iter().map(|(key, blob)| (self.layers.folder(key), blob));
        let own = (self.folder(name).join(version), &package.folder);
        fs::create_dir_all(self.folder(name))?;
        for (place, blob) in layers.chain([own]).collect::<Vec<_>>() {
            self.download(storage, blob, place).await?;
        }
        if !self.is_shared(name, version) {
            self.mark_shared(name, version)?;
        }
        self.load(name, version)
    }

    pub async fn unpack_layer(&self, storage: &Arc<Storage>, key: &str, blob: &Blob) -> Result<()> {
        self.download(storage, blob, self.layers.folder(key)).await
    }

    async fn download(&self, storage: &Arc<Storage>, blob: &Blob, place: PathBuf) -> Result<()> {
        if place.exists() {
            return Ok(());
        }
        let draft = self.backend.scratch();
        storage.download_tree(blob, &draft, self.backend.scratch()).await?;
        blocking(move || disk::commit_once(&draft, &place)).await
    }
}
