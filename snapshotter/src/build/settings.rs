//! The operator's settings for images and builds.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;
use simmer_common::{Error, Result};

use crate::Settings;

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ImageSettings {
    pub mirrors: BTreeMap<String, String>,
    pub insecure: Vec<String>,
    pub docker_config: Option<PathBuf>,
    pub max_mib: u64,
    /// The most that a team may ask for, for a template's sandboxes.
    pub max_vcpu: u32,
    pub max_memory_mib: u32,
    pub max_disk_mib: u32,
}

impl Default for ImageSettings {
    fn default() -> Self {
        let in_home = || Some(std::env::home_dir()?.join(".docker"));
        let folder = std::env::var_os("DOCKER_CONFIG").map(PathBuf::from).or_else(in_home);
        let docker_config = folder.map(|folder| folder.join("config.json"));
        Self {
            mirrors: BTreeMap::new(),
            insecure: Vec::new(),
            docker_config,
            max_mib: 20 << 10,
            max_vcpu: 4,
            max_memory_mib: 4096,
            max_disk_mib: 8192,
        }
    }
}

impl ImageSettings {
    /// Fills in every size, and checks it against what a team may ask for.
    pub fn sized(&self, mut settings: Settings) -> Result<Settings> {
        for (name, value, default, least, most) in [
            ("vcpu", &mut settings.vcpu, 1, 1, self.max_vcpu),
            ("memory_mib", &mut settings.memory_mib, 1024, 256, self.max_memory_mib),
            ("disk_mib", &mut settings.disk_mib, 4096, 1024, self.max_disk_mib),
        ] {
            if !(least..=most).contains(value.get_or_insert(default.min(most))) {
                let rule = format!("{name} must be {least} to {most}, which is images.max_{name}");
                return Err(Error::Invalid(rule));
            }
        }
        Ok(settings)
    }
}
