//! The template `test`, imported once and hard-linked into every data folder.

use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use super::setting::{RUN_DIR, backend};
use super::{Scratch, host, run, simmer};

/// Shared by the import and the gateways: any difference would cost a new microVM snapshot.
pub(super) const SETTINGS: &str = r#"
default_template = "test"
idle_pause = "off"

[templates.test]
min = 1
max = 1
interpreters = ["python"]
"#;

/// What a new data folder's template `test` is made of.
#[derive(Clone, Copy, Default)]
pub enum Seed {
    #[default]
    Debian,
    /// For tests that send the template to a bucket, which would take long with Debian.
    BusyBox,
    /// The folder gets no template.
    Nothing,
}

/// A failure is kept too, so that every test reports it and none repeats the import.
type Imported = LazyLock<Result<PathBuf, String>>;

static DEBIAN: Imported = LazyLock::new(|| {
    let path = "PATH=/opt/image/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    let env = ["A=image", "B=image", "C=image", path].map(|entry| ["--env", entry]);
    import(&lasting_folder("debian"), &rootfs(), "256", env.as_flattened())
});

static BUSYBOX: Imported =
    LazyLock::new(|| import(&lasting_folder("busybox"), &busybox_root(), "128", &[]));

/// The folder that the template is made from.
pub fn rootfs() -> PathBuf {
    env::var_os("SIMMER_TEST_ROOTFS").expect("SIMMER_TEST_ROOTFS is not set").into()
}

/// A root with a shell and the usual tools, from the static `busybox` on `PATH`.
pub fn busybox_root() -> Scratch {
    let root = Scratch::new();
    let install = r#"mkdir bin && cp "$(command -v busybox)" bin"#;
    run(Command::new("sh").args(["-c", install]).current_dir(&*root)).success();
    let names = run(Command::new("busybox").arg("--list")).success();
    for name in names.lines().filter(|name| *name != "busybox") {
        symlink("busybox", root.join("bin").join(name)).unwrap();
    }
    root
}

/// A place for what is made once: for this run, or with `SIMMER_TEST_SEED` for later ones too.
pub fn lasting_folder(name: &str) -> PathBuf {
    env::var_os("SIMMER_TEST_SEED").map_or(RUN_DIR.clone(), PathBuf::from).join(name)
}

fn import(home: &Path, root: &Path, mib: &str, options: &[&str]) -> Result<PathBuf, String> {
    let (data, config, done) = (home.join("data"), home.join("simmer.toml"), home.join("imported"));
    if fs::read_to_string(&done).is_ok_and(|name| name == backend().name()) {
        return Ok(data);
    }
    fs::create_dir_all(home).unwrap();
    fs::write(&config, SETTINGS).unwrap();
    let mut import = simmer();
    import.args(["template", "import", "test"]).arg(root);
    import.arg("--data-dir").arg(&data).arg("--config").arg(&config);
    import.args(["--backend", backend().name()]);
    import.args(["--memory-mib", mib, "--disk-mib", mib, "--pids", "128"]).args(options);
    let imported = run(&mut import);
    if imported.code != Some(0) {
        return Err(imported.to_string());
    }
    fs::write(done, backend().name()).unwrap();
    Ok(data)
}

impl Seed {
    /// Gives `data` the template, unless it has templates already.
    pub(super) fn plant(self, data: &Path) {
        let seed = match self {
            _ if data.join("templates").exists() => return,
            Self::Nothing => return,
            Self::Debian => &DEBIAN,
            Self::BusyBox => &BUSYBOX,
        };
        let seed =
            seed.as_ref().unwrap_or_else(|error| panic!("cannot import a template: {error}"));
        if let Self::Debian = self {
            mirror(&seed.join("templates"), &data.join("templates"));
        } else {
            fs::create_dir_all(data).unwrap();
            let device = |path: &Path| path.metadata().unwrap().dev();
            let how = if device(seed) == device(data) { "-al" } else { "-a" };
            run(Command::new("cp").arg(how).arg(seed.join("templates")).arg(data)).success();
        }
        fs::copy(seed.join("format"), data.join("format")).expect("the seed has a format file");
    }
}

/// Links a tree. A root file system gets one symbolic link, as its thousands of files would take
/// longer than most tests under emulation.
fn mirror(from: &Path, to: &Path) {
    if from.ends_with("rootfs") {
        symlink(from, to).unwrap();
    } else if let Ok(target) = fs::read_link(from) {
        symlink(target, to).unwrap();
    } else if from.is_dir() {
        fs::create_dir_all(to).unwrap();
        host::names(from).iter().for_each(|name| mirror(&from.join(name), &to.join(name)));
    } else if fs::hard_link(from, to).is_err() {
        // The data folder is on another file system.
        run(Command::new("cp").arg("-a").arg(from).arg(to)).success();
    }
}
