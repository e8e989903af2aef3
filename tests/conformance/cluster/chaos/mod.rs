//! Tenants append numbered lines through random hosts while everything around them fails.

mod faults;
mod history;
mod watcher;

use std::cell::{Cell, RefCell};
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use reqwest::Method;
use serde_json::json;
use tokio::time::sleep;

use self::faults::{FAULTS, Havoc};
use self::history::{Append, History, Report};
use self::watcher::Watcher;
use super::site::{Cluster, Places};
use super::support::time;
use crate::harness::{Api, Reply, Sandbox, eventually};
use crate::lifecycle::support::{listed, seed, tenant};

const LEASE: Duration = Duration::from_secs(4);
const MAX_LOSS: Duration = Duration::from_secs(5);
const TENANTS: usize = 4;
/// Far more than the faults leave time for.
const MOST_LINES: usize = 5000;

struct Writer {
    tenant: Sandbox,
    id: String,
    history: RefCell<History>,
}

impl Writer {
    async fn append(&self, api: &Api) {
        let line = self.history.borrow().len();
        let exec = json!({"command": format!("echo {line} >>log && cat log")});
        let request = api.request(Method::POST, &self.tenant.route("exec")).json(&exec);
        let sent = SystemTime::now();
        // A stalled host never answers, and a caller that waited for it would cause no takeover.
        let reply = Reply::attempt(request.timeout(LEASE / 2)).await.ok();
        self.history.borrow_mut().push(Append::new(sent, reply));
    }

    async fn write(&self, hosts: &[Api], mut random: StdRng, is_over: &Cell<bool>) {
        while !is_over.get() && self.history.borrow().len() < MOST_LINES {
            self.append(hosts.choose(&mut random).unwrap()).await;
            sleep(Duration::from_millis(random.random_range(50..250))).await;
        }
    }

    /// Waits until a line that was sent from now on is acknowledged.
    async fn is_served(&self) {
        let now = self.history.borrow().len() + 1;
        eventually(&format!("{} to be served", self.tenant.path), async || {
            let history = self.history.borrow();
            if history.has_acknowledged_from(now) { Ok(()) } else { Err(history.to_string()) }
        })
        .await
    }

    /// The recoveries in the audit log, which has those too whose reply was lost.
    async fn recoveries(&self) -> Vec<Report> {
        let (mut reports, mut before) = (Vec::new(), String::new());
        loop {
            let path = format!("/audit?target={}&limit=1000{before}", self.id);
            let page = self.tenant.api.get(&path).await.expect(200);
            let entries = page.as_array().unwrap();
            reports.extend(entries.iter().filter_map(|entry| {
                let from =
                    entry["action"].as_str()?.strip_prefix("RECOVER ")?.rsplit(' ').next()?;
                Some(Report { at: time(&entry["at"])?, from: time(&from.into())? })
            }));
            let Some(last) = entries.get(999) else { return reports };
            before = format!("&before={}", last["id"].to_string().replace('"', ""));
        }
    }
}

#[apply(case)]
async fn no_tenant_runs_twice_and_no_write_is_lost_in_silence() {
    let mut random = StdRng::seed_from_u64(seed());
    let settings = format!("cluster.lease = '{LEASE:?}'\nuploads.max_loss = '{MAX_LOSS:?}'");
    let Some(mut cluster) = Cluster::start(&settings).await else { return };
    let hosts: [Api; 3] = cluster.clients();
    let mut writers = Vec::new();
    for (number, api) in hosts.iter().cycle().take(TENANTS).enumerate() {
        let tenant = tenant(api, &format!("writer-{number}"));
        tenant.sh("touch log").await;
        writers.push(Writer { id: tenant.by_id().await.id, tenant, history: RefCell::default() });
    }
    let mut ids: Vec<_> = writers.iter().map(|writer| writer.id.clone()).collect();
    let places = Places::of(&cluster.hosts);
    let watcher = Watcher::start(places.clone(), ids.clone());

    let is_over = Cell::new(false);
    let writing =
        writers.iter().map(|it| it.write(&hosts, StdRng::from_rng(&mut random), &is_over));
    let writing = join_all(writing);
    let breaking = async {
        let mut faults = FAULTS;
        faults.shuffle(&mut random);
        for fault in faults {
            let id = ids.choose(&mut random).unwrap();
            Havoc::around(&mut cluster, &places, id).await.wreak(fault).await;
            watcher.assert_no_overlap();
            join_all(writers.iter().map(Writer::is_served)).await;
            sleep(Duration::from_millis(random.random_range(0..1000))).await;
        }
        is_over.set(true);
    };
    tokio::join!(writing, breaking);

    cluster.all_are_up().await;
    let (mut acknowledged, mut lost, mut recoveries) = (0, 0, 0);
    for writer in &writers {
        for api in &hosts {
            let next = writer.history.borrow().len();
            eventually("a last line through each host", async || {
                writer.append(api).await;
                let history = writer.history.borrow();
                if history.has_acknowledged_from(next) { Ok(()) } else { Err(history.to_string()) }
            })
            .await;
        }
        let reports = writer.recoveries().await;
        let history = writer.history.borrow();
        let verdict = history.judge(&reports, MAX_LOSS);
        lost += verdict.unwrap_or_else(|why| panic!("{}: {why}\n{reports:#?}", writer.tenant.path));
        acknowledged += history.acknowledged();
        recoveries += reports.len();
    }
    let mut remaining = listed(&hosts[0], "/sandboxes", "id").await;
    remaining.sort();
    ids.sort();
    assert_eq!(remaining, ids);

    let seen = watcher.finish();
    note!("{acknowledged} lines acknowledged, {lost} lost in {recoveries} recoveries; {seen:?}");
    assert!(seen.moves > 0 && seen.freezes > 0 && recoveries > 0, "too little went wrong");
    assert!(lost > 0, "no host was lost with a write that it had not uploaded");
}
