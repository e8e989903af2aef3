//! The schema's history. sqlx's macro would list it too, at the price of compiling sqlx twice.

use sqlx::SqlSafeStr;
use sqlx::migrate::{Migration, MigrationType, Migrator};

/// A released file never changes, since each database has recorded its checksum.
const SQLITE: &[(&str, &str)] = &[
    ("initial", include_str!("../migrations/sqlite/0001_initial.sql")),
    ("network", include_str!("../migrations/sqlite/0002_network.sql")),
    ("templates", include_str!("../migrations/sqlite/0003_templates.sql")),
    ("jobs", include_str!("../migrations/sqlite/0004_jobs.sql")),
    ("tenants", include_str!("../migrations/sqlite/0005_tenants.sql")),
    ("audit", include_str!("../migrations/sqlite/0006_audit.sql")),
];
const POSTGRES: &[(&str, &str)] = &[
    ("initial", include_str!("../migrations/postgres/0001_initial.sql")),
    ("jobs", include_str!("../migrations/postgres/0002_jobs.sql")),
    ("tenants", include_str!("../migrations/postgres/0003_tenants.sql")),
    ("audit", include_str!("../migrations/postgres/0004_audit.sql")),
    ("teams", include_str!("../migrations/postgres/0005_teams.sql")),
];

pub fn sqlite() -> Migrator {
    migrator(SQLITE)
}

pub fn postgres() -> Migrator {
    migrator(POSTGRES)
}

fn migrator(steps: &[(&'static str, &'static str)]) -> Migrator {
    let migration = |(version, &(name, sql)): (i64, &(&'static str, &'static str))| {
        Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    };
    Migrator::with_migrations((1..).zip(steps).map(migration).collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_file_is_listed() {
        for (folder, listed) in [("sqlite", super::SQLITE), ("postgres", super::POSTGRES)] {
            let files =
                std::fs::read_dir(format!("{}/migrations/{folder}", env!("CARGO_MANIFEST_DIR")));
            assert_eq!(files.unwrap().count(), listed.len(), "{folder}");
        }
    }
}
