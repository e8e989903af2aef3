//! What a pool holds and has been asked for, and from that, which members it should make or drop.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use simmer_protocol::Language;
use simmer_runtime::{Lifetime, cores};
use simmer_snapshotter::Template;

use super::member::{Extras, Member};
use super::mix::{Demand, Mix};
use super::sizer::Sizer;
use crate::admission::{Admission, Ticket};

/// After this long with no claim, there is CPU to spare for every interpreter.
const QUIET: Duration = Duration::from_secs(2);
/// Under traffic, only the extras that were asked for this recently are made ready.
const IN_DEMAND: Duration = Duration::from_secs(10);
/// Trust and a durable disk cost writes, so not even a quiet pool adds them unless asked this recently.
const IN_USE: Duration = Duration::from_secs(600);
/// While requests queue for cold starts, a member for one of them would cost more and save no wait.
const SWAMPED: Duration = Duration::from_millis(20);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(30);

/// A pool that is as it should be looks this seldom for dead members and fading demand.
const AT_REST: Duration = Duration::from_secs(5);

/// What a claim is about to use.
#[derive(Debug, Clone, Copy)]
pub struct Wants {
    pub language: Option<Language>,
    pub network: bool,
    pub secrets: bool,
    pub lifetime: Lifetime,
    /// Whether it will be kept beyond the call.
    pub durable: bool,
}

/// A member to make.
pub struct Order {
    pub ticket: Ticket,
    pub lifetime: Lifetime,
    pub extras: Extras,
}

pub struct Stock {
    pub template: Arc<Template>,
    pub ready: VecDeque<Member>,
    pub min: usize,
    pub max: usize,
    pub has_filled: bool,
    pub failure: Option<Failure>,
    /// When a request last had to queue for a cold start.
    pub last_queued: Option<Instant>,
    epoch: Instant,
    lasting: Supply,
    one_call: Supply,
    last_claim: Option<Instant>,
    last_asked: BTreeMap<Language, Instant>,
    last_networked: Option<Instant>,
    last_with_secrets: Option<Instant>,
    last_durable: Option<Instant>,
}

/// Why the last refill failed.
pub struct Failure {
    pub error: String,
    wait: Duration,
    retry_at: Instant,
}

/// The members of one lifetime.
struct Supply {
    starting: usize,
    sizer: Sizer,
}

impl Stock {
    pub fn new(template: Arc<Template>, min: usize, max: usize) -> Self {
        let [lasting, one_call] =
            [(); 2].map(|()| Supply { starting: 0, sizer: Sizer::new(cores()) });
        Self {
            template,
            ready: VecDeque::new(),
            min,
            max,
            has_filled: false,
            failure: None,
            last_queued: None,
            epoch: Instant::now(),
            lasting,
            one_call,
            last_claim: None,
            last_asked: BTreeMap::new(),
            last_networked: None,
            last_with_secrets: None,
            last_durable: None,
        }
    }

    fn supply(&mut self, lifetime: Lifetime) -> &mut Supply {
        match lifetime {
            Lifetime::Lasting => &mut self.lasting,
            Lifetime::OneCall => &mut self.one_call,
        }
    }

    pub fn starting(&self) -> usize {
        self.lasting.starting + self.one_call.starting
    }

    pub fn count_ready(&self, lifetime: Lifetime) -> usize {
        self.ready.iter().filter(|member| member.lifetime == lifetime).count()
    }

    /// Gives what the pool should hold.
    pub fn target(&mut self) -> Mix {
        let now = self.epoch.elapsed();
        let (lasting, one_call) = (self.lasting.sizer.needed(now), self.one_call.sizer.needed(now));
        let total = (lasting + one_call).min(self.max).max(self.min);
        Mix::of(total, Demand { lasting, one_call }, self.is_quiet())
    }

    pub fn note_demand(&mut self, Wants { language, network, secrets, lifetime, durable }: Wants) {
        let (now, since_epoch, max) = (Instant::now(), self.epoch.elapsed(), self.max);
        self.supply(lifetime).sizer.claimed(since_epoch, max);
        self.last_claim = Some(now);
        self.last_with_secrets = secrets.then_some(now).or(self.last_with_secrets);
        self.last_durable = durable.then_some(now).or(self.last_durable);
        self.last_networked = network.then_some(now).or(self.last_networked);
        self.last_asked.insert(language.unwrap_or(Language::Bash), now);
    }

    /// Finds the longest-waiting member that will do, preferring one that has the language started.
    pub fn find(&mut self, Wants { language, lifetime, .. }: Wants) -> Option<usize> {
        let takes_any = lifetime == Lifetime::OneCall
            && self.target().spares_a_lasting(self.count_ready(Lifetime::Lasting));
        let fits = |member: &Member| takes_any || member.lifetime == lifetime;
        let suits = |member: &Member| {
            fits(member) && language.is_some_and(|it| member.extras.languages.contains(&it))
        };
        self.ready.iter().position(suits).or_else(|| self.ready.iter().position(fits))
    }

    fn is_quiet(&self) -> bool {
        self.last_claim.is_none_or(|claim| claim.elapsed() > QUIET)
    }

    pub fn is_swamped(&self) -> bool {
        self.last_queued.is_some_and(|then| then.elapsed() < SWAMPED)
    }

    fn extras(&self, lifetime: Lifetime, target: Mix) -> Extras {
        let is_wanted = |asked: Option<&Instant>| {
            self.is_quiet() || asked.is_some_and(|at| at.elapsed() < IN_DEMAND)
        };
        let is_lasting = lifetime == Lifetime::Lasting;
        // Cells need a sandbox that lasts.
        let is_of_use = |language: &Language| is_lasting || *language != Language::Ipython;
        let all = self.template.image.prestart.languages.iter().copied().filter(is_of_use);
        Extras {
            languages: all.filter(|language| is_wanted(self.last_asked.get(language))).collect(),
            shell: is_wanted(self.last_asked.get(&Language::Bash)),
            // A pool that is falling behind gains more from the next member.
            rehearsed: self.is_quiet() || 2 * (self.ready.len() + 1) > target.total(),
            secrets: self.last_with_secrets.is_some_and(|at| at.elapsed() < IN_USE),
            durable: is_lasting
                && self
                    .last_durable
                    .is_some_and(|at| is_wanted(Some(&at)) && at.elapsed() < IN_USE),
            network: is_wanted(self.last_networked.as_ref()),
        }
    }

    fn lacks_lasting(&self, target: Mix) -> bool {
        self.count_ready(Lifetime::Lasting) + self.lasting.starting < target.lasting
    }

    /// Finds a member of a full pool that should make room for a better one.
    fn unwanted(&self, target: Mix) -> Option<usize> {
        let first = |lifetime| self.ready.iter().position(|member| member.lifetime == lifetime);
        if self.lacks_lasting(target) {
            return first(Lifetime::OneCall);
        }
        if !self.is_quiet() || self.starting() > 0 {
            return None;
        }
        if self.count_ready(Lifetime::Lasting) > target.lasting {
            return first(Lifetime::Lasting);
        }
        self.ready.iter().position(|member| member.extras != self.extras(member.lifetime, target))
    }

    /// Drops the members that should go, and returns what to start now.
    pub fn plan(&mut self, admission: &Admission) -> Vec<Order> {
        let target = self.target();
        self.ready.truncate(target.total());
        if self.is_quiet() {
            self.ready.retain(|member| !member.machine.has_ended());
        }
        let is_full = |stock: &Self| stock.ready.len() + stock.starting() >= target.total();
        if is_full(self)
            && self.failure.is_none()
            && let Some(index) = self.unwanted(target)
        {
            self.ready.remove(index);
        }
        let lanes = match &self.failure {
            None => cores(),
            Some(failure) => usize::from(failure.retry_at <= Instant::now()),
        };
        let mut orders = Vec::new();
        while self.starting() < lanes && !is_full(self) {
            if self.is_swamped() && !self.lacks_lasting(target) {
                break;
            }
            let Some(ticket) = admission.try_admit(&self.template.image.resources) else {
                break;
            };
            let lifetime =
                if self.lacks_lasting(target) { Lifetime::Lasting } else { Lifetime::OneCall };
            self.supply(lifetime).starting += 1;
            orders.push(Order { ticket, lifetime, extras: self.extras(lifetime, target) });
        }
        self.has_filled |= self.starting() == 0 && self.failure.is_none();
        orders
    }

    /// Gives the time until the next plan, unless a claim or a refill comes first.
    pub fn rest(&mut self) -> Duration {
        let is_settled =
            self.is_quiet() && self.starting() == 0 && self.ready.len() == self.target().total();
        match (self.is_swamped(), is_settled) {
            (true, _) => SWAMPED,
            (_, true) => AT_REST,
            _ => FIRST_RETRY,
        }
    }

    /// Takes the outcome of an order, with the time that the member took to make.
    pub fn deliver(&mut self, lifetime: Lifetime, made: anyhow::Result<(Member, Duration)>) {
        self.supply(lifetime).starting -= 1;
        match made {
            Ok((member, took)) => {
                self.supply(lifetime).sizer.refilled_in(took);
                self.failure = None;
                if Arc::ptr_eq(&member.template, &self.template) {
                    self.ready.push_back(member);
                }
            }
            Err(error) => {
                let (template, error) = (self.template.tagged_key(), format!("{error:#}"));
                let wait = self
                    .failure
                    .as_ref()
                    .map_or(FIRST_RETRY, |last| (last.wait * 2).min(LAST_RETRY));
                tracing::error!(template, error, retry_in = ?wait, "cannot refill the pool");
                metrics::counter!("simmer_pool_failures_total", "template" => template)
                    .increment(1);
                self.failure = Some(Failure { error, wait, retry_at: Instant::now() + wait });
            }
        }
    }
}
