//! `simmer template build`

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use reqwest::Method;
use serde_json::{Value, json};

use super::{context, route};
use crate::client;
use crate::config::read_text;

#[derive(clap::Args)]
pub struct Args {
    name: String,
    /// The files that COPY takes from, less what its .dockerignore lists
    #[arg(value_name = "FOLDER")]
    context: Option<PathBuf>,
    /// [default: FOLDER/Dockerfile]
    #[arg(short, long, value_name = "DOCKERFILE")]
    file: Option<PathBuf>,
    /// An image, or template:NAME, to use as it is
    #[arg(long, value_name = "IMAGE", conflicts_with_all = ["file", "context"])]
    from: Option<String>,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// A value for an ARG. Without one, it is that of your variable
    #[arg(long, value_name = "NAME[=VALUE]")]
    build_arg: Vec<String>,
    /// For RUN --mount=type=secret: id=ID, with src=FILE or env=VARIABLE
    #[arg(long, value_name = "OPTIONS")]
    secret: Vec<String>,
    /// A tag to move to the result, in place of default
    #[arg(short, long = "tag", value_name = "TAG")]
    tags: Option<Vec<String>>,
    /// Run every step again
    #[arg(long)]
    no_cache: bool,
    #[arg(long)]
    vcpu: Option<u32>,
    #[arg(long)]
    memory_mib: Option<u32>,
    #[arg(long)]
    disk_mib: Option<u32>,
    /// A command that is already running in each sandbox
    #[arg(long, value_name = "COMMAND")]
    start_cmd: Option<String>,
    /// Succeeds once that is ready
    #[arg(long, value_name = "COMMAND")]
    ready_cmd: Option<String>,
    /// Runs when a sandbox is claimed
    #[arg(long, value_name = "COMMAND")]
    claim_cmd: Option<String>,
    /// A module for the waiting Python to import
    #[arg(long, value_name = "MODULE")]
    preload: Option<Vec<String>>,
    #[command(flatten)]
    gateway: client::Args,
}

fn argument(given: &str) -> Option<(String, String)> {
    match given.split_once('=') {
        Some((name, value)) => Some((name.into(), value.into())),
        None => Some((given.into(), std::env::var(given).ok()?)),
    }
}

fn secret(given: &str) -> Result<(String, String)> {
    let options: BTreeMap<_, _> = given.split(',').filter_map(|it| it.split_once('=')).collect();
    let id = *options.get("id").with_context(|| format!("--secret {given} has no id="))?;
    let value = match (options.get("src").or(options.get("source")), options.get("env")) {
        (Some(file), None) if options.get("type") != Some(&"env") => {
            std::fs::read_to_string(file).with_context(|| format!("cannot read {file:?}"))
        }
        (source, variable) => {
            let name = variable.or(source).unwrap_or(&id);
            std::env::var(name).ok().with_context(|| format!("the variable {name} is not set"))
        }
    };
    Ok((id.into(), value?))
}

pub async fn run(args: Args) -> Result<()> {
    let Args { name, gateway, .. } = &args;
    let mut request = json!({
        "vcpu": args.vcpu, "memory_mib": args.memory_mib, "disk_mib": args.disk_mib,
        "start_cmd": args.start_cmd, "ready_cmd": args.ready_cmd, "claim_cmd": args.claim_cmd,
        "tags": args.tags, "no_cache": args.no_cache,
        "preload": args.preload, "build_spec": args.from.as_ref().map(|from| json!({"from": from})),
    });
    let arguments: BTreeMap<_, _> = args.build_arg.iter().filter_map(|it| argument(it)).collect();
    let secrets = args.secret.iter().map(|it| secret(it)).collect::<Result<BTreeMap<_, _>>>()?;
    request["build_args"] = json!(Some(&arguments).filter(|all| !all.is_empty()));
    request["build_secrets"] = json!(Some(secrets).filter(|all| !all.is_empty()));
    request["target"] = json!(args.target);
    if let Some(file) =
        args.file.clone().or_else(|| Some(args.context.as_ref()?.join("Dockerfile")))
    {
        let text = read_text(&file).with_context(|| format!("cannot read {file:?}"))?;
        // It is parsed before the upload, which can be long.
        simmer_snapshotter::dockerfile::parse(&text, &arguments, args.target.as_deref())
            .with_context(|| format!("in {file:?}"))?;
        request["dockerfile"] = text.into();
    }
    if let Some(folder) = &args.context {
        let archive = context::pack(folder).with_context(|| format!("cannot read {folder:?}"))?;
        let body = Some(crate::progress::upload(archive)?);
        let stored: Value =
            gateway.send(Method::POST, "/build-contexts", body).await?.json().await?;
        request["context"] = stored["id"].clone();
    }
    let has_source = args.from.is_some() || !request["dockerfile"].is_null();
    let known = gateway.call(Method::GET, &route(name), None).await;
    let is_known = match known {
        Ok(known) => !has_source || known.json::<Value>().await?["team_id"] != "system",
        Err(error) if !has_source => return Err(error.context("name a folder, --file or --from")),
        Err(_) => false,
    };
    let (path, id) = match is_known {
        true => (format!("{}/builds", route(name)), "id"),
        false => {
            request["name"] = json!(name);
            ("/templates".into(), "build_id")
        }
    };
    let started: Value = gateway.call(Method::POST, &path, Some(request)).await?.json().await?;
    follow(gateway, name, started[id].as_str().context("the gateway named no build")?).await
}

/// Fails if the build does.
pub async fn follow(gateway: &client::Args, name: &str, build: &str) -> Result<()> {
    let log =
        gateway.call(Method::GET, &format!("{}/builds/{build}/logs", route(name)), None).await?;
    client::events(log, |event| {
        let mark = if event["stream"] == "system" { "==> " } else { "" };
        match (event["status"].as_str(), event["text"].as_str().unwrap_or_default()) {
            (Some("ready"), _) => Ok(Some(())),
            (Some(status), _) => bail!("{}", event["error_message"].as_str().unwrap_or(status)),
            (None, text) => Ok(write!(std::io::stdout(), "{mark}{text}").map(|()| None)?),
        }
    })
    .await
}
