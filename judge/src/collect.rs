//! Taking files out of a sandbox.

use simmer_common::{Error, Result};
use simmer_pool::Session;
use simmer_protocol::absolute;
use simmer_protocol::services::{MAX_MATCHES, Match, Service};
use simmer_runtime::agent::File;

const MAX_BYTES: usize = 64 << 20;

/// Gives the files that globs name, and whether any was left out for the limits.
pub async fn collect(
    session: &Session,
    folder: &str,
    patterns: &[String],
) -> Result<(Vec<File>, bool)> {
    let found: Vec<Match> =
        session.ask(Service::Glob { folder: folder.into(), patterns: patterns.into() }).await?;
    let (mut files, mut room, mut is_cut) = (Vec::new(), MAX_BYTES, found.len() > MAX_MATCHES);
    for Match { path, mode, size } in found.into_iter().take(MAX_MATCHES) {
        let read = match size <= room as u64 && path.len() < 4096 {
            true => session.read_whole(absolute(folder, &path), room).await,
            false => Ok(None),
        };
        match read {
            Ok(Some(content)) => {
                room -= content.len();
                files.push(File { path, mode: Some(mode), content });
            }
            // The program's children may still be at work, and some files of `/proc` cannot be read.
            Ok(None) | Err(Error::NotFound(_) | Error::Invalid(_)) => is_cut = true,
            Err(error) => return Err(error),
        }
    }
    Ok((files, is_cut))
}
