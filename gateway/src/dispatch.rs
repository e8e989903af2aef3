//! Working out once what a request addresses, and serving it on this host.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};

use crate::call::About;
use crate::e2b::{self, Plane};
use crate::error::{ApiError, Result};
use crate::guard;
use crate::headers::header_text;
use crate::router::{Matched, Router};
use crate::{App, preview, runners};

pub struct Address {
    /// The port and the label of a preview's host name.
    pub preview: Option<(u16, String)>,
    /// This is set if one of E2B's SDKs sent the request.
    pub e2b: Option<(Plane, e2b::Shape)>,
    /// This is set if the path is of one of the runners' dialects.
    runner: Option<runners::Dialect>,
    pub route: Result<Matched>,
}

impl Address {
    pub fn of(app: &App, router: &Router, head: &mut Parts) -> Self {
        let preview = preview::parse_host(app, preview::host(&head.headers));
        let e2b = e2b::recognise(app, head, preview.as_ref());
        let mut route = match &e2b {
            Some((plane, _)) => router.find(&head.method, &plane.route_path(head.uri.path())),
            None => router.find(&head.method, head.uri.path()),
        };
        if let Ok(Matched { route, params, .. }) = &mut route
            && route.about == About::Sandbox
            && params.is_empty()
        {
            params.extend(header_text(head, "x-superserve-sandbox-id").map(str::to_owned));
        }
        let runner =
            (preview.is_none() && e2b.is_none()).then(|| runners::recognise(head)).flatten();
        Self { preview, e2b, runner, route }
    }

    /// Puts an error in the shape that the request's sender expects.
    pub fn render(&self, error: ApiError) -> Response {
        match (&self.e2b, self.runner) {
            (Some((_, shape)), _) => shape.render(&error),
            (_, Some(dialect)) => dialect.render(error),
            _ => error.into_response(),
        }
    }

    pub async fn serve(&self, app: &Arc<App>, request: Request) -> Result<Response> {
        match &self.preview {
            Some((port, label)) if !e2b::takes_port(app, *port, label) => {
                preview::serve(app, *port, label, request).await
            }
            _ => {
                let path = self.route.as_ref().ok().map(|matched| &*matched.route.path);
                let span = app.telemetry.span(path, &request);
                span.around(self.call_route(app, request)).await
            }
        }
    }

    async fn call_route(&self, app: &Arc<App>, request: Request) -> Result<Response> {
        let ((mut head, body), mut proven) = (request.into_parts(), None);
        let matched = match &self.e2b {
            Some((Plane::Data { id, is_signed }, _)) => {
                let (sandbox, is_proven) =
                    e2b::find_sandbox(app, &mut head, id.as_deref(), *is_signed).await?;
                let mut matched = self.route.clone()?;
                if let Some(placeholder) = matched.params.first_mut() {
                    placeholder.clone_from(&sandbox.id);
                }
                proven = is_proven.then_some(sandbox);
                matched
            }
            _ => self.route.clone()?,
        };
        guard::handle(app, matched, proven, head, body).await
    }
}
