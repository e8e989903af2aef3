//! A PostgreSQL server of a test's own, on a Unix socket.

use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;

use crate::{NewHost, Store};

const NOBODY: u32 = 65534;

pub struct Server {
    programs: PathBuf,
    home: TempDir,
}

impl Server {
    pub fn start() -> Self {
        let programs =
            std::env::var_os("SIMMER_TEST_POSTGRES").expect("SIMMER_TEST_POSTGRES names a folder");
        let server = Self { programs: programs.into(), home: tempfile::tempdir().unwrap() };
        let _ = chown(server.home.path(), Some(NOBODY), Some(NOBODY));
        assert!(server.run("initdb", &["--no-sync", "--username=simmer", "--encoding=UTF8"]));
        server.go_on();
        server
    }

    fn run(&self, program: &str, arguments: &[&str]) -> bool {
        let mut command = Command::new(self.programs.join(program));
        if rustix::process::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command.current_dir(&self.home).env("PGDATA", self.home.path().join("data"));
        command.args(arguments).stdout(Stdio::null()).status().unwrap().success()
    }

    pub fn go_on(&self) {
        let options = format!("-k {} -h '' -c fsync=off", self.home.path().display());
        assert!(self.run("pg_ctl", &["start", "--log=log", "-o", &options]));
    }

    pub fn stop(&self) {
        self.run("pg_ctl", &["stop", "--mode=fast"]);
    }

    pub fn url(&self) -> String {
        format!("postgres://simmer@localhost/postgres?host={}", self.home.path().display())
    }

    pub async fn host(&self, name: &str) -> Host {
        let folder = tempfile::tempdir().unwrap();
        let store =
            Store::connect(folder.path(), &self.url(), Duration::from_secs(30)).await.unwrap();
        let (name, place, report) = (name.into(), name.into(), String::new());
        let row = NewHost { name, place, report, lease: Some(Duration::from_secs(30)) };
        assert!(store.join(&row).await.unwrap());
        super::add_team(&store).await;
        Host { store, row, _folder: folder }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

pub struct Host {
    pub store: Store,
    pub row: NewHost,
    _folder: TempDir,
}

impl Host {
    /// Gives its beat and its losses.
    pub async fn renew(&self) -> (i64, i64) {
        let beat = self.store.renew(&self.row, 0, Duration::from_secs(30)).await.unwrap();
        let own = beat.hosts.iter().find(|host| host.id == self.store.host_id()).unwrap();
        (own.beat, own.losses)
    }
}
