//! A PostgreSQL server with its default settings, spoken to with `psql`.

use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use rustix::process::Signal;

use super::folder::succeed;
use super::pace::Pace;
use super::service::{Service, on_path};

/// It refuses to run as root.
const NOBODY: u32 = 65534;
const USER: &str = "bench";
/// The database that is there from the start.
pub const MAINTENANCE: &str = "postgres";

/// It trusts whoever reaches its fixed port, so it is for a network namespace of one's own.
pub struct Postgres {
    programs: PathBuf,
    _service: Service,
}

pub fn url(database: &str) -> String {
    format!("postgres://{USER}@127.0.0.1:5432/{database}")
}

/// The folder of its programs: Debian's newest, or else the one on `PATH`.
pub fn find() -> Option<PathBuf> {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let debian = versions
        .filter_map(|entry| Some((entry.file_name().to_str()?.parse::<u32>().ok()?, entry.path())))
        .filter(|(_, folder)| folder.join("bin/initdb").exists());
    let newest = debian.max().map(|(_, folder)| folder.join("bin"));
    newest.or_else(|| Some(on_path("initdb")?.parent()?.into()))
}

impl Postgres {
    pub async fn start(
        programs: PathBuf,
        folder: &Path,
        log: PathBuf,
        pace: &Pace,
    ) -> anyhow::Result<Self> {
        fs::create_dir(folder)?;
        chown(folder, Some(NOBODY), Some(NOBODY))?;
        let unprivileged = |program: &str| {
            let mut command = Command::new(programs.join(program));
            command.env_clear().current_dir(folder).uid(NOBODY).gid(NOBODY).arg("-D").arg(folder);
            command
        };
        let options = ["--auth=trust", "--encoding=UTF8", "--no-sync", "--username", USER];
        succeed(unprivileged("initdb").args(options))?;
        let mut server = unprivileged("postgres");
        server.args(["-h", "127.0.0.1", "-k", ""]);
        let answers = async || psql(&programs, MAINTENANCE, "SELECT 1").await.is_ok();
        let service =
            Service::start("PostgreSQL", &mut server, (log, Signal::QUIT), pace, answers).await?;
        Ok(Self { programs, _service: service })
    }

    /// Runs one statement, and returns what it printed.
    pub async fn run(&self, database: &str, statement: &str) -> anyhow::Result<String> {
        psql(&self.programs, database, statement).await
    }

    /// The one row that `query` gives.
    pub async fn numbers<const N: usize>(
        &self,
        database: &str,
        query: &str,
    ) -> anyhow::Result<[f64; N]> {
        let row = self.run(database, query).await?;
        let numbers: Option<Vec<f64>> = row.split('|').map(|cell| cell.parse().ok()).collect();
        let numbers = numbers.and_then(|numbers| numbers.try_into().ok());
        numbers.with_context(|| format!("{query} gave {row:?}"))
    }
}

async fn psql(programs: &Path, database: &str, statement: &str) -> anyhow::Result<String> {
    let mut psql = tokio::process::Command::new(programs.join("psql"));
    psql.env_clear().args(["--no-psqlrc", "--quiet", "--no-align", "--tuples-only"]);
    psql.args(["--dbname", &url(database), "--command", statement]);
    let output = psql.output().await.context("cannot start psql")?;
    ensure!(output.status.success(), "psql: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8(output.stdout)?.trim().into())
}
