//! Fresh sandboxes for work that would sooner wait than be refused.

use std::sync::Arc;
use std::time::Duration;

use simmer_common::{Error, Result};
use simmer_egress::Rules;
use simmer_pool::{Owner, Pools, Run, Session, Tenure};
use simmer_protocol::Language;
use simmer_snapshotter::Template;
use tokio::time::{Instant, sleep, timeout};

use crate::turns::{Loan, Turn, Turns};

const PATIENCE: Duration = Duration::from_secs(600);
/// A quota that is full for this long, and not with our own sandboxes, is full for good.
const QUOTA_PATIENCE: Duration = Duration::from_secs(5);
const BETWEEN_TRIES: Duration = Duration::from_millis(50);

/// Whom the work is for, and on which template.
#[derive(Clone)]
pub struct Caller {
    pub owner: Owner,
    pub template: Arc<Template>,
    /// How long it may wait for each turn.
    pub patience: Duration,
}

impl Caller {
    pub fn new(owner: Owner, template: Arc<Template>) -> Self {
        Self { owner, template, patience: PATIENCE }
    }
}

pub struct Lender {
    pools: Arc<Pools>,
    turns: Turns,
    pub parallel: usize,
}

struct Lent {
    _sandbox: Box<dyn Tenure>,
    _loan: Loan,
}

impl Tenure for Lent {
    fn is_lasting(&self) -> bool {
        false
    }
}

impl Lender {
    pub fn new(pools: Arc<Pools>, parallel: usize) -> Arc<Self> {
        Arc::new(Self { pools, turns: Turns::new(parallel), parallel })
    }

    pub(crate) async fn turn(
        &self,
        Caller { owner, template, patience }: &Caller,
    ) -> Result<Arc<Turn>> {
        let by_memory =
            owner.quotas.memory_mib.map(|mib| mib / u64::from(template.image.resources.memory_mib));
        let most = by_memory.into_iter().chain(owner.quotas.sandboxes.map(u64::from)).min();
        let began = Instant::now();
        let turn = timeout(
            *patience,
            self.turns.take(&owner.team_id, most.map_or(usize::MAX, |it| it as usize)),
        )
        .await;
        metrics::histogram!("simmer_turn_wait_seconds").record(began.elapsed());
        turn.map(Arc::new)
            .map_err(|_| Error::Overloaded("too much work is waiting for a turn").refused("queue"))
    }

    /// Waits for a turn, and gives a sandbox that holds it.
    pub async fn lend(
        &self,
        caller: &Caller,
        language: Option<Language>,
        network: Rules,
    ) -> Result<Arc<Session>> {
        self.lend_in(&self.turn(caller).await?, caller, language, network).await
    }

    pub(crate) async fn lend_in(
        &self,
        turn: &Arc<Turn>,
        caller: &Caller,
        language: Option<Language>,
        network: Rules,
    ) -> Result<Arc<Session>> {
        let (began, mut last_loan) = (Instant::now(), Instant::now());
        loop {
            let run = Run {
                language,
                network: network.clone(),
                needs_lasting: false,
                is_internal: false,
                arrived: std::time::Instant::now(),
            };
            let refusal = match self.pools.run(&caller.owner, &caller.template, run).await {
                Ok(session) => {
                    let tenure = Box::new(Lent { _sandbox: session.tenure, _loan: turn.loan() });
                    return Ok(Arc::new(Session { tenure, ..session }));
                }
                Err(refusal) => refusal,
            };
            if turn.team_has_loan() {
                last_loan = Instant::now();
            }
            let may_pass = match refusal {
                Error::Overloaded(_) => true,
                Error::Quota(1..) | Error::OverQuota { .. } => last_loan.elapsed() < QUOTA_PATIENCE,
                _ => false,
            };
            if !may_pass || began.elapsed() > caller.patience {
                return Err(refusal);
            }
            sleep(BETWEEN_TRIES).await;
        }
    }
}
