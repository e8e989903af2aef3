//! The results of a whole run, as files.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::Serialize;

use super::args::{BenchArgs, name};
use super::findings::Findings;
use super::host;
use super::sections::Section;
use crate::report::save;

#[derive(Serialize)]
pub struct Report {
    version: &'static str,
    started_at: String,
    machine: String,
    backend: String,
    emulated: bool,
    quick: bool,
    sections: BTreeMap<String, Findings>,
    #[serde(skip)]
    pub markdown: String,
    #[serde(skip)]
    out: PathBuf,
}

impl Report {
    pub fn new(args: &BenchArgs) -> anyhow::Result<Self> {
        let version = env!("CARGO_PKG_VERSION");
        let started_at = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let (machine, backend) = (host::describe()?, name(&args.backend));
        let BenchArgs { emulated, quick, .. } = *args;
        let caveat = match (emulated, quick) {
            (true, _) => " The CPU is **emulated**: times say nothing about real hardware.",
            (_, true) => " A **quick** run, with too few requests to publish.",
            _ => "",
        };
        let markdown =
            format!("# Simmer {version} on {backend}\n\n{started_at}, {machine}.{caveat}\n\n");
        let (sections, out) = (BTreeMap::new(), args.out.clone());
        Ok(Self { version, started_at, machine, backend, emulated, quick, sections, markdown, out })
    }

    /// Saves everything so far, so that a run that is cut short keeps it. Returns the new text.
    pub fn add(&mut self, section: Section, findings: Findings) -> anyhow::Result<String> {
        let label = if self.emulated { " (emulated)" } else { "" };
        let text = format!("## {}{label}\n\n{}", section.title(), findings.to_markdown());
        self.markdown += &text;
        for (title, plot) in &findings.plots {
            let file = format!("{}-{title}.svg", self.backend);
            save(&self.out.join(&file), &plot.to_svg()?)?;
            self.markdown += &format!("![{title}]({file})\n\n");
        }
        self.sections.insert(name(&section), findings);
        let stem = self.out.join(&self.backend);
        save(&stem.with_extension("md"), &self.markdown)?;
        save(&stem.with_extension("json"), &serde_json::to_string(self)?)?;
        Ok(text)
    }

    pub fn missed(&self) -> usize {
        self.sections.values().map(Findings::missed).sum()
    }

    pub fn is_complete(&self) -> bool {
        self.sections.values().all(|findings| findings.error.is_none())
    }
}
