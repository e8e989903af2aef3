//! A PostgreSQL server with one empty database.

use std::env;
use std::fs;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use rustix::process::Signal;

use super::server::{Server, is_installed};
use crate::harness::{Scratch, eventually, lasting_folder, run};

pub const PORT: u16 = 5432;
/// It refuses to run as root.
const NOBODY: u32 = 65534;

/// Only its processes are ever killed, so the page cache is as good as a disk.
const SETTINGS: &str = "fsync = off
jit = off
shared_buffers = 16MB
dynamic_shared_memory_type = mmap
unix_socket_directories = ''
listen_addresses = '*'
";

fn programs() -> PathBuf {
    env::var_os("SIMMER_TEST_POSTGRES").map_or("SIMMER_TEST_POSTGRES".into(), PathBuf::from)
}

fn program(name: &str) -> Command {
    let mut command = Server::command();
    command.arg(format!("--reuid={NOBODY}")).arg(format!("--regid={NOBODY}"));
    command.arg("--clear-groups").arg(programs().join(name)).current_dir("/");
    // The rig's copy has its libraries there.
    command.env("LD_LIBRARY_PATH", programs().join("../lib"));
    command
}

/// Copying it takes a fraction of the time of making it.
static BLANK: LazyLock<PathBuf> = LazyLock::new(|| {
    let (blank, draft) = (lasting_folder("postgres"), lasting_folder("postgres.draft"));
    if !blank.exists() {
        let _ = fs::remove_dir_all(&draft);
        initialise(&draft);
        fs::rename(draft, &blank).unwrap();
    }
    blank
});

fn initialise(folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    chown(folder, Some(NOBODY), Some(NOBODY)).unwrap();
    let mut initdb = program("initdb");
    initdb.args(["--no-sync", "--no-locale", "--encoding=UTF8", "--wal-segsize=1"]);
    run(initdb.args(["--username=simmer", "--auth=trust"]).arg(folder)).success();
    fs::write(folder.join("postgresql.conf"), SETTINGS).unwrap();
    fs::write(folder.join("pg_hba.conf"), "host all all all trust\n").unwrap();
}

pub struct Postgres {
    server: Option<Server>,
    address: String,
    home: Scratch,
}

impl Postgres {
    /// Listens in the thread's network namespace, which has this address. `None` is a skip.
    pub async fn new(address: &str) -> Option<Self> {
        if !is_installed(programs().join("postgres")) {
            return None;
        }
        let home = Scratch::new();
        run(Command::new("cp").arg("-a").arg(&*BLANK).arg(home.join("records"))).success();
        let mut postgres = Self { server: None, address: address.into(), home };
        postgres.start().await;
        Some(postgres)
    }

    pub fn url(&self) -> String {
        self.url_of("postgres")
    }

    fn url_of(&self, database: &str) -> String {
        format!("postgres://simmer@{}:{PORT}/{database}?sslmode=disable", self.address)
    }

    /// Makes one more database, and returns its URL.
    pub fn add(&self, database: &str) -> String {
        let create = format!("CREATE DATABASE {database}");
        run(program("psql").args(["--no-psqlrc", "--command", &create, &self.url()])).success();
        self.url_of(database)
    }

    pub async fn start(&mut self) {
        let records = self.home.join("records");
        let mut command = program("postgres");
        command.arg("-D").arg(&records);
        let server = Server::start(&mut command, &self.home.join("postgres.log"), Signal::QUIT);
        eventually("PostgreSQL to start", async || {
            server.assert_alive();
            let note = fs::read_to_string(records.join("postmaster.pid")).unwrap_or_default();
            let is_ready = note.lines().last().is_some_and(|status| status.trim() == "ready");
            if is_ready { Ok(()) } else { Err(server.last_lines()) }
        })
        .await;
        self.server = Some(server);
    }

    /// As a crash would: the next start replays its log.
    pub fn stop(&mut self) {
        self.server = None;
    }
}
