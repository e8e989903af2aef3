//! Listing the sandboxes of every host.

use std::sync::Arc;

use simmer_store::{Placed, Search};

use crate::lasting::Holder;
use crate::{Engine, Place, Record, Result, Sandbox, Status, View};

/// Something that records can be searched by.
pub fn tag(kind: &str, value: &str) -> String {
    format!("{kind} {value}")
}

/// A sandbox of this host, or what the store says of another's.
pub enum Found {
    Here(Arc<Sandbox>),
    There(Box<View>),
}

impl Found {
    pub fn view(&self) -> View {
        match self {
            Self::Here(sandbox) => sandbox.view(),
            Self::There(view) => (**view).clone(),
        }
    }

    /// Cheaper than `view`, since it copies nothing.
    pub fn judge<T>(&self, judge: impl FnOnce(&Record, Status) -> T) -> T {
        match self {
            Self::Here(sandbox) => {
                let state = sandbox.state.lock();
                judge(&state.record, state.status())
            }
            Self::There(view) => judge(&view.record, view.status),
        }
    }
}

impl Engine {
    pub(crate) fn found(&self, Placed { document: record, owner }: Placed<Record>) -> Found {
        if let Some(sandbox) = self.any_sandbox(&record.id) {
            return Found::Here(sandbox);
        }
        let status = record.paused.map_or(Status::Active, |_| Status::Paused);
        let paused_in = record.is_away.then_some(Place::Storage);
        Found::There(View { record, status, paused_in, holder: Holder::Other(owner) }.into())
    }

    pub(crate) async fn search(&self, search: Search<'_>) -> Result<Vec<Found>> {
        Ok(self.store.search(search).await?.into_iter().map(|it| self.found(it)).collect())
    }
}
