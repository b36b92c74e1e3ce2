//! Tools that run a model.

use rmcp::handler::server::common::{Extension, schema_for_type};
use rmcp::handler::server::wrapper::{Json, Parameters};
use rmcp::model::{CallToolResult, ContentBlock, JsonObject};
use rmcp::{tool, tool_router};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::chat::{Chat, Options, Reply, Tokens};
use crate::gateway::GatewayHandle;
use crate::server::Server;

const MAX_LABELS: usize = 200;

#[derive(Deserialize, JsonSchema)]
struct Generate {
    prompt: String,
    /// The system prompt.
    system: Option<String>,
    /// 0 always takes the likeliest token.
    temperature: Option<f64>,
    #[serde(flatten)]
    options: Options,
}

#[derive(Deserialize, JsonSchema)]
struct Classify {
    text: String,
    /// From 2 to 200 labels. The answer is always one of them.
    labels: Vec<String>,
    /// What the labels mean, or how to choose.
    instructions: Option<String>,
    #[serde(flatten)]
    options: Options,
}

#[derive(Serialize, JsonSchema)]
struct Classified {
    label: String,
    #[serde(flatten)]
    tokens: Tokens,
}

#[derive(Deserialize, JsonSchema)]
struct Extract {
    text: String,
    /// The JSON Schema of the answer.
    schema: JsonObject,
    /// What to look for, beyond what the schema says.
    instructions: Option<String>,
    #[serde(flatten)]
    options: Options,
}

#[derive(Serialize, JsonSchema)]
struct Extracted {
    /// In the shape of the schema.
    data: Value,
    #[serde(flatten)]
    tokens: Tokens,
}

#[tool_router(router = text_tools, vis = "pub")]
impl Server {
    /// Answer a prompt with a local language model.
    #[tool(output_schema = schema_for_type::<Reply>(), annotations(read_only_hint = true))]
    async fn generate(
        Extension(gateway): Extension<GatewayHandle>,
        Parameters(call): Parameters<Generate>,
    ) -> Result<CallToolResult, String> {
        let chat = Chat {
            system: call.system,
            prompt: call.prompt,
            temperature: call.temperature,
            schema: None,
        };
        let reply = chat.ask(gateway, call.options).await?;
        let mut result = CallToolResult::structured(json!(reply));
        // A client that reads only text wants the answer itself, and not JSON around it.
        result.content = vec![ContentBlock::text(reply.text)];
        if reply.cut_short {
            let warning = "[The answer was cut short; raise max_tokens for more.]";
            result.content.push(ContentBlock::text(warning));
        }
        Ok(result)
    }

    /// Choose the one label that fits a text best, with a local language model.
    #[tool(annotations(read_only_hint = true))]
    async fn classify(
        Extension(gateway): Extension<GatewayHandle>,
        Parameters(call): Parameters<Classify>,
    ) -> Result<Json<Classified>, String> {
        let (labels, count) = (json!(call.labels), call.labels.len());
        if !(2..=MAX_LABELS).contains(&count) {
            return Err(format!("give 2 to {MAX_LABELS} labels, not {count}"));
        }
        let task = format!(
            "Classify the user's text as one of {labels}. Answer in JSON, as {{\"label\": \"...\"}}."
        );
        let schema = json!({
            "type": "object",
            "properties": {"label": {"type": "string", "enum": labels}},
            "required": ["label"],
            "additionalProperties": false,
        });
        let chat = to_schema(task, call.instructions, call.text, schema);
        let reply = chat.ask(gateway, call.options).await?;
        let (chosen, mut labels) = (reply.json()?, call.labels.into_iter());
        let label = labels.find(|label| chosen["label"] == *label);
        Ok(Json(Classified {
            label: label.ok_or("the answer is none of the labels; choose another target")?,
            tokens: reply.tokens,
        }))
    }

    /// Extract data from a text, as JSON in the shape of a schema, with a local language model.
    #[tool(annotations(read_only_hint = true))]
    async fn extract(
        Extension(gateway): Extension<GatewayHandle>,
        Parameters(call): Parameters<Extract>,
    ) -> Result<Json<Extracted>, String> {
        let schema = Value::from(call.schema);
        // A schema only constrains the answer: the model does not see it unless it is told.
        let task = format!("Extract data from the user's text, as JSON with this schema: {schema}");
        let chat = to_schema(task, call.instructions, call.text, schema);
        let reply = chat.ask(gateway, call.options).await?;
        Ok(Json(Extracted {
            data: reply.json()?,
            tokens: reply.tokens,
        }))
    }
}

/// A greedy chat that does `task` on `text`, and whose answer is held to `schema`.
fn to_schema(task: String, instructions: Option<String>, text: String, schema: Value) -> Chat {
    let instructions = instructions.map(|it| format!("\n\n{it}"));
    Chat {
        system: Some(task + &instructions.unwrap_or_default()),
        prompt: text,
        temperature: None,
        schema: Some(schema),
    }
}
