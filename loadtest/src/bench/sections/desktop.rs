//! A desktop's first screenshot, and a click and a screenshot beside the usual tools for them.

use anyhow::Context;
use reqwest::Method;
use serde_json::{Value, json};

use crate::bench::findings::Bound::{AtLeast, AtMost};
use crate::bench::findings::Findings;
use crate::bench::gateway::Gateway;
use crate::bench::series::{Series, ratio, show};
use crate::bench::settings::Settings;
use crate::bench::{Bench, builds};
use crate::client::{self, Client};
use crate::outcome::{Answer, Failure, Outcome};

const TEMPLATE: &str = "desktop";

pub async fn run(bench: &Bench, found: &mut Findings) -> anyhow::Result<()> {
    let root = bench.args.desktop_rootfs.as_ref().context("give --desktop-rootfs")?;
    let gateway = bench.gateway(Settings::pool(0)).await?;
    let import =
        json!({"name": "e2b-desktop", "path": root.canonicalize()?, "env": {"LANG": "C.UTF-8"}});
    client::call(gateway.client.post(&["templates", "import"]).json(&import)).await?;
    resize(&gateway.client, "e2b-desktop", 0).await?;
    builds::rebuild(&gateway.client, TEMPLATE).await?;
    first_screenshot(bench, &gateway, found).await?;
    clicks(bench, &gateway, found).await
}

async fn resize(client: &Client, pool: &str, size: u32) -> anyhow::Result<()> {
    let bounds = json!({"min": size, "max": size});
    Ok(client::call(client.request(Method::PUT, &["pools", pool]).json(&bounds)).await?)
}

fn is_picture(base64: &Value) -> Outcome {
    // This is how a PNG starts in base64.
    base64
        .as_str()
        .is_some_and(|it| it.starts_with("iVBORw0KGg"))
        .then(Answer::default)
        .ok_or(Failure::wrong_answer("there is no PNG"))
}

async fn step(client: &Client, actions: Value) -> Outcome {
    let request =
        client.post(&["tenants", "desk", "desktop", "step"]).json(&json!({"actions": actions}));
    is_picture(&client::json::<Value>(request).await?["image"])
}

async fn open(client: &Client) -> Outcome {
    client::call(
        client.request(Method::PUT, &["tenants", "desk"]).json(&json!({"template": TEMPLATE})),
    )
    .await?;
    step(client, json!([])).await
}

async fn first_screenshot(
    bench: &Bench,
    gateway: &Gateway,
    found: &mut Findings,
) -> anyhow::Result<()> {
    let (client, rounds) = (&gateway.client, bench.args.size(10, 3));
    let mut rows =
        ["Starting a desktop", "A warm desktop"].map(|it| (it.to_owned(), Series::default()));
    for ((_, series), pool) in rows.iter_mut().zip([0, 1]) {
        resize(client, TEMPLATE, pool).await?;
        for _ in 0..rounds {
            gateway.settle(&bench.pace).await?;
            series.time(open(client)).await;
            client::call(client.request(Method::DELETE, &["tenants", "desk"])).await?;
        }
    }
    found.note(format!("{rounds} of each, from a create to a PNG of 1280 by 800. A warm one shares the cores with its refill."));
    let [started, warm] = show(found, rows);
    found.target(
        "A warm desktop's first screenshot, sooner by",
        ratio(started, warm),
        AtLeast(10.0),
        "×",
    );
    Ok(())
}

async fn clicks(bench: &Bench, gateway: &Gateway, found: &mut Findings) -> anyhow::Result<()> {
    let (client, rounds) = (&gateway.client, bench.args.size(100, 10));
    open(client).await?;
    gateway.settle(&bench.pace).await?;
    let mut rows =
        ["A step", "xdotool and scrot, in one exec"].map(|it| (it.to_owned(), Series::default()));
    for round in 0..rounds {
        // The place changes, so that no two clicks make a double click.
        let x = 400 + round % 20 * 20;
        rows[0]
            .1
            .time(step(client, json!([{"pointer": {"x": x, "y": 300, "action": "click"}}])))
            .await;
        let command = format!(
            "xdotool mousemove {x} 400 click --delay 0 1 && scrot -o /tmp/s.png && cat /tmp/s.png"
        );
        let exec = client
            .post(&["tenants", "desk", "exec"])
            .json(&json!({"command": command, "output_encoding": "base64"}));
        rows[1].1.time(async { is_picture(&client::json::<Value>(exec).await?["stdout"]) }).await;
    }
    found.note(format!("{rounds} clicks of each kind in turn, each with a PNG in its reply."));
    let [ours, tools] = show(found, rows);
    found.target(
        "A click and a screenshot, beside those tools",
        ratio(ours, tools),
        AtMost(0.5),
        "×",
    );
    Ok(())
}
