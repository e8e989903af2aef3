//! The templates that every gateway can build.

use crate::{SYSTEM_PREFIX, Settings};
use simmer_protocol::Language;

use crate::build::{Dockerfile, Recipe, SYSTEM, TemplateRecord};

macro_rules! recipes {
    ($($name:literal: $size:literal),*) => {
        [$(($name, $size, include_str!(concat!("../../../templates/", $name, ".Dockerfile")))),*]
    };
}

/// Each recipe has its number of CPUs and of GiB.
const RECIPES: [(&str, u32, &str); 8] = recipes!(
    "base": 1, "python-3.11": 1, "node-22": 1, "python-ml": 2, "code-interpreter": 2,
    "claude-code": 2, "hermes": 2, "openclaw": 2
);

pub fn records() -> impl Iterator<Item = TemplateRecord> {
    RECIPES.into_iter().map(|(name, size, text)| {
        let (vcpu, memory_mib, disk_mib) = (Some(size), Some(size * 1024), Some(size * 4096));
        let interpreters =
            (name == "code-interpreter").then(|| vec![Language::Python, Language::Ipython]);
        let recipe = Recipe {
            dockerfile: Some(Dockerfile { text: text.into(), ..Dockerfile::default() }),
            settings: Settings { vcpu, memory_mib, disk_mib, interpreters, ..Settings::default() },
            ..Recipe::default()
        };
        let (id, name) = (format!("system-{name}"), format!("{SYSTEM_PREFIX}{name}"));
        TemplateRecord { id, team_id: SYSTEM.into(), name, created_ms: 0, recipe }
    })
}
