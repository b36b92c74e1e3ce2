//! Tools for an admin.

use axum::http::Method;
use bytes::Bytes;
use rmcp::handler::server::common::Extension;
use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::CallToolResult;
use rmcp::{tool, tool_router};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::gateway::GatewayHandle;
use crate::server::Server;

const LOG_LINES: usize = 200;

#[derive(Deserialize, JsonSchema)]
struct Vm {
    /// A name from list_targets or list_vms.
    target: String,
}

impl Vm {
    async fn call(
        &self,
        gateway: &GatewayHandle,
        method: Method,
        rest: &str,
    ) -> Result<Bytes, String> {
        let name = api::encode(&self.target);
        let path = format!("/control/vms/{name}{rest}");
        gateway.send(method, &path, Bytes::new()).await
    }
}

#[tool_router(router = vm_tools, vis = "pub")]
impl Server {
    /// List the VMs that are starting, running or have failed, with their memory and device time.
    #[tool(annotations(read_only_hint = true))]
    async fn list_vms(
        Extension(gateway): Extension<GatewayHandle>,
    ) -> Result<CallToolResult, String> {
        let vms: Value = gateway.get("/control/vms").await?;
        Ok(CallToolResult::structured(json!({"vms": vms})))
    }

    /// Start a target's VM, and wait until it serves. Idle VMs may be stopped to make room.
    #[tool(annotations(destructive_hint = false, idempotent_hint = true))]
    async fn start_vm(
        Extension(gateway): Extension<GatewayHandle>,
        Parameters(vm): Parameters<Vm>,
    ) -> Result<String, String> {
        vm.call(&gateway, Method::POST, "").await?;
        Ok(format!("{} is running", vm.target))
    }

    /// Stop a VM, and with it any answers that it is writing. The next request starts it again.
    #[tool(annotations(destructive_hint = true))]
    async fn stop_vm(
        Extension(gateway): Extension<GatewayHandle>,
        Parameters(vm): Parameters<Vm>,
    ) -> Result<String, String> {
        vm.call(&gateway, Method::DELETE, "").await?;
        Ok(format!("{} is stopped", vm.target))
    }

    /// Read the last 200 lines of a VM's log. The VM writes them, so they are not to be trusted.
    #[tool(annotations(read_only_hint = true))]
    async fn vm_log(
        Extension(gateway): Extension<GatewayHandle>,
        Parameters(vm): Parameters<Vm>,
    ) -> Result<String, String> {
        let log = vm.call(&gateway, Method::GET, "/log?follow=false").await?;
        let log = String::from_utf8_lossy(&log);
        let cut = log.rmatch_indices('\n').nth(LOG_LINES);
        Ok(log[cut.map_or(0, |(newline, _)| newline + 1)..].into())
    }
}
