//! Sending a claim to a host that can serve it sooner.

use super::Destination;
use crate::{Engine, Error, Owner, Pool, Result};

/// What a call allows when the pool here is empty.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Spill {
    #[default]
    Never,
    Allowed,
    /// It was spilled here, and goes back unless a member is warm.
    WarmOnly,
}

fn spill(peer: Option<&simmer_cluster::Peer>, warm_only: bool) -> Result<()> {
    peer.map_or(Ok(()), |peer| {
        Err(Error::Elsewhere(Destination::Peer { id: peer.id.clone(), warm_only }))
    })
}

impl Engine {
    pub(crate) fn spill_if_warm(&self, owner: &Owner, pool: &Pool) -> Result<()> {
        match (self.cluster(), owner.spill) {
            (Some(cluster), Spill::Allowed) => {
                spill(cluster.roster().warmest(&pool.template().image.name), true)
            }
            (_, Spill::WarmOnly) => Err(Error::Elsewhere(Destination::Back)),
            _ => Ok(()),
        }
    }

    pub(crate) fn spill_if_room(&self, owner: &Owner) -> Result<()> {
        let cluster = self.cluster().filter(|_| owner.spill == Spill::Allowed);
        cluster.map_or(Ok(()), |cluster| spill(cluster.roster().roomiest(), false))
    }
}
