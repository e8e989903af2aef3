//! Listing the sandboxes and workspaces of every host, from the store.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use simmer_common::Result;
use simmer_pool::Place;
use simmer_sandboxes::{
    Directory, Found, Holder, Query, Record, Registry, Status, View, WorkspaceRecord,
    WorkspaceView, tags,
};
use simmer_store::{Key, Order, Placed, Search, Store};

const MAX_SURVEYED: usize = 20_000;
/// A query that the store cannot answer alone reads this many records at a time.
const BATCH: usize = 500;

pub struct StoreDirectory {
    pub registry: Arc<Registry>,
    pub store: Store,
}

impl StoreDirectory {
    fn found(&self, Placed { document: record, owner }: Placed<Record>) -> Found {
        if let Some(sandbox) = self.registry.any_sandbox(&record.id) {
            return Found::Here(sandbox);
        }
        let status = record.paused.map_or(Status::Active, |_| Status::Paused);
        let paused_in = record.is_archived.then_some(Place::Storage);
        Found::There(View { record, status, paused_in, holder: Holder::Other(owner) }.into())
    }

    async fn search(&self, search: Search<'_>) -> Result<Vec<Found>> {
        Ok(self.store.search(search).await?.into_iter().map(|it| self.found(it)).collect())
    }
}

#[async_trait]
impl Directory for StoreDirectory {
    async fn sandboxes(&self, team_id: &str, query: &Query<'_>) -> Result<Vec<Found>> {
        let wants = |status| query.statuses.as_ref().is_none_or(|all| all.contains(&status));
        let is_paused = match (wants(Status::Active), wants(Status::Paused)) {
            // The store does not see a transition until it is over.
            (false, false) => return self.registry.sandboxes(team_id, query).await,
            (active, paused) => (active != paused).then_some(paused),
        };
        let metadata = query.metadata.iter().map(|(key, value)| tags::metadata(key, value));
        let tags: Vec<_> = metadata.chain(query.secret_id.map(tags::secret)).collect();
        let search = |after, offset, limit| {
            let order = if query.oldest_first { Order::OldestFirst } else { Order::NewestFirst };
            let (team_id, tags) = (Some(team_id), tags.clone());
            self.search(Search {
                team_id,
                tags,
                is_paused,
                order,
                after,
                offset,
                limit,
                ..Search::default()
            })
        };
        let Some(test) = query.test else {
            return search(query.after.clone(), query.offset, query.limit).await;
        };
        let wanted = query.limit.unwrap_or(usize::MAX).saturating_add(query.offset);
        let (mut all, mut after) = (Vec::new(), query.after.clone());
        while all.len() < wanted {
            let batch = search(after, 0, Some(BATCH)).await?;
            after =
                batch.get(BATCH - 1).map(|last| last.read(|it, _| (it.created_us, it.id.clone())));
            all.extend(batch.into_iter().filter(|found| found.read(|record, _| test(record))));
            if after.is_none() {
                break;
            }
        }
        Ok(all.into_iter().take(wanted).skip(query.offset).collect())
    }

    async fn survey(&self, team_id: &str, also: &str) -> Result<Vec<Found>> {
        let mut all = self
            .sandboxes(team_id, &Query { limit: Some(MAX_SURVEYED), ..Query::default() })
            .await?;
        if !all.iter().any(|found| found.read(|record, _| record.tenant.as_deref() == Some(also))) {
            all.extend(self.store.locate(Key::Name(team_id, also)).await?.map(|it| self.found(it)));
        }
        Ok(all)
    }

    async fn tenants(
        &self,
        team_id: &str,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Vec<Found>> {
        let (order, limit) = (Order::NameAfter(after.unwrap_or_default()), Some(limit));
        self.search(Search { team_id: Some(team_id), order, limit, ..Search::default() }).await
    }

    async fn workspaces(
        &self,
        team_id: &str,
        offset: usize,
        limit: usize,
    ) -> Result<Vec<WorkspaceView>> {
        let (team_id, order, limit) = (Some(team_id), Order::NameAfter(""), Some(limit));
        let page = self
            .store
            .search::<WorkspaceRecord>(Search {
                team_id,
                order,
                offset,
                limit,
                ..Search::default()
            })
            .await?;
        if page.is_empty() {
            return Ok(Vec::new());
        }
        let any_tags = page.iter().map(|it| tags::workspace(&it.document.name)).collect();
        let users = self
            .store
            .search::<Record>(Search { team_id, any_tags, order: Order::Any, ..Search::default() })
            .await?;
        let mut users: HashMap<_, _> = users
            .into_iter()
            .filter_map(|it| Some((it.document.workspace?, it.document.id)))
            .collect();
        let view = |Placed { document: record, .. }: Placed<WorkspaceRecord>| WorkspaceView {
            attached_to: users.remove(&record.name),
            record,
        };
        Ok(page.into_iter().map(view).collect())
    }

    async fn has_sandbox_of(&self, key: &str) -> Result<bool> {
        Ok(self.registry.has_sandbox_of(key).await?
            || is_tag_used(&self.store, tags::template(key)).await?)
    }
}

/// Whether a sandbox of any team has this tag.
pub async fn is_tag_used(store: &Store, tag: String) -> Result<bool> {
    let search = Search { tags: vec![tag], order: Order::Any, limit: Some(1), ..Search::default() };
    Ok(!store.search::<Record>(search).await?.is_empty())
}
