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
const NOT_SET_UP: &str = "http://simmer-env-has-failed.invalid";
const PRELOADS: [(&str, &str); 2] = [
    ("sitecustomize.py", include_str!("sitecustomize.py")),
    ("superserve.cjs", include_str!("superserve.cjs")),
];

#[derive(Clone, Copy, clap::ValueEnum)]
enum Sdk {
    E2b,
    Superserve,
    Judge0,
    Piston,
    Sandboxfusion,
}

#[derive(clap::Args)]
pub struct Args {
    sdk: Sdk,
    #[command(flatten)]
    client: client::Args,
}

pub async fn run(Args { sdk, client }: Args) -> Result<()> {
    let (url, key) = client.gateway().inspect_err(|_| {
        // `eval` goes on after a failure, and this SDK takes missing variables as leave to call its vendor.
        for edition in ["CE", "EXTRA_CE"].iter().filter(|_| matches!(sdk, Sdk::Judge0)) {
            println!("export JUDGE0_{edition}_ENDPOINT='{NOT_SET_UP}' JUDGE0_{edition}_AUTH_HEADERS='{{}}'");
        }
    })?;
    let variables = match sdk {
        Sdk::E2b => vec![
            ("E2B_API_KEY", format!("e2b_{}", hex::encode(key))),
            ("E2B_API_URL", format!("{url}/e2b")),
            ("E2B_VOLUME_API_URL", format!("{url}/e2b")),
            ("E2B_DOMAIN", preview_domain(&client, &url).await?),
            ("E2B_SANDBOX_URL", url),
        ],
        Sdk::Superserve => {
            let folder = write_preloads()?;
            let script =
                format!("{folder}/superserve.cjs").replace('\\', r"\\").replace('"', "\\\"");
            vec![
                ("SUPERSERVE_API_KEY", key),
                ("SUPERSERVE_BASE_URL", NOT_PRELOADED.into()),
                ("SIMMER_PREVIEW_DOMAIN", preview_domain(&client, &url).await?),
                ("SIMMER_URL", url),
                prepended("PYTHONPATH", folder, ":"),
                prepended("NODE_OPTIONS", format!("--require \"{script}\""), " "),
            ]
        }
        // Without all four, the SDK sends some code or all of it to its vendor.
        Sdk::Judge0 => {
            let headers = serde_json::json!({"X-Auth-Token": key}).to_string();
            vec![
                ("JUDGE0_CE_ENDPOINT", format!("{url}/judge0")),
                ("JUDGE0_CE_AUTH_HEADERS", headers.clone()),
                ("JUDGE0_EXTRA_CE_ENDPOINT", format!("{url}/judge0/extra")),
                ("JUDGE0_EXTRA_CE_AUTH_HEADERS", headers),
            ]
        }
        // Its clients read no variable, so these are for a program to pass on.
        Sdk::Piston => vec![
            ("PISTON_BASE_URL", format!("{url}/piston/api/v2/")),
            ("PISTON_SERVER", format!("{}/piston", with_key(&url, &key)?)),
            ("PISTON_API_KEY", key),
        ],
        Sdk::Sandboxfusion => {
            let endpoint = format!("{}/sandboxfusion", with_key(&url, &key)?);
            vec![
                ("SANDBOX_FUSION_URL", format!("{endpoint}/run_code")),
                ("SANDBOX_FUSION_ENDPOINT", endpoint),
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

/// Some clients can send a key only as the password in their address.
fn with_key(url: &str, key: &str) -> Result<String> {
    let (scheme, rest) = url.split_once("://").with_context(|| format!("{url:?} is not a URL"))?;
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.~".contains(c);
    let key: String = key
        .chars()
        .map(|c| if is_plain(c) { c.into() } else { client::escaped(&c.to_string()) })
        .collect();
    Ok(format!("{scheme}://simmer:{key}@{rest}"))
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
