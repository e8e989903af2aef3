//! Records that one host at a time owns. On SQLite that is always this one.
//!
//! Every write names the fence that its host was given, and fails with [`Refusal::Fenced`] once
//! the record has had another owner.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use crate::documents::{columns, upsert};
use crate::sql::{Row, Statement, Value, sql};
use crate::{Document, Event, Refusal, Store, events, reserve};

pub trait Owned: Document {
    fn fence(&self) -> i64;

    fn set_fence(&mut self, fence: i64);

    fn listing(&self) -> Listing;

    /// They are written with it, or not at all.
    fn events(&self) -> &[Event] {
        &[]
    }
}

/// What other hosts find a record by.
#[derive(Default)]
pub struct Listing {
    pub created_us: u64,
    /// A second name that is unique in the team.
    pub once: Option<String>,
    pub is_paused: bool,
    /// When it needs an owner even if nobody calls.
    pub due_ms: Option<u64>,
    pub tags: Vec<String>,
}

pub struct Placed<D> {
    pub document: D,
    pub owner: Option<String>,
}

pub enum Key<'a> {
    Id(&'a str),
    /// A team, and a name in it.
    Name(&'a str, &'a str),
    Once(&'a str, &'a str),
}

#[derive(Default)]
pub enum Order<'a> {
    #[default]
    NewestFirst,
    OldestFirst,
    /// Only those whose name comes after this.
    NameAfter(&'a str),
    Any,
}

#[derive(Default)]
pub struct Search<'a> {
    pub team_id: Option<&'a str>,
    /// A record must have all of these.
    pub tags: Vec<String>,
    /// A record must have one of these, if there are any.
    pub any_tags: Vec<String>,
    /// In an order by age, the search goes on after this time of creation and id.
    pub after: Option<(u64, String)>,
    pub is_paused: Option<bool>,
    pub order: Order<'a>,
    pub offset: usize,
    pub limit: Option<usize>,
}

/// Gives the tags as an array's text. They are hashed because an index entry has a size limit and a
/// tag has none.
fn hashed(tags: &[String]) -> Value {
    let hash = |tag| Sha256::digest(tag).first_chunk().copied().map_or(0, i64::from_le_bytes);
    let numbers: Vec<_> = tags.iter().map(|tag| hash(tag).to_string()).collect();
    Value::Text(Some(format!("{{{}}}", numbers.join(","))))
}

fn number(value: impl TryInto<i64>) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}

const COLUMNS: &str = "id, team_id, name, record, owner, created_us, once, is_paused, due_ms, tags";
const PLACED: &str = "record, fence, owner";

fn values(document: &impl Owned, owner: Option<&str>) -> Result<Vec<Value>> {
    let Listing { created_us, once, is_paused, due_ms, tags } = document.listing();
    let mut values = columns(document)?;
    values.extend([owner.into(), number(created_us).into(), once.as_deref().into()]);
    values.extend([i64::from(is_paused).into(), due_ms.map(number).into(), hashed(&tags)]);
    Ok(values)
}

/// It bears being run twice.
pub(crate) fn insertion<D: Owned>(document: &D, owner: &str) -> Result<Statement> {
    let text = format!(
        "INSERT INTO {} ({COLUMNS}) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10::BIGINT[]) \
         ON CONFLICT (id) DO NOTHING",
        D::TABLE
    );
    Ok(Statement { text, values: values(document, Some(owner))? })
}

fn placed<D: Owned>(rows: Vec<Row>) -> Result<Vec<Placed<D>>> {
    let read = |row: &Row| {
        let mut document: D = row.json(0, D::TABLE)?;
        document.set_fence(row.number(1).unwrap_or(0));
        Ok(Placed { document, owner: row.text(2) })
    };
    rows.iter().map(read).collect()
}

impl Store {
    fn is_sqlite(&self) -> bool {
        self.postgres().is_err()
    }

    async fn write<D: Owned>(&self, documents: &[D], changes: Vec<Statement>) -> Result<Vec<Row>> {
        let events = documents.iter().flat_map(D::events).map(events::insertion);
        let (count, statements) = (changes.len(), events.chain(changes).collect::<Vec<_>>());
        let rows = self.run(&statements).await;
        if statements.len() > count {
            self.new_events.notify_one();
        }
        rows.with_context(|| format!("cannot write to {}", D::TABLE))
    }

    /// All of them, or none. `quota` is the most sandboxes that their team may have on all hosts.
    pub async fn insert<D: Owned>(&self, documents: &[D], quota: Option<u32>) -> Result<()> {
        if self.is_sqlite() {
            return self.write(documents, vec![upsert(documents)?]).await.map(drop);
        }
        let insertions = documents.iter().map(|document| insertion(document, &self.host_id));
        let mut statements = insertions.collect::<Result<Vec<_>>>()?;
        statements.extend(documents.first().zip(quota).map(|(first, quota)| {
            sql!("SELECT check_quota($1, $2)", first.team_id(), i64::from(quota))
        }));
        self.write(documents, statements).await.map(drop)
    }

    /// Writes of one record must not overlap.
    pub async fn save<D: Owned>(&self, document: &D) -> Result<()> {
        match self.is_sqlite() {
            true => self.insert(std::slice::from_ref(document), None).await,
            false => self.update(document, Some(&self.host_id)).await,
        }
    }

    /// Saves it, and leaves it for any host to take.
    pub async fn release<D: Owned>(&self, document: &D) -> Result<()> {
        self.update(document, None).await
    }

    async fn update<D: Owned>(&self, document: &D, owner: Option<&str>) -> Result<()> {
        let text = format!(
            "UPDATE {} SET ({COLUMNS}) = ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10::BIGINT[])",
            D::TABLE
        );
        let mut update = Statement { text, values: values(document, owner)? };
        // A write that timed out can still arrive, after a later one.
        update.push(
            ", written = ? WHERE id = $1 AND written <= ?",
            self.written.fetch_add(1, Relaxed),
        );
        update.push(" AND owner = ?", self.host_id());
        update.push(" AND fence = ? RETURNING id", document.fence());
        let rows = self.write(std::slice::from_ref(document), vec![update]).await?;
        ensure!(!rows.is_empty(), Refusal::Fenced);
        Ok(())
    }

    pub async fn remove<D: Owned>(&self, document: &D) -> Result<()> {
        let own = std::slice::from_ref(document);
        if self.is_sqlite() {
            reserve::balance(&self.data_dir);
            let delete = sql!(format!("DELETE FROM {} WHERE id = $1", D::TABLE), document.id());
            return self.write(own, vec![delete]).await.map(drop);
        }
        let delete =
            format!("DELETE FROM {} WHERE id = $1 AND owner = $2 AND fence = $3", D::TABLE);
        let left = sql!(format!("SELECT id FROM {} WHERE id = $1", D::TABLE), document.id());
        let rows = self
            .write(own, vec![sql!(delete, document.id(), self.host_id(), document.fence()), left])
            .await?;
        ensure!(rows.is_empty(), Refusal::Fenced);
        Ok(())
    }

    /// All that this host owns, with new fences, which shut out the last gateway's late writes.
    pub async fn reclaim<D: Owned>(&self) -> Result<Vec<D>> {
        if self.is_sqlite() {
            return self.all().await;
        }
        let text = format!(
            "UPDATE {} SET fence = fence + 1, written = 0 WHERE owner = $1 RETURNING {PLACED}",
            D::TABLE
        );
        let own = placed(self.run(&[sql!(text, self.host_id())]).await?)?;
        Ok(own.into_iter().map(|placed| placed.document).collect())
    }

    /// The id and fence of each that this host owns.
    pub async fn fences<D: Owned>(&self) -> Result<Vec<(String, i64)>> {
        let text = format!("SELECT id, fence FROM {} WHERE owner = $1", D::TABLE);
        let rows = self.run_now(&[sql!(text, self.host_id())]).await?;
        Ok(rows.iter().filter_map(|row| row.text(0).zip(row.number(1))).collect())
    }

    /// Makes it this host's, unless it has changed hands since it was `seen`. With `beat`, also
    /// only if its owner has not renewed since that one.
    pub async fn take<D: Owned>(&self, seen: &Placed<D>, beat: Option<i64>) -> Result<Option<D>> {
        let text = format!(
            "WITH loser AS (UPDATE hosts SET losses = losses + 1 \
             WHERE id = $4 AND id <> $2 AND beat = coalesce($5, beat) RETURNING id) \
             UPDATE {} SET owner = $2, fence = fence + 1, written = 0 WHERE id = $1 AND fence = $3 \
             AND (owner IS NULL OR owner = $2 OR owner IN (SELECT id FROM loser)) RETURNING {PLACED}",
            D::TABLE
        );
        let Placed { document, owner } = seen;
        let take =
            sql!(text, document.id(), self.host_id(), document.fence(), owner.as_deref(), beat);
        Ok(placed(self.run_now(&[take]).await?)?.pop().map(|placed| placed.document))
    }

    /// Does not wait out an outage.
    pub async fn locate<D: Owned>(&self, key: Key<'_>) -> Result<Option<Placed<D>>> {
        let mut query = sql!(format!("SELECT {PLACED} FROM {} WHERE ", D::TABLE));
        match key {
            Key::Id(id) => query.push("id = ?", id),
            Key::Name(team, name) => query.push("team_id = ?", team).push(" AND name = ?", name),
            Key::Once(team, once) => query.push("team_id = ?", team).push(" AND once = ?", once),
        };
        Ok(placed(self.run_now(&[query]).await?)?.pop())
    }

    pub async fn search<D: Owned>(&self, search: Search<'_>) -> Result<Vec<Placed<D>>> {
        let mut query = sql!(format!("SELECT {PLACED} FROM {} WHERE true", D::TABLE));
        if let Some(team_id) = search.team_id {
            query.push(" AND team_id = ?", team_id);
        }
        if !search.tags.is_empty() {
            query.push(" AND tags @> ?::BIGINT[]", hashed(&search.tags));
        }
        if let Some(is_paused) = search.is_paused {
            query.push(" AND is_paused = ?", i64::from(is_paused));
        }
        if !search.any_tags.is_empty() {
            query.push(" AND tags && ?::BIGINT[]", hashed(&search.any_tags));
        }
        if let Some((created_us, id)) = &search.after {
            let rest = if matches!(search.order, Order::OldestFirst) {
                " AND (created_us, id) > (?"
            } else {
                " AND (created_us, id) < (?"
            };
            query.push(rest, number(*created_us)).push(", ?)", &**id);
        }
        match search.order {
            Order::OldestFirst => query.text += " ORDER BY created_us, id",
            Order::NewestFirst => query.text += " ORDER BY created_us DESC, id DESC",
            Order::NameAfter(name) => _ = query.push(" AND name > ? ORDER BY name", name),
            Order::Any => {}
        }
        query.push(" LIMIT ?", search.limit.map(number)).push(" OFFSET ?", number(search.offset));
        placed(self.run(&[query]).await?)
    }

    /// Some that no host owns, and whose JSON has this text.
    pub async fn unowned_with<D: Owned>(&self, text: &str) -> Result<Vec<Placed<D>>> {
        let query = format!(
            "SELECT {PLACED} FROM {} WHERE owner IS NULL AND strpos(record, $1) > 0 LIMIT 1000",
            D::TABLE
        );
        placed(self.run(&[sql!(query, text)]).await?)
    }

    /// Does nothing if a host has taken it since it was read. Its listing must be the same.
    pub async fn save_unowned<D: Owned>(&self, document: &D) -> Result<()> {
        let text = format!(
            "UPDATE {} SET record = $2 WHERE id = $1 AND owner IS NULL AND fence = $3",
            D::TABLE
        );
        let record = serde_json::to_string(document)?;
        self.run(&[sql!(text, document.id(), &*record, document.fence())]).await.map(drop)
    }

    /// Some whose time has come, and whose owner is none or one of `dead`.
    pub async fn due<D: Owned>(&self, now_ms: u64, dead: &[String]) -> Result<Vec<Placed<D>>> {
        let text = format!(
            "SELECT {PLACED} FROM {} WHERE due_ms <= $1 \
             AND (owner IS NULL OR owner = ANY (string_to_array($2, ' '))) ORDER BY due_ms LIMIT 256",
            D::TABLE
        );
        placed(self.run_now(&[sql!(text, number(now_ms), &*dead.join(" "))]).await?)
    }
}
