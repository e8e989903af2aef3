//! Every route against every kind of caller that it must refuse.
//!
//! The routes come from the gateway, and who may call them is written here. So a new route is held
//! to needing its team's key until this file says otherwise.

use reqwest::RequestBuilder;
use serde_json::json;

use super::objects::{Objects, Route};
use crate::harness::{Reply, Seed};
use crate::lifecycle::support::{team, text};
use crate::network::world::World;

const OPEN: [&str; 8] = [
    "GET /",
    "GET /console/assets/{name}",
    "GET /console/session",
    "GET /health",
    "GET /ready",
    "GET /openapi.json",
    // On loopback.
    "GET /metrics",
    // The ticket is its credential.
    "PUT /e2b/uploads/{ticket}",
];
const ADMIN: [&str; 8] = [
    "/backup",
    "/pools",
    "/hosts",
    "/teams",
    "/keys",
    "/secrets-key",
    "/templates/import",
    "/console/overview",
];
/// Under `/sandboxes/{id}`.
const DATA_PLANE: [&str; 8] =
    ["desktop", "terminals", "exec", "files", "folders", "code", "contexts", "ports"];

fn takes_token(route: &Route) -> bool {
    let rest = route.path.strip_prefix("/sandboxes/{id}/").and_then(|rest| rest.split('/').next());
    let is_data =
        rest.is_some_and(|rest| DATA_PLANE.contains(&rest)) && !route.path.ends_with("/viewer");
    route.is_bare() || route.is_envd() || is_data
}

fn needs_admin(route: &Route) -> bool {
    ADMIN.iter().any(|prefix| route.path.starts_with(prefix))
}

fn names_an_object(route: &Route) -> bool {
    (route.path.contains('{') && !route.path.ends_with("/languages/{id}")) || route.is_bare()
}

/// Whether the reply is what a key gets for an object that its team lacks.
fn finds_nothing(route: &Route, reply: &Reply) -> bool {
    match reply.status {
        404 => true,
        502 if route.is_envd() => reply.text().contains("was not found"),
        // It tried to make a tenant of its own.
        429 | 200 if route.path.starts_with("/tenants/") => reply.text().contains("quota of 0"),
        // The same, once it sends an exec. Ours would have been woken by now.
        101 => route.path == "/tenants/{key}/exec/connect",
        // A sandbox's events outlive it, so one that the team never had has none.
        200 if route.path == "/e2b/events/sandboxes/{id}" => reply.text() == "[]",
        // An upload belongs to the caller's team, whichever template it is for.
        201 => route.path == "/e2b/templates/{id}/files/{hash}",
        _ => false,
    }
}

#[derive(Default)]
struct Verdicts(Vec<String>);

impl Verdicts {
    async fn require(&mut self, who: &str, call: RequestBuilder, rule: impl Fn(&Reply) -> bool) {
        let reply = Reply::of(call).await;
        self.0.extend((!rule(&reply)).then(|| format!("{who}: {reply}")));
    }
}

#[apply(case)]
async fn every_route_refuses_those_whom_it_must() {
    let world = World::new().await;
    let gateway = world.gateway().seed(Seed::BusyBox).start().await;
    let (our_team, ours) = team(&gateway, json!({"name": "ours"})).await;
    let (_, theirs) = team(&gateway, json!({"name": "theirs", "max_sandboxes": 0})).await;
    let revoked = json!({"name": "revoked", "team_id": our_team, "admin": true});
    let revoked = gateway.post("/keys", revoked).await.expect(201);
    gateway.delete(&format!("/keys/{}", text(&revoked, "id"))).await.expect(204);
    let other_token = text(&ours.post("/sandboxes", json!({})).await.expect(201), "access_token");
    let objects = Objects::make(&ours, &our_team).await;
    let (routes, before) = (Route::all(), objects.state().await);
    let lines: Vec<_> = routes.iter().map(Route::line).collect();
    assert!(OPEN.iter().all(|open| lines.iter().any(|line| line == open)), "{lines:#?}");

    let (mut wrong, refused) = (Verdicts::default(), |reply: &Reply| reply.status == 401);
    let guarded = || routes.iter().filter(|route| !OPEN.contains(&&*route.line()));
    // First, since their audit log will repeat the names that they try.
    for route in guarded().filter(|it| it.is_read() && !names_an_object(it) && !needs_admin(it)) {
        let shows_nothing = |reply: &Reply| reply.status == 200 && !objects.show_in(reply);
        let call = objects.call(route).header("X-API-Key", theirs.key());
        wrong.require("another team's list", call, shows_nothing).await;
    }
    for route in guarded() {
        let with = |header, value: &str| objects.call(route).header(header, value);
        let (key, token) = ("X-API-Key", "X-Access-Token");
        wrong.require("no key", objects.call(route), refused).await;
        wrong.require("a revoked key", with(key, &text(&revoked, "key")), refused).await;
        wrong.require("a token as a key", with(key, &objects.token), refused).await;
        wrong.require("another sandbox's token", with(token, &other_token), refused).await;
        if !takes_token(route) {
            wrong.require("its own token", with(token, &objects.token), refused).await;
        }
        if needs_admin(route) {
            wrong.require("an ordinary key", with(key, ours.key()), |it| it.status == 403).await;
        } else if names_an_object(route) {
            let rule = |reply: &Reply| finds_nothing(route, reply);
            wrong.require("another team's key", with(key, theirs.key()), rule).await;
        }
    }
    assert!(wrong.0.is_empty(), "{}", wrong.0.join("\n"));
    assert_eq!(objects.state().await, before);

    // A 404 proves nothing unless the same call finds the object for its owner.
    let is_owned =
        |it: &Route| names_an_object(it) && !it.path.starts_with("/templates/superserve/");
    for route in guarded().filter(|it| it.is_read() && is_owned(it)) {
        let is_found = |reply: &Reply| {
            matches!(reply.status, 200..300 | 400) || reply.text().contains("no desktop")
        };
        wrong
            .require("its owner", objects.call(route).header("X-API-Key", ours.key()), is_found)
            .await;
        if takes_token(route) {
            let call = objects.call(route).header("X-Access-Token", &objects.token);
            wrong.require("its own token", call, is_found).await;
        }
    }
    assert!(wrong.0.is_empty(), "{}", wrong.0.join("\n"));
}
