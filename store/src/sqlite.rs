//! The database of a single host.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use sqlx::SqlitePool;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};

use crate::sql::{Row, Statement, run_on};

pub const FILE: &str = "simmer.db";
/// The code of `SQLITE_FULL`.
pub const FULL: &str = "13";

pub fn holds_users_files(data_dir: &Path) -> bool {
    let has_files = |name| data_dir.join(name).read_dir().is_ok_and(|mut dir| dir.next().is_some());
    ["sandboxes", "snapshots", "workspaces"].into_iter().any(has_files)
}

/// Whether a gateway has kept its records in this folder.
pub fn has_records(data_dir: &Path) -> bool {
    data_dir.join(FILE).metadata().is_ok_and(|file| file.len() > 0)
}

pub async fn open(data_dir: &Path) -> Result<SqlitePool> {
    let path = data_dir.join(FILE);
    // An empty store would have every sandbox swept away as a leftover.
    ensure!(
        has_records(data_dir) || !holds_users_files(data_dir),
        "{path:?} is missing or empty, but the folder holds users' files: restore it, or move them away"
    );
    crate::reserve::balance(data_dir);
    let options = SqliteConnectOptions::new()
        .filename(&path)
        .create_if_missing(true)
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(SqliteSynchronous::Full);
    // SQLite has one writer, and queueing here is fairer than its own sleeping and retrying.
    let pool = SqlitePoolOptions::new()
        .max_connections(1)
        .test_before_acquire(false)
        .idle_timeout(None)
        .max_lifetime(None)
        .connect_with(options)
        .await
        .with_context(|| format!("cannot open {path:?}"))?;
    let migrations = crate::migrations::sqlite();
    migrations.run(&pool).await.with_context(|| format!("cannot migrate {path:?}"))?;
    Ok(pool)
}

pub fn aside(data_dir: &Path) -> SqlitePool {
    let options = SqliteConnectOptions::new().filename(data_dir.join(FILE));
    // A sort that spills would otherwise do so outside the data folder.
    SqlitePoolOptions::new()
        .max_connections(1)
        .connect_lazy_with(options.pragma("temp_store", "memory"))
}

pub async fn run(pool: &SqlitePool, statements: &[Statement]) -> sqlx::Result<Vec<Row>> {
    let (mut connection, statements) =
        (pool.acquire().await?, statements.iter().map(unnamed).collect::<Vec<_>>());
    run_on!(connection, "BEGIN", &statements[..]).await
}

/// SQLite takes `$1` for a name and searches a list for each, so a batch would cost the square of its size.
fn unnamed(statement: &Statement) -> Statement {
    let mut pieces = statement.text.split('$');
    let mut plain =
        Statement { text: pieces.next().unwrap_or_default().into(), values: Vec::new() };
    for piece in pieces {
        let rest = piece.trim_start_matches(|c: char| c.is_ascii_digit());
        let number = piece[..piece.len() - rest.len()].parse::<usize>().ok();
        let value = number.map(|number| statement.values[number - 1].clone());
        plain.text.extend([if value.is_some() { "?" } else { "$" }, rest]);
        plain.values.extend(value);
    }
    plain
}
