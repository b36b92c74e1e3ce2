//! A conversation to continue: what chat completions, responses and Anthropic's messages have in common.

pub mod anthropic;
mod message;
pub mod openai;
mod passes;
pub mod responses;
mod template;
mod tool;

use serde_json::{Map, Value, json};

pub use message::{Message, Role};
pub use passes::Passes;
pub use template::Template;
pub(crate) use tool::{Tool, ToolMode};

use crate::grammar::GrammarCost;
use crate::{Invalid, Misfit, Options, Schema};

#[derive(Debug)]
pub struct Chat {
    pub(crate) messages: Vec<Message>,
    pub(crate) tools: Vec<Tool>,
    tool_mode: ToolMode,
    format: Option<Format>,
    /// Whether old turns give way when the context is full.
    may_truncate: bool,
    /// The memory of the turns that are from stored responses, and not from the request.
    pub stored_bytes: usize,
    pub options: Options,
}

/// The JSON that an answer must be.
#[derive(Debug)]
struct Format {
    schema: Value,
    /// Whether answers are validated. That might take any time with a recursive schema.
    is_checked: bool,
}

impl Chat {
    fn new(
        messages: Vec<Message>,
        tools: Vec<Tool>,
        options: Map<String, Value>,
    ) -> Result<Self, Invalid> {
        let mut chat = Self {
            messages,
            tools,
            tool_mode: ToolMode::Auto,
            format: None,
            may_truncate: false,
            stored_bytes: 0,
            options: Options::new(options)?,
        };
        tool::check(&chat.tools)?;
        for schema in chat
            .tools
            .iter()
            .filter_map(|tool| tool.parameters.as_ref())
        {
            chat.options
                .grammar_cost
                .add("tools", GrammarCost::of_schema(schema)?)?;
        }
        let schema = chat.options.engine.remove("json_schema");
        chat.set_format("json_schema", schema)?;
        Ok(chat)
    }

    /// Holds the answer to `schema`, which is from the request's `field`.
    fn set_format(&mut self, field: &str, schema: Option<Value>) -> Result<(), Invalid> {
        let Some(mut schema) = schema else {
            return Ok(());
        };
        if self.options.engine.contains_key("grammar") {
            return Err(Invalid::new(
                "grammar",
                format!("cannot be used with {field}"),
            ));
        }
        if schema == json!({}) {
            schema["type"] = "object".into();
        }
        let cost = GrammarCost::of_schema(&schema)?;
        // `Options` has counted its own field.
        if field != "json_schema" {
            self.options.grammar_cost.add(field, cost)?;
        }
        self.format = Some(Format {
            schema,
            is_checked: !cost.is_unbounded,
        });
        Ok(())
    }

    /// Sets how tools are used. If there are `names`, only those tools are left.
    fn choose_tools(&mut self, mode: ToolMode, names: Option<&[String]>) -> Result<(), Invalid> {
        if let Some(names) = names {
            if !names
                .iter()
                .all(|name| self.tools.iter().any(|tool| tool.answers_to(name)))
            {
                return Err(Invalid::new(
                    "tool_choice",
                    "names a tool that is not in tools",
                ));
            }
            self.tools
                .retain(|tool| names.iter().any(|name| tool.answers_to(name)));
            self.tools
                .iter_mut()
                .for_each(|tool| tool.is_deferred = false);
        }
        if mode == ToolMode::Required && self.tools.is_empty() {
            return Err(Invalid::new(
                "tool_choice",
                "asks for a tool, and there is none in tools",
            ));
        }
        self.tool_mode = mode;
        Ok(())
    }

    /// Has the model call one tool, once.
    fn force_tool(&mut self, name: String) -> Result<(), Invalid> {
        self.set("parallel_tool_calls", false);
        self.choose_tools(ToolMode::Required, Some(&[name]))
    }

    fn set(&mut self, option: &str, value: impl Into<Value>) {
        self.options.engine.insert(option.into(), value.into());
    }

    /// Opens the chat with a system prompt, unless it has one.
    pub fn default_system(&mut self, text: &str) {
        if !self.messages.iter().any(|it| it.role.is_system()) {
            self.messages.insert(0, Message::new(Role::System, text));
        }
    }

    /// The body for one choice, in a VM whose context is `ctx`.
    pub fn body(&self, choice: usize, ctx: usize) -> Map<String, Value> {
        let mut body = self.options.body(choice, ctx);
        body.insert("messages".into(), json!(self.messages));
        if !self.tools.is_empty() {
            body.insert(
                "tools".into(),
                self.tools.iter().map(Tool::definition).collect(),
            );
            body.insert("tool_choice".into(), json!(self.tool_mode));
        }
        body
    }

    /// Checks an answer's `text` against the schema, which may take long.
    pub fn validate(&self, text: &str) -> Result<(), Misfit> {
        let format = self.format.as_ref().filter(|format| format.is_checked);
        // The grammar sees to the syntax, unless the client's own stop or prefill has cut the text.
        let (Some(format), Ok(answer)) = (format, serde_json::from_str(text)) else {
            return Ok(());
        };
        Schema::lenient(&format.schema).map_or(Ok(()), |schema| schema.check(&answer))
    }

    /// Drops the oldest quarter of the exchanges, if the request allows that. The last one always stays.
    pub fn truncate(&mut self) -> bool {
        let is_start = |at: &usize| self.messages[*at].role == Role::User;
        let starts = Vec::from_iter((0..self.messages.len()).filter(is_start));
        let Some(&end) = starts
            .get(starts.len().div_ceil(4))
            .filter(|_| self.may_truncate)
        else {
            return false;
        };
        let kept = self.messages.split_off(end);
        self.messages.retain(|message| message.role.is_system());
        self.messages.extend(kept);
        true
    }
}
