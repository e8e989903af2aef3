//! The template `test`, imported once and hard-linked into every data folder.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use super::setting::{RUN_DIR, backend};
use super::{host, run, simmer};

/// Shared by the import and the gateways: any difference would cost a new microVM snapshot.
pub(super) const SETTINGS: &str = r#"
default_template = "test"
idle_pause = "off"

[templates.test]
min = 1
max = 1
interpreters = ["python"]
"#;

/// A failure is kept too, so that every test reports it and none repeats the import.
static SEED: LazyLock<Result<PathBuf, String>> = LazyLock::new(import);

/// The folder that the template is made from.
pub fn rootfs() -> PathBuf {
    env::var_os("SIMMER_TEST_ROOTFS").expect("SIMMER_TEST_ROOTFS is not set").into()
}

fn import() -> Result<PathBuf, String> {
    let home = env::var_os("SIMMER_TEST_SEED").map_or(RUN_DIR.join("seed"), PathBuf::from);
    let (data, config, done) = (home.join("data"), home.join("simmer.toml"), home.join("imported"));
    if fs::read_to_string(&done).is_ok_and(|name| name == backend().name()) {
        return Ok(data);
    }
    fs::create_dir_all(&home).unwrap();
    fs::write(&config, SETTINGS).unwrap();
    let mut import = simmer();
    import.args(["template", "import", "test"]).arg(rootfs());
    import.arg("--data-dir").arg(&data).arg("--config").arg(&config);
    import.args(["--backend", backend().name()]);
    import.args(["--memory-mib", "256", "--disk-mib", "256", "--pids", "128"]);
    import.args(["--env", "A=image", "--env", "B=image", "--env", "C=image", "--env"]);
    import.arg("PATH=/opt/image/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
    let imported = run(&mut import);
    if imported.code != Some(0) {
        return Err(imported.to_string());
    }
    fs::write(done, backend().name()).unwrap();
    Ok(data)
}

/// Gives `data` the template, unless it has templates already.
pub(super) fn plant(data: &Path) {
    if data.join("templates").exists() {
        return;
    }
    let seed = SEED.as_ref().unwrap_or_else(|error| panic!("cannot import the template: {error}"));
    mirror(&seed.join("templates"), &data.join("templates"));
    fs::copy(seed.join("format"), data.join("format")).expect("the seed has a format file");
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
