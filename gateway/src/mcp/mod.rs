//! The Model Context Protocol: tools that work in one tenant's sandbox.
//!
//! The gateway serves them over HTTP and keeps no session. The stdio server passes each call on.

mod braces;
mod computer;
mod files;
mod tools;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header;
use axum::response::IntoResponse;
use futures_util::future::BoxFuture;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::call::{Call, MAX_JSON, check_key};
use crate::error::{ApiError, Code, Result};
use crate::headers::header_text;
use crate::preview;
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    table
        .add("POST /tenants/{key}/mcp", Who::Key, "MCP, over streamable HTTP", over_http)
        .audited_soon()
        .query(&["template"])
        .takes::<Message>()
        .gives_media("application/json")
        .gives_other_errors("400")
        .gives_nothing("202");
}

/// A JSON-RPC request or notification.
#[derive(ToSchema)]
#[schema(as = McpMessage, example = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/list"}))]
#[expect(dead_code, reason = "the library reads the message")]
struct Message {
    /// This is always `2.0`.
    jsonrpc: String,
    /// A number or text that the reply repeats. A notification has none.
    id: Option<Value>,
    /// Such as `initialize`, `tools/list` or `tools/call`.
    method: String,
    /// The method's parameters, as MCP defines them.
    params: Option<Value>,
}

/// Runs a tool, given its name and arguments. Its errors are for the model to read.
type Run = dyn Fn(String, Value) -> BoxFuture<'static, std::result::Result<CallToolResult, String>>
    + Send
    + Sync;

#[derive(Clone)]
struct Server(Arc<Run>);

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("simmer", env!("CARGO_PKG_VERSION")))
            .with_instructions("All tools work in one Linux sandbox, which keeps its files.")
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> std::result::Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools::list()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> std::result::Result<CallToolResponse, ErrorData> {
        if !tools::list().iter().any(|tool| tool.name == request.name) {
            return Err(ErrorData::invalid_params("there is no such tool", None));
        }
        let running = (self.0)(request.name.into(), request.arguments.unwrap_or_default().into());
        let outcome = context.ct.run_until_cancelled(running).await;
        let outcome = outcome.unwrap_or_else(|| Err("the call was cancelled".into()));
        Ok(outcome
            .unwrap_or_else(|why| CallToolResult::error(vec![ContentBlock::text(why)]))
            .into())
    }
}

async fn over_http(mut call: Call) -> Result<impl IntoResponse> {
    check_key("a tenant's key", call.subject())?;
    // The protocol has servers refuse other sites' pages.
    let is_own = |origin: &str| {
        origin.split_once("://").is_some_and(|(_, from)| from == preview::host(&call.head.headers))
    };
    if !header_text(&call.head, "origin").is_none_or(is_own) {
        return Err(ApiError::new(Code::Forbidden, "the Origin is another site"));
    }
    let request = Request::from_parts(call.head.clone(), Body::from(call.bytes().await?));
    let call = Arc::new(call);
    let server = Server(Arc::new(move |name, arguments| {
        let call = call.clone();
        Box::pin(async move { tools::run(&call, &name, arguments).await.map_err(|e| e.message) })
    }));
    // Its check of Host guards servers that ask for no key.
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(MAX_JSON);
    let sessions = Arc::new(NeverSessionManager::default());
    let service = StreamableHttpService::new(move || Ok(server.clone()), sessions, config);
    let response = service.handle(request).await.map(Body::new);
    // Its refusals in plain text get our shape. Those in JSON are the protocol's own.
    if response.status().is_success() || response.headers().contains_key(header::CONTENT_TYPE) {
        return Ok(response);
    }
    let (head, body) = response.into_parts();
    let text = axum::body::to_bytes(body, MAX_JSON).await.unwrap_or_default();
    Err(ApiError { status: head.status, ..ApiError::bad_request(String::from_utf8_lossy(&text)) })
}

/// Serves standard input and output until they close. `post` sends a JSON-RPC request to a
/// gateway's MCP route, and gives its answer.
pub async fn serve_mcp_stdio<F>(
    post: impl Fn(Value) -> F + Send + Sync + 'static,
) -> anyhow::Result<()>
where
    F: Future<Output = anyhow::Result<Value>> + Send + 'static,
{
    let server = Server(Arc::new(move |name, arguments| {
        let params = json!({"name": name, "arguments": arguments});
        let posting =
            post(json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}));
        Box::pin(async move {
            let answer = posting.await.map_err(|error| format!("{error:#}"))?;
            let refusal = |_| format!("the gateway refused the call: {}", answer["error"]);
            let result: CallToolResult =
                serde_json::from_value(answer["result"].clone()).map_err(refusal)?;
            // The result is made anew, since the two ends may speak different versions of the
            // protocol.
            let anew = if result.is_error == Some(true) {
                CallToolResult::error
            } else {
                CallToolResult::success
            };
            Ok(anew(result.content))
        })
    }));
    serve_stdio(server).await
}

/// This is boxed, so that the library's server is not compiled again in the caller's crate.
fn serve_stdio(server: Server) -> BoxFuture<'static, anyhow::Result<()>> {
    Box::pin(async {
        server.serve(rmcp::transport::stdio()).await?.waiting().await?;
        Ok(())
    })
}
