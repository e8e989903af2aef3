//! One template's pool: claiming from it, and the task that keeps it at its target.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use simmer_common::{Error, Result};
use simmer_protocol::Language;
use simmer_runtime::{Prepared, Spawn};
use simmer_snapshotter::{Settings, Template};
use tokio::sync::{Notify, OnceCell};
use tokio_util::sync::CancellationToken;

use super::bounds::Bounds;
use super::member::Member;
use super::starter::Starter;
use super::stock::{Order, Stock, Wants};
use crate::activation::Source;
use crate::admission::Claimant;

pub struct Pool {
    starter: Arc<Starter>,
    pub(super) stock: Mutex<Stock>,
    /// This is filled once the backend has prepared the stock's template. It is locked second.
    prepared: Mutex<Arc<OnceCell<Arc<dyn Prepared>>>>,
    /// This wakes the task that refills the pool.
    changed: Notify,
    closed: CancellationToken,
}

pub struct PoolStatus {
    pub template: Arc<Template>,
    pub ready: usize,
    pub starting: usize,
    pub target: usize,
    pub min: usize,
    pub max: usize,
    pub error: Option<String>,
    pub zygote_obstacle: Option<String>,
}

fn claimant(team_id: &str, wants: Wants) -> Claimant<'_> {
    if wants.durable { Claimant::Team(team_id) } else { Claimant::Call }
}

impl Pool {
    pub(super) fn new(
        starter: Arc<Starter>,
        template: Arc<Template>,
        min: usize,
        max: usize,
    ) -> Arc<Self> {
        let (closed, stock) =
            (starter.tasks.closing().child_token(), Stock::new(template, min, max));
        let (prepared, changed) = Default::default();
        Arc::new(Self { starter, stock: stock.into(), prepared, changed, closed })
    }

    pub fn template(&self) -> Arc<Template> {
        self.stock.lock().template.clone()
    }

    pub fn status(&self) -> PoolStatus {
        let stock = &mut *self.stock.lock();
        PoolStatus {
            template: stock.template.clone(),
            ready: stock.ready.len(),
            starting: stock.starting(),
            target: stock.target().total(),
            min: stock.min,
            max: stock.max,
            error: stock.failure.as_ref().map(|failure| failure.error.clone()),
            zygote_obstacle: self.prepared.lock().get().and_then(|it| it.zygote_obstacle()),
        }
    }

    pub(super) fn set_template(&self, template: &Arc<Template>) {
        let mut stock = self.stock.lock();
        if !Arc::ptr_eq(&stock.template, template) {
            (stock.template, stock.failure) = (template.clone(), None);
            *self.prepared.lock() = Arc::default();
            stock.ready.clear();
            self.changed.notify_one();
        }
    }

    /// Gives both bounds after a change. One that is left out moves only as far as it must to make
    /// room for the other.
    pub(super) fn changed_bounds(&self, Bounds { min, max }: Bounds) -> Result<(u32, u32)> {
        Settings { min, max, ..Settings::default() }.check()?;
        let stock = self.stock.lock();
        let max = max.unwrap_or((stock.max as u32).max(min.unwrap_or(0)));
        Ok((min.unwrap_or((stock.min as u32).min(max)), max))
    }

    pub(super) fn set_bounds(&self, (min, max): (u32, u32)) {
        let mut stock = self.stock.lock();
        (stock.min, stock.max) = (min as usize, max as usize);
        self.changed.notify_one();
    }

    pub(super) fn drop_members(&self) {
        self.stock.lock().ready.clear();
        self.changed.notify_one();
    }

    pub(super) fn close(&self) {
        self.closed.cancel();
    }

    /// Whether a claim would find a member now.
    pub fn has_member(&self, wants: Wants) -> bool {
        self.stock.lock().find(wants).is_some()
    }

    /// Counts a claim toward the pool's size, whether or not it is served from here.
    pub fn note_demand(&self, wants: Wants) {
        self.stock.lock().note_demand(wants);
        self.changed.notify_one();
    }

    fn take(&self, wants: Wants) -> Option<Member> {
        let mut stock = self.stock.lock();
        self.changed.notify_one();
        loop {
            let index = stock.find(wants)?;
            let member = stock.ready.remove(index)?;
            if !member.machine.has_ended() {
                return Some(member);
            }
        }
    }

    /// Gives a warm member if there is one, and else starts one.
    pub async fn claim(self: &Arc<Self>, team_id: &str, wants: Wants) -> Result<(Member, Source)> {
        self.note_demand(wants);
        let (mut member, source) = match self.take(wants) {
            Some(member) => (member, Source::Warm),
            None => (self.queue_to_start(team_id, wants).await?, Source::Cold),
        };
        member.ticket = member.ticket.take().map(|it| it.held_by(claimant(team_id, wants)));
        if !wants.durable {
            self.starter.admission.charge_to_calls(&member.machine);
        }
        Ok((member, source))
    }

    async fn queue_to_start(self: &Arc<Self>, team_id: &str, wants: Wants) -> Result<Member> {
        let mut permit = pin!(self.starter.admission.permit_to_start(team_id));
        let _permit = match poll_fn(|task| Poll::Ready(permit.as_mut().poll(task))).await {
            Poll::Ready(permit) => permit?,
            Poll::Pending => {
                self.stock.lock().last_queued = Some(Instant::now());
                permit.await?
            }
        };
        let start = self.clone().start_cold(team_id.to_owned(), wants);
        self.starter.tasks.finish(start).await
    }

    async fn start_cold(self: Arc<Self>, team_id: String, wants: Wants) -> Result<Member> {
        // The pool may have caught up meanwhile, but this request has waited all the same.
        if let Some(member) = self.take(wants) {
            return Ok(member);
        }
        let (template, prepared) = self.prepared().await.map_err(Error::starting)?;
        let claimant = claimant(&team_id, wants);
        let ticket = self.starter.admission.admit(&template.image.resources, claimant).await?;
        let [python, javascript] =
            [Language::Python, Language::Javascript].map(|it| wants.language == Some(it));
        let how = Spawn { lifetime: wants.lifetime, background: false, python, javascript };
        self.starter.start(template, &*prepared, ticket, how).await.map_err(Error::starting)
    }

    async fn prepared(&self) -> anyhow::Result<(Arc<Template>, Arc<dyn Prepared>)> {
        let (template, prepared) = {
            let stock = self.stock.lock();
            (stock.template.clone(), self.prepared.lock().clone())
        };
        let prepare = || self.starter.backend.clone().prepare(&template.image);
        let prepared = prepared.get_or_try_init(prepare).await?.clone();
        Ok((template, prepared))
    }

    pub(super) async fn keep_full(self: Arc<Self>) {
        while !self.closed.is_cancelled() {
            let (orders, is_swamped, rest) = {
                let mut stock = self.stock.lock();
                (stock.plan(&self.starter.admission), stock.is_swamped(), stock.rest())
            };
            for order in orders {
                self.starter.tasks.spawn(self.clone().refill(order));
            }
            tokio::select! {
                () = self.changed.notified(), if !is_swamped => {}
                () = tokio::time::sleep(rest) => {}
                () = self.closed.cancelled() => {}
            }
        }
        self.drop_members();
    }

    async fn refill(self: Arc<Self>, order: Order) {
        let lifetime = order.lifetime;
        let made = self.make_member(order).await;
        let mut stock = self.stock.lock();
        // A closed pool wants no member, and its closing may be why there is none.
        if !self.closed.is_cancelled() {
            stock.deliver(lifetime, made);
        }
        self.changed.notify_one();
    }

    async fn make_member(
        &self,
        Order { ticket, lifetime, extras }: Order,
    ) -> anyhow::Result<(Member, Duration)> {
        let (template, prepared) = self.prepared().await?;
        let began = Instant::now();
        // The request that made this gap is running now, and most are done in a moment.
        tokio::time::sleep(Duration::from_millis(2)).await;
        let [python, javascript] =
            [Language::Python, Language::Javascript].map(|it| extras.languages.contains(&it));
        let how = Spawn { lifetime, background: true, python, javascript };
        let mut member = self.starter.start(template, &*prepared, ticket, how).await?;
        self.starter.warm(&mut member, extras).await?;
        Ok((member, began.elapsed()))
    }
}
