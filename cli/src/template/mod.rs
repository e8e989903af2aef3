//! `simmer template`

mod build;
mod context;
mod rollout;

use std::path::PathBuf;

use anyhow::{Context, Result};
use reqwest::Method;
use serde_json::{Value, json};
use simmer_snapshotter::{Settings, split_tag};
use simmer_store::DataDir;

use crate::backends;
use crate::manage::{Call, Output};
use crate::variables::parse_pair;
use crate::{client, host};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Build a template from a Dockerfile or an image, or build it again
    Build(Box<build::Args>),
    /// Follow the log of a template's latest build
    Logs(Named),
    /// Upgrade its tenants to its newest version
    Rollout(rollout::Args),
    /// Have a tag name a version, or with no tag list them
    Tag {
        /// NAME, or NAME:TAG
        source: String,
        /// `default` makes that version the one that the bare name means
        tag: Option<String>,
        #[command(flatten)]
        output: Output,
    },
    /// Remove a tag
    Untag {
        #[command(flatten)]
        template: Named,
        tag: String,
    },
    /// Delete a template that no sandbox uses
    Delete(Named),
    /// Make a template from a root file system
    Import(Box<Import>),
    /// List a running gateway's templates
    List(Output),
}

#[derive(clap::Args)]
pub struct Named {
    name: String,
    #[command(flatten)]
    gateway: client::Args,
}

#[derive(clap::Args)]
pub struct Import {
    name: String,
    /// A folder, or a tar archive (plain, gzip, xz or zstd)
    path: PathBuf,
    /// [default: 1]
    #[arg(long)]
    vcpu: Option<u32>,
    /// [default: 512]
    #[arg(long)]
    memory_mib: Option<u32>,
    /// [default: 4096]
    #[arg(long)]
    disk_mib: Option<u32>,
    /// The most processes and threads [default: 1024]
    #[arg(long)]
    pids: Option<u32>,
    /// A variable for every program
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_pair)]
    env: Vec<(String, String)>,
    /// [default: /home/user]
    #[arg(long, value_name = "DIR")]
    workdir: Option<String>,
    /// [default: root]
    #[arg(long)]
    user: Option<String>,
    /// A module for the waiting Python to import
    #[arg(long, value_name = "MODULE")]
    preload: Option<Vec<String>>,
    #[command(flatten)]
    gateway: client::Args,
}

fn route(name: &str) -> String {
    format!("/templates/{}", client::escaped(name))
}

pub async fn run(command: Command) -> Result<()> {
    match command {
        Command::Build(args) => build::run(*args).await,
        Command::Logs(Named { name, gateway }) => {
            let template: Value =
                gateway.call(Method::GET, &route(&name), None).await?.json().await?;
            let build = template["latest_build_id"].as_str().context("it has no build")?;
            build::follow(&gateway, &name, build).await
        }
        Command::Delete(Named { name, gateway }) => {
            gateway.call(Method::DELETE, &route(&name), None).await.map(drop)
        }
        Command::Tag { source, tag, output } => {
            let ((name, from), columns) = (split_tag(&source), "tag version created_at");
            let path = format!("{}/tags", route(&name));
            let call = match tag {
                Some(tag) => {
                    Call::new(Method::PUT, format!("{path}/{}", client::escaped(&tag)), columns)
                        .with(json!({"from": from}))
                }
                None => Call::new(Method::GET, path, columns),
            };
            output.show(call).await
        }
        Command::Untag { template: Named { name, gateway }, tag } => {
            let path = format!("{}/tags/{}", route(&name), client::escaped(&tag));
            gateway.call(Method::DELETE, &path, None).await.map(drop)
        }
        Command::Rollout(args) => rollout::run(args).await,
        Command::Import(args) => import(*args).await,
        Command::List(output) => {
            let columns = "name status version vcpu memory_mib disk_mib pids";
            output.show(Call::new(Method::GET, "/templates", columns)).await
        }
    }
}

async fn import(args: Import) -> Result<()> {
    let Import {
        name,
        path,
        vcpu,
        memory_mib,
        disk_mib,
        pids,
        env,
        workdir,
        user,
        preload,
        gateway,
    } = args;
    let path = path.canonicalize().with_context(|| format!("cannot find {path:?}"))?;
    let env = env.into_iter().collect();
    let settings = Settings {
        vcpu,
        memory_mib,
        disk_mib,
        pids,
        env,
        workdir,
        user,
        preload,
        ..Settings::default()
    };
    let config = gateway.location.load()?;
    let names_a_gateway = gateway.url.is_some() && gateway.location.data_dir.is_none();
    if !names_a_gateway
        && !crate::config::is_rootless()
        && let Some(dir) = DataDir::try_open(&config.data_dir)?
    {
        let choice = backends::choose(&config, backends::recorded(&dir).await?).await?;
        let opened = host::open(&dir, &config, choice)?;
        opened.catalog.import(&name, &path, settings).await?;
    } else {
        let mut request = json!(settings);
        request
            .as_object_mut()
            .into_iter()
            .for_each(|fields| fields.retain(|_, value| !value.is_null()));
        (request["name"], request["path"]) =
            (json!(name), json!(path.to_str().context("the path is not UTF-8")?));
        gateway.call(Method::POST, "/templates/import", Some(request)).await?;
    }
    println!("Imported {name}.");
    Ok(())
}
