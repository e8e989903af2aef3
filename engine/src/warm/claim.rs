//! Giving a call a sandbox: a warm member, one on another host, or a cold start.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use simmer_egress::{Gate, Rules};
use simmer_protocol::Language;
use simmer_runtime::{Lifetime, Spawn};
use tokio_util::sync::CancellationToken;

use super::{Member, Pool, Wants};
use crate::admission::Claimant;
use crate::quotas::Amount;
use crate::session::Hold;
use crate::{Activation, Engine, Error, Owner, Result, Session, Source};

impl Engine {
    /// A sandbox for one call, destroyed with the session.
    pub async fn run(
        self: &Arc<Self>,
        owner: &Owner,
        template: Option<&str>,
        language: Option<Language>,
        network: Rules,
        arrived: Instant,
    ) -> Result<Session> {
        let is_cheaper = self.backend.has_one_call_sandboxes();
        let lifetime = if is_cheaper { Lifetime::OneCall } else { Lifetime::Lasting };
        self.run_as(lifetime, owner, template, language, network, arrived).await
    }

    /// Like `run`, for a call that may need what only a lasting sandbox can do.
    pub(crate) async fn run_as(
        self: &Arc<Self>,
        lifetime: Lifetime,
        owner: &Owner,
        template: Option<&str>,
        language: Option<Language>,
        mut network: Rules,
        arrived: Instant,
    ) -> Result<Session> {
        let slot = self.team(&owner.team_id).take_slot(owner.quotas.sandboxes)?;
        let wants = Wants {
            language,
            network: !network.policy.allow_out.is_empty(),
            secrets: !network.secrets.is_empty(),
            lifetime,
            durable: false,
        };
        let pool = self.pool(&owner.team_id, template).await?;
        let _reserved =
            self.reserve(owner, Amount::of_call(&pool.template().image.resources)).await?;
        let (member, source) = self.claim(owner, pool, wants).await?;
        let image = &member.template.image;
        let mut defaults = image.prestart.context.clone();
        if wants.network || wants.secrets {
            self.egress.equip(&mut defaults, &network);
        }
        if wants.network {
            // With nothing denied, `allow_out` is all that it reaches.
            network.policy.deny_out.clear();
            Gate::new(&self.egress, member.machine.id(), network, false)
                .open(&member.machine)
                .await?;
        }
        if let Some(script) = &member.template.settings.claim_cmd {
            let ran = member.machine.agent().run_claim_cmd(script, &defaults).await;
            ran.map_err(|failure| Error::SandboxFailed(failure.to_string()))?;
        }
        Ok(Session {
            activation: Activation::new(source).finish(&image.name, arrived),
            resources: image.resources,
            template: image.name.clone(),
            defaults,
            machine: member.machine.clone(),
            interrupt: CancellationToken::new(),
            arrived,
            hold: Hold::Ephemeral { _member: member, _slot: slot, _reserved },
        })
    }

    pub(crate) async fn claim(
        self: &Arc<Self>,
        owner: &Owner,
        pool: Arc<Pool>,
        wants: Wants,
    ) -> Result<(Member, Source)> {
        if self.is_draining() {
            self.spill_if_warm(owner, &pool).and_then(|()| self.spill_if_room(owner))?;
        }
        pool.note_demand(wants);
        if let Some(member) = pool.take(wants) {
            return Ok((member, Source::Warm));
        }
        self.spill_if_warm(owner, &pool)?;
        match self.start_cold(&owner.team_id, pool, wants).await {
            Err(full @ Error::Overloaded(_)) => self.spill_if_room(owner).and(Err(full)),
            started => Ok((started?, Source::Cold)),
        }
    }

    async fn start_cold(
        self: &Arc<Self>,
        team_id: &str,
        pool: Arc<Pool>,
        wants: Wants,
    ) -> Result<Member> {
        let mut turn = pin!(self.admission.turn_to_start(team_id));
        let _turn = match poll_fn(|task| Poll::Ready(turn.as_mut().poll(task))).await {
            Poll::Ready(turn) => turn?,
            Poll::Pending => {
                pool.state.lock().last_queued = Some(Instant::now());
                turn.await?
            }
        };
        let team_id = team_id.to_owned();
        // The pool may have caught up meanwhile, but this request has waited all the same.
        let start = |engine: Arc<Self>| async move {
            if let Some(member) = pool.take(wants) {
                return Ok(member);
            }
            let (template, prepared) = engine.prepared(&pool).await.map_err(Error::starting)?;
            let claimant = if wants.durable { Claimant::Team(&team_id) } else { Claimant::Call };
            let ticket = engine.admit(&template.image.resources, claimant).await?;
            let [python, javascript] =
                [Language::Python, Language::Javascript].map(|it| wants.language == Some(it));
            let how = Spawn { lifetime: wants.lifetime, background: false, python, javascript };
            engine.start_member(template, &*prepared, ticket, how).await.map_err(Error::starting)
        };
        self.finish(start).await
    }
}
