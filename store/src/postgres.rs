//! Connections to PostgreSQL, which can be out of reach for a while.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use sqlx::{ConnectOptions, Connection, PgConnection};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use crate::Refusal;
use crate::sql::{Row, Statement, run_on};

const CONNECTIONS: usize = 6;
const ATTEMPT: Duration = Duration::from_secs(10);
const BETWEEN_ATTEMPTS: Duration = Duration::from_millis(200);
const SESSION: &str = "SET statement_timeout = '60s'";
/// A host that is cut off must not keep its locks. Behind a pooler, a session's setting would not hold.
const BEGIN: &str = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '5s'";
/// Hosts that start together take turns. A pooler could strand a session's lock, which sqlx would take.
const MIGRATION_LOCK: &str = "SELECT pg_advisory_xact_lock(hashtext('simmer migrations'))";

/// Unlike sqlx's pool, it drops a connection whose caller gave up, and does not wait to drain it.
pub struct Connections {
    options: PgConnectOptions,
    idle: Mutex<Vec<PgConnection>>,
    turns: Semaphore,
}

impl Connections {
    pub fn new(options: PgConnectOptions, count: usize) -> Self {
        Self { options, idle: Mutex::default(), turns: Semaphore::new(count) }
    }

    async fn connect(&self) -> sqlx::Result<PgConnection> {
        let mut connection = self.options.connect().await?;
        sqlx::raw_sql(SESSION).execute(&mut connection).await?;
        Ok(connection)
    }

    /// A failure to reach the database is [`Refusal::Unreachable`], and may have committed.
    pub async fn attempt(&self, statements: &[Statement], within: Duration) -> Result<Vec<Row>> {
        let attempt = async {
            let _turn = self.turns.acquire().await;
            let idle = self.idle.lock().pop();
            let mut connection = match idle {
                Some(connection) => connection,
                None => self.connect().await?,
            };
            let borrowed = &mut connection;
            let outcome = run_on!(borrowed, BEGIN, statements).await;
            match &outcome {
                // The others are most likely as dead.
                Err(error) if is_passing(error) => self.idle.lock().clear(),
                // Its rollback would wait for its next use, and hold locks until then.
                Err(_) if statements.len() > 1 => {}
                _ => self.idle.lock().push(connection),
            }
            outcome
        };
        match timeout(within, attempt).await {
            Ok(Err(error)) if is_passing(&error) => {
                Err(Refusal::Unreachable(error.to_string()).into())
            }
            Ok(outcome) => Ok(outcome?),
            Err(_) => {
                self.idle.lock().clear();
                Err(Refusal::Unreachable("it does not answer".into()).into())
            }
        }
    }
}

/// Lost connections, a server that is starting, stopping, full or a standby, and deadlocks.
fn is_passing(error: &sqlx::Error) -> bool {
    match error {
        sqlx::Error::Database(error) => error.code().is_some_and(|code| {
            ["08", "57P", "53300", "25006", "25P03", "40"]
                .iter()
                .any(|class| code.starts_with(class))
        }),
        sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::Protocol(_) => true,
        _ => false,
    }
}

pub struct Postgres {
    pub connections: Connections,
    /// These are for the lease alone, so that no load can starve it.
    pub heartbeat: Connections,
    /// How long a write is tried.
    pub patience: Duration,
}

/// Whoever can pose as the database can make keys, so one beyond this machine must prove its name
/// unless the operator has chosen a mode.
pub fn options(url: &str) -> Result<PgConnectOptions> {
    ensure!(
        url.starts_with("postgres://") || url.starts_with("postgresql://"),
        "the database must be a postgres:// URL"
    );
    let options: PgConnectOptions = url.parse().context("the database's URL is malformed")?;
    let mut pairs = url.split_once('?').into_iter().flat_map(|(_, query)| query.split('&'));
    let has_mode = pairs.any(|pair| pair.starts_with("sslmode=") || pair.starts_with("ssl-mode="))
        || std::env::var_os("PGSSLMODE").is_some();
    let host = options.get_host().trim_matches(['[', ']']);
    let is_local = options.get_socket().is_some()
        || host.starts_with('/')
        || host == "localhost"
        || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
    let options =
        if has_mode || is_local { options } else { options.ssl_mode(PgSslMode::VerifyFull) };
    // PgBouncer refuses a client that asks for float digits, and we store no floats.
    Ok(options.application_name("simmer").extra_float_digits(None).disable_statement_logging())
}

impl Postgres {
    pub async fn open(url: &str, patience: Duration) -> Result<Self> {
        let options = options(url)?;
        let hint = match options.get_ssl_mode() {
            PgSslMode::VerifyFull => {
                ", whose certificate is verified (see sslrootcert and sslmode)"
            }
            _ => "",
        };
        let place = format!("{}:{}", options.get_host(), options.get_port());
        let mut connection = async { anyhow::Ok(timeout(ATTEMPT, options.connect()).await??) }
            .await
            .with_context(|| format!("cannot connect to the database at {place}{hint}"))?;
        let mut migrations = crate::migrations::postgres();
        // During a rolling upgrade, a newer host may have added to the tables.
        migrations.set_ignore_missing(true).set_locking(false);
        let migrate = async {
            let mut transaction = connection.begin_with(BEGIN).await?;
            sqlx::raw_sql(MIGRATION_LOCK).execute(&mut *transaction).await?;
            migrations.run(&mut *transaction).await?;
            anyhow::Ok(transaction.commit().await?)
        };
        migrate.await.context("cannot set up the database")?;
        connection.close().await?;
        Ok(Self {
            connections: Connections::new(options.clone(), CONNECTIONS),
            heartbeat: Connections::new(options, 1),
            patience,
        })
    }

    pub fn address(&self) -> (String, u16) {
        (self.connections.options.get_host().into(), self.connections.options.get_port())
    }

    /// Tries until `patience` is up, so the statements must bear being run twice.
    pub async fn run(&self, statements: &[Statement], patience: Duration) -> Result<Vec<Row>> {
        let (began, mut is_first) = (Instant::now(), true);
        let within = patience.clamp(Duration::from_secs(1), ATTEMPT);
        loop {
            match self.connections.attempt(statements, within).await {
                // The first attempt may only have met a connection that had been closed.
                Err(error)
                    if Refusal::is_outage(&error)
                        && began.elapsed() < patience.max(BETWEEN_ATTEMPTS) =>
                {
                    if !std::mem::take(&mut is_first) {
                        tokio::time::sleep(BETWEEN_ATTEMPTS).await;
                    }
                }
                outcome => return outcome,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_database_beyond_loopback_is_verified_unless_its_url_says_otherwise() {
        for (rest, is_verified) in [
            ("db.example.test/simmer", true),
            ("user:sslmode=@10.0.0.5/simmer?sslrootcert=ca.pem", true),
            ("db.example.test/simmer?sslmode=disable", false),
            ("localhost/simmer", false),
            ("[::1]/simmer", false),
            ("/simmer?host=/run/postgresql", false),
        ] {
            let mode = options(&format!("postgres://{rest}")).unwrap().get_ssl_mode();
            assert_eq!(matches!(mode, PgSslMode::VerifyFull), is_verified, "{rest}");
        }
    }
}
