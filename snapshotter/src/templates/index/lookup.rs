//! Which template a name means to a team.

use std::sync::Arc;

use simmer_common::{Error, Result};
use simmer_protocol::Language;

use super::{Entry, TemplateIndex};
use crate::build::SYSTEM;
use crate::templates::names::{self, BASE, Naming, short, shown_name, stands_for};
use crate::templates::tags::{split_tag, with_tag};
use crate::{HOST, SYSTEM_PREFIX, Template};

impl TemplateIndex {
    pub(super) fn default_name(&self) -> Option<String> {
        let host = || self.naming.defaults_to_host.then(|| HOST.to_owned());
        let only = || {
            let mut names = self.imported().into_iter().filter(|it| it.image.name != HOST);
            names.next().filter(|_| names.next().is_none()).map(|it| it.image.name.clone())
        };
        self.naming.default_template.clone().or_else(host).or_else(only)
    }

    /// Gives the name that a call means when it may have named none.
    pub fn name_or_default(&self, name: Option<&str>) -> String {
        name.map(String::from).or_else(|| self.default_name()).unwrap_or_else(|| BASE.into())
    }

    pub(in crate::templates) fn own_entry(&self, team_id: &str, name: &str) -> Option<Arc<Entry>> {
        let entries = self.entries.lock();
        let own = entries.get(team_id)?;
        own.get(name).or_else(|| own.values().find(|entry| entry.record.lock().id == name)).cloned()
    }

    /// Only a team's own templates have tags, and their names come before the operator's aliases.
    pub(in crate::templates) fn taggable(&self, team_id: &str, name: &str) -> Option<Arc<Entry>> {
        self.own_entry(team_id, name).or_else(|| self.own_entry(team_id, self.alias(name)))
    }

    fn system_entry(&self, name: &str) -> Option<Arc<Entry>> {
        self.own_entry(SYSTEM, name)
            .or_else(|| self.own_entry(SYSTEM, &format!("{SYSTEM_PREFIX}{name}")))
    }

    fn shared(&self, key: &str) -> Option<Arc<Template>> {
        self.current(key).filter(|template| template.team_id().is_none())
    }

    pub(in crate::templates) fn entry(&self, team_id: &str, name: &str) -> Result<Arc<Entry>> {
        let is_imported = self.shared(name).is_some_and(|template| template.built.is_none());
        let system = || self.system_entry(name).filter(|_| !is_imported);
        self.own_entry(team_id, name)
            .or_else(system)
            .ok_or_else(|| Error::no_such("template", name))
    }

    /// Gives the name that the operator has put in place of this one.
    pub(in crate::templates) fn alias<'a>(&'a self, name: &'a str) -> &'a str {
        let Naming { aliases, default_template, .. } = &self.naming;
        let given = aliases.iter().find(|(alias, _)| stands_for(alias, name)).map(|(_, to)| to);
        let stands_for_base = short(name) == BASE && self.shared(BASE).is_none();
        given.or(default_template.as_ref().filter(|_| stands_for_base)).map_or(name, String::as_str)
    }

    /// Gives the current version, or else the entry of a template that is not built yet.
    pub(in crate::templates) fn find(
        &self,
        team_id: &str,
        name: &str,
    ) -> std::result::Result<Arc<Template>, Option<Arc<Entry>>> {
        let (name, tag) = split_tag(name);
        let name = &*name;
        if tag.is_some() {
            let entry = self.taggable(team_id, name).ok_or(None)?;
            return self.current(&with_tag(&entry.key, tag)).ok_or(None);
        }
        let current = |entry: Arc<Entry>| self.current(&entry.key).ok_or(Some(entry));
        if let Some(entry) = self.own_entry(team_id, name) {
            return current(entry);
        }
        if let Some(imported) = self.shared(name).filter(|template| template.built.is_none()) {
            return Ok(imported);
        }
        let system_key = self.system_entry(name).map(|entry| entry.key.clone());
        let name = self.alias(system_key.as_deref().unwrap_or(name));
        match (self.own_entry(team_id, name), self.shared(short(name))) {
            (Some(entry), _) => current(entry),
            (None, Some(template)) => Ok(template),
            (None, None) => current(self.system_entry(name).ok_or(None)?),
        }
    }

    /// Whether the name means the system template, and nothing of the team's or the operator's.
    pub fn is_system(&self, team_id: &str, name: &str) -> bool {
        let is_systems = |entry: Arc<Entry>| entry.record.lock().team_id == SYSTEM;
        self.entry(team_id, name).is_ok_and(is_systems) && self.alias(name) == name
    }

    pub fn ready(&self, team_id: &str, name: &str) -> Option<Arc<Template>> {
        self.find(team_id, name).ok()
    }

    /// Whether `name` could come to mean the template with this key.
    pub(in crate::templates) fn may_mean(&self, team_id: &str, name: &str, key: &str) -> bool {
        let is_it = |name: &str| stands_for(key, name) || key == names::key(team_id, name);
        is_it(name)
            || is_it(self.alias(name))
            || self.entry(team_id, name).is_ok_and(|it| it.key == key)
    }

    /// Whether `name` means the template with this tagged key, in whichever version.
    pub fn means(&self, team_id: &str, name: &str, key: &str) -> bool {
        match self.ready(team_id, name) {
            Some(template) => template.tagged_key() == key,
            None => stands_for(shown_name(key), name),
        }
    }

    /// A claim for cells asks its pool for this, so that the pool goes on starting its kernels.
    pub fn kernel_language(&self, team_id: &str, name: Option<&str>) -> Option<Language> {
        let template = self.ready(team_id, &self.name_or_default(name))?;
        template.image.prestart.languages.iter().copied().find(|it| *it == Language::Ipython)
    }
}
