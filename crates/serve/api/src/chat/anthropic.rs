//! Reads a checked request of Anthropic's messages.

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::message::{self, Content, ToolCall};
use super::{Chat, Message, Role, Tool, ToolMode};
use crate::Invalid;

/// The start of a line that Claude Code puts first for Anthropic's servers. It changes, and would spoil the cache.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

#[derive(Deserialize)]
pub struct Body {
    messages: Vec<Turn>,
    system: Option<Blocks>,
    stop_sequences: Option<Value>,
    #[serde(default)]
    tools: Vec<ToolWithExamples>,
    tool_choice: Option<ToolChoice>,
    thinking: Option<Thinking>,
    #[serde(default)]
    output_config: OutputConfig,
    output_format: Option<OutputFormat>,
    #[serde(flatten)]
    options: Map<String, Value>,
}

#[derive(Deserialize)]
struct Turn {
    role: Role,
    content: Blocks,
    clear_at: Option<String>,
    #[serde(default)]
    output_config: OutputConfig,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Blocks {
    Text(String),
    List(Vec<Block>),
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block {
    Text {
        text: String,
    },
    Image {
        source: Source,
    },
    Document {
        source: Source,
        title: Option<String>,
        context: Option<String>,
    },
    SearchResult {
        title: String,
        source: String,
        content: Blocks,
    },
    Thinking {
        #[serde(default)]
        thinking: String,
    },
    ToolUse {
        id: String,
        name: String,
        input: Value,
    },
    ToolResult {
        tool_use_id: String,
        content: Option<Blocks>,
        #[serde(default)]
        is_error: bool,
    },
    ToolReference {
        tool_name: String,
    },
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Source {
    Base64 { data: String },
    Text { data: String },
    Content { content: Blocks },
}

#[derive(Deserialize)]
struct ToolWithExamples {
    #[serde(default)]
    input_examples: Vec<Value>,
    #[serde(flatten)]
    tool: Tool,
}

#[derive(Deserialize)]
struct ToolChoice {
    #[serde(flatten)]
    kind: ToolChoiceKind,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ToolChoiceKind {
    None,
    Auto,
    Any,
    Tool { name: String },
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Thinking {
    Enabled { budget_tokens: Option<u32> },
    Adaptive,
    Disabled,
}

#[derive(Default, Deserialize)]
struct OutputConfig {
    format: Option<OutputFormat>,
    effort: Option<String>,
}

#[derive(Deserialize)]
struct OutputFormat {
    schema: Value,
}

pub fn read(mut body: Body) -> Result<Chat, Invalid> {
    if body.messages.is_empty() {
        return Err(Invalid::new("messages", "must not be empty"));
    }
    let later_effort = body
        .messages
        .iter()
        .rev()
        .find_map(|turn| turn.output_config.effort.clone());
    let mut reader = Reader::default();
    reader.system(body.system);
    let last_user = body
        .messages
        .iter()
        .rposition(|turn| turn.role == Role::User);
    for (index, turn) in body.messages.into_iter().enumerate() {
        let is_cleared =
            turn.clear_at.as_deref() == Some("next_user_message") && Some(index) < last_user;
        if !is_cleared {
            reader
                .turn(turn)
                .map_err(|it| it.at(index).inside("messages"))?;
        }
    }
    let tools = body
        .tools
        .into_iter()
        .map(ToolWithExamples::into_tool)
        .collect();
    body.options.remove("context_management");
    let mut chat = Chat::new(reader.messages, tools, body.options)?;
    chat.options
        .engine
        .extend(body.stop_sequences.map(|stops| ("stop".into(), stops)));
    // Only this tells which stop sequence has ended the answer, and whether the context has.
    chat.set("verbose", true);
    chat.set("response_fields", json!(["stopping_word", "truncated"]));
    if let Some(effort) = later_effort.or(body.output_config.effort) {
        chat.set("reasoning_effort", effort);
    }
    if let Some(thinking) = body.thinking {
        thinking.apply(&mut chat);
    }
    for tool in chat
        .tools
        .iter_mut()
        .filter(|tool| reader.referenced.contains(&tool.name))
    {
        tool.is_deferred = false;
    }
    if let Some(choice) = body.tool_choice {
        choice.apply(&mut chat)?;
    }
    chat.tools.retain(|tool| !tool.is_deferred);
    chat.choose_tools(chat.tool_mode, None)?;
    let format = body.output_config.format.or(body.output_format);
    chat.set_format("output_config.format", format.map(|it| it.schema))?;
    Ok(chat)
}

#[derive(Default)]
struct Reader {
    messages: Vec<Message>,
    /// The names of the deferred tools that the conversation has loaded.
    referenced: HashSet<String>,
}

impl Reader {
    fn system(&mut self, system: Option<Blocks>) {
        let mut blocks = system.map(Blocks::into_list).unwrap_or_default();
        if let Some(Block::Text { text }) = blocks.first_mut()
            && text.starts_with(BILLING_LINE)
        {
            text.drain(..text.find('\n').map_or(text.len(), |end| end + 1));
        }
        let content = self.content(Blocks::List(blocks));
        self.messages
            .extend((!content.is_empty()).then(|| Message::with(Role::System, content)));
    }

    fn turn(&mut self, turn: Turn) -> Result<(), Invalid> {
        let (mut message, count) = (Message::new(turn.role, ""), self.messages.len());
        for block in turn.content.into_list() {
            match (turn.role, block) {
                (Role::Assistant, Block::Thinking { thinking }) => {
                    message.reasoning_content += &thinking
                }
                (Role::Assistant, Block::ToolUse { id, name, input }) => {
                    message
                        .tool_calls
                        .push(ToolCall::new(id, name, input.to_string()));
                }
                (
                    Role::User,
                    Block::ToolResult {
                        tool_use_id,
                        content,
                        is_error,
                    },
                ) => {
                    let mut result = Content::Text(if is_error { "Error:" } else { "" }.into());
                    result.append(content.map(|it| self.content(it)).unwrap_or_default());
                    self.messages
                        .push(Message::tool_result(tool_use_id, result));
                }
                (_, Block::Thinking { .. } | Block::ToolUse { .. } | Block::ToolResult { .. }) => {
                    return Err(Invalid::new(
                        "content",
                        "has a block that is for another role",
                    ));
                }
                (_, block) => message.content.append(self.block(block)),
            }
        }
        let has_only_results = self.messages.len() > count || turn.role == Role::System;
        if !(has_only_results && message.content.is_empty()) {
            message::push(&mut self.messages, message, true);
        }
        Ok(())
    }

    fn content(&mut self, blocks: Blocks) -> Content {
        blocks
            .into_list()
            .into_iter()
            .map(|block| self.block(block))
            .collect()
    }

    fn block(&mut self, block: Block) -> Content {
        let text = |text: Option<String>| Content::Text(text.unwrap_or_default());
        match block {
            Block::Text { text } => Content::Text(text),
            Block::Image { source } => self.source(source),
            Block::Document {
                source,
                title,
                context,
            } => Content::from_iter([text(title), text(context), self.source(source)]),
            Block::SearchResult {
                title,
                source,
                content,
            } => Content::from_iter([
                Content::Text(format!("{title} ({source})")),
                self.content(content),
            ]),
            Block::ToolReference { tool_name } => {
                let note = format!("The tool {tool_name} can be called now.");
                self.referenced.insert(tool_name);
                Content::Text(note)
            }
            // The table allows these only at the top of a turn.
            Block::Thinking { .. } | Block::ToolUse { .. } | Block::ToolResult { .. } => {
                Content::default()
            }
        }
    }

    fn source(&mut self, source: Source) -> Content {
        match source {
            // llama-server tells an image's format by its bytes.
            Source::Base64 { data } => Content::image(format!("data:image/any;base64,{data}")),
            Source::Text { data } => Content::Text(data),
            Source::Content { content } => self.content(content),
        }
    }
}

impl Blocks {
    fn into_list(self) -> Vec<Block> {
        match self {
            Self::Text(text) => vec![Block::Text { text }],
            Self::List(blocks) => blocks,
        }
    }
}

impl ToolWithExamples {
    fn into_tool(mut self) -> Tool {
        for example in self.input_examples {
            self.tool.description += &format!("\nExample: {example}");
        }
        self.tool
    }
}

impl ToolChoice {
    fn apply(self, chat: &mut Chat) -> Result<(), Invalid> {
        if self.disable_parallel_tool_use == Some(true) {
            chat.set("parallel_tool_calls", false);
        }
        match self.kind {
            ToolChoiceKind::None => chat.choose_tools(ToolMode::None, None),
            ToolChoiceKind::Auto => Ok(()),
            ToolChoiceKind::Any => chat.choose_tools(ToolMode::Required, None),
            ToolChoiceKind::Tool { name } => chat.force_tool(name),
        }
    }
}

impl Thinking {
    fn apply(self, chat: &mut Chat) {
        let thinks = match self {
            Self::Adaptive => return,
            Self::Disabled => false,
            Self::Enabled { budget_tokens } => {
                chat.options
                    .engine
                    .extend(budget_tokens.map(|it| ("reasoning_budget_tokens".into(), it.into())));
                true
            }
        };
        let variables = chat
            .options
            .engine
            .entry("chat_template_kwargs")
            .or_insert(json!({}));
        variables["enable_thinking"] = thinks.into();
    }
}
