//! `simmer env`: the variables that point a hosted service's SDK at a gateway.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use reqwest::{Method, Url};
use serde_json::Value;

use crate::client;

/// The preloads replace this. Without them the SDK reaches nothing, and so not the vendor either.
const NOT_PRELOADED: &str = "http://simmer-preload-is-missing.invalid";
const PRELOADS: [(&str, &str); 2] = [
    ("sitecustomize.py", include_str!("sitecustomize.py")),
    ("superserve.cjs", include_str!("superserve.cjs")),
];

#[derive(Clone, Copy, clap::ValueEnum)]
enum Sdk {
    E2b,
    Superserve,
}

#[derive(clap::Args)]
pub struct Args {
    sdk: Sdk,
    #[command(flatten)]
    client: client::Args,
}

pub async fn run(Args { sdk, client }: Args) -> Result<()> {
    let (url, key) = client.gateway()?;
    let domain = preview_domain(&client, &url).await?;
    let variables = match sdk {
        Sdk::E2b => vec![
            ("E2B_API_KEY", format!("e2b_{}", hex::encode(key))),
            ("E2B_API_URL", format!("{url}/e2b")),
            ("E2B_SANDBOX_URL", url),
            ("E2B_DOMAIN", domain),
        ],
        Sdk::Superserve => {
            let folder = write_preloads()?;
            let script =
                format!("{folder}/superserve.cjs").replace('\\', r"\\").replace('"', "\\\"");
            vec![
                ("SUPERSERVE_API_KEY", key),
                ("SUPERSERVE_BASE_URL", NOT_PRELOADED.into()),
                ("SIMMER_URL", url),
                ("SIMMER_PREVIEW_DOMAIN", domain),
                prepended("PYTHONPATH", folder, ":"),
                prepended("NODE_OPTIONS", format!("--require \"{script}\""), " "),
            ]
        }
    };
    if matches!(sdk, Sdk::E2b) {
        // Some programs take any value of it as on.
        println!("unset E2B_DEBUG");
    }
    for (name, value) in variables {
        println!("export {name}='{}'", value.replace('\'', r"'\''"));
    }
    Ok(())
}

/// A gateway that is not up yet is taken to have the default.
async fn preview_domain(client: &client::Args, url: &str) -> Result<String> {
    let port = Url::parse(url).with_context(|| format!("{url:?} is not a URL"))?.port();
    let health: Value = match client.call(Method::GET, "/health", None).await {
        Ok(response) => response.json().await.with_context(|| format!("{url} is no gateway"))?,
        Err(error) => {
            eprintln!("simmer: warning: {error}");
            Value::Null
        }
    };
    let default =
        || format!("localhost{}", port.map(|port| format!(":{port}")).unwrap_or_default());
    Ok(health["preview_domain"].as_str().map_or_else(default, Into::into))
}

fn prepended(name: &'static str, ours: String, separator: &str) -> (&'static str, String) {
    let theirs = std::env::var(name).unwrap_or_default();
    let is_first = format!("{theirs}{separator}").starts_with(&format!("{ours}{separator}"));
    match theirs {
        theirs if is_first => (name, theirs),
        theirs if theirs.is_empty() => (name, ours),
        theirs => (name, format!("{ours}{separator}{theirs}")),
    }
}

/// They are not put in a cache folder, since Node does not start once its preload has been cleaned
/// away.
fn write_preloads() -> Result<String> {
    let variable =
        |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let data = variable("XDG_DATA_HOME").or_else(|| Some(variable("HOME")?.join(".local/share")));
    let folder = data.context("set HOME or XDG_DATA_HOME")?.join("simmer/preload");
    let write = || -> std::io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        for (name, text) in PRELOADS {
            let draft = tempfile::NamedTempFile::new_in(&folder)?;
            fs::write(&draft, text)?;
            draft.persist(folder.join(name))?;
        }
        Ok(())
    };
    write().with_context(|| format!("cannot write to {folder:?}"))?;
    let text = folder.to_str().unwrap_or(":");
    ensure!(!text.contains(':'), "PYTHONPATH cannot hold {folder:?}: set XDG_DATA_HOME");
    Ok(text.into())
}
