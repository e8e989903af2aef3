//! Making one member, and getting it ready for its claim.

use std::sync::Arc;

use anyhow::Result;
use simmer_common::{Error, Tasks, new_id};
use simmer_egress::Egress;
use simmer_protocol::Prestart;
use simmer_runtime::{Backend, Image, Lifetime, Phases, Prepared, Resources, Spawn, Started};
use simmer_snapshotter::Template;

use super::member::{Extras, Member, Reaper};
use crate::admission::{Admission, Claimant, Ticket};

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

    pub(super) async fn resize(
        &self,
        member: &mut Member,
        team_id: &str,
        size: &Resources,
    ) -> simmer_common::Result<bool> {
        let (machine, usual) = (&member.machine, &member.template.image.resources);
        if size.disk_mib != usual.disk_mib {
            return Ok(false);
        }
        member.ticket = Some(self.admission.admit_resized(usual, size, team_id).await?);
        if size.vcpu != usual.vcpu {
            // A waiting interpreter has counted the CPUs.
            machine.agent().drop_spares().await;
        }
        Ok(machine.resize(size).await?)
    }

    pub(super) async fn start_sized(
        &self,
        team_id: &str,
        template: &Arc<Template>,
        size: Resources,
    ) -> simmer_common::Result<(Member, Option<String>)> {
        let _permit = self.admission.permit_to_start(team_id).await?;
        let ticket = self.admission.admit(&size, Claimant::Team(team_id)).await?;
        let image = Image { resources: size, ..template.image.clone() };
        let machine = self.backend.start_blank(&new_id(), &image).await.map_err(Error::starting)?;
        let member =
            Member::new(machine, Lifetime::Lasting, template.clone(), ticket, self.reaper.clone());
        let warning = Started::from_files(member.machine.clone(), &image).await.warning;
        Ok((member, warning))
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
