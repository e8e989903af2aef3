//! The route table. One entry gives a route its handler, its guard, its subject and its OpenAPI
//! description, so they cannot drift apart.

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
    /// Anyone on this host if the listener is on loopback, else an admin.
    Monitor,
    Key,
    /// A key, or the access token of the sandbox concerned.
    KeyOrToken,
    /// A key, or the token of the workspace concerned.
    KeyOrVolume,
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
    /// The query parameters that it takes. One that ends in a dot is a prefix, and `*` is any.
    pub query: &'static [&'static str],
    /// The optional headers that it heeds.
    pub headers: &'static [&'static str],
    pub handler: Handler,
    /// Its part of the OpenAPI document, but for what follows from the fields above.
    pub operation: Value,
    pub schemas: Vec<(String, RefOr<Schema>)>,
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
            headers: &[],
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

    pub fn headers(&mut self, names: &'static [&'static str]) -> &mut Self {
        self.headers = names;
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

    /// `messages` says what the events are.
    pub fn gives_events(&mut self, messages: &str) -> &mut Self {
        self.gives_media("text/event-stream").operation["responses"]["200"]["description"] =
            messages.into();
        self
    }

    /// `messages` says what is sent each way afterwards.
    pub fn upgrades(&mut self, messages: &str) -> &mut Self {
        self.operation["responses"]["101"] = json!({"description": messages});
        self
    }
}
