//! Unpacking a layer, as root: it keeps to its limit, touches nothing outside, and makes no device.

use std::fs;
use std::path::Path;

use simmer_snapshotter::Layers;
use tar::{Builder, EntryType, Header};

const LIMIT: u64 = 1 << 20;

/// Mends each header's checksum, which would otherwise stop nearly every input at the door.
fn mend(input: &[u8]) -> Vec<u8> {
    let mut archive = input.to_vec();
    for block in archive.chunks_exact_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
        let mut header = Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    archive
}

fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for &(kind, path, mut data) in entries {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(0o755);
        if kind.is_symlink() || kind.is_hard_link() {
            header.set_link_name_literal(std::mem::take(&mut data)).unwrap();
        }
        header.set_size(data.len() as u64);
        builder.append_data(&mut header, path, data.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

fn assert_harmless(folder: &Path) {
    use std::os::unix::fs::{FileTypeExt, MetadataExt};
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let Ok(found) = entry.metadata() else { continue };
        let is_whiteout = found.file_type().is_char_device() && found.rdev() == 0;
        assert!(
            found.is_dir() || found.is_file() || found.is_symlink() || is_whiteout,
            "{entry:?}"
        );
        if found.is_dir() {
            assert_harmless(&entry.path());
        }
    }
}

pub fn check(input: &[u8]) -> bool {
    // In memory, where a flush costs nothing.
    let home = tempfile::tempdir_in("/dev/shm").unwrap();
    let (outside, store) = (home.path().join("outside"), home.path().join("layers"));
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("file"), "kept").unwrap();
    let layers = Layers::open(&store).unwrap();
    let lower = archive(&[
        (EntryType::Regular, "d/old", "old"),
        (EntryType::Symlink, "out", outside.to_str().unwrap()),
        (EntryType::Symlink, "up", "../../../../../outside"),
    ]);
    layers.apply_tar(&[], "lower", &*lower, LIMIT).unwrap();

    let is_applied = layers.apply_tar(&["lower".into()], "upper", &*mend(input), LIMIT).is_ok();
    assert_eq!(layers.has("upper"), is_applied);
    assert!(layers.size("upper") <= LIMIT);
    assert_harmless(&store);
    assert_eq!(fs::read_to_string(store.join("lower/tree/d/old")).unwrap(), "old");
    assert_eq!(fs::read_to_string(outside.join("file")).unwrap(), "kept");
    let count = |folder: &Path| fs::read_dir(folder).unwrap().count();
    assert_eq!([home.path(), &outside, &store.join("drafts")].map(count), [2, 1, 0]);
    is_applied
}

pub fn seeds() -> Vec<Vec<u8>> {
    use EntryType::{Char, Directory, Link, Regular, Symlink, XHeader};
    let sparse = "22 GNU.sparse.major=1\n28 GNU.sparse.realsize=4096\n";
    let map = format!("{:\0<512}data", "1\n100\n4\n");
    vec![
        archive(&[
            (Directory, "d", ""),
            (Regular, "d/.wh..wh..opq", ""),
            (Regular, "d/new", "new"),
        ]),
        archive(&[(Regular, "out/file", "over"), (Regular, "up/.wh.file", ""), (Char, "null", "")]),
        archive(&[(Symlink, "s", "up"), (Regular, "s/f", ""), (Link, "l", "d/old")]),
        archive(&[(XHeader, "x", "25 SCHILY.xattr.user.a=b\n"), (Regular, &"long".repeat(30), "")]),
        archive(&[(XHeader, "x", sparse), (Regular, "holes", &map)]),
    ]
}
