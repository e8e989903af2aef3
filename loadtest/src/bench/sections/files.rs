//! A large file, up and down, against a copy on the same disk.

use std::fs::{self, File};
use std::path::Path;
use std::time::Instant;

use serde_json::json;

use crate::bench::Bench;
use crate::bench::findings::{Bound, Findings};
use crate::bench::processes::RssWatch;
use crate::bench::series::Series;
use crate::bench::settings::Settings;
use crate::client;
use crate::outcome::{Answer, Step};
use crate::scenario::files::{Payload, round_trip};
use crate::table::Table;

const SIZE: usize = 100 << 20;
/// This is on the sandbox's disk, which `/tmp` need not be.
const PATH: &str = "/home/user/bench.bin";
const FAST_MB_S: f64 = 300.0;
const COPY: &str = "plain copy";
const SYNCED_COPY: &str = "copy and fsync";

#[derive(serde::Deserialize)]
struct Sandbox {
    id: String,
}

pub async fn run(bench: &Bench, found: &mut Findings) -> anyhow::Result<()> {
    let rounds = bench.args.size(5, 1);
    found.note(format!(
        "100 MiB of random bytes, compared after the download; rounds: {rounds}. An upload is on \
         disk before it is answered, and a plain copy is not. The target is {FAST_MB_S} MB/s or \
         half of a plain copy, whichever is lower."
    ));
    let gateway = bench.gateway(Settings::pool(0)).await?;
    let create = gateway.client.post(&["sandboxes"]).json(&json!({}));
    let Sandbox { id } = client::json(create).await?;
    let payload = Payload::new(SIZE);
    let original = bench.peers.scratch.join("original");
    fs::write(&original, payload.variant(0))?;
    File::open(&original)?.sync_all()?;

    let memory = RssWatch::start(gateway.pid())?;
    let (mut transfers, mut copies) = (Series::default(), Series::default());
    for round in 0..rounds {
        gateway.settle(&bench.pace).await?;
        transfers.time(round_trip(&gateway.client, &id, PATH, payload.variant(round))).await;
        gateway.settle(&bench.pace).await?;
        let answer = copy(&original)?;
        let time = answer.steps[1].time;
        copies.add([(time, Ok(answer))], time);
    }
    fs::remove_file(&original)?;

    let (transfers, copies) = (transfers.finish(), copies.finish());
    found.keep("transfers", &transfers);
    found.keep("copies", &copies);
    let speed = |ms: f64| SIZE as f64 / 1e3 / ms;
    let mut table = Table::new(["MB/s", "median", "slowest"]);
    for (name, times) in transfers.steps.iter().chain(&copies.steps) {
        let median = found.figure(format!("{name}: median MB/s"), speed(times.p50_ms));
        let slowest = found.figure(format!("{name}: slowest MB/s"), speed(times.max_ms));
        table.row([name.clone(), median, slowest]);
    }
    found.table(&table);
    let needed = Bound::AtLeast(FAST_MB_S.min(speed(copies.steps[COPY].p50_ms) / 2.0));
    for (label, step) in [("Upload", "upload"), ("Download", "download")] {
        let median = transfers.steps.get(step).map(|times| speed(times.p50_ms));
        found.target(label, median, needed, " MB/s");
    }
    found.flat_memory(&memory)
}

fn copy(original: &Path) -> std::io::Result<Answer> {
    let (copy, start) = (original.with_file_name("copy"), Instant::now());
    fs::copy(original, &copy)?;
    let copied = start.elapsed();
    File::open(&copy)?.sync_all()?;
    let steps = [(COPY, copied), (SYNCED_COPY, start.elapsed())];
    fs::remove_file(&copy)?;
    let steps = steps.map(|(name, time)| Step { name, time }).into();
    Ok(Answer { steps, ..Answer::default() })
}
