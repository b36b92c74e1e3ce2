//! Tools that list the targets and report usage.

use ledger::{By, Query, Reader, Usage};
use rmcp::handler::server::common::Extension;
use rmcp::handler::server::wrapper::{Json, Parameters};
use rmcp::model::CallToolResult;
use rmcp::{tool, tool_router};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::gateway::GatewayHandle;
use crate::server::Server;

/// The most groups in a report. More would swamp the context of the agent that asked.
const MAX_GROUPS: usize = 500;

#[derive(Deserialize)]
struct Models {
    data: Vec<Model>,
}

#[derive(Deserialize)]
struct Model {
    id: String,
    owned_by: String,
}

#[derive(Serialize, JsonSchema)]
struct Targets {
    targets: Vec<Target>,
}

#[derive(Serialize, JsonSchema)]
struct Target {
    name: String,
    /// Prompts for it leave this machine.
    remote: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct UsageParams {
    /// Any of client, tag, vm, model, day, target, route, outcome and host. The default is client.
    by: Option<Vec<String>>,
    /// A UTC date such as 2026-03-01, or how long ago, such as 12h or 7d.
    since: Option<String>,
    /// Likewise, and exclusive.
    until: Option<String>,
    /// Only this client.
    client: Option<String>,
    /// Only this tag.
    tag: Option<String>,
}

#[tool_router(router = report_tools, vis = "pub")]
impl Server {
    /// List the models, VMs and remotes that may be given as `target`, running or not.
    #[tool(annotations(read_only_hint = true))]
    async fn list_targets(
        Extension(gateway): Extension<GatewayHandle>,
    ) -> Result<Json<Targets>, String> {
        let Models { data } = gateway.get("/v1/models").await?;
        let target = |model: Model| Target {
            name: model.id,
            remote: model.owned_by == "remote",
        };
        Ok(Json(Targets {
            targets: data.into_iter().map(target).collect(),
        }))
    }

    /// Report requests, tokens, device time and first-token times. An ordinary key sees only its own.
    #[tool(annotations(read_only_hint = true))]
    async fn usage(
        &self,
        Extension(gateway): Extension<GatewayHandle>,
        Parameters(params): Parameters<UsageParams>,
    ) -> Result<CallToolResult, String> {
        let query = params.query(gateway.caller.sees_only())?;
        Reader::new(&self.ledger).usage_async(query, report).await?
    }
}

fn report(usage: Usage) -> Result<CallToolResult, String> {
    match usage.groups.len() {
        ..=MAX_GROUPS => Ok(CallToolResult::structured(
            json!({"groups": usage.groups, "total": usage.total}),
        )),
        count => Err(format!(
            "that is {count} groups, over the limit of {MAX_GROUPS}; group by less, or give `since`"
        )),
    }
}

impl UsageParams {
    fn query(self, sees_only: Option<&str>) -> Result<Query, String> {
        let client = match (self.client, sees_only) {
            (Some(client), Some(own)) if client != own => {
                return Err("another client's usage takes a key with --monitor or --admin".into());
            }
            (client, own) => client.or(own.map(String::from)),
        };
        let parse_time = |name, text: Option<String>| {
            let parse_time = text.as_deref().map(ledger::parse_time).transpose();
            parse_time.map_err(|rule| format!("`{name}` is wrong: {rule}"))
        };
        let by = self.by.unwrap_or(vec![By::Client.into_str().into()]);
        let by: Result<Vec<By>, _> = by.iter().map(|by| by.parse()).collect();
        Ok(Query {
            since: parse_time("since", self.since)?,
            until: parse_time("until", self.until)?,
            client,
            tag: self.tag,
            ..Query::by(by?)
        })
    }
}
