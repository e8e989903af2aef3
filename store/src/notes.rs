//! Small documents that belong to a sandbox and go with it. They are kept apart from its record, which is
//! read and written far more often.

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Store;
use crate::sql::sql;

impl Store {
    pub async fn note<T: DeserializeOwned + Default>(
        &self,
        sandbox_id: &str,
        name: &str,
    ) -> Result<T> {
        let query =
            sql!("SELECT note FROM notes WHERE sandbox_id = $1 AND name = $2", sandbox_id, name);
        self.run(&[query])
            .await?
            .first()
            .map_or_else(|| Ok(T::default()), |row| row.json(0, "notes"))
    }

    /// This does nothing once the sandbox has been deleted.
    pub async fn set_note(
        &self,
        sandbox_id: &str,
        name: &str,
        note: &impl Serialize,
    ) -> Result<()> {
        let text = "INSERT INTO notes SELECT id, $2, $3 FROM sandboxes WHERE id = $1 \
                    ON CONFLICT (sandbox_id, name) DO UPDATE SET note = excluded.note";
        self.run(&[sql!(text, sandbox_id, name, &*serde_json::to_string(note)?)]).await.map(drop)
    }

    pub async fn delete_note(&self, sandbox_id: &str, name: &str) -> Result<()> {
        let delete =
            sql!("DELETE FROM notes WHERE sandbox_id = $1 AND name = $2", sandbox_id, name);
        self.run(&[delete]).await.map(drop)
    }
}
