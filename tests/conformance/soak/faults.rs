//! Killing the gateway, its launchers and its zygotes, and filling its disk.

use std::fs;
use std::ops::Range;
use std::time::Duration;

use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rustix::process::{Pid, Signal, kill_process};
use tokio::time::sleep;

use super::world::World;
use crate::harness::disk::leave_free;
use crate::harness::{Gateway, emulated};

pub struct Blow {
    /// When this many sandboxes have been made.
    at: u64,
    delay: Duration,
    /// The bytes to leave free, if the disk is filled for `delay`.
    fills: Option<u64>,
    kills: bool,
}

/// Fills the disk once for every four kills, and now and then does both at once.
pub fn plan(random: &mut StdRng, span: Range<u64>, kills: u64) -> Vec<Blow> {
    let blow = |number: u64| {
        let fills = number >= kills || number % 16 == 7;
        let longest_ms = if fills { 1000 } else { 50 } * if emulated() { 10 } else { 1 };
        Blow {
            at: random.random_range(span.clone()),
            delay: Duration::from_millis(random.random_range(longest_ms / 4..longest_ms)),
            // Either nothing to speak of, or so little that sandboxes are being stopped.
            fills: fills.then(|| {
                random.random_range(if number.is_multiple_of(2) { 0..4u64 } else { 100..300 }) << 20
            }),
            kills: number < kills,
        }
    };
    let mut plan: Vec<_> = (0..kills + kills.div_ceil(4)).map(blow).collect();
    plan.sort_by_key(|blow| blow.at);
    plan
}

/// This excuses no failure.
fn kill_a_resident(world: &World, gateway: &Gateway, random: &mut StdRng) {
    let (program, tally) = match random.random() {
        true => ("python3", "zygote kills"),
        false => ("simmer-agent", "launcher kills"),
    };
    let pid = gateway.residents(program).choose(random).and_then(|pid| Pid::from_raw(*pid as i32));
    if pid.is_some_and(|pid| kill_process(pid, Signal::KILL).is_ok()) {
        world.count(tally);
    }
}

pub async fn inflict(world: &World, gateway: &mut Gateway, plan: Vec<Blow>, random: &mut StdRng) {
    for Blow { at, delay, fills, kills } in plan {
        while world.made() < at {
            sleep(Duration::from_millis(5)).await;
            if random.random_ratio(1, 100) {
                kill_a_resident(world, gateway, random);
            }
        }
        if let Some(bytes) = fills {
            world.count("disk fills");
            world.full_disk.turn();
            leave_free(&world.data, bytes);
        }
        sleep(delay).await;
        if kills {
            world.count("gateway kills");
            world.outage.turn();
            world.is_up.send_replace(false);
            gateway.kill();
        }
        if fills.is_some() {
            fs::remove_file(world.data.join("filler")).unwrap();
            // The gateway looks at its disk ten times a second.
            sleep(Duration::from_millis(if emulated() { 3000 } else { 500 })).await;
            world.full_disk.turn();
        }
        if kills {
            gateway.listen().await;
            world.outage.turn();
            world.is_up.send_replace(true);
        }
    }
}
