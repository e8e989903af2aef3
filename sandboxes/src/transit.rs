//! The ids about which the store and this host's registry disagree just now.

use std::time::Duration;

use dashmap::DashSet;

#[derive(Default)]
pub struct Transit(DashSet<String>);

pub struct InTransit<'a>(&'a Transit, String);

impl Drop for InTransit<'_> {
    fn drop(&mut self) {
        self.0.0.remove(&self.1);
    }
}

impl Transit {
    pub fn try_begin(&self, id: &str) -> Option<InTransit<'_>> {
        self.0.insert(id.into()).then(|| InTransit(self, id.into()))
    }

    pub(crate) async fn begin(&self, id: &str) -> InTransit<'_> {
        loop {
            match self.try_begin(id) {
                Some(transit) => return transit,
                None => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        }
    }

    /// Waits for those that are in transit now.
    pub async fn settle(&self) {
        let ids: Vec<_> = self.0.iter().map(|id| id.clone()).collect();
        for id in ids {
            self.begin(&id).await;
        }
    }
}
