//! These need root.

#[path = "../../tests/support/images.rs"]
mod images;

use std::os::unix::fs::FileExt;
use std::process::Command;

use tar::EntryType;

use self::images::{Tar, run};
use super::*;

const LIMIT: u64 = 8 << 20;

struct Store {
    layers: Layers,
    stack: Stack,
    folder: tempfile::TempDir,
}

impl Store {
    fn of(tars: impl IntoIterator<Item = Tar>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let layers = Layers::open(&folder.path().join("layers")).unwrap();
        let mut store = Self { layers, stack: Stack::new(), folder };
        tars.into_iter().for_each(|tar| store.apply(&tar.bytes()).unwrap());
        store
    }

    fn apply(&mut self, tar: &[u8]) -> Result<()> {
        let key = Layers::key(self.stack.last().map(String::as_str), "test");
        let applied = self.layers.apply_tar(&self.stack, &key, tar, LIMIT);
        assert_eq!(self.layers.has(&key), applied.is_ok());
        assert_eq!(fs::read_dir(self.layers.dir.join(DRAFTS)).unwrap().count(), 0);
        applied.map(|()| self.stack.push(key))
    }

    fn look(&self, check: impl FnOnce() + Send) {
        let work = || {
            check();
            Ok(())
        };
        self.layers.draft(&self.layers.lowers(&self.stack), "", work).unwrap();
    }
}

fn names(folder: &str) -> String {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names.join(" ")
}

fn text(path: &str) -> String {
    fs::read_to_string(path).unwrap()
}

fn xattr(path: &str, name: &str) -> Option<Vec<u8>> {
    let mut value = [0; 64];
    rustix::fs::getxattr(path, name, &mut value).ok().map(|length| value[..length].to_vec())
}

#[test]
fn whiteouts_hide_only_what_lower_layers_have() {
    let paths = ["f", "gone/a", "early/old", "late/old", "late/sub/old", "again/old", "same"];
    let lower = paths.iter().fold(Tar::new(), |tar, path| tar.file(path, "old"));
    let upper = ".wh.f .wh.gone .wh.absent early/.wh..wh..opq early/new late/sub/new \
        late/.wh..wh..opq .wh.again again/new same .wh.same";
    let upper = upper.split(' ').fold(Tar::new(), |tar, path| tar.file(path, "new"));
    let mut store = Store::of([lower, upper]);
    store.look(|| {
        assert_eq!(names("/"), "again early late same");
        assert_eq!(
            ["/early", "/late", "/late/sub", "/again"].map(names),
            ["new", "sub", "new", "new"]
        );
        assert_eq!(text("/same"), "new");
    });
    store.apply(&Tar::new().file("only", "").file(".wh..wh..opq", "").bytes()).unwrap();
    store.look(|| assert_eq!(names("/"), "only"));
}

#[test]
fn entries_replace_what_is_there_and_links_reach_lower_files() {
    let lower = Tar::new().file("a", "a").file("b", "b").file("folder/x", "").file("file", "");
    let lower = lower.symlink("link", "a").symlink("lib", "/usr/../usr/lib").file("kept/x", "");
    let upper = Tar::new().hard_link("b", "a").file("folder", "now a file").folder("file");
    let upper = upper.file("link", "own").file("lib/y", "y").folder("kept").file("kept/../z", "");
    Store::of([lower, upper]).look(|| {
        let texts = ["/a", "/b", "/folder", "/link", "/usr/lib/y", "/z"].map(text);
        assert_eq!(texts, ["a", "a", "now a file", "own", "y", ""]);
        assert_eq!(fs::metadata("/a").unwrap().ino(), fs::metadata("/b").unwrap().ino());
        assert_eq!(["/file", "/kept"].map(names), ["", "x"]);
    });
}

#[test]
fn owners_modes_times_and_capabilities_are_kept() {
    // The second word is a newline, as a byte.
    let capability = [0x0200_0001u32, 0x0a, 0, 0, 0].map(u32::to_le_bytes).concat();
    let lower = (Tar::new().with("uid", "1234").entry(EntryType::Directory, "home", 0o2750, b""))
        .with("SCHILY.xattr.security.capability", &capability)
        .with("uid", "7")
        .with("gid", "100000")
        .with("mtime", "5.25")
        .entry(EntryType::Regular, "home/ping", 0o4755, b"ping");
    let upper = Tar::new().file("home/more", "").hard_link("home/pong", "home/ping");
    Store::of([lower, upper]).look(|| {
        let facts = |path| {
            let found = fs::metadata(path).unwrap();
            (found.uid(), found.gid(), found.mode() & 0o7777, found.mtime(), found.mtime_nsec())
        };
        assert_eq!(facts("/home"), (1234, 0, 0o2750, 1_000_000_000, 0));
        assert_eq!(facts("/home/pong"), (7, 65534, 0o4755, 5, 250_000_000));
        assert_eq!(xattr("/home/pong", "security.capability"), Some(capability));
    });
}

#[test]
fn a_folder_that_is_listed_again_loses_its_old_attributes() {
    let marked = |name| Tar::new().with(&format!("SCHILY.xattr.user.{name}"), "1").folder("d");
    Store::of([marked("old"), marked("new")]).look(|| {
        assert_eq!([xattr("/d", "user.old"), xattr("/d", "user.new")], [None, Some(b"1".into())]);
    });
}

#[test]
fn an_archive_cannot_make_devices_or_steer_the_overlay() {
    let tar = (Tar::new().entry(EntryType::Char, "null", 0o666, b"").hard_link("twin", "null"))
        .with("SCHILY.xattr.trusted.overlay.redirect", "/a")
        .with("SCHILY.xattr.user.overlay.opaque", "y")
        .with("SCHILY.xattr.user.note", "kept")
        .folder("d");
    let store = Store::of([tar]);
    let tree = store.layers.tree(&store.stack[0]).display().to_string();
    assert_eq!(names(&tree), "d");
    let found = ["trusted.overlay.redirect", "user.overlay.opaque", "user.note"]
        .map(|name| xattr(&format!("{tree}/d"), name));
    assert_eq!(found, [None, None, Some(b"kept".into())]);
}

#[test]
fn a_bad_layer_fails_with_its_cause_and_writes_nothing_outside() {
    for mut store in [Store::of([]), Store::of([Tar::new().file("a", "")])] {
        let outside = store.folder.path().display().to_string();
        fs::write(format!("{outside}/secret"), "kept").unwrap();
        let out = || Tar::new().symlink("out", &outside);
        for (tar, cause) in [
            (Tar::new().file("a/../../b", "").bytes(), "leaves the root"),
            (Tar::new().hard_link("b", "../secret").bytes(), "leaves the root"),
            (out().hard_link("b", "out/secret").bytes(), "does not exist"),
            (Tar::new().file(".wh...", "").bytes(), "whiteout of nothing"),
            (Tar::new().symlink("l", "l").file("l/b", "").bytes(), "loop of links"),
            (Tar::new().file(&"d/".repeat(300), "").bytes(), "folders deep"),
            (Tar::new().file(&"n".repeat(2 << 20), "").bytes(), "larger than 1 MiB"),
            (Tar::new().file("b", [1; 9000]).bytes()[..5000].into(), "not a whole tar"),
            (vec![b'x'; 2000], "not a whole tar"),
        ] {
            let error = format!("{:#}", store.apply(&tar).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
        store.apply(&out().file("out/.wh.secret", "").file("out/new", "").bytes()).unwrap();
        assert_eq!(names(&outside), "layers secret");
    }
}

#[test]
fn expansion_stops_at_the_limit() {
    let many = (0..=LIMIT / 4096).fold(Tar::new(), |tar, _| tar.folder("d"));
    let padded = [Tar::new().bytes(), vec![0; 2 * LIMIT as usize]].concat();
    let large = Tar::new().file("a", vec![0; LIMIT as usize]);
    for tar in [many.bytes(), padded, large.bytes()] {
        assert!(Store::of([]).apply(&tar).unwrap_err().is::<TooLarge>());
    }
}

#[test]
fn sparse_files_count_at_their_full_size() {
    for (format, size) in [("gnu", 1 << 20), ("pax", 1 << 20), ("gnu", 1 << 30), ("pax", 1 << 30)] {
        let mut store = Store::of([]);
        let folder = store.folder.path().to_owned();
        let file = File::create(folder.join("holes")).unwrap();
        file.set_len(size).unwrap();
        (1..9).for_each(|part| file.write_all_at(b"data", part * 50_000).unwrap());
        run(Command::new("tar").current_dir(&folder).args(["-cSf", "tar", "-H", format, "holes"]));
        match store.apply(&fs::read(folder.join("tar")).unwrap()) {
            Err(error) => assert!(size > LIMIT && error.is::<TooLarge>(), "{error:#}"),
            Ok(()) => {
                let copy = store.layers.tree(&store.stack[0]).join("holes");
                assert!(fs::read(copy).unwrap() == fs::read(folder.join("holes")).unwrap());
            }
        }
    }
}

#[test]
fn the_tallest_stack_mounts() {
    let mut store = Store::of([]);
    for number in 1..MAX_LAYERS {
        let key = Layers::key(None, &number.to_string());
        fs::create_dir_all(store.layers.tree(&key).join(number.to_string())).unwrap();
        store.stack.push(key);
    }
    store.look(|| assert_eq!(fs::read_dir("/").unwrap().count(), MAX_LAYERS - 1));
}

#[test]
fn only_layers_that_are_unused_and_old_are_collected() {
    let Store { layers, stack, folder: _folder } =
        Store::of(["a", "b", "c"].map(|name| Tar::new().file(name, [1; 9000])));
    assert!((9000..30_000).contains(&layers.size(&stack[1])));
    for key in &stack {
        File::open(layers.dir.join(key)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    }
    assert!(layers.touch(&stack[1]));
    layers.collect(&[stack[0].clone()].into(), Duration::from_secs(60)).unwrap();
    assert_eq!(stack.iter().map(|key| layers.has(key)).collect::<Vec<_>>(), [true, true, false]);
}
