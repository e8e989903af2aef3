//! What a microVM does to its own drives for the host, which cannot reach into them.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::OnceLock;

use simmer_protocol::MAX_FREE_RANGES;
use simmer_sys::ext4::{self, Reserve};
use simmer_sys::mount::set_frozen;

use crate::connection::{Reader, Writer};

/// The roots of the sandbox's disk and of its workspace. A program can cover or move their mounts.
static ROOTS: [OnceLock<File>; 2] = [const { OnceLock::new() }; 2];
const DEVICES: [&str; 2] = ["/dev/vdb", "/dev/vdc"];

pub fn hold_disk(root: &str) -> io::Result<()> {
    File::open(root).map(|root| drop(ROOTS[0].set(root)))
}

pub fn hold_workspace(root: &str) -> io::Result<()> {
    File::open(root).map(|root| drop(ROOTS[1].set(root)))
}

/// None unless this is a microVM.
fn mounted() -> impl Iterator<Item = (usize, &'static File)> {
    ROOTS.iter().enumerate().filter_map(|(number, root)| Some((number, root.get()?)))
}

/// A flush through the overlay does not report what the disk beneath has lost.
pub fn flush() -> io::Result<()> {
    mounted().try_for_each(|(_, root)| Ok(rustix::fs::syncfs(root)?))
}

pub fn review(dropped: &[String]) -> io::Result<Vec<String>> {
    simmer_sys::upper::review(ROOTS[0].get().ok_or(io::ErrorKind::Unsupported)?.as_fd(), dropped)
}

pub fn limit(growth: Option<u64>) -> io::Result<()> {
    mounted().try_for_each(|(number, _)| Reserve::open(Path::new(DEVICES[number]))?.leave(growth))
}

/// Firecracker has no discard, so the host makes the holes itself.
///
/// This blocks the agent's only thread. Another task's write would wait for a thaw that never came.
pub fn lend_free_blocks(reader: Reader, writer: Writer) -> io::Result<()> {
    let stream = reader.into_inner().reunite(writer.into_inner()).map_err(io::Error::other)?;
    let mut stream = stream.into_std()?;
    stream.set_nonblocking(false)?;
    let frozen: Vec<_> =
        mounted().filter(|(_, root)| set_frozen(root.as_fd(), true).is_ok()).collect();
    let lent = (|| {
        let mut ranges = Vec::new();
        for (disk, root) in &frozen {
            let free = ext4::free_ranges(root.as_fd())?.into_iter();
            ranges.extend(free.map(|range| [*disk as u64, range.start, range.end - range.start]));
        }
        ranges.sort_by_key(|[.., length]| Reverse(*length));
        ranges.truncate(MAX_FREE_RANGES);
        let numbers = [ranges.len() as u64].into_iter().chain(ranges.into_iter().flatten());
        stream.write_all(&numbers.flat_map(u64::to_be_bytes).collect::<Vec<_>>())?;
        stream.read_to_end(&mut Vec::new()).map(drop)
    })();
    for (_, root) in frozen {
        let _ = set_frozen(root.as_fd(), false);
    }
    lent
}
