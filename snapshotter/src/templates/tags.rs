//! Tags: names for a template's versions. `default` is the current version, and is stored only as that.

use serde::{Deserialize, Serialize};
use simmer_common::Invalid;

pub const DEFAULT_TAG: &str = "default";
pub(super) const MAX_TAGS: usize = 64;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Tag {
    pub version: String,
    pub build_id: String,
    pub created_ms: u64,
}

pub fn check_tags(tags: &[String]) -> Result<(), Invalid> {
    let is_allowed =
        |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"._-".contains(&byte);
    let is_tag = |tag: &String| (1..=64).contains(&tag.len()) && tag.bytes().all(is_allowed);
    match tags.iter().all(is_tag) && tags.len() <= MAX_TAGS {
        true => Ok(()),
        false => {
            Err(Invalid("there may be 64 tags, each 1 to 64 of a-z, 0-9, '.', '_' and '-'".into()))
        }
    }
}

/// Gives a name or a key without its tag, and that tag unless it is `default`.
pub fn split_tag(name: &str) -> (String, Option<&str>) {
    let Some((name, rest)) = name.split_once(':') else { return (name.into(), None) };
    let (tag, team) = rest.split_at(rest.find('@').unwrap_or(rest.len()));
    (format!("{name}{team}"), Some(tag).filter(|tag| *tag != DEFAULT_TAG))
}

/// Gives `NAME:TAG`, or for a team's key `NAME:TAG@TEAM`.
pub fn with_tag(key: &str, tag: Option<&str>) -> String {
    let (name, team) = key.split_at(key.find('@').unwrap_or(key.len()));
    tag.map_or_else(|| key.into(), |tag| format!("{name}:{tag}{team}"))
}
