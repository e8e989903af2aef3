//! `simmer cp`

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use reqwest::Method;
use serde_json::json;

use super::{attach, quoted, route};
use crate::client::{self, escaped};
use crate::progress;

#[derive(clap::Args)]
pub struct Args {
    /// A local path, or SANDBOX:/path, with a sandbox's id or a tenant's key
    from: String,
    /// Likewise. One that ends in a slash, or is a local folder, gets the file's name
    to: String,
    /// Copy a folder's contents. The sandbox needs tar
    #[arg(short, long)]
    recursive: bool,
    #[command(flatten)]
    gateway: client::Args,
}

/// The sandbox's route, and the path in it.
async fn remote<'a>(gateway: &client::Args, text: &'a str) -> Option<(String, &'a str)> {
    let (name, _) = text.split_once(":/").filter(|_| !text.starts_with(['.', '/']))?;
    Some((route(gateway, name).await, &text[name.len() + 1..]))
}

pub async fn run(args: Args) -> Result<()> {
    let Args { from, to, recursive, gateway } = &args;
    match (remote(gateway, from).await, remote(gateway, to).await, recursive) {
        (None, Some((sandbox, path)), false) => {
            upload(gateway, from.as_ref(), &sandbox, path).await
        }
        (None, Some((sandbox, path)), true) => {
            upload_folder(gateway, from.as_ref(), &sandbox, path).await
        }
        (Some((sandbox, path)), None, false) => download(gateway, &sandbox, path, to.into()).await,
        (Some((sandbox, path)), None, true) => {
            download_folder(gateway, &sandbox, path, to.as_ref()).await
        }
        _ => bail!("one side must be local, and the other SANDBOX:/path"),
    }
}

async fn upload(gateway: &client::Args, from: &Path, sandbox: &str, to: &str) -> Result<()> {
    let file = File::open(from).with_context(|| format!("cannot read {from:?}"))?;
    ensure!(!file.metadata()?.is_dir(), "{from:?} is a folder: add -r");
    let name = from.file_name().filter(|_| to.ends_with('/')).unwrap_or_default().to_string_lossy();
    let path = format!("{sandbox}/files?path={}", escaped(&format!("{to}{name}")));
    gateway.send(Method::POST, &path, Some(progress::upload(file)?)).await.map(drop)
}

async fn download(
    gateway: &client::Args,
    sandbox: &str,
    from: &str,
    mut to: PathBuf,
) -> Result<()> {
    let response =
        gateway.call(Method::GET, &format!("{sandbox}/files?path={}", escaped(from)), None).await?;
    if to.is_dir() {
        to.push(Path::new(from).file_name().unwrap_or_default());
    }
    let cannot = format!("cannot write {to:?}");
    let old = fs::metadata(&to).ok();
    // A device or a pipe must not be replaced.
    if old.as_ref().is_some_and(|it| !it.is_file()) {
        return save(response, File::options().write(true).open(&to).context(cannot)?).await;
    }
    // What is there stays until its replacement is whole, which gets its place and its permissions.
    let to = to.canonicalize().or_else(|_| std::path::absolute(&to))?;
    let mut draft = tempfile::Builder::new()
        .make_in(to.with_file_name(""), |path| File::create_new(path))
        .context(cannot.clone())?;
    if let Some(old) = old {
        draft.as_file().set_permissions(old.permissions())?;
    }
    save(response, &mut draft).await?;
    draft.persist(&to).map(drop).context(cannot)
}

async fn save(mut response: reqwest::Response, to: impl Write) -> Result<()> {
    let mut to = progress::bytes(None).wrap_write(to);
    while let Some(chunk) = response.chunk().await.context("the download was cut off")? {
        to.write_all(&chunk)?;
    }
    Ok(())
}

async fn tar(
    gateway: &client::Args,
    sandbox: &str,
    command: String,
    input: impl std::io::Read + Send + 'static,
    output: &mut impl Write,
) -> Result<()> {
    let code = attach::run(
        gateway,
        &format!("{sandbox}/exec/connect"),
        json!({"command": command}),
        input,
        output,
    )
    .await?;
    ensure!(code == 0, "tar exited with {code} in the sandbox");
    Ok(())
}

async fn upload_folder(gateway: &client::Args, from: &Path, sandbox: &str, to: &str) -> Result<()> {
    let mut archive = tar::Builder::new(tempfile::tempfile()?);
    archive.follow_symlinks(false);
    archive.append_dir_all(".", from).with_context(|| format!("cannot read {from:?}"))?;
    let mut archive = archive.into_inner()?;
    let bar = progress::bytes(Some(archive.stream_position()?));
    archive.rewind()?;
    let command = format!("mkdir -p {0} && tar -xof - -C {0}", quoted(to));
    tar(gateway, sandbox, command, bar.wrap_read(archive), &mut std::io::sink()).await
}

async fn download_folder(
    gateway: &client::Args,
    sandbox: &str,
    from: &str,
    to: &Path,
) -> Result<()> {
    // An exec would create a tenant that does not exist.
    gateway.call(Method::GET, sandbox, None).await?;
    let (mut archive, bar) = (tempfile::tempfile()?, progress::bytes(None));
    let command = format!("tar -cf - -C {} .", quoted(from));
    tar(gateway, sandbox, command, std::io::empty(), &mut bar.wrap_write(&archive)).await?;
    archive.rewind()?;
    fs::create_dir_all(to)?;
    // This writes nothing outside the folder, and sets no owner or setuid bit.
    tar::Archive::new(archive).unpack(to).with_context(|| format!("cannot unpack into {to:?}"))
}
