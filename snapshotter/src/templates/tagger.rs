//! Moving and removing tags.

use std::collections::BTreeMap;
use std::sync::Arc;

use simmer_common::{Error, Result, Tasks};
use simmer_protocol::unix_ms;
use simmer_store::Store;

use super::distribution::Distribution;
use super::index::{Entry, TemplateIndex};
use super::tags::{DEFAULT_TAG, MAX_TAGS, Tag, check_tags, split_tag, with_tag};
use crate::{Catalog, Template};

pub struct Tagger {
    pub(super) index: Arc<TemplateIndex>,
    pub(super) distribution: Arc<dyn Distribution>,
    pub(super) catalog: Arc<Catalog>,
    pub(super) store: Store,
    pub(super) tasks: Tasks,
}

impl Tagger {
    /// Makes sure that this host serves the version that a tag names, if there is such a tag.
    pub(super) async fn fetch(&self, entry: &Entry, tag: &str) -> Result<()> {
        let version = entry.record.lock().tags.get(tag).map(|it| it.version.clone());
        let is_served = self.index.current(&with_tag(&entry.key, Some(tag))).is_some();
        if let Some(version) = version.filter(|_| !is_served) {
            let _in_use = self.catalog.in_use(&entry.key, &version);
            self.distribution.fetch(&entry.key, &version).await?;
            self.index.follow_tags(entry);
        }
        Ok(())
    }

    fn own_entry(&self, team_id: &str, name: &str) -> Result<Arc<Entry>> {
        self.index.get(team_id, name)?;
        let shared = || Error::Invalid("only a template that the team has built has tags".into());
        self.index.own_entry(team_id, name).ok_or_else(shared)
    }

    /// The caller holds the index's lock for changes.
    async fn change(
        &self,
        entry: &Entry,
        change: impl FnOnce(&mut BTreeMap<String, Tag>),
    ) -> Result<()> {
        let mut record = entry.record.lock().clone();
        change(&mut record.tags);
        if record.tags.len() > MAX_TAGS {
            return Err(Error::Conflict(format!(
                "a template may have {MAX_TAGS} tags: remove one"
            )));
        }
        self.store.put(&record).await?;
        *entry.record.lock() = record;
        self.index.follow_tags(entry);
        Ok(())
    }

    /// Has the tags name a version that this host has. No tags stand for `default`.
    pub(super) async fn point(
        &self,
        template: Arc<Template>,
        build_id: String,
        tags: &[String],
    ) -> Result<Tag> {
        let key = &template.image.name;
        let tag = Tag { version: template.version.clone(), build_id, created_ms: unix_ms() };
        let named: Vec<_> = tags
            .iter()
            .filter(|it| *it != DEFAULT_TAG)
            .map(|it| (it.clone(), tag.clone()))
            .collect();
        let moves_default = tags.is_empty() || named.len() < tags.len();
        if !named.is_empty() {
            self.distribution.offer(&template).await?;
            let _changing = self.index.changing.lock().await;
            let entry =
                self.index.entry_by_key(key).ok_or_else(|| Error::no_such("template", key))?;
            self.change(&entry, |all| all.extend(named)).await?;
        }
        if moves_default && self.index.current(key).is_none_or(|it| it.version != tag.version) {
            self.distribution.publish(template).await?;
        }
        Ok(tag)
    }

    /// Has the tags name the version that `target`, which is `NAME` or `NAME:TAG`, names now.
    pub async fn assign(
        self: &Arc<Self>,
        team_id: &str,
        target: &str,
        tags: Vec<String>,
    ) -> Result<Tag> {
        check_tags(&tags)?;
        if tags.is_empty() {
            return Err(Error::Invalid("name a tag".into()));
        }
        let (name, from) = split_tag(target);
        let (this, entry, from) =
            (self.clone(), self.own_entry(team_id, &name)?, from.unwrap_or(DEFAULT_TAG));
        let Tag { version, build_id, .. } =
            self.index.tags_of(&entry).remove(from).ok_or_else(|| Error::no_such("tag", from))?;
        let assign = async move {
            let _in_use = this.catalog.in_use(&entry.key, &version);
            this.distribution.fetch(&entry.key, &version).await?;
            let tag = this
                .point(this.catalog.load(&entry.key, &version)?.into(), build_id, &tags)
                .await?;
            // A template that was deleted meanwhile must not be left with a current version.
            let _changing = this.index.changing.lock().await;
            if this.index.entry_by_key(&entry.key).is_none() {
                this.distribution.withdraw(&entry.key).await?;
                return Err(Error::no_such("template", &entry.key));
            }
            Ok(tag)
        };
        self.tasks.finish(assign).await
    }

    /// A tag that is not there is no error.
    pub async fn remove(
        self: &Arc<Self>,
        team_id: &str,
        name: &str,
        tags: Vec<String>,
    ) -> Result<()> {
        let (this, entry) = (self.clone(), self.own_entry(team_id, name)?);
        check_tags(&tags)?;
        if tags.iter().any(|tag| tag == DEFAULT_TAG) {
            return Err(Error::Invalid("the tag default can be moved, but not removed".into()));
        }
        let remove = async move {
            let _changing = this.index.changing.lock().await;
            // It may have been deleted meanwhile, and must not be stored again.
            let entry = this
                .index
                .entry_by_key(&entry.key)
                .ok_or_else(|| Error::no_such("template", &entry.key))?;
            this.change(&entry, |all| all.retain(|tag, _| !tags.contains(tag))).await
        };
        self.tasks.finish(remove).await
    }
}
