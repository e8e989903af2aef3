//! Reading a submission's `additional_files`, which is a zip.

use std::io::{Cursor, Read};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use simmer_runtime::agent::File;
use zip::ZipArchive;

const MAX_FILE: u64 = 10_240 << 10;
const MAX_ALL: usize = 64 << 20;
const MAX_ENTRIES: usize = 1024;

pub fn unpack(zip: Bytes) -> Result<Vec<File>> {
    let mut archive = ZipArchive::new(Cursor::new(zip))?;
    ensure!(archive.len() <= MAX_ENTRIES, "it has more than {MAX_ENTRIES} entries");
    let (mut files, mut size) = (Vec::new(), 0);
    for index in 0..archive.len() {
        let entry = archive.by_index(index)?;
        if entry.is_dir() {
            continue;
        }
        let path = entry.enclosed_name().context("a name leads out of the folder")?;
        let path = simmer_protocol::absolute("/", &path.to_string_lossy()).split_off(1);
        ensure!(!entry.is_symlink(), "{path:?} is a link");
        let is_program = entry.unix_mode().is_some_and(|mode| mode & 0o111 != 0);
        let mut content = Vec::new();
        size += entry.take(MAX_FILE + 1).read_to_end(&mut content)?;
        ensure!(content.len() as u64 <= MAX_FILE, "{path:?} is larger than 10,240 KB");
        ensure!(size <= MAX_ALL, "it holds more than 64 MiB");
        files.push(File { path, mode: is_program.then_some(0o755), content: content.into() });
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use zip::ZipWriter;
    use zip::write::SimpleFileOptions;

    use super::*;

    #[test]
    fn a_bomb_and_a_way_out_are_refused() {
        for (name, size, expected) in
            [("a/./b", 3, "a/b"), ("../b", 3, "leads out"), ("b", 11 << 20, "larger than")]
        {
            let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
            zip.start_file(name, SimpleFileOptions::default()).unwrap();
            zip.write_all(&vec![0; size]).unwrap();
            let unpacked = unpack(zip.finish().unwrap().into_inner().into());
            let seen =
                unpacked.map_or_else(|error| error.to_string(), |files| files[0].path.clone());
            assert!(seen.contains(expected), "{seen}");
        }
    }
}
