//! Encrypting `env_vars` as they are stored, and those that an earlier release stored plain.

use std::sync::Arc;
use std::time::Duration;

use simmer_egress::secrets::Variables;
use simmer_store::Placed;

use crate::{Engine, Error, Record, Result, Snapshot};

/// In the JSON of a record that has plain variables.
const PLAIN: &str = r#""env_vars":{""#;
const AGAIN_AFTER: Duration = Duration::from_secs(5);

impl Engine {
    /// During a rolling upgrade, a host that is yet to be upgraded could not read the record.
    fn may_seal(&self) -> bool {
        self.cluster().is_none_or(|cluster| {
            cluster.roster().others().all(|peer| peer.report.opens_variables || peer.is_down())
        })
    }

    pub(crate) async fn seal(&self, team_id: &str, variables: &mut Variables) -> Result<()> {
        if variables.needs_sealing() && self.may_seal() {
            self.egress.vault.seal_variables(team_id, variables).await?;
        }
        Ok(())
    }

    /// Returns how many records it has changed.
    async fn seal_what_is_plain(&self) -> Result<usize> {
        let own =
            self.sandboxes.iter().filter(|it| it.state.lock().record.env_vars.needs_sealing());
        let own: Vec<_> = own.map(|sandbox| sandbox.clone()).collect();
        for sandbox in &own {
            match self.save(sandbox, |_| {}).await {
                Err(Error::NotFound(_) | Error::Elsewhere(_)) => {}
                saved => saved?,
            }
        }
        let mut count = own.len();
        let teams: Vec<_> = self.teams.iter().map(|team| team.key().clone()).collect();
        for Snapshot { team_id, id, env_vars, .. } in
            teams.iter().flat_map(|id| self.snapshots(id, None)).collect::<Vec<_>>()
        {
            if env_vars.needs_sealing()
                && let Ok((mut snapshot, _changing)) = self.change_snapshot(&team_id, &id).await
            {
                self.seal(&team_id, &mut snapshot.env_vars).await?;
                self.store.replace(&snapshot).await?;
                self.index_snapshot(snapshot);
                count += 1;
            }
        }
        if self.cluster.is_some() {
            for Placed { document: mut record, .. } in
                self.store.unowned_with::<Record>(PLAIN).await?
            {
                self.seal(&record.team_id, &mut record.env_vars).await?;
                self.store.save_unowned(&record).await?;
                count += 1;
            }
        }
        Ok(count)
    }
}

pub async fn seal_what_was_stored(engine: Arc<Engine>) {
    let rounds = async {
        let mut has_changed = false;
        loop {
            let round =
                if engine.may_seal() { Some(engine.seal_what_is_plain().await) } else { None };
            match round {
                Some(Ok(0)) => break,
                Some(Ok(_)) => {
                    has_changed = true;
                    continue;
                }
                Some(Err(error)) => tracing::error!(%error, "cannot encrypt stored env_vars yet"),
                None => {}
            }
            tokio::time::sleep(AGAIN_AFTER).await;
        }
        if has_changed {
            match engine.store.scrub().await {
                Ok(()) => tracing::info!("encrypted the stored env_vars"),
                Err(error) => {
                    tracing::error!(%error, "old env_vars may remain in the database's file")
                }
            }
        }
    };
    engine.closing.run_until_cancelled(rounds).await;
}
