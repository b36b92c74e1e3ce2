//! The handling that all calls share: authentication, the list of tools, cancellation and progress reports.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::request::Parts;
use keys::{Anonymous, Caller, Keyring};
use rmcp::handler::server::tool::{IntoCallToolResult, ToolCallContext, ToolRouter};
use rmcp::model::{
    CacheScope, CallToolRequestParams, CallToolResponse, Implementation, ListToolsResult,
    PaginatedRequestParams, ProgressNotificationParam, ProtocolVersion, ServerCapabilities,
    ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};

use crate::gateway::{GatewayHandle, TAG};
use crate::{Pull, Transport};

const INSTRUCTIONS: &str = "Runs language models on the user's own machine. Hand it bulk or private \
    work: generate text, classify it, or extract JSON from it. list_targets names the models.";

/// The time between progress reports. Many clients give up on a call unless they hear of progress.
const HEARTBEAT: Duration = Duration::from_secs(5);

/// The way in which a caller is identified.
#[derive(Clone)]
pub enum Auth {
    /// The gateway has identified the caller.
    Http,
    Owner(Pull),
    Key {
        keyring: Arc<Keyring>,
        secret: Arc<str>,
    },
}

#[derive(Clone)]
pub struct Server {
    pub ledger: ledger::Location,
    pub auth: Auth,
    pub transport: Transport,
    pub verbose: bool,
}

type Context = RequestContext<RoleServer>;

impl Server {
    fn caller(&self, context: &Context) -> Result<Caller, String> {
        match &self.auth {
            Auth::Http => http(context)
                .and_then(|request| request.extensions.get().cloned())
                .ok_or("the gateway did not say who is calling".into()),
            Auth::Owner(_) => Ok(Caller::Owner),
            Auth::Key { keyring, secret } => keyring
                .identify(Some(secret), Anonymous::Never)
                .map_err(|denied| format!("NEARMETAL_KEY is refused: {denied}")),
        }
    }

    fn tools(&self, is_admin: bool) -> ToolRouter<Self> {
        let mut tools = Self::text_tools() + Self::report_tools();
        if is_admin {
            tools += Self::vm_tools();
        }
        if matches!(self.auth, Auth::Owner(_)) {
            tools += Self::store_tools();
        }
        tools
    }

    fn gateway(&self, tool: &str, context: &Context) -> Result<GatewayHandle, String> {
        let caller = self.caller(context)?;
        if !caller.is_admin() && Self::vm_tools().has_route(tool) {
            return Err(format!(
                "{tool} takes an admin key; `nearmetal key add NAME --admin` makes one"
            ));
        }
        let header = |name| http(context)?.headers.get(name);
        Ok(GatewayHandle {
            transport: self.transport.clone(),
            caller,
            secret: match &self.auth {
                Auth::Key { secret, .. } => Some(Arc::clone(secret)),
                _ => None,
            },
            request_id: header(api::REQUEST_ID).cloned(),
            tag: header(TAG).map_or_else(
                || format!("mcp:{tool}"),
                |tag| String::from_utf8_lossy(tag.as_bytes()).into(),
            ),
        })
    }

    async fn call(
        &self,
        request: CallToolRequestParams,
        mut context: Context,
    ) -> Result<CallToolResponse, ErrorData> {
        let gateway = match self.gateway(&request.name, &context) {
            Ok(gateway) => gateway,
            Err(refusal) => return Err::<(), _>(refusal).into_call_tool_result(),
        };
        let tools = self.tools(gateway.caller.is_admin());
        context.extensions.insert(gateway);
        let call = ToolCallContext::new(self, request, context.clone());
        // Dropping a call closes its request, and so stops the model.
        tokio::select! {
            outcome = tools.call(call) => outcome,
            () = context.ct.cancelled() => Err(ErrorData::internal_error("cancelled", None)),
            never = heartbeat(&context) => match never {},
        }
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("nearmetal", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        context: Context,
    ) -> Result<ListToolsResult, ErrorData> {
        let caller = self
            .caller(&context)
            .map_err(|refusal| ErrorData::invalid_request(refusal, None))?;
        let mut list = ListToolsResult::with_all_items(self.tools(caller.is_admin()).list_all());
        if context.protocol_version() >= Some(ProtocolVersion::V_2026_07_28) {
            // The list depends on the key, which can change at any time.
            (list.ttl_ms, list.cache_scope) = (Some(0), Some(CacheScope::Private));
        }
        Ok(list)
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: Context,
    ) -> Result<CallToolResponse, ErrorData> {
        let (tool, started) = (request.name.clone(), Instant::now());
        let outcome = self.call(request, context).await;
        if self.verbose {
            let verdict = match &outcome {
                Ok(CallToolResponse::Complete(result)) if result.is_error != Some(true) => "done",
                _ => "failed",
            };
            let time = started.elapsed();
            tracing::info!("{tool:?} {verdict} after {time:.1?}");
        }
        outcome
    }
}

fn http(context: &Context) -> Option<&Parts> {
    context.extensions.get()
}

/// Reports the seconds that have passed, to a client that asked for progress.
async fn heartbeat(context: &Context) -> Infallible {
    let started = Instant::now();
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        if let Some(token) = context.meta.get_progress_token() {
            let seconds = started.elapsed().as_secs_f64().round();
            let progress = ProgressNotificationParam::new(token, seconds);
            drop(context.peer.notify_progress(progress).await);
        }
    }
}
