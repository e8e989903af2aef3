//! The route table. One entry gives a route its handler, its guard, its subject and its OpenAPI
//! description, so they cannot drift apart.

use std::collections::BTreeMap;

use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;
use serde_json::{Value, json};
use utoipa::ToSchema;
use utoipa::openapi::{RefOr, Schema};

pub use crate::call::About;
use crate::call::Call;
use crate::error::{ErrorReply, Result};

/// Who may call a route.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Who {
    Anyone,
    /// Anyone on a loopback listener, else an admin.
    Monitor,
    Key,
    /// A key, or the access token of the sandbox concerned.
    KeyOrToken,
    Admin,
}

/// When a call reaches the audit log.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Audit {
    Never,
    Soon,
    BeforeReply,
}

type Handler = Box<dyn Fn(Call) -> BoxFuture<'static, Result<Response>> + Send + Sync>;

pub struct Route {
    pub method: Method,
    pub path: String,
    pub who: Who,
    pub about: About,
    pub takes_json: bool,
    /// Whether it deletes its sandbox, which needs none of that sandbox's files.
    pub deletes_subject: bool,
    pub audit: Audit,
    /// The query parameters that it takes. One that ends in a dot is a prefix.
    pub query: &'static [&'static str],
    pub handler: Handler,
    operation: Value,
    schemas: Vec<(String, RefOr<Schema>)>,
}

pub struct Table {
    pub routes: Vec<Route>,
    /// Paths that answer 501 to any method, each with the feature that it belongs to.
    pub not_offered: Vec<(String, &'static str)>,
    roots: &'static [(About, &'static [&'static str])],
}

impl Table {
    /// A route is about what the longest of `roots` that begins its path is about.
    pub fn new(roots: &'static [(About, &'static [&'static str])]) -> Self {
        Self { routes: Vec::new(), not_offered: Vec::new(), roots }
    }

    fn about(&self, path: &str) -> About {
        let begins = |root: &&str| {
            path.strip_prefix(root).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        let all = self.roots.iter().flat_map(|(about, roots)| {
            roots.iter().copied().filter(begins).map(|root| (root.len(), *about))
        });
        all.max_by_key(|(length, _)| *length)
            .unwrap_or_else(|| panic!("declare what {path} is about"))
            .1
    }

    /// `line` is a method and a path.
    pub fn add<F, R>(
        &mut self,
        line: &str,
        who: Who,
        summary: &str,
        handler: fn(Call) -> F,
    ) -> &mut Route
    where
        F: Future<Output = Result<R>> + Send + 'static,
        R: IntoResponse + 'static,
    {
        let (method, path) = line.split_once(' ').expect("a route is a method and a path");
        let method: Method = method.parse().expect("a route starts with a method");
        let mut route = Route {
            audit: if method == Method::GET { Audit::Never } else { Audit::BeforeReply },
            handler: Box::new(move |call| {
                Box::pin(async move { Ok(handler(call).await?.into_response()) })
            }),
            operation: json!({"summary": summary}),
            schemas: Vec::new(),
            query: &[],
            about: self.about(path),
            takes_json: false,
            deletes_subject: false,
            path: path.into(),
            method,
            who,
        };
        let error = route.schema::<ErrorReply>();
        route.respond("default", "application/json", error);
        self.routes.push(route);
        self.routes.last_mut().expect("just pushed")
    }

    /// Gives each route's method and path.
    pub fn lines(&self) -> Vec<String> {
        self.routes.iter().map(|route| format!("{} {}", route.method, route.path)).collect()
    }

    /// Describes the routes that are not under `left_out`.
    pub fn openapi(&self, left_out: &str) -> Value {
        let (mut paths, mut schemas) = (json!({}), BTreeMap::new());
        for route in self.routes.iter().filter(|route| !route.path.starts_with(left_out)) {
            paths[&route.path][route.method.as_str().to_lowercase()] = route.describe();
            schemas.extend(route.schemas.iter().map(|(name, schema)| (name, schema)));
        }
        let header = |name| json!({"type": "apiKey", "in": "header", "name": name});
        json!({
            "openapi": "3.1.0",
            "info": {"title": "Simmer", "version": env!("CARGO_PKG_VERSION")},
            "paths": paths,
            "components": {
                "schemas": schemas,
                "securitySchemes": {"key": header("X-API-Key"), "token": header("X-Access-Token")},
            },
        })
    }
}

impl Route {
    fn schema<T: ToSchema>(&mut self) -> Value {
        T::schemas(&mut self.schemas);
        self.schemas.push((T::name().into(), T::schema()));
        json!({"$ref": format!("#/components/schemas/{}", T::name())})
    }

    fn respond(&mut self, status: &str, media_type: &str, schema: Value) -> &mut Self {
        let description = status
            .parse()
            .ok()
            .and_then(|s: StatusCode| s.canonical_reason())
            .unwrap_or("An error");
        self.operation["responses"][status] = match media_type {
            "" => json!({"description": description}),
            _ => json!({"description": description, "content": {media_type: {"schema": schema}}}),
        };
        self
    }

    pub fn query(&mut self, names: &'static [&'static str]) -> &mut Self {
        self.query = names;
        self
    }

    /// Calls on the data plane must not wait for a disk.
    pub fn audited_soon(&mut self) -> &mut Self {
        self.audit = Audit::Soon;
        self
    }

    pub fn takes<T: ToSchema>(&mut self) -> &mut Self {
        self.takes_json = true;
        let schema = self.schema::<T>();
        self.operation["requestBody"] =
            json!({"content": {"application/json": {"schema": schema}}});
        self
    }

    pub fn deletes_subject(&mut self) -> &mut Self {
        self.deletes_subject = true;
        self
    }

    pub fn takes_bytes(&mut self) -> &mut Self {
        self.operation["requestBody"] = json!({"content": {"application/octet-stream": {}}});
        self
    }

    pub fn gives<T: ToSchema>(&mut self, status: &str) -> &mut Self {
        let schema = self.schema::<T>();
        self.respond(status, "application/json", schema)
    }

    pub fn gives_list<T: ToSchema>(&mut self, status: &str) -> &mut Self {
        let items = self.schema::<T>();
        self.respond(status, "application/json", json!({"type": "array", "items": items}))
    }

    pub fn gives_media(&mut self, media_type: &str) -> &mut Self {
        self.respond("200", media_type, json!({}))
    }

    /// Declares errors in the shape of the route's own protocol.
    pub fn gives_other_errors(&mut self, status: &str) -> &mut Self {
        self.respond(status, "application/json", json!({"type": "object", "required": ["error"]}))
    }

    pub fn gives_nothing(&mut self, status: &str) -> &mut Self {
        self.respond(status, "", Value::Null)
    }

    fn describe(&self) -> Value {
        let parameter = |name: &str, place: &str| {
            let kind = if ["limit", "offset", "before", "version"].contains(&name) {
                "integer"
            } else {
                "string"
            };
            json!({"name": name, "in": place, "required": place == "path" || name == "path", "schema": {"type": kind}})
        };
        let in_path =
            self.path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
        let in_query = self
            .query
            .iter()
            .filter(|name| !name.ends_with('.'))
            .map(|name| parameter(name, "query"));
        let mut operation = self.operation.clone();
        operation["parameters"] =
            in_path.map(|name| parameter(name, "path")).chain(in_query).collect();
        operation["security"] = match self.who {
            Who::Anyone => json!([]),
            Who::Monitor => json!([{}, {"key": []}]),
            Who::Key | Who::Admin => json!([{"key": []}]),
            Who::KeyOrToken => json!([{"key": []}, {"token": []}]),
        };
        operation
    }
}
