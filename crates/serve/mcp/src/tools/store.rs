//! The tool that only the home's owner has, on stdio: no network caller starts a download.

use std::fmt;
use std::sync::Arc;

use rmcp::handler::server::wrapper::Parameters;
use rmcp::{tool, tool_router};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::server::{Auth, Server};

type Fetch = dyn Fn(&str) -> Result<String, String> + Send + Sync;

/// A function that stores a model, and returns its name. It may block.
#[derive(Clone)]
pub struct Pull(Arc<Fetch>);

impl Pull {
    pub fn new(pull: impl Fn(&str) -> Result<String, String> + Send + Sync + 'static) -> Self {
        Self(Arc::new(pull))
    }
}

impl fmt::Debug for Pull {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Pull")
    }
}

#[derive(Deserialize, JsonSchema)]
struct PullParams {
    /// A Hugging Face repository as org/repo[:QUANT], or the path of a GGUF file.
    model: String,
}

#[tool_router(router = store_tools, vis = "pub")]
impl Server {
    /// Download and store a model, which can take minutes. Returns its name as a target.
    #[tool(annotations(destructive_hint = false, idempotent_hint = true))]
    async fn pull_model(
        &self,
        Parameters(params): Parameters<PullParams>,
    ) -> Result<String, String> {
        let Auth::Owner(Pull(pull)) = self.auth.clone() else {
            return Err("only the owner pulls models; run `nearmetal pull`".into());
        };
        let pulled = tokio::task::spawn_blocking(move || pull(&params.model)).await;
        pulled.map_err(|cause| cause.to_string())?
    }
}
