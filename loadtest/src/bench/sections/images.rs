//! Pulling and building an image, and what its size and its `start_cmd` cost a claim.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Context;
use reqwest::Method;
use serde_json::{Value, json};

use crate::bench::Bench;
use crate::bench::builds::{create, rebuild};
use crate::bench::findings::Bound::{AtMost, Below};
use crate::bench::findings::Findings;
use crate::bench::folder::{remove_tree, succeed};
use crate::bench::gateway::Gateway;
use crate::bench::registry::{Registry, busybox_root, into_layout, skopeo_copy};
use crate::bench::series::{Series, ratio, show};
use crate::bench::settings::Settings;
use crate::client;
use crate::outcome::{Answer, Failure};
use crate::program::{Language, Program};

const SMALL_MIB: usize = 10;
const FILE_SIZE: usize = 256 << 10;
const PAGE: &str = "a page\n";
const STEP: &str = "python3 -m compileall -qf /usr/lib/python3.*";

pub async fn run(bench: &Bench, found: &mut Findings) -> anyhow::Result<()> {
    let scratch = bench.peers.scratch.join("images");
    fs::create_dir(&scratch)?;
    builds(bench, found, &scratch).await?;
    claims(bench, found, &scratch).await?;
    remove_tree(&scratch)
}

async fn builds(bench: &Bench, found: &mut Findings, scratch: &Path) -> anyhow::Result<()> {
    let rounds = bench.args.size(3, 1);
    found.note(format!(
        "The benchmark's root as one gzipped layer, from a registry on loopback; alternating \
         rounds: {rounds}. Simmer's pull is a whole build with no steps, and ends on disk; `tar` \
         does not flush. The first build also has a step, which compiles Python's library."
    ));
    let registry = Registry::start(scratch, &bench.pace).await?;
    let image = registry.push(&bench.peers.rootfs, scratch)?;
    let [mut peer, mut pull, mut first, mut again] = [(); 4].map(|()| Series::default());
    for _ in 0..rounds {
        let gateway = bench.gateway(Settings::pool(0)).await?;
        flush(bench, scratch).await?;
        let time = skopeo_and_tar(&image, &scratch.join("peer"))?;
        peer.add([(time, Ok(Answer::default()))], time);
        flush(bench, scratch).await?;
        pull.time(create(&gateway.client, "root", json!({"from": image}))).await;
    }
    let gateway = bench.gateway(Settings::pool(0)).await?;
    flush(bench, scratch).await?;
    let spec = json!({"from": image, "steps": [{"run": STEP}]});
    first.time(create(&gateway.client, "root", spec)).await;
    for _ in 0..rounds {
        gateway.settle(&bench.pace).await?;
        again.time(rebuild(&gateway.client, "root")).await;
    }

    let [peer, pull, first, again] = show(
        found,
        [
            ("skopeo copy, then tar".into(), peer),
            ("Simmer's pull".into(), pull),
            ("First build".into(), first),
            ("Unchanged rebuild".into(), again),
        ],
    );
    found.target("A pull, over skopeo and tar", ratio(pull, peer), AtMost(1.0), "×");
    let share = ratio(again, first).map(|share| share * 100.0);
    found.target("An unchanged rebuild, of the first build", share, Below(5.0), "%");
    Ok(())
}

/// What the last contender wrote or removed must not be charged to the next.
async fn flush(bench: &Bench, scratch: &Path) -> anyhow::Result<()> {
    rustix::fs::syncfs(File::open(scratch)?)?;
    bench.pace.quiet(Duration::from_secs(1)).await.map(drop)
}

fn skopeo_and_tar(image: &str, folder: &Path) -> anyhow::Result<Duration> {
    let (blobs, root, start) = (folder.join("blobs"), folder.join("root"), Instant::now());
    fs::create_dir_all(&root)?;
    let places = [format!("docker://{image}"), format!("dir:{}", blobs.display())];
    succeed(skopeo_copy("--src-tls-verify=false").args(places))?;
    let manifest: Value = serde_json::from_slice(&fs::read(blobs.join("manifest.json"))?)?;
    let digest = manifest["layers"][0]["digest"].as_str().context("the image has no layer")?;
    let layer = blobs.join(digest.trim_start_matches("sha256:"));
    succeed(Command::new("tar").args(["--numeric-owner", "-xzf"]).arg(layer).current_dir(root))?;
    let time = start.elapsed();
    remove_tree(folder).map(|()| time)
}

async fn claims(bench: &Bench, found: &mut Findings, scratch: &Path) -> anyhow::Result<()> {
    let (large_mib, count) = bench.args.size((1024, 150), (100, 20));
    found.note(format!(
        "From request to output in a fresh sandbox of BusyBox and filler, {count} times each, in \
         turn. The web server is its template's `start_cmd`, and `wget` fetches a page from it; \
         the others `cat` that page."
    ));
    let gateway = bench.gateway(Settings::pool(0)).await?;
    let small = into_layout(&filled_root(scratch, SMALL_MIB)?)?;
    let large = into_layout(&filled_root(scratch, large_mib)?)?;
    let fetch = "wget -qO- http://127.0.0.1:8080/page";
    let web =
        json!({"from": small, "start_cmd": "exec httpd -fp 8080 -h /www", "ready_cmd": fetch});
    for (name, spec) in
        [("small", json!({"from": small})), ("large", json!({"from": large})), ("web", web)]
    {
        create(&gateway.client, name, spec).await?;
    }
    flush(bench, scratch).await?;

    let [small, large] = ["small", "large"].map(|name| (name, "cat /www/page"));
    let [cold_small, cold_large] = in_turn(bench, &gateway, [small, large], 0, count).await?;
    let [small, large, web] =
        in_turn(bench, &gateway, [small, large, ("web", fetch)], 2, count).await?;
    let [small, large, web, cold_small, cold_large] = show(
        found,
        [
            (format!("Warm, {SMALL_MIB} MiB"), small),
            (format!("Warm, {large_mib} MiB"), large),
            ("Warm, a web server's first request".into(), web),
            (format!("Cold, {SMALL_MIB} MiB"), cold_small),
            (format!("Cold, {large_mib} MiB"), cold_large),
        ],
    );
    for (source, large, small) in [("Warm", large, small), ("Cold", cold_large, cold_small)] {
        let measure = format!("{source}: {large_mib} MiB over {SMALL_MIB} MiB");
        found.target(measure, ratio(large, small), AtMost(1.1), "×");
    }
    found.target(
        "A web server's first request, over a warm claim",
        ratio(web, small),
        AtMost(1.5),
        "×",
    );
    Ok(())
}

fn filled_root(scratch: &Path, mib: usize) -> anyhow::Result<PathBuf> {
    let root = scratch.join(format!("root-{mib}"));
    for folder in ["www", "filler"] {
        fs::create_dir_all(root.join(folder))?;
    }
    let used = busybox_root(&root, &["sh", "cat", "wget", "httpd"])?;
    fs::write(root.join("www/page"), PAGE)?;
    let filler: Vec<u8> = (0..FILE_SIZE).map(|_| rand::random()).collect();
    for number in used as usize / FILE_SIZE..(mib << 20) / FILE_SIZE {
        fs::write(root.join(format!("filler/{number}")), &filler)?;
    }
    Ok(root)
}

/// Times each template's command, with pools of that size.
async fn in_turn<const N: usize>(
    bench: &Bench,
    gateway: &Gateway,
    cases: [(&str, &str); N],
    pool: u32,
    count: usize,
) -> anyhow::Result<[Series; N]> {
    let source = if pool == 0 { "cold" } else { "warm" };
    for (template, _) in cases {
        let resize = gateway.client.request(Method::PUT, &["pools", template]);
        client::call(resize.json(&json!({"min": pool, "max": pool}))).await?;
    }
    let mut series = cases.map(|_| Series::default());
    for _ in 0..count {
        for (series, (template, command)) in series.iter_mut().zip(cases) {
            gateway.refilled(&bench.pace).await?;
            bench.pace.sleep(Duration::from_millis(20)).await?;
            let program =
                Program { language: Language::Sh, code: command.into(), expected: PAGE.into() };
            let request = async {
                let found = gateway.client.exec(&["run"], &program, Some(template)).await?;
                if found.source == source {
                    Ok(found.into())
                } else {
                    Err(Failure::new("wrong source", format!("{}, not {source}", found.source)))
                }
            };
            series.time(request).await;
        }
    }
    Ok(series)
}
