//! Answers of Anthropic's messages.

use serde_json::{Value, json};

use super::{Writer, new_id, write_json, write_named};
use crate::event::{Finish, Section};
use crate::{Event, Options, Tokens};

#[derive(Debug)]
pub struct MessageWriter {
    streams: bool,
    /// The message, with the blocks that are complete.
    message: Value,
    has_begun: bool,
    count: usize,
    open: Option<Block>,
}

#[derive(Debug)]
struct Block {
    section: Section,
    start: Value,
    text: String,
}

impl MessageWriter {
    pub fn new(model: &str, options: &Options) -> Self {
        Self {
            streams: options.streams,
            message: json!({
                "id": new_id("msg_"), "type": "message", "role": "assistant", "model": model,
                "content": [], "stop_reason": null, "stop_sequence": null,
            }),
            has_begun: false,
            count: 0,
            open: None,
        }
    }

    fn send(&self, out: &mut Vec<u8>, event: &Value) {
        if self.streams {
            write_named(out, event);
        }
    }

    /// Adds `text` to the block for `section`. If that is not the open one, it begins as `start`.
    fn add(
        &mut self,
        section: Section,
        start: impl FnOnce() -> Value,
        text: &str,
        out: &mut Vec<u8>,
    ) {
        if self
            .open
            .as_ref()
            .is_none_or(|block| block.section != section)
        {
            self.close(out);
            let start = start();
            self.send(out, &json!({"type": "content_block_start", "index": self.count, "content_block": start}));
            self.open = Some(Block {
                section,
                start,
                text: String::new(),
            });
        }
        self.open.iter_mut().for_each(|block| block.text += text);
        let delta = match section {
            Section::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
            Section::Text => json!({"type": "text_delta", "text": text}),
            Section::Call(_) => json!({"type": "input_json_delta", "partial_json": text}),
        };
        self.send_delta(delta, out);
    }

    fn send_delta(&self, delta: Value, out: &mut Vec<u8>) {
        self.send(
            out,
            &json!({"type": "content_block_delta", "index": self.count, "delta": delta}),
        );
    }

    fn close(&mut self, out: &mut Vec<u8>) {
        let Some(Block {
            section,
            start: mut block,
            text,
        }) = self.open.take()
        else {
            return;
        };
        match section {
            Section::Reasoning => {
                self.send_delta(json!({"type": "signature_delta", "signature": ""}), out);
                block["thinking"] = text.into();
            }
            Section::Text => block["text"] = text.into(),
            // A call that `max_tokens` has cut has no input, and the stop reason says so.
            Section::Call(_) => block["input"] = serde_json::from_str(&text).unwrap_or(json!({})),
        }
        self.send(
            out,
            &json!({"type": "content_block_stop", "index": self.count}),
        );
        self.count += 1;
        self.message["content"]
            .as_array_mut()
            .expect("it is made as a list")
            .push(block);
    }
}

impl Writer for MessageWriter {
    fn write(&mut self, _: usize, event: Event, out: &mut Vec<u8>) {
        if !std::mem::replace(&mut self.has_begun, true) {
            let (input, cached) = event
                .progress
                .map_or((0, 0), |it| (it.total.into(), it.cache.into()));
            self.message["usage"] = usage(Tokens {
                input,
                cached,
                output: 0,
            });
            self.send(
                out,
                &json!({"type": "message_start", "message": self.message}),
            );
        }
        if !event.reasoning.is_empty() {
            let start = || json!({"type": "thinking", "thinking": "", "signature": ""});
            self.add(Section::Reasoning, start, &event.reasoning, out);
        }
        if !event.text.is_empty() {
            self.add(
                Section::Text,
                || json!({"type": "text", "text": ""}),
                &event.text,
                out,
            );
        }
        for call in &event.calls {
            let start = || json!({"type": "tool_use", "id": call.id, "name": call.function.name, "input": {}});
            self.add(
                Section::Call(call.index),
                start,
                &call.function.arguments,
                out,
            );
        }
        if let Some(details) = event.rest.get("__verbose") {
            let word = details["stopping_word"]
                .as_str()
                .filter(|word| !word.is_empty());
            self.message["stop_sequence"] = word.into();
            if details["truncated"] == true {
                self.message["stop_reason"] = "model_context_window_exceeded".into();
            }
        }
        self.message["stop_reason"] = match event.finish {
            Some(Finish::ToolCalls) => "tool_use",
            Some(Finish::Stop) if self.message["stop_sequence"].is_string() => "stop_sequence",
            Some(Finish::Stop) => "end_turn",
            Some(Finish::Length) if self.message["stop_reason"].is_null() => "max_tokens",
            _ => return,
        }
        .into();
    }

    fn finish(&mut self, tokens: Tokens, out: &mut Vec<u8>) {
        self.close(out);
        let message = &mut self.message;
        message["usage"] = usage(tokens);
        if !self.streams {
            return write_json(out, message);
        }
        let delta = json!({"stop_reason": message["stop_reason"], "stop_sequence": message["stop_sequence"]});
        write_named(
            out,
            &json!({"type": "message_delta", "delta": delta, "usage": message["usage"]}),
        );
        write_named(out, &json!({"type": "message_stop"}));
    }
}

fn usage(tokens: Tokens) -> Value {
    json!({
        "input_tokens": tokens.input.saturating_sub(tokens.cached),
        "cache_read_input_tokens": tokens.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": tokens.output,
    })
}
