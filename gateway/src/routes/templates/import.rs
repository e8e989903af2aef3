//! Making a template of a root file system on the gateway's host.

use std::collections::BTreeMap;

use serde::Deserialize;
use simmer_snapshotter::{Languages, Settings};
use utoipa::ToSchema;

use super::TemplateReply;
use crate::call::Call;
use crate::error::{Result, require};
use crate::routes::{Created, created};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"name": "my-root", "path": "/srv/roots/my-root"}))]
pub struct Import {
    /// Up to 64 of `a-z`, `0-9`, `.`, `_` and `-`.
    name: String,
    /// A folder or a tar archive on the gateway's host.
    path: String,
    /// CPUs. The default is 1.
    vcpu: Option<u32>,
    /// Memory. The default is 1,024.
    memory_mib: Option<u32>,
    /// The size of a sandbox's disk. The default is 4,096.
    disk_mib: Option<u32>,
    /// The most processes and threads in a sandbox. The default is 1,024.
    pids: Option<u32>,
    /// Whom programs run as. The default is `root`.
    user: Option<String>,
    /// Where programs start. The default is `/home/user`.
    workdir: Option<String>,
    /// Variables for every program. The default is none.
    env: Option<BTreeMap<String, String>>,
    /// Modules that a waiting Python has imported. The default is none.
    preload: Option<Vec<String>>,
    /// Further languages, by name.
    #[schema(value_type = Option<BTreeMap<String, simmer_snapshotter::LanguageSpec>>)]
    languages: Option<Languages>,
}

pub async fn import(mut call: Call) -> Result<Created<TemplateReply>> {
    let Import {
        name,
        path,
        vcpu,
        memory_mib,
        disk_mib,
        pids,
        user,
        workdir,
        env,
        preload,
        languages,
    } = call.json().await?;
    require(path.starts_with('/'), "path must be absolute")?;
    let env = env.unwrap_or_default();
    let settings = Settings {
        vcpu,
        memory_mib,
        disk_mib,
        pids,
        user,
        workdir,
        env,
        preload,
        languages: languages.unwrap_or_default(),
        ..Settings::default()
    };
    let template = call.app.builder.import(name.clone(), path.into(), settings).await?;
    Ok(created(name, TemplateReply::new(template)))
}
