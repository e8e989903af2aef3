//! Moving a single host's records from SQLite into an empty PostgreSQL database.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use sqlx::{Connection, PgConnection};

use crate::owned::insertion;
use crate::postgres::{self, Postgres};
use crate::sql::{Statement, run_on, sql};
use crate::{
    INSTALLATION, Membership, Owned, Store, audit, events, jobs, network_log, sqlite, usage,
};

const SHARED: [&str; 6] = ["teams", "api_keys", "secrets", "snapshots", "templates", "builds"];
const PAGE: i64 = 1000;

/// Nothing changes on either side until it is finished, and one that was cut short can be repeated.
pub struct Transfer {
    from: Store,
    to: PgConnection,
    member: Membership,
    records: usize,
}

impl Transfer {
    pub async fn begin(data_dir: &Path, url: &str) -> Result<Self> {
        ensure!(Membership::read(data_dir)?.is_none(), "{data_dir:?} is in PostgreSQL already");
        ensure!(data_dir.join(sqlite::FILE).exists(), "{data_dir:?} has no records to move");
        let from = Store::open(data_dir).await?;
        let host_id =
            from.setting_or("first_host", || Ok(uuid::Uuid::new_v4().to_string())).await?;
        let member = Membership { host_id, installation: from.installation().await? };
        Postgres::open(url, Default::default()).await?;
        let to = PgConnection::connect_with(&postgres::options(url)?).await?;
        let mut transfer = Self { from, to, member, records: 0 };
        sqlx::raw_sql("BEGIN; LOCK hosts, settings").execute(&mut transfer.to).await?;
        let in_use = sql!(
            "SELECT id FROM hosts WHERE place <> '' UNION ALL SELECT name FROM settings WHERE name = $1 AND value <> $2",
            INSTALLATION,
            &*transfer.member.installation
        );
        let (to, in_use) = (&mut transfer.to, [in_use]);
        ensure!(
            run_on!(to, "BEGIN", &in_use[..]).await?.is_empty(),
            "the database is not empty: only the first host's records can be moved in"
        );
        let all = format!(
            "{}, settings, hosts, sandboxes, workspaces, audit, network_log, jobs, usage, notes, events, webhooks",
            SHARED.join(", ")
        );
        transfer.write(sql!(format!("TRUNCATE {all}"))).await?;
        // A team must be there before what it owns.
        for table in SHARED {
            transfer.copy(table, "id, team_id, name, record").await?;
        }
        Ok(transfer)
    }

    async fn write(&mut self, statement: Statement) -> Result<()> {
        let (to, statements) = (&mut self.to, [statement]);
        run_on!(to, "BEGIN", &statements[..])
            .await
            .map(drop)
            .context("cannot write to the database")
    }

    pub async fn copy_owned<D: Owned>(&mut self) -> Result<()> {
        for document in self.from.all::<D>().await? {
            self.write(insertion(&document, &self.member.host_id)?).await?;
            self.records += 1;
        }
        Ok(())
    }

    async fn copy(&mut self, table: &str, columns: &str) -> Result<()> {
        // One job can be tens of megabytes.
        let (mut after, page) = (i64::MIN, if table == "jobs" { 16 } else { PAGE });
        // A table without row numbers is given them by a copy.
        let mut source = table;
        if table == "usage" {
            source = "usage_rows";
            self.from.run(&[sql!("CREATE TEMP TABLE usage_rows AS SELECT * FROM usage")]).await?;
        }
        loop {
            let text = format!(
                "SELECT {columns}, rowid FROM {source} WHERE rowid > $1 ORDER BY rowid LIMIT $2"
            );
            let mut rows = self.from.run(&[sql!(text, after, page)]).await?;
            let Some(last) = rows.last().and_then(|row| row.number(row.0.len() - 1)) else {
                return Ok(());
            };
            (after, self.records) = (last, self.records + rows.len());
            // A NULL reads as a number, which a column of either type takes.
            let values = rows.iter_mut().map(|row| {
                row.0.pop();
                let kept = |column| row.text(column).map(|text| text.as_str().into());
                (0..row.0.len()).map(|at| kept(at).unwrap_or(row.number(at).into())).collect()
            });
            self.write(Statement::insert(&format!("{table} ({columns})"), values, "")).await?;
        }
    }

    /// Copies the settings, queues and logs. Returns the number of rows.
    pub async fn finish(mut self) -> Result<usize> {
        self.copy("settings", "name, value").await?;
        self.copy("jobs", jobs::STORED).await?;
        // Triggers have filled the first of these. Events come before webhooks, or they would be owed again.
        self.write(sql!("TRUNCATE disks, deliveries")).await?;
        for (table, columns) in [
            ("disks", "sandbox_id, team_id, tenant, template, size_mib, from_ms, to_ms"),
            ("usage", usage::COLUMNS),
            ("notes", "sandbox_id, name, note"),
            ("events", events::COLUMNS),
            ("webhooks", "id, team_id, types, record, last_error"),
            ("deliveries", "webhook_id, event_id, at_ms, due_ms, tries"),
        ] {
            self.copy(table, columns).await?;
        }
        for (table, columns) in [("audit", audit::COLUMNS), ("network_log", network_log::COLUMNS)] {
            self.copy(table, &format!("id, {columns}")).await?;
            let go_on = format!(
                "SELECT setval(pg_get_serial_sequence('{table}', 'id'), max(id)) FROM {table}"
            );
            self.write(sql!(go_on)).await?;
        }
        // Until it starts, no other host may take its sandboxes, which are in no bucket yet.
        let host = "INSERT INTO hosts (id, name, place, report) VALUES ($1, $1, '', '{}')";
        self.write(sql!(host, &*self.member.host_id)).await?;
        sqlx::raw_sql("COMMIT").execute(&mut self.to).await?;
        self.from.close().await;
        self.member.write(&self.from.data_dir)?;
        Ok(self.records)
    }
}
