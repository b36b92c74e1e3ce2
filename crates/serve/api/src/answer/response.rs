//! Answers of OpenAI's responses.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::{Writer, new_id, unix_time, write_json, write_named};
use crate::chat::Tool;
use crate::event::{CallDelta, Finish, Section};
use crate::{Chat, Event, History, Tokens};

/// The fields of a request that its response repeats.
const REPEATED: &str = "instructions max_output_tokens metadata parallel_tool_calls previous_response_id \
    reasoning store temperature text tool_choice tools top_logprobs top_p truncation";

#[derive(Debug)]
pub struct ResponseWriter {
    streams: bool,
    /// The response, without its output.
    response: Value,
    tools: Vec<Tool>,
    /// Where the response is to be stored, and the items of its input.
    store: Option<(Arc<dyn History>, Vec<Value>)>,
    sequence_number: u64,
    has_begun: bool,
    output: Vec<Value>,
    open: Option<Item>,
    /// The bytes of the reasoning, and of the whole output. llama-server does not count their tokens apart.
    reasoning_bytes: u64,
    bytes: u64,
    is_cut_short: bool,
    /// llama-server's timings, for the last event of a stream.
    timings: Option<Value>,
}

#[derive(Debug)]
struct Item {
    section: Section,
    json: Value,
    text: String,
    logprobs: Vec<Map<String, Value>>,
}

impl ResponseWriter {
    /// Begins the answer to a checked `request`.
    pub fn new(model: &str, request: &Value) -> Self {
        let mut response = json!({
            "id": new_id("resp_"), "object": "response", "created_at": unix_time(), "model": model,
            "status": "in_progress", "error": null, "incomplete_details": null, "output": [], "usage": null,
            "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true,
            "previous_response_id": null, "store": true, "temperature": null, "top_p": null,
            "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": [], "truncation": "disabled",
        });
        for name in REPEATED
            .split_whitespace()
            .filter(|name| request.get(name).is_some())
        {
            response[name] = request[name].clone();
        }
        Self {
            streams: request["stream"] == true,
            response,
            tools: Vec::new(),
            store: None,
            sequence_number: 0,
            has_begun: false,
            output: Vec::new(),
            open: None,
            reasoning_bytes: 0,
            bytes: 0,
            is_cut_short: false,
            timings: None,
        }
    }

    /// Takes the request as it has been read, and the items of its `input`.
    pub fn prepare(&mut self, chat: &Chat, input: Vec<Value>, history: Arc<dyn History>) {
        self.tools = chat.tools.clone();
        self.store = (self.response["store"] == true).then_some((history, input));
    }

    fn send(&mut self, kind: &str, mut event: Value, out: &mut Vec<u8>) {
        if self.streams {
            (event["type"], event["sequence_number"]) = (kind.into(), self.sequence_number.into());
            self.sequence_number += 1;
            write_named(out, &event);
        }
    }

    /// Sends an event about the content of `item`.
    fn send_part(&mut self, kind: &str, item: &Item, mut event: Value, out: &mut Vec<u8>) {
        (event["item_id"], event["output_index"]) =
            (item.json["id"].clone(), self.output.len().into());
        if !matches!(item.section, Section::Call(_)) {
            event["content_index"] = 0.into();
        }
        self.send(kind, event, out);
    }

    /// Takes the open item, if it is for `section`. Otherwise it closes that, and begins the item `start`.
    fn take_item(
        &mut self,
        section: Section,
        start: impl FnOnce(&Self) -> Value,
        out: &mut Vec<u8>,
    ) -> Item {
        if let Some(item) = self.open.take_if(|item| item.section == section) {
            return item;
        }
        self.close("completed", out);
        let mut item = Item {
            section,
            json: start(self),
            text: String::new(),
            logprobs: Vec::new(),
        };
        item.json["status"] = "in_progress".into();
        self.send(
            "response.output_item.added",
            json!({"output_index": self.output.len(), "item": item.json}),
            out,
        );
        if let Some(part) = item.part() {
            self.send_part(
                "response.content_part.added",
                &item,
                json!({"part": part}),
                out,
            );
        }
        item
    }

    fn add(
        &mut self,
        mut item: Item,
        text: &str,
        logprobs: Vec<Map<String, Value>>,
        out: &mut Vec<u8>,
    ) {
        let mut delta = json!({"delta": text});
        if item.section == Section::Text {
            delta["logprobs"] = json!(logprobs);
        }
        // A custom tool's input is inside the arguments, which can be read only once they are whole.
        if !text.is_empty() && !item.is_custom() {
            self.send_part(&format!("{}.delta", item.text_event()), &item, delta, out);
        }
        item.text += text;
        item.logprobs.extend(logprobs);
        self.open = Some(item);
    }

    fn close(&mut self, status: &str, out: &mut Vec<u8>) {
        let Some(mut item) = self.open.take() else {
            return;
        };
        let mut done = json!({});
        if item.is_custom() {
            let arguments: Value = serde_json::from_str(&item.text).unwrap_or_default();
            item.text = arguments["input"].as_str().unwrap_or_default().into();
            self.send_part(
                &format!("{}.delta", item.text_event()),
                &item,
                json!({"delta": item.text}),
                out,
            );
        }
        match item.section {
            Section::Reasoning => done["text"] = item.text.as_str().into(),
            Section::Text => done = json!({"text": item.text, "logprobs": item.logprobs}),
            Section::Call(_) => {
                let field = if item.is_custom() {
                    "input"
                } else {
                    "arguments"
                };
                item.json[field] = item.text.as_str().into();
                done = json!({field: item.text, "name": item.json["name"]});
            }
        }
        self.send_part(&format!("{}.done", item.text_event()), &item, done, out);
        if let Some(part) = item.part() {
            self.send_part(
                "response.content_part.done",
                &item,
                json!({"part": part}),
                out,
            );
            item.json["content"] = vec![part].into();
        }
        item.json["status"] = status.into();
        self.send(
            "response.output_item.done",
            json!({"output_index": self.output.len(), "item": item.json}),
            out,
        );
        self.output.push(item.json);
    }

    fn call_item(&self, call: &CallDelta) -> Value {
        let tool = self
            .tools
            .iter()
            .find(|tool| tool.full_name() == call.function.name);
        let mut item = match tool.is_some_and(|tool| tool.is_custom) {
            true => json!({"type": "custom_tool_call", "id": new_id("ctc_"), "input": ""}),
            false => json!({"type": "function_call", "id": new_id("fc_"), "arguments": ""}),
        };
        item["call_id"] = call.id.as_str().into();
        item["name"] = tool
            .map_or(&call.function.name, |tool| &tool.name)
            .as_str()
            .into();
        if let Some(namespace) = tool.and_then(|tool| tool.namespace.as_deref()) {
            item["namespace"] = namespace.into();
        }
        item
    }

    /// Stores the response, and each item of its output for references to that. Returns whether it has.
    fn store(&mut self) -> bool {
        let Some((history, mut items)) = self.store.take() else {
            return false;
        };
        let put = |id: &Value, items: &[Value]| {
            let mut json = Vec::new();
            write_json(&mut json, &items);
            history.put(id.as_str().unwrap_or_default(), json.into())
        };
        let input = items.len();
        items.extend(self.output.iter().cloned());
        let logprobs = items[input..]
            .iter_mut()
            .filter_map(|item| item.pointer_mut("/content/0/logprobs"));
        logprobs.for_each(|logprobs| *logprobs = Value::Null);
        items[input..]
            .iter()
            .all(|item| put(&item["id"], std::slice::from_ref(item)))
            && put(&self.response["id"], &items)
    }
}

impl Item {
    fn is_custom(&self) -> bool {
        self.json["type"] == "custom_tool_call"
    }

    /// The start of the names of the events that have the item's text.
    fn text_event(&self) -> &'static str {
        match self.section {
            Section::Reasoning => "response.reasoning_text",
            Section::Text => "response.output_text",
            Section::Call(_) if self.is_custom() => "response.custom_tool_call_input",
            Section::Call(_) => "response.function_call_arguments",
        }
    }

    /// The only part of the item's content. A call has none.
    fn part(&self) -> Option<Value> {
        match self.section {
            Section::Reasoning => Some(json!({"type": "reasoning_text", "text": self.text})),
            Section::Text => Some(
                json!({"type": "output_text", "text": self.text, "annotations": [], "logprobs": self.logprobs}),
            ),
            Section::Call(_) => None,
        }
    }
}

impl Writer for ResponseWriter {
    fn write(&mut self, _: usize, mut event: Event, out: &mut Vec<u8>) {
        if !std::mem::replace(&mut self.has_begun, true) && self.streams {
            self.send("response.created", json!({"response": self.response}), out);
            self.send(
                "response.in_progress",
                json!({"response": self.response}),
                out,
            );
        }
        self.reasoning_bytes += event.reasoning.len() as u64;
        self.bytes += event.text_bytes() as u64;
        if !event.reasoning.is_empty() {
            let start = |_: &Self| json!({"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []});
            let item = self.take_item(Section::Reasoning, start, out);
            self.add(item, &event.reasoning, Vec::new(), out);
        }
        if !event.text.is_empty() {
            let start = |_: &Self| json!({"type": "message", "id": new_id("msg_"), "role": "assistant", "content": []});
            let item = self.take_item(Section::Text, start, out);
            self.add(item, &event.text, event.logprobs, out);
        }
        for call in &event.calls {
            let item = self.take_item(Section::Call(call.index), |this| this.call_item(call), out);
            self.add(item, &call.function.arguments, Vec::new(), out);
        }
        self.is_cut_short = event.finish == Some(Finish::Length);
        self.timings = event.rest.remove("timings");
    }

    fn finish(&mut self, tokens: Tokens, out: &mut Vec<u8>) {
        let status = if self.is_cut_short {
            "incomplete"
        } else {
            "completed"
        };
        self.close(status, out);
        self.response["store"] = self.store().into();
        let mut response = self.response.take();
        match self.is_cut_short {
            true => response["incomplete_details"] = json!({"reason": "max_output_tokens"}),
            false => response["completed_at"] = unix_time().into(),
        }
        response["status"] = status.into();
        response["output"] = std::mem::take(&mut self.output).into();
        response["usage"] = json!({
            "input_tokens": tokens.input,
            "input_tokens_details": {"cached_tokens": tokens.cached, "cache_write_tokens": 0},
            "output_tokens": tokens.output,
            "output_tokens_details": {"reasoning_tokens": tokens.output.saturating_mul(self.reasoning_bytes) / self.bytes.max(1)},
            "total_tokens": tokens.input + tokens.output,
        });
        match self.streams {
            true => self.send(
                &format!("response.{status}"),
                json!({"response": response, "timings": self.timings}),
                out,
            ),
            false => write_json(out, &response),
        }
    }

    fn fail(&mut self, error: &Value) -> Option<Vec<u8>> {
        // The API has the fields at the top; its clients raise only for those in `error`.
        let (mut event, mut out) = (error.clone(), Vec::new());
        event["error"] = error.clone();
        self.send("error", event, &mut out);
        // Codex reads a cause only from this event.
        (self.response["status"], self.response["error"]) = ("failed".into(), error.clone());
        self.send(
            "response.failed",
            json!({"response": self.response}),
            &mut out,
        );
        Some(out)
    }
}
