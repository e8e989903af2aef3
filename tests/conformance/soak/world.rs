//! What the workers share: the way to the gateway, and what may excuse a failure.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use reqwest::{Method, RequestBuilder};
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::harness::{Api, Gateway, Reply, patience};

/// Counts beginnings and ends, so it is odd during a fault.
#[derive(Default)]
pub struct Fault(Cell<u64>);

impl Fault {
    pub fn turn(&self) {
        self.0.set(self.0.get() + 1);
    }

    /// Gives a test of whether the fault has been there at any time since now.
    pub fn watch(&self) -> impl Fn() -> bool {
        let then = self.0.get();
        move || then % 2 == 1 || self.0.get() != then
    }
}

pub struct World {
    pub api: Api,
    pub data: PathBuf,
    pub is_up: watch::Sender<bool>,
    pub outage: Fault,
    pub full_disk: Fault,
    serial: Cell<u64>,
    /// Of every sandbox that has been handed out.
    machine_ids: RefCell<HashSet<String>>,
    tally: RefCell<BTreeMap<&'static str, u64>>,
}

impl World {
    pub fn new(gateway: &Gateway) -> Self {
        let (outage, full_disk, serial, machine_ids, tally) = Default::default();
        let (api, data) = (Api::clone(gateway), gateway.data().into());
        Self {
            api,
            data,
            is_up: watch::Sender::new(true),
            outage,
            full_disk,
            serial,
            machine_ids,
            tally,
        }
    }

    /// A name that nothing has had.
    pub fn name(&self) -> String {
        format!("n{}", self.serial.replace(self.serial.get() + 1))
    }

    pub fn count(&self, what: &'static str) {
        *self.tally.borrow_mut().entry(what).or_default() += 1;
    }

    pub fn tally(&self) -> BTreeMap<&'static str, u64> {
        self.tally.borrow().clone()
    }

    pub fn hand_out(&self, machine_id: &str) {
        assert_eq!(machine_id.len(), 32, "{machine_id:?} is no machine id");
        let is_new = self.machine_ids.borrow_mut().insert(machine_id.into());
        assert!(is_new, "the sandbox {machine_id} was given to a second owner");
    }

    pub fn has_handed_out(&self, machine_id: &str) -> bool {
        self.machine_ids.borrow().contains(machine_id)
    }

    pub fn made(&self) -> u64 {
        self.machine_ids.borrow().len() as u64
    }

    pub async fn until_up(&self) {
        self.is_up.subscribe().wait_for(|is_up| *is_up).await.unwrap();
    }

    /// `None` if a fault has kept it from being answered, so that it may or may not have been done.
    pub async fn send(&self, request: impl FnOnce(&Api) -> RequestBuilder) -> Option<Reply> {
        self.until_up().await;
        let (was_down, was_full) = (self.outage.watch(), self.full_disk.watch());
        let reply = match Reply::attempt(request(&self.api)).await {
            Ok(reply) => reply,
            Err(error) => {
                assert!(was_down() || was_full(), "no reply: {error:?}");
                self.count("calls lost to a fault");
                return None;
            }
        };
        let has_failed = reply.status >= 500 || reply.json()["exit_code"].as_i64() > Some(0);
        if has_failed && was_full() {
            self.count("calls failed by a full disk");
            return None;
        }
        Some(reply)
    }

    pub async fn ask(&self, method: Method, path: &str, body: &Value) -> Option<Reply> {
        self.send(|api| api.with_body(method, path, body)).await
    }

    /// Repeats a call until it is answered. Also says whether an earlier try may have done it.
    pub async fn insist_on(&self, request: impl Fn(&Api) -> RequestBuilder) -> (Reply, bool) {
        let (deadline, mut is_repeated) = (Instant::now() + 2 * patience(), false);
        loop {
            if let Some(reply) = self.send(&request).await {
                return (reply, is_repeated);
            }
            assert!(Instant::now() < deadline, "a call is never answered");
            is_repeated = true;
            sleep(Duration::from_millis(50)).await;
        }
    }

    pub async fn insist(&self, method: Method, path: &str, body: &Value) -> Reply {
        self.insist_on(|api| api.with_body(method.clone(), path, body)).await.0
    }

    /// For a change that answers `done` the first time, and `again` after that.
    pub async fn change(&self, method: Method, path: &str, body: &Value, [done, again]: [u16; 2]) {
        let (reply, is_repeated) =
            self.insist_on(|api| api.with_body(method.clone(), path, body)).await;
        assert!(reply.status == done || (is_repeated && reply.status == again), "{reply}");
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.insist(Method::GET, path, &Value::Null).await
    }

    pub async fn delete(&self, path: &str) {
        self.change(Method::DELETE, path, &Value::Null, [204, 404]).await;
        self.get(path).await.expect(404);
    }
}
