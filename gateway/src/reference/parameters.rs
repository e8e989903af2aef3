//! What the parameters in paths and queries mean.

use axum::http::Method;
use serde_json::{Value, json};

use crate::table::{About, Route};

/// A name, a part of the routes that it is for, an example and a meaning. The first that fits
/// applies. `$` is the end of a route.
type Row = (&'static str, &'static str, &'static str, &'static str);

const ID: &str = "0b6f7c1e-52d4-4a39-9c0e-7d1f3a8b2e64";

#[rustfmt::skip]
const IN_PATH: &[Row] = &[
    ("id", "/sandboxes/", ID, "The sandbox's id."),
    ("id", "/snapshots/", ID, "The snapshot's id."),
    ("id", "/builds/", ID, "The build's id."),
    ("id", "/jobs/", ID, "The job's id."),
    ("id", "/webhooks/", ID, "The webhook's id."),
    ("id", "/teams/", ID, "The team's id."),
    ("id", "/keys/", ID, "The key's id, which is not the key itself."),
    ("key", "", "acme", "The tenant's key: any text of 1 to 256 bytes."),
    ("name", "/templates/superserve/", "base", "A system template's name."),
    ("name", "/templates/", "my-app", "The template's name or id."),
    ("name", "/workspaces/", "datasets", "The workspace's name."),
    ("name", "/secrets/", "example", "The secret's name."),
    ("name", "/hosts/", "host-1", "The host's name."),
    ("name", "/services/", "web", "The service's name."),
    ("name", "/schedules/", "nightly", "The schedule's name."),
    ("name", "/assets/", "app.css", "The file's name."),
    ("template", "", "host", "The template, as `GET /pools` names it."),
    ("tag", "", "v1", "The tag. `default` is the version that a bare name means."),
    ("version", "", "1", "The version's number."),
    ("port", "", "3000", "A port in the sandbox."),
    ("context", "", ID, "The context's id."),
    ("env_key", "", "API_TOKEN", "The variable that stands in for the secret."),
    ("terminal", "", "main", "A name of your choosing, of up to 64 characters."),
];

#[rustfmt::skip]
const IN_QUERY: &[Row] = &[
    ("limit", "/usage", "100", "The most rows to give, from 1 to 1,000. Without it, a report may have 100,000."),
    ("limit", "GET /sandboxes$", "100", "The most to give, from 1 to 1,000. The default is all."),
    ("limit", "", "100", "The most to give, from 1 to 1,000. The default is 100."),
    ("offset", "", "0", "How many to skip. The default is 0."),
    ("before", "", "5000", "Only entries with a lower id. Give the last id of a page to get the next."),
    ("after", "", "acme", "Only keys after this one. Give `next` of a page to get the next."),
    ("path", "/folders", "/tmp/results", "An absolute path of up to 4,095 bytes. A list defaults to the working directory."),
    ("path", "", "/tmp/notes.txt", "An absolute path of up to 4,095 bytes."),
    ("format", "/files", "zip", "`zip` gives a folder as an archive. By default the path must be a file."),
    ("format", "/screenshot", "png", "`png`, the default, or `jpeg`."),
    ("format", "/usage", "json", "`json` or `csv`. The default follows `Accept`, and else is `json`."),
    ("status", "/secrets/", "2xx", "Only uses that got `2xx`, `3xx`, `4xx` or `5xx`, or any of the `errors`."),
    ("status", "/console/", "active", "Only those that are `active`, `pausing`, `paused` or `resuming`."),
    ("status", "", "active,paused", "Only those with one of these: `active`, `pausing`, `paused`, `resuming`."),
    ("metadata.", "", "Ada", "Only sandboxes whose metadata has this value under the key after the dot, which may be any. Several must all match."),
    ("team_id", "/audit", "default", "An admin may name another team, or `*` for all. The default is the key's own."),
    ("team_id", "", "default", "An admin may name another team. The default is the key's own."),
    ("tenant", "", "acme", "Only this tenant's."),
    ("sandbox_id", "", ID, "Only this sandbox's."),
    ("type", "", "sandbox.paused,sandbox.deleted", "Only these types, of which there may be 64. The default is all."),
    ("target", "", "acme", "Only calls about this id, key or name. A sandbox is found by its tenant's key, its name, or 8 or more characters that its id starts with."),
    ("action", "", "DELETE", "Only actions that contain this text, in upper or lower case."),
    ("actor", "", "gateway", "Only the calls of this key's id, or of `token` or `gateway`."),
    ("since", "", "2026-01-01", "Only from this time on: RFC 3339, or a day in UTC."),
    ("until", "", "2036-01-01", "Only before this time: RFC 3339, or a day in UTC."),
    ("from", "", "2026-01-01", "The start: RFC 3339, or a day in UTC. It goes back to a whole hour. The default is 31 days before `to` or now, whichever is earlier."),
    ("to", "", "2026-02-01", "The end, which is left out: RFC 3339, or a day in UTC. It goes back to a whole hour. By default there is none."),
    ("group_by", "", "tenant", "`tenant`, the default, `sandbox`, `template`, or `day` for up to 400 days."),
    ("verdict", "", "allowed", "Only connections that were `allowed`, `blocked` or `failed`."),
    ("wait", "", "5", "The seconds to wait for its end, up to 300. The default is 0."),
    ("follow", "", "false", "Whether to go on sending what it prints. The default is false."),
    ("version", "", "1", "The version to read. The default is what it holds now."),
    ("name_prefix", "", "my-", "Only names that start with this."),
    ("template", "/mcp", "host", "The template, if the call creates the tenant. The default is the gateway's."),
    ("template", "", "host", "The template. The default is the gateway's."),
    ("q", "", "owner=Ada", "Up to 16 words, each in a name, key, template or metadata, or a pair such as `owner=Ada`. The default finds all."),
    ("tenants", "", "true", "Whether to find only tenants. The default is false."),
    ("seconds", "", "300", "How far to look back, from 2 to 900. The default is 300."),
    ("source", "", "warm", "Only activations that were `warm`, `cold` or `resume`. The default is all."),
    ("cols", "", "80", "The width in characters, up to 65,535. The default is 80."),
    ("rows", "", "24", "The height in lines, up to 65,535. The default is 24."),
];

#[rustfmt::skip]
const IN_HEADER: &[Row] = &[
    ("X-Superserve-Sandbox-Id", "", ID, "The sandbox's id."),
    ("Idempotency-Key", "", "order-42", "Up to 256 bytes. A repeat of the call with the same key and body gives the same sandbox. The default is none."),
    ("If-None-Match", "/files", "*", "With `*`, a file that exists is not replaced, and the call fails. By default it is replaced."),
    ("If-None-Match", "", "*", "With `*`, one that exists is not changed, and the call fails. By default it is changed."),
    ("X-Simmer-Wake", "", "never", "With `never`, a paused sandbox stays paused, and the call gets a 409. By default it is woken."),
];

pub fn of(route: &Route) -> Vec<Value> {
    let line = format!("{} {}$", route.method, route.path);
    let describe = |name: &str, place: &str, rows: &[Row], is_required: bool| {
        let row = rows.iter().find(|(own, part, ..)| *own == name && line.contains(part));
        let (.., example, meaning) = row.unwrap_or_else(|| panic!("describe {name} of {line}"));
        // An example shows its parameter's type.
        let example = example.parse().unwrap_or_else(|_| Value::from(*example));
        let kind = match example {
            Value::Number(_) if name == "wait" => "number",
            Value::Number(_) => "integer",
            Value::Bool(_) => "boolean",
            _ => "string",
        };
        let name = if name.ends_with('.') { format!("{name}owner") } else { name.into() };
        json!({
            "name": name, "in": place, "required": is_required, "description": meaning,
            "example": example, "schema": {"type": kind},
        })
    };
    let lists_folder = route.method == Method::GET && route.path.ends_with("/folders");
    let in_path =
        route.path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
    let in_query = route
        .query
        .iter()
        .map(|name| describe(name, "query", IN_QUERY, *name == "path" && !lists_folder));
    let is_bare = route.about == About::Sandbox && !route.path.contains('{');
    let in_header = is_bare.then(|| describe(IN_HEADER[0].0, "header", IN_HEADER, true));
    in_path
        .map(|name| describe(name, "path", IN_PATH, true))
        .chain(in_query)
        .chain(in_header)
        .chain(route.headers.iter().map(|name| describe(name, "header", IN_HEADER, false)))
        .collect()
}
