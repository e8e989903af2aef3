//! What is stored about a template and its builds.

use std::collections::BTreeMap;

use crate::plan::Plan;
use crate::{Blob, BuildSpec, Invalid, Layers, Settings, Stack, Tag, context, dockerfile};
use serde::{Deserialize, Serialize};
use simmer_egress::Policy;
use simmer_protocol::Env;
use simmer_store::Document;

/// This team owns the system templates' records. No real team has this id.
pub const SYSTEM: &str = "system";
pub const CUT_OFF: &str = "build_failed: the gateway stopped during the build";

/// All that decides what a build makes.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Recipe {
    pub spec: BuildSpec,
    /// This is in place of `spec`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dockerfile: Option<Dockerfile>,
    /// Where steps and programs run if the image does not say. `None` is the usual default.
    pub default_workdir: Option<String>,
    pub settings: Settings,
    pub network: Policy,
    /// The id of what `copy` steps take their files from.
    pub context: Option<String>,
    /// This is in place of `context`, by the step's index.
    pub step_contexts: BTreeMap<usize, String>,
    /// Changed to leave all cached steps behind.
    pub cache_salt: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Dockerfile {
    pub text: String,
    pub arguments: Env,
    pub target: Option<String>,
}

impl Recipe {
    pub fn plan(&self) -> Result<Plan, Invalid> {
        match &self.dockerfile {
            Some(Dockerfile { text, arguments, target }) => {
                dockerfile::parse(text, arguments, target.as_deref())
            }
            None => self.spec.check().map(|()| Plan::from(&self.spec)),
        }
    }

    pub fn hash(&self) -> String {
        Layers::key(None, &serde_json::json!(self).to_string())
    }

    pub(crate) fn contexts(&self) -> impl Iterator<Item = &String> {
        self.context.iter().chain(self.step_contexts.values())
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TemplateRecord {
    pub id: String,
    pub team_id: String,
    pub name: String,
    pub created_ms: u64,
    pub recipe: Recipe,
    #[serde(default)]
    pub tags: BTreeMap<String, Tag>,
}

impl TemplateRecord {
    pub fn context_layers(&self) -> Vec<String> {
        self.recipe.contexts().map(|id| context::key(&self.team_id, id)).collect()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BuildStatus {
    Pending,
    Building,
    Snapshotting,
    Ready,
    Failed,
    Cancelled,
}

impl BuildStatus {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Ready | Self::Failed | Self::Cancelled)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BuildRecord {
    pub id: String,
    pub team_id: String,
    pub template_id: String,
    pub status: BuildStatus,
    pub recipe_hash: String,
    /// `code: detail`.
    pub error: Option<String>,
    pub created_us: u64,
    pub started_ms: Option<u64>,
    pub finished_ms: Option<u64>,
    /// Every layer that it has used, kept so that the next build need not start over.
    pub(crate) stack: Stack,
    /// The id of the host that ran it. Empty on SQLite.
    #[serde(default)]
    pub host: String,
    #[serde(default)]
    pub log: Option<Blob>,
    /// The tags that it moves. With none it moves `default`.
    #[serde(default)]
    pub tags: Vec<String>,
    /// What it made.
    #[serde(default)]
    pub version: Option<String>,
}

impl BuildRecord {
    pub fn cut_off(&mut self) {
        self.error = Some(CUT_OFF.into());
        (self.status, self.finished_ms) = (BuildStatus::Failed, Some(simmer_protocol::unix_ms()));
    }
}

simmer_store::named_document!(TemplateRecord, "templates");

impl Document for BuildRecord {
    const TABLE: &'static str = "builds";

    fn id(&self) -> &str {
        &self.id
    }

    fn team_id(&self) -> &str {
        &self.team_id
    }
}
