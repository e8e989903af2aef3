//! Finding a request's route. This is the only place where a path is parsed.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::http::{HeaderValue, Method};
use percent_encoding::percent_decode_str;

use crate::error::{ApiError, Code, Result};
use crate::table::{Route, Table};

enum Entry {
    Routes(Vec<Arc<Route>>),
    NotOffered(&'static str),
}

pub struct Router(matchit::Router<Entry>);

#[derive(Clone)]
pub struct Matched {
    pub route: Arc<Route>,
    /// The values of the path's `{…}` parts, in order. There are none if `is_malformed`.
    pub params: Vec<String>,
    pub is_malformed: bool,
}

impl Router {
    pub fn new(table: Table) -> Self {
        let (mut router, mut by_path) = (matchit::Router::new(), BTreeMap::<_, Vec<_>>::new());
        for route in table.routes {
            by_path.entry(route.path.clone()).or_default().push(Arc::new(route));
        }
        let routes = by_path.into_iter().map(|(path, routes)| (path, Entry::Routes(routes)));
        let refusals =
            table.not_offered.into_iter().map(|(path, feature)| (path, Entry::NotOffered(feature)));
        for (path, entry) in routes.chain(refusals) {
            router.insert(path, entry).expect("no two paths have the same shape");
        }
        Self(router)
    }

    pub fn find(&self, method: &Method, path: &str) -> Result<Matched> {
        let found =
            self.0.at(path).map_err(|_| ApiError::new(Code::NotFound, "there is no such route"))?;
        let routes = match found.value {
            Entry::Routes(routes) => routes,
            Entry::NotOffered(feature) => return Err(ApiError::not_offered(feature)),
        };
        let method = if method == Method::HEAD { &Method::GET } else { method };
        let Some(route) = routes.iter().find(|route| route.method == method) else {
            let methods: Vec<_> = routes.iter().map(|route| route.method.as_str()).collect();
            let allowed = HeaderValue::try_from(methods.join(",")).ok().map(Box::new);
            return Err(ApiError {
                allowed,
                ..ApiError::new(Code::MethodNotAllowed, "the route does not take this method")
            });
        };
        let decode = |(_, value)| percent_decode_str(value).decode_utf8().ok().map(String::from);
        let params: Option<Vec<_>> = found.params.iter().map(decode).collect();
        Ok(Matched {
            route: route.clone(),
            is_malformed: params.is_none(),
            params: params.unwrap_or_default(),
        })
    }
}
