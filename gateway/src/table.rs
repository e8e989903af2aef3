//! The route table. One entry gives a route its handler, its guard and its OpenAPI description,
//! so the three cannot drift apart.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Router;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, on};
use futures_util::future::BoxFuture;
use serde_json::{Value, json};
use utoipa::ToSchema;
use utoipa::openapi::{RefOr, Schema};

use crate::call::Call;
use crate::error::{ApiError, ErrorReply, Result};
use crate::{App, guard};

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
    pub audit: Audit,
    /// The query parameters that it takes. One that ends in a dot is a prefix.
    pub query: &'static [&'static str],
    pub handler: Handler,
    operation: Value,
    schemas: Vec<(String, RefOr<Schema>)>,
}

#[derive(Default)]
pub struct Table(Vec<Route>);

impl Table {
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
            path: path.into(),
            method,
            who,
        };
        let error = route.schema::<ErrorReply>();
        route.respond("default", "application/json", error);
        self.0.push(route);
        self.0.last_mut().expect("just pushed")
    }

    /// Each route's method and path.
    pub fn lines(&self) -> Vec<String> {
        self.0.iter().map(|route| format!("{} {}", route.method, route.path)).collect()
    }

    pub fn openapi(&self) -> Value {
        let (mut paths, mut schemas) = (json!({}), BTreeMap::new());
        for route in self.0.iter().filter(|route| !route.path.starts_with(crate::e2b::PREFIX)) {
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

    pub fn into_router(self, app: &Arc<App>) -> Router {
        let mut router = Router::new();
        for route in self.0.into_iter().map(Arc::new) {
            let method = MethodFilter::try_from(route.method.clone()).expect("a standard method");
            let (app, path) = (app.clone(), route.path.clone());
            router =
                router.route(&path, on(method, move |request| guard::handle(app, route, request)));
        }
        let refuse = |status, code, message: &'static str| {
            async move || ApiError::new(status, code, message)
        };
        router
            .fallback(refuse(StatusCode::NOT_FOUND, "not_found", "there is no such route"))
            .method_not_allowed_fallback(refuse(
                StatusCode::METHOD_NOT_ALLOWED,
                "method_not_allowed",
                "the route does not take this method",
            ))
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

    /// For the data plane, whose calls must not wait for a disk.
    pub fn audited_soon(&mut self) -> &mut Self {
        self.audit = Audit::Soon;
        self
    }

    pub fn takes<T: ToSchema>(&mut self) -> &mut Self {
        let schema = self.schema::<T>();
        self.operation["requestBody"] =
            json!({"content": {"application/json": {"schema": schema}}});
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

    /// For a protocol that has errors of its own.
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
