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
const RECIPES: [(&str, u32, &str); 11] = recipes!(
    "base": 1, "python-3.11": 1, "node-22": 1, "python-ml": 2, "code-interpreter": 2,
    "claude-code": 2, "hermes": 2, "openclaw": 2, "judge": 1, "e2b-desktop": 2, "desktop": 2
);

const DESKTOP_IS_READY: &str = "xdotool search --onlyvisible --class xfdesktop \
    && xdotool search --onlyvisible --class xfce4-panel && netstat -tln | grep :6080";

const USUAL_IMPORTS: &str = "bisect collections copy datetime functools heapq io itertools json math operator random re statistics string traceback typing";

pub fn records() -> impl Iterator<Item = TemplateRecord> {
    RECIPES.into_iter().map(|(name, size, text)| {
        let (vcpu, memory_mib, disk_mib) = (Some(size), Some(size * 1024), Some(size * 4096));
        let interpreters = match name {
            "code-interpreter" => Some(vec![Language::Python, Language::Ipython]),
            "desktop" | "e2b-desktop" => Some(Vec::new()),
            _ => None,
        };
        let ready_cmd = (name == "desktop").then(|| DESKTOP_IS_READY.into());
        // Graders wrap each submission in imports of these.
        let preload =
            (name == "judge").then(|| USUAL_IMPORTS.split(' ').map(String::from).collect());
        let recipe = Recipe {
            dockerfile: Some(Dockerfile { text: text.into(), ..Dockerfile::default() }),
            settings: Settings {
                vcpu,
                memory_mib,
                disk_mib,
                interpreters,
                preload,
                ready_cmd,
                ..Settings::default()
            },
            ..Recipe::default()
        };
        let (id, name) = (format!("system-{name}"), format!("{SYSTEM_PREFIX}{name}"));
        TemplateRecord {
            id,
            team_id: SYSTEM.into(),
            name,
            created_ms: 0,
            recipe,
            tags: Default::default(),
        }
    })
}
