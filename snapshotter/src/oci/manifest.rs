//! The JSON documents of an image, in their OCI and Docker forms.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use sha2::{Digest as _, Sha256};

pub const MAX_DOCUMENT: u64 = 8 << 20;
pub const ACCEPT: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

/// Well formed, and so safe in a URL or a path.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Sha256::new_with_prefix(bytes).into()
    }

    pub fn hex(&self) -> &str {
        &self.0
    }

    pub fn verify(&self, found: &Self) -> Result<()> {
        ensure!(self == found, "it fails its digest: expected {self}, found {found}");
        Ok(())
    }
}

impl From<Sha256> for Digest {
    fn from(hash: Sha256) -> Self {
        Self(hex::encode(hash.finalize()))
    }
}

impl TryFrom<String> for Digest {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_hex = |hex: &&str| hex.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'));
        let hex = text.strip_prefix("sha256:").filter(|hex| hex.len() == 64).filter(is_hex);
        hex.map(|hex| Self(hex.into())).ok_or_else(|| format!("{text:.140} is not a sha256 digest"))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "sha256:{}", self.0)
    }
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Deserialize)]
pub struct Platform {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    pub fn is_ours(&self) -> bool {
        matches!(&*self.os, "linux" | "") && matches!(&*self.architecture, "amd64" | "x86_64" | "")
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:.20}/{:.20}", self.os, self.architecture)?;
        self.variant.iter().try_for_each(|variant| write!(f, "/{variant:.20}"))
    }
}

/// An index has `manifests`, and an image the other two.
#[derive(Deserialize)]
pub struct Manifest {
    #[serde(default, deserialize_with = "usable")]
    pub manifests: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
    pub layers: Option<Vec<Descriptor>>,
}

/// An index may list types and digests that we do not know, which must not fail the rest.
fn usable<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Vec<Descriptor>>, D::Error> {
    let is_known = |entry: &Descriptor| {
        entry.media_type.is_empty() || ACCEPT.split(", ").any(|known| known == entry.media_type)
    };
    let entries = Option::<Vec<serde_json::Value>>::deserialize(from)?;
    Ok(entries
        .map(|all| all.into_iter().flat_map(serde_json::from_value).filter(is_known).collect()))
}

/// Picks the image for this platform out of an index.
pub fn choose(manifests: &[Descriptor]) -> Result<&Descriptor> {
    let ours =
        manifests.iter().filter(|entry| entry.platform.as_ref().is_none_or(Platform::is_ours));
    // The plainest variant runs on every CPU.
    let best = ours.min_by_key(|entry| {
        let platform = entry.platform.as_ref();
        (platform.is_none(), platform.and_then(|platform| platform.variant.as_deref()))
    });
    if let Some(best) = best {
        return Ok(best);
    }
    let platforms = manifests.iter().filter_map(|entry| entry.platform.as_ref());
    // Attestations are listed as images for an unknown system.
    let names: BTreeSet<_> =
        platforms.filter(|platform| platform.os != "unknown").map(Platform::to_string).collect();
    bail!("it has no image for linux/amd64, only for [{:.500}]", Vec::from_iter(names).join(", "))
}

#[derive(Deserialize)]
pub struct Config {
    #[serde(flatten)]
    pub platform: Platform,
    pub config: Option<Defaults>,
    pub rootfs: Rootfs,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Defaults {
    pub env: Option<Vec<String>>,
    pub working_dir: Option<String>,
    pub user: Option<String>,
    pub shell: Option<Vec<String>>,
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub on_build: Option<Vec<String>>,
}

#[derive(Deserialize)]
pub struct Rootfs {
    /// The digests of the layers once they are decompressed.
    pub diff_ids: Vec<Digest>,
}

/// An entry of the `manifest.json` that `docker save` writes.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Saved {
    pub config: String,
    pub repo_tags: Option<Vec<String>>,
    pub layers: Vec<String>,
}

pub fn parse<T: DeserializeOwned>(what: &str, json: &[u8]) -> Result<T> {
    // The parser's message can quote a whole string.
    let parsed =
        serde_json::from_slice(json).map_err(|error| anyhow::anyhow!("{:.300}", error.to_string()));
    parsed.with_context(|| format!("cannot read the {what}"))
}
