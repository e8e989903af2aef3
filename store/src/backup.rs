//! Copying a single host's records while its gateway runs.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result};

use crate::sql::sql;
use crate::{Document, Store, sqlite};

impl Store {
    /// Gives the empty folder `to` a database that is as this one was at one instant, and opens it.
    pub async fn copy_into(&self, to: &Path) -> Result<Self> {
        let file = to.join(sqlite::FILE);
        let path = file.to_str().context("the data folder's path is not UTF-8")?;
        self.read_aside(sql!("VACUUM INTO $1", path)).await?;
        Self::open(to).await
    }

    /// Makes these the only records of their kind.
    pub async fn keep_only<D: Document>(&self, documents: &[D]) -> Result<()> {
        let kept: HashSet<_> = documents.iter().map(D::id).collect();
        for other in self.all::<D>().await?.iter().filter(|it| !kept.contains(it.id())) {
            self.delete::<D>(other.id()).await?;
        }
        for batch in documents.chunks(500) {
            self.put_all(batch).await?;
        }
        Ok(())
    }
}
