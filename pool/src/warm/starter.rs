//! Making one member, and getting it ready for its claim.

use std::sync::Arc;

use anyhow::Result;
use simmer_common::{Tasks, new_id};
use simmer_egress::Egress;
use simmer_protocol::Prestart;
use simmer_runtime::{Backend, Phases, Prepared, Spawn};
use simmer_snapshotter::Template;

use super::member::{Extras, Member, Reaper};
use crate::admission::{Admission, Ticket};

pub struct Starter {
    pub(super) backend: Arc<dyn Backend>,
    pub(super) admission: Arc<Admission>,
    pub(super) egress: Arc<Egress>,
    pub(super) reaper: Arc<Reaper>,
    pub(super) tasks: Tasks,
}

impl Starter {
    pub fn new(
        backend: Arc<dyn Backend>,
        admission: Arc<Admission>,
        egress: Arc<Egress>,
        tasks: Tasks,
    ) -> Self {
        Self { backend, admission, egress, reaper: Reaper::new(tasks.clone()), tasks }
    }

    pub(super) async fn start(
        &self,
        template: Arc<Template>,
        prepared: &dyn Prepared,
        ticket: Ticket,
        how: Spawn,
    ) -> Result<Member> {
        let mut whole = Phases::new(&template.image.name);
        let machine = prepared.spawn(&new_id(), how).await?;
        whole.finish("total");
        Ok(Member::new(machine, how.lifetime, template, ticket, self.reaper.clone()))
    }

    pub(super) async fn warm(&self, member: &mut Member, extras: Extras) -> Result<()> {
        let (machine, image) = (&member.machine, &member.template.image);
        let mut phases = Phases::new(&image.name);
        let prestart = Prestart {
            languages: extras.languages.clone(),
            rehearse: extras.rehearsed,
            only_languages: !extras.shell,
            ..image.prestart.clone()
        };
        if extras.network {
            // A claim that needs the network tries again, and reports the failure.
            let _ = machine.prepare_network().await;
        }
        let trust = self.egress.trust(extras.secrets).filter(|_| extras.network);
        machine.agent().warm(&prestart, trust).await?;
        if extras.durable {
            machine.make_durable().await?;
        }
        machine.set_background(false)?;
        member.extras = extras;
        phases.finish("warm");
        Ok(())
    }
}
