//! A pool for each template that has a current version, and sandboxes for one call.

use std::collections::BTreeMap;
use std::mem::take;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use async_trait::async_trait;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use simmer_common::{Error, Result};
use simmer_egress::{Gate, Rules};
use simmer_protocol::Language;
use simmer_runtime::{Lifetime, Resources, blocking};
use simmer_snapshotter::{Catalog, Current, Settings, Template, TemplateIndex, shown_name};
use simmer_store::{Amounts, Consumer, UsageLog};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::bounds::{Bounds, KeptBounds};
use super::member::Member;
use super::pool::{Pool, PoolStatus};
use super::starter::Starter;
use super::stock::Wants;
use crate::activation::{Activation, Source};
use crate::admission::Reclaim;
use crate::meter::Reading;
use crate::quotas::{Ledger, Owner, Reservation, Slot};
use crate::session::{Session, Tenure};

const DEFAULT_MIN: usize = 4;
const DEFAULT_MAX: usize = 32;
const BUILT_MAX: usize = 8;

pub struct Pools {
    starter: Arc<Starter>,
    ledger: Arc<Ledger>,
    usage: UsageLog,
    catalog: Arc<Catalog>,
    state: Mutex<State>,
    kept_bounds: Arc<KeptBounds>,
    resizing: tokio::sync::Mutex<()>,
    was_ready: AtomicBool,
}

struct State {
    /// Each is under its template's key.
    pools: BTreeMap<String, Arc<Pool>>,
    /// This is `None` until the pools are started.
    templates: Option<watch::Receiver<BTreeMap<String, Current>>>,
}

/// What a call needs of a sandbox that is destroyed when the call ends.
pub struct Run {
    pub language: Option<Language>,
    pub network: Rules,
    /// Whether it does what only a lasting sandbox can, such as mounting a workspace.
    pub needs_lasting: bool,
    /// Whether it is for the gateway's own work, which takes none of the team's sandboxes.
    pub is_internal: bool,
    pub arrived: Instant,
}

struct OneCall {
    member: Member,
    team_id: String,
    claimed: Reading,
    gate: Option<Arc<Gate>>,
    usage: UsageLog,
    _slot: Option<Slot>,
    _reserved: Option<Reservation>,
}

impl Tenure for OneCall {
    fn is_lasting(&self) -> bool {
        false
    }
}

impl Drop for OneCall {
    fn drop(&mut self) {
        let (Member { machine, template, .. }, team_id) = (&self.member, take(&mut self.team_id));
        let used = self.claimed.advance(&**machine, template.image.resources.memory_mib);
        let egress_bytes = self.gate.as_ref().map_or(0, |gate| gate.traffic());
        let (sandbox_id, template) = (String::new(), template.image.name.clone());
        let consumer = Consumer { team_id, sandbox_id, tenant: None, template };
        self.usage.add(consumer, Amounts { egress_bytes, runs: 1, ..used });
    }
}

/// Gives the bounds that the settings file and the flags say.
fn configured(catalog: &Catalog, key: &str) -> Bounds {
    let Settings { min, max, .. } = catalog.overrides(key);
    Bounds { min, max }
}

impl Pools {
    pub fn new(
        data_dir: &Path,
        starter: Starter,
        ledger: Arc<Ledger>,
        usage: UsageLog,
        catalog: Arc<Catalog>,
    ) -> anyhow::Result<Arc<Self>> {
        let pools = Arc::new(Self {
            kept_bounds: KeptBounds::open(data_dir, |key| configured(&catalog, key))?.into(),
            state: State { pools: BTreeMap::new(), templates: None }.into(),
            starter: starter.into(),
            resizing: Default::default(),
            was_ready: false.into(),
            ledger,
            usage,
            catalog,
        });
        pools.starter.admission.reclaim_from(Arc::downgrade(&pools) as _);
        Ok(pools)
    }

    /// From here on the pools follow the templates. Call it after the last gateway's leftovers are swept.
    pub fn start(self: &Arc<Self>, templates: &TemplateIndex) {
        let (this, mut changes) = (self.clone(), templates.watch());
        changes.mark_changed();
        self.state.lock().templates = Some(changes.clone());
        self.starter.tasks.spawn_loop(async move {
            while changes.changed().await.is_ok() {
                drop(this.pools());
            }
        });
    }

    /// Catches up with the templates first, so that no call misses a change that it has seen.
    fn pools(&self) -> MappedMutexGuard<'_, BTreeMap<String, Arc<Pool>>> {
        let mut state = self.state.lock();
        let State { pools, templates } = &mut *state;
        if let Some(templates) = templates.as_mut().filter(|it| it.has_changed().unwrap_or(false)) {
            let current = templates.borrow_and_update().clone();
            for (key, pool) in pools.extract_if(.., |key, _| !current.contains_key(key)) {
                self.close(key, &pool);
            }
            for (key, current) in current {
                let pool = pools.entry(key).or_insert_with(|| self.open(&current));
                pool.set_template(&current.template);
            }
        }
        MutexGuard::map(state, |state| &mut state.pools)
    }

    fn open(&self, Current { template, is_default }: &Current) -> Arc<Pool> {
        let (min, max) = match (is_default, &template.built) {
            (true, _) => (DEFAULT_MIN, DEFAULT_MAX),
            (false, Some(_)) => (0, BUILT_MAX),
            (false, None) => (0, 0),
        };
        let (pool, key) =
            (Pool::new(self.starter.clone(), template.clone(), min, max), &template.tagged_key());
        let bounds = self.kept_bounds.of(key).unwrap_or_else(|| configured(&self.catalog, key));
        match pool.changed_bounds(bounds) {
            Ok(bounds) => pool.set_bounds(bounds),
            Err(error) => tracing::error!(template = key, %error, "a pool keeps its default size"),
        }
        metrics::counter!("simmer_pool_failures_total", "template" => key.clone()).increment(0);
        self.starter.tasks.spawn(pool.clone().keep_full());
        pool
    }

    fn close(&self, key: String, pool: &Pool) {
        pool.close();
        // A series cannot be withdrawn, and its last value could keep an alert firing.
        for name in ["simmer_pool_ready", "simmer_pool_target"] {
            metrics::gauge!(name, "template" => key.clone()).set(0);
        }
        let kept = self.kept_bounds.clone();
        self.starter.tasks.spawn(async move {
            if let Err(error) = blocking(move || kept.forget(&key)).await {
                tracing::warn!(
                    error = format!("{error:#}"),
                    "a deleted pool's bounds stay on disk"
                );
            }
        });
    }

    /// Fails if the template has just been deleted.
    pub fn of(&self, template: &Template) -> Result<Arc<Pool>> {
        let key = &template.tagged_key();
        self.pools().get(key).cloned().ok_or_else(|| Error::no_such("template", shown_name(key)))
    }

    /// They are sorted by name.
    pub fn list(&self) -> Vec<PoolStatus> {
        self.pools().values().map(|pool| pool.status()).collect()
    }

    /// Whether the pools have first filled. Templates that come later do not take that back.
    pub fn is_ready(&self) -> bool {
        if self.pools().values().all(|pool| pool.stock.lock().has_filled) {
            self.was_ready.store(true, Relaxed);
        }
        self.was_ready.load(Relaxed)
    }

    /// The new bounds outlast the gateway.
    pub async fn resize(self: &Arc<Self>, pool: Arc<Pool>, change: Bounds) -> Result<()> {
        let this = self.clone();
        let resize = async move {
            let (_resizing, key) = (this.resizing.lock().await, pool.template().tagged_key());
            let (min, max) = pool.changed_bounds(change)?;
            let (kept, configured) = (this.kept_bounds.clone(), configured(&this.catalog, &key));
            blocking(move || {
                kept.keep(&key, Bounds { min: Some(min), max: Some(max) }, configured)
            })
            .await?;
            pool.set_bounds((min, max));
            Ok(())
        };
        self.starter.tasks.finish(resize).await
    }

    pub fn replace_members(&self) {
        for pool in self.pools().values() {
            pool.drop_members();
        }
    }

    /// Gives the cheapest lifetime that will do for one call.
    pub fn lifetime_for_call(&self) -> Lifetime {
        if self.starter.backend.has_one_call_sandboxes() {
            Lifetime::OneCall
        } else {
            Lifetime::Lasting
        }
    }

    /// Claims a member that can last, and gives it a size of its own. If that cannot be done to one that runs,
    /// another is booted. Also returns any warning about its start.
    pub async fn claim_sized(
        &self,
        team_id: &str,
        template: &Arc<Template>,
        size: Resources,
        wants: Wants,
    ) -> Result<(Member, Source, Option<String>)> {
        let (usual, starter) = (template.image.resources, &self.starter);
        if size == usual || (starter.backend.resizes_at_once() && size.disk_mib == usual.disk_mib) {
            let (mut member, source) = self.of(template)?.claim(team_id, wants).await?;
            if size == usual || starter.resize(&mut member, team_id, &size).await? {
                return Ok((member, source, None));
            }
        }
        let (member, warning) = starter.start_sized(team_id, template, size).await?;
        Ok((member, Source::Cold, warning))
    }

    /// Gives a sandbox that is destroyed with the session.
    pub async fn run(&self, owner: &Owner, template: &Template, run: Run) -> Result<Session> {
        let Run { language, mut network, needs_lasting, is_internal, arrived } = run;
        let wants = Wants {
            language,
            network: !network.policy.allow_out.is_empty(),
            secrets: !network.secrets.is_empty(),
            lifetime: if needs_lasting { Lifetime::Lasting } else { self.lifetime_for_call() },
            durable: false,
        };
        let take_slot = || self.ledger.take_slot(&owner.team_id, owner.quotas.sandboxes);
        let _slot = (!is_internal).then(take_slot).transpose()?;
        let _reserved = self.ledger.reserve_for_call(owner, &template.image.resources).await?;
        let (member, source) = self.of(template)?.claim(&owner.team_id, wants).await?;
        let (machine, image, egress) =
            (&member.machine, &member.template.image, &self.starter.egress);
        let (claimed, mut gate) = (Reading::of(&**machine), None);
        let mut defaults = image.prestart.context.clone();
        if wants.network || wants.secrets {
            egress.equip(&mut defaults, &network);
        }
        if wants.network {
            // With nothing denied, `allow_out` is all that the sandbox reaches.
            network.policy.deny_out.clear();
            simmer_egress::serve(
                gate.insert(Gate::new(egress, machine.id(), network, false)),
                machine,
            )
            .await?;
        }
        if let Some(script) = &member.template.settings.claim_cmd {
            let ran = machine.agent().run_claim_cmd(script, &defaults).await;
            ran.map_err(|failure| Error::SandboxFailed(failure.to_string()))?;
        }
        Ok(Session {
            activation: Activation::new(source).finish(&member.template.tagged_key(), arrived),
            resources: image.resources,
            template: image.name.clone(),
            defaults,
            machine: machine.clone(),
            interrupt: CancellationToken::new(),
            arrived,
            tenure: Box::new(OneCall {
                member,
                team_id: owner.team_id.clone(),
                claimed,
                gate,
                usage: self.usage.clone(),
                _slot,
                _reserved,
            }),
        })
    }

    pub fn report_gauges(&self) {
        let (mut warm, mut starting) = (0, 0);
        for pool in self.list() {
            let labels = [("template", pool.template.tagged_key())];
            metrics::gauge!("simmer_pool_ready", &labels).set(pool.ready as f64);
            metrics::gauge!("simmer_pool_target", &labels).set(pool.target as f64);
            (warm, starting) = (warm + pool.ready, starting + pool.starting);
        }
        let ephemeral = self.starter.reaper.members().saturating_sub(warm + starting);
        metrics::gauge!("simmer_sandboxes", "state" => "warm").set(warm as f64);
        metrics::gauge!("simmer_sandboxes", "state" => "ephemeral").set(ephemeral as f64);
    }
}

#[async_trait]
impl Reclaim for Pools {
    /// Waits for a teardown that is under way, or else gives up a member of the fullest pool.
    async fn free_some(&self) -> bool {
        let reaper = &self.starter.reaper;
        if reaper.wait_for_one().await {
            return true;
        }
        let fullest =
            self.pools().values().max_by_key(|pool| pool.stock.lock().ready.len()).cloned();
        // The pool is not told, or it would take the memory back at once.
        fullest.is_some_and(|pool| pool.stock.lock().ready.pop_back().is_some())
            && reaper.wait_for_one().await
    }
}
