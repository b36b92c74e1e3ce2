//! The requests to llama-server that one choice of a chat takes. Most take one.
//!
//! llama-server lets a model write prose without end before a call that is required, and cannot allow both
//! tools and a schema. So such a chat first gets a pass with its tools. If the model writes prose instead,
//! that is thrown away, and a grammar gets the call's name and its arguments, or the answer in its schema.

use std::ops::ControlFlow;

use serde_json::{Value, json};

use super::{Chat, ToolMode};
use crate::event::{CallDelta, Finish, FunctionDelta};
use crate::{Event, json, options};

/// The prose that may come before a call that is not required.
const MAX_PREAMBLE_BYTES: usize = 1024;
const MAX_NAME_TOKENS: usize = 300;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pass {
    /// The events go to the client as they are.
    Answer,
    /// The events are held back until a call begins.
    TryTools,
    /// The call of `TryTools` has begun.
    Call,
    Name,
    /// The arguments for the tool with this index.
    Arguments(usize),
    Done,
}

#[derive(Debug)]
pub struct Passes {
    pass: Pass,
    choice: usize,
    /// The requests that have been made.
    count: usize,
    held: Vec<Event>,
    /// The text of this pass, if it is needed.
    text: String,
    is_formatted: bool,
}

impl Passes {
    pub fn new(chat: &Chat, choice: usize) -> Self {
        let tries_tools = match chat.tool_mode {
            ToolMode::Required => true,
            ToolMode::Auto => !chat.tools.is_empty() && chat.format.is_some(),
            ToolMode::None => false,
        };
        Self {
            pass: if tries_tools {
                Pass::TryTools
            } else {
                Pass::Answer
            },
            choice,
            count: 0,
            held: Vec::new(),
            text: String::new(),
            is_formatted: false,
        }
    }

    pub fn is_done(&self) -> bool {
        self.pass == Pass::Done
    }

    /// Whether the latest request has computed the chat's prompt for the first time.
    pub fn is_first(&self) -> bool {
        self.choice == 0 && self.count == 1
    }

    /// The body of the next request to a VM whose context is `ctx`.
    pub fn next_body(&mut self, chat: &Chat, ctx: usize) -> Value {
        let schema = match self.pass {
            Pass::TryTools | Pass::Call | Pass::Done => None,
            Pass::Answer => chat.format.as_ref().map(|format| format.schema.clone()),
            Pass::Name => {
                let names = Vec::from_iter(chat.tools.iter().map(|tool| tool.full_name()));
                Some(
                    json!({"type": "object", "properties": {"name": {"enum": names}}, "required": ["name"]}),
                )
            }
            Pass::Arguments(tool) => Some(chat.tools[tool].schema()),
        };
        let mut body = chat.body(self.choice, ctx);
        if let Some(schema) = schema {
            body.insert("json_schema".into(), schema);
            body.entry("tool_choice")
                .and_modify(|choice| *choice = "none".into());
        }
        if chat.tool_mode == ToolMode::Required {
            // These are for prose, and would cut the call or keep it from ending.
            body.retain(|name, _| name != "stop" && name != "ignore_eos");
        }
        if self.pass == Pass::Name {
            // A name that is cut is of no use, and reasoning here would be thrown away.
            json::extend(
                &mut body,
                json!({"n_predict": MAX_NAME_TOKENS, "reasoning_budget_tokens": 0}),
            );
        }
        if self.pass == Pass::TryTools {
            options::stream(&mut body);
        }
        if self.count > 0 {
            body.insert("cache_prompt".into(), true.into());
        }
        (self.count, self.held, self.text) = (self.count + 1, Vec::new(), String::new());
        body.into()
    }

    /// Takes an event, and adds those for the client to `out`. With `Break`, the request is to be cancelled.
    pub fn feed(&mut self, chat: &Chat, mut event: Event, out: &mut Vec<Event>) -> ControlFlow<()> {
        if !event.is_output() {
            out.extend((self.count == 1).then_some(event));
            return ControlFlow::Continue(());
        }
        match self.pass {
            Pass::TryTools => return self.try_tools(chat, event, out),
            Pass::Name => {
                self.read_name(chat, event, out);
                return ControlFlow::Continue(());
            }
            Pass::Arguments(tool) => self.make_call(chat.tools[tool].full_name(), &mut event),
            Pass::Answer if chat.format.is_some() => {
                self.text += &event.text;
                self.is_formatted = event.finish == Some(Finish::Stop);
            }
            Pass::Call if chat.format.is_some() => event.text.clear(),
            _ => {}
        }
        self.pass_on(event, out);
        ControlFlow::Continue(())
    }

    /// The text of a choice that is complete, if that is to be in the chat's schema.
    pub fn into_formatted(self) -> Option<String> {
        self.is_formatted.then_some(self.text)
    }

    fn pass_on(&mut self, event: Event, out: &mut Vec<Event>) {
        if event.is_last() {
            self.pass = Pass::Done;
        }
        out.push(event);
    }

    fn try_tools(
        &mut self,
        chat: &Chat,
        mut event: Event,
        out: &mut Vec<Event>,
    ) -> ControlFlow<()> {
        self.text += &std::mem::take(&mut event.text);
        let prose = self.text.trim().len();
        // A model that has spent its tokens on reasoning would do so again.
        if !event.calls.is_empty() || (event.finish == Some(Finish::Length) && prose == 0) {
            self.pass = Pass::Call;
            out.append(&mut self.held);
            self.pass_on(event, out);
            return ControlFlow::Continue(());
        }
        let is_required = chat.tool_mode == ToolMode::Required;
        if !event.is_last() && prose <= if is_required { 0 } else { MAX_PREAMBLE_BYTES } {
            self.held
                .extend((!event.reasoning.is_empty()).then_some(event));
            return ControlFlow::Continue(());
        }
        self.pass = match chat.tools.len() {
            _ if !is_required => Pass::Answer,
            1 => Pass::Arguments(0),
            _ => Pass::Name,
        };
        ControlFlow::Break(())
    }

    fn read_name(&mut self, chat: &Chat, mut event: Event, out: &mut Vec<Event>) {
        self.text += &event.text;
        if !event.is_last() {
            return;
        }
        let call: Value = serde_json::from_str(&self.text).unwrap_or_default();
        match chat
            .tools
            .iter()
            .position(|tool| call["name"] == tool.full_name())
        {
            Some(tool) => self.pass = Pass::Arguments(tool),
            None => {
                event.clear();
                self.pass_on(event, out);
            }
        }
    }

    /// Turns an event's text into a part of the arguments of a call to `name`.
    fn make_call(&mut self, name: String, event: &mut Event) {
        let arguments = std::mem::take(&mut event.text);
        if !arguments.is_empty() {
            let is_first = self.text.is_empty();
            self.text += &arguments;
            // Mistral's templates take only ids of nine letters and digits.
            let id = std::iter::repeat_with(fastrand::alphanumeric)
                .take(9)
                .collect();
            let (id, name) = if is_first {
                (id, name)
            } else {
                Default::default()
            };
            event.calls = vec![CallDelta {
                index: 0,
                id,
                function: FunctionDelta { name, arguments },
            }];
        }
        if event.finish == Some(Finish::Stop) {
            // A stop word of the VM's own may have cut them.
            let are_whole = serde_json::from_str::<Value>(&self.text).is_ok();
            event.finish = Some(if are_whole {
                Finish::ToolCalls
            } else {
                Finish::Length
            });
        }
    }
}
