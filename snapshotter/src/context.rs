//! The files that a build may copy from. They are stored as a layer, which no sandbox mounts.

use std::fs::File;
use std::io::{BufReader, Seek};

use anyhow::Result;
use simmer_runtime::compression::decompress;

use crate::layers::unpack;
use crate::{Invalid, Layers};

const MAX_BYTES: u64 = 4 << 30;

/// Knowing a context's id is not enough to use another team's.
pub fn key(team_id: &str, id: &str) -> String {
    Layers::key(None, &format!("context {team_id} {id}"))
}

/// Blocks.
pub fn store(layers: &Layers, key: &str, mut archive: File) -> Result<()> {
    if layers.touch(key) {
        return Ok(());
    }
    archive.rewind()?;
    let work = || unpack(BufReader::new(decompress(BufReader::new(archive))?), MAX_BYTES).map(drop);
    layers.add(&[], key, work).map_err(|error| match simmer_runtime::disk::is_full(&error) {
        true => error,
        false => Invalid(format!("cannot unpack the context: {error:#}")).into(),
    })
}
