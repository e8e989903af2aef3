//! Templates' names. A key is a name that is unique among all teams, as the catalog needs.

use std::collections::BTreeMap;

use simmer_common::DEFAULT_TEAM;

use crate::SYSTEM_PREFIX;
use crate::build::SYSTEM;

/// A call that names no template gets this one if there is no other default.
pub const BASE: &str = "base";

/// The operator's settings for names.
#[derive(Default)]
pub struct Naming {
    pub default_template: Option<String>,
    pub aliases: BTreeMap<String, String>,
    /// Whether `host` is the default when the settings name none.
    pub defaults_to_host: bool,
}

pub fn key(team_id: &str, name: &str) -> String {
    if [DEFAULT_TEAM, SYSTEM].contains(&team_id) {
        name.into()
    } else {
        format!("{name}@{team_id}")
    }
}

/// Gives the name by which a template's own team knows it.
pub fn shown_name(key: &str) -> &str {
    key.split('@').next().unwrap_or(key)
}

pub fn short(name: &str) -> &str {
    name.strip_prefix(SYSTEM_PREFIX).unwrap_or(name)
}

/// Whether a key is the one that a setting means.
pub fn stands_for(key: &str, name: &str) -> bool {
    short(key) == short(name)
}
