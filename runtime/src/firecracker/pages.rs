//! The guest pages that a first exec touches: recording them, and loading them ahead of it.
//!
//! A restored guest's memory is a private mapping of a file, so each page costs a fault when
//! first read and a copy when first written. Touching them through `/proc/<pid>/mem` while the
//! guest is paused pays both before a request is waiting.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::jail::LOADED;

const FILE: &str = "pages.json";
const PAGE: u64 = 4096;
/// Bits of a `pagemap` entry.
const PRESENT: u64 = 1 << 63;
const FILE_BACKED: u64 = 1 << 61;

/// Neighbouring pages, by their offset in the memory file.
#[derive(Serialize, Deserialize)]
struct Run {
    offset: u64,
    length: u64,
    written: bool,
}

struct Mapping {
    address: u64,
    offset: u64,
    length: u64,
}

fn mappings(pid: i32) -> Result<Vec<Mapping>> {
    let parse = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let (start, end) = fields.first()?.split_once('-')?;
        let (address, offset) = (hex(start)?, hex(fields.get(2)?)?);
        Some(Mapping { address, offset, length: hex(end)? - address })
    };
    let maps = fs::read_to_string(format!("/proc/{pid}/maps"))?;
    Ok(maps.lines().filter(|line| line.ends_with(LOADED)).filter_map(parse).collect())
}

/// Writes down, in `snapshot`, the pages that the VMM `pid` has touched since it loaded that.
pub fn record(pid: i32, snapshot: &Path) -> Result<()> {
    let pagemap = File::open(format!("/proc/{pid}/pagemap"))?;
    let mut runs: Vec<Run> = Vec::new();
    for mapping in mappings(pid)? {
        let mut entries = vec![0; (mapping.length / PAGE * 8) as usize];
        pagemap.read_exact_at(&mut entries, mapping.address / PAGE * 8)?;
        let entries = entries.as_chunks().0.iter().map(|entry| u64::from_ne_bytes(*entry));
        for (offset, entry) in (mapping.offset..).step_by(PAGE as usize).zip(entries) {
            let written = entry & FILE_BACKED == 0;
            match runs.last_mut() {
                _ if entry & PRESENT == 0 => {}
                Some(run) if run.offset + run.length == offset && run.written == written => {
                    run.length += PAGE;
                }
                _ => runs.push(Run { offset, length: PAGE, written }),
            }
        }
    }
    anyhow::ensure!(!runs.is_empty(), "the guest's memory was not found in the VMM");
    crate::disk::write_atomically(&snapshot.join(FILE), &serde_json::to_vec(&runs)?)
}

/// The VMM must be paused, since written pages are read and then written back.
pub fn preload(pid: i32, snapshot: &Path) -> Result<()> {
    let Ok(list) = fs::read(snapshot.join(FILE)) else { return Ok(()) };
    let runs: Vec<Run> = serde_json::from_slice(&list).context("unreadable list of pages")?;
    let memory = File::options().read(true).write(true).open(format!("/proc/{pid}/mem"))?;
    let mappings = mappings(pid)?;
    for run in runs {
        // The kernel maps 16 pages around a read fault.
        let step = if run.written { PAGE } else { 16 * PAGE };
        for offset in (run.offset..run.offset + run.length).step_by(step as usize) {
            let holds = |m: &&Mapping| (m.offset..m.offset + m.length).contains(&offset);
            let Some(mapping) = mappings.iter().find(holds) else { continue };
            let (address, mut byte) = (mapping.address + offset - mapping.offset, [0]);
            memory.read_exact_at(&mut byte, address)?;
            if run.written {
                memory.write_all_at(&byte, address)?;
            }
        }
    }
    Ok(())
}
