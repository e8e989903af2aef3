//! A second team, which takes all the memory that it is given. It excuses no failure of the first.

use std::time::Duration;

use reqwest::Method;
use serde_json::Value;
use tokio::time::sleep;

use super::files::exec;
use super::world::World;
use crate::harness::{Api, Reply, emulated};
use crate::lifecycle::support::column;

/// Together they would hold more than the budget.
const TENANTS: usize = 8;
const HOLD: &str = "[ -e /dev/shm/held ] || head -c 56000000 /dev/zero >/dev/shm/held";

pub async fn hog(world: &World, key: &str, goal: u64) {
    let call = async |method: Method, path: &str, body: Value| -> Reply {
        world
            .insist_on(|api: &Api| api.with_key(key).with_body(method.clone(), path, &body))
            .await
            .0
    };
    let tenants = (0..if emulated() { 1 } else { TENANTS }).map(|it| format!("/tenants/hog{it}"));
    for tenant in tenants.clone().cycle().take_while(|_| world.made() < goal) {
        let reply = call(Method::POST, &format!("{tenant}/exec"), exec(HOLD)).await;
        match reply.status {
            429 => world.count("refusals of the second team"),
            _ => assert_eq!(reply.expect(200)["exit_code"], 0, "{reply}"),
        }
        let seen = column(&call(Method::GET, "/sandboxes", Value::Null).await.expect(200), "id");
        assert!(!seen.iter().any(|id| world.has_handed_out(&id.replace('-', ""))), "{seen:?}");
        sleep(Duration::from_millis(if emulated() { 20_000 } else { 200 })).await;
    }
    for tenant in tenants {
        let reply = call(Method::DELETE, &tenant, Value::Null).await;
        assert!([204, 404].contains(&reply.status), "{reply}");
    }
}
