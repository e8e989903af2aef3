//! Random, concurrent calls on a few tenants, judged afterwards from their history.
//!
//! The seed fixes the calls and not their interleaving. So each rule compares two calls of which
//! one ended before the other began, and applies only if no third could have come between them.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::support::{column, gateway, only_folders_of, seed, tenant, text};
use crate::harness::{Api, emulated, patience};

/// Once it has been put, `DROWSY` also pauses by itself at any moment.
const KEYS: [&str; 2] = ["steady", DROWSY];
const DROWSY: &str = "drowsy";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verb {
    Append,
    Get,
    Put,
    Pause,
    Resume,
    Activate,
    Delete,
}
use Verb::*;

const MIX: [Verb; 12] =
    [Append, Append, Append, Append, Get, Get, Put, Pause, Pause, Resume, Activate, Delete];

#[derive(Debug)]
struct Call {
    number: usize,
    key: &'static str,
    verb: Verb,
    start: Duration,
    end: Duration,
    status: u16,
    body: Value,
}

async fn perform(api: &Api, number: usize, key: &str, verb: Verb) -> (u16, Value) {
    let tenant = tenant(api, key);
    let reply = match verb {
        Append => {
            let command = format!("echo {number} >>/home/user/log; cat /home/user/log");
            let exec = json!({"command": command, "timeout_s": patience().as_secs()});
            api.post(&tenant.route("exec"), exec).await
        }
        Get => api.get(&tenant.path).await,
        Put => {
            let idle = if key == DROWSY { 0.05 } else { 0.0 };
            api.put(&tenant.path, json!({"idle_pause_seconds": idle})).await
        }
        Delete => api.delete(&tenant.path).await,
        Pause | Resume | Activate => match api.get(&tenant.path).await {
            found if found.status == 200 => {
                let sandbox = api.sandbox(&text(&found.json(), "sandbox_id"));
                sandbox.act(&format!("{verb:?}").to_lowercase()).await
            }
            missing => missing,
        },
    };
    (reply.status, reply.json())
}

async fn caller(api: &Api, numbers: Vec<usize>, mut random: StdRng, epoch: Instant) -> Vec<Call> {
    let mut calls = Vec::new();
    for number in numbers {
        let (key, verb) = (*KEYS.choose(&mut random).unwrap(), *MIX.choose(&mut random).unwrap());
        sleep(Duration::from_millis(random.random_range(0..60))).await;
        let start = epoch.elapsed();
        let (status, body) = perform(api, number, key, verb).await;
        calls.push(Call { number, key, verb, start, end: epoch.elapsed(), status, body });

        let sandboxes = api.get("/sandboxes").await.expect(200);
        let owners = column(&sandboxes, "tenant");
        for key in KEYS {
            assert!(owners.iter().filter(|owner| *owner == key).count() <= 1, "{sandboxes}");
        }
    }
    calls
}

impl Call {
    fn succeeded(&self) -> bool {
        self.status < 300
    }

    fn saw(&self, other: &Call) -> bool {
        let log = self.body["stdout"].as_str().unwrap_or_default();
        log.lines().any(|line| line == other.number.to_string())
    }
}

/// The calls on one key.
struct History<'a>(Vec<&'a Call>);

impl History<'_> {
    /// Whether one of `verbs` ran at any time from the start of `first` to the end of `last`.
    fn disturbed(&self, first: &Call, last: &Call, verbs: &[Verb]) -> bool {
        self.0.iter().any(|call| {
            let third = call.number != first.number && call.number != last.number;
            third && verbs.contains(&call.verb) && call.end >= first.start && call.start <= last.end
        })
    }

    fn deleted_between(&self, first: &Call, last: &Call) -> bool {
        self.0.iter().any(|call| {
            call.verb == Delete
                && call.succeeded()
                && first.end < call.start
                && call.end < last.start
        })
    }

    fn check_reply(&self, call: &Call) {
        let legal = match (call.verb, call.status, call.body["error"]["code"].as_str()) {
            (Append, 200, _) => call.body["exit_code"] == 0 && call.saw(call),
            (Get | Put, 200, _) => {
                ["active", "pausing", "paused", "resuming"].contains(&&*text(&call.body, "status"))
            }
            (Resume | Activate, 200, _) | (Pause | Delete, 204, _) => true,
            (Get | Pause | Resume | Activate | Delete, 404, Some("not_found")) => true,
            (Pause | Resume, 409, Some("conflict")) => true,
            (Append, 409, Some("interrupted")) => self.disturbed(call, call, &[Pause, Delete]),
            (Put | Pause | Resume | Activate, 409, Some("interrupted")) => {
                self.disturbed(call, call, &[Delete])
            }
            _ => false,
        };
        assert!(legal, "an illegal reply: {call:#?}");
    }

    /// `first` succeeded, and ended before `last` began.
    fn check_pair(&self, first: &Call, last: &Call) {
        let require = |holds: bool, rule| assert!(holds, "{rule}: {first:#?}\nthen {last:#?}");
        if first.verb == Delete {
            if !self.disturbed(first, last, &[Append, Put]) && ![Append, Put].contains(&last.verb) {
                require(last.status == 404, "a deleted tenant came back");
            }
            return;
        }
        let same = !self.disturbed(first, last, &[Delete]);
        let replaced = self.deleted_between(first, last);
        if same {
            require(last.status != 404, "a tenant vanished");
        }
        if let (Some(a), Some(b)) = (first.body.get("sandbox_id"), last.body.get("sandbox_id")) {
            require(!same || a == b, "a tenant changed sandboxes");
            require(!replaced || a != b, "a deleted sandbox came back");
        }
        if first.verb == Append && last.verb == Append && last.succeeded() {
            require(!same || last.saw(first), "an acknowledged write was lost");
            require(!replaced || !last.saw(first), "a write outlived a delete");
        }
        if same && last.verb == Get {
            let status = &last.body["status"];
            let waking = [Append, Resume, Activate];
            if first.verb == Pause && !self.disturbed(first, last, &waking) {
                require(status == "paused", "it woke by itself");
            }
            let may_pause = first.key == DROWSY || self.disturbed(first, last, &[Pause]);
            if waking.contains(&first.verb) && !may_pause {
                require(status == "active", "it paused by itself");
            }
        }
    }
}

#[apply(case)]
async fn random_concurrent_calls_keep_every_promise() {
    let mut random = StdRng::seed_from_u64(seed());
    let each = if emulated() { 16 } else { 120 };
    let gateway = gateway().await;
    let epoch = Instant::now();
    let callers = (0..4).map(|index| {
        let numbers = (index * each..(index + 1) * each).collect();
        caller(&gateway, numbers, StdRng::from_rng(&mut random), epoch)
    });
    let mut calls: Vec<_> = join_all(callers).await.into_iter().flatten().collect();
    calls.sort_by_key(|call| call.start);
    for Call { number, key, verb, start, end, status, .. } in &calls {
        note!("{start:.3?} to {end:.3?}: #{number} {verb:?} {key} => {status}");
    }

    for key in KEYS {
        let history = History(calls.iter().filter(|call| call.key == key).collect());
        for first in &history.0 {
            history.check_reply(first);
        }
        for first in history.0.iter().filter(|call| call.succeeded()) {
            for last in history.0.iter().filter(|call| first.end < call.start) {
                history.check_pair(first, last);
            }
        }
        let tenant = tenant(&gateway, key);
        assert_eq!(tenant.sh("echo alive").await, "alive");
        tenant.delete().await;
    }
    assert_eq!(gateway.get("/sandboxes").await.expect(200), json!([]));
    only_folders_of(&gateway, &[]).await;
}
