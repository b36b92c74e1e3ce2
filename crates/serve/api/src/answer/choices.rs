//! Answers of OpenAI's chat completions and completions.

use serde_json::{Map, Value, json};

use super::{Writer, new_id, unix_time, write_data, write_json};
use crate::event::CallDelta;
use crate::{Event, Options, Tokens, json};

#[derive(Debug)]
pub struct ChoicesWriter {
    is_chat: bool,
    streams: bool,
    has_usage: bool,
    has_progress: bool,
    has_logprobs: bool,
    /// The fields that are the same in every chunk.
    head: Value,
    /// The number of choices that have begun.
    begun: usize,
    /// The characters in the tokens of this choice so far, for `text_offset`.
    offset: usize,
    /// Each choice so far, if the answer is not streamed.
    choices: Vec<Event>,
    /// llama-server's own fields in the latest event that ended a choice.
    closing: Map<String, Value>,
}

impl ChoicesWriter {
    pub fn for_chat(model: &str, options: &Options) -> Self {
        let object = if options.streams {
            "chat.completion.chunk"
        } else {
            "chat.completion"
        };
        Self {
            is_chat: true,
            head: head("chatcmpl-", object, model),
            ..Self::for_completions(model, options)
        }
    }

    pub fn for_completions(model: &str, options: &Options) -> Self {
        Self {
            is_chat: false,
            streams: options.streams,
            has_usage: options.has_usage,
            has_progress: options.streams && options.is_set("return_progress"),
            has_logprobs: options.top_logprobs.is_some(),
            head: head("cmpl-", "text_completion", model),
            begun: 0,
            offset: 0,
            choices: Vec::new(),
            closing: Map::new(),
        }
    }

    fn object(&self, mut rest: Map<String, Value>, choices: Vec<Value>) -> Map<String, Value> {
        json::extend(&mut rest, self.head.clone());
        rest.insert("choices".into(), choices.into());
        rest
    }

    fn choice(&mut self, index: usize, event: Event, is_first: bool) -> Value {
        if is_first {
            self.offset = 0;
        }
        let mut choice = json!({"index": index, "finish_reason": event.finish, "logprobs": null});
        let has_logprobs = self.has_logprobs && !(self.streams && event.logprobs.is_empty());
        if !self.is_chat {
            choice["text"] = event.text.into();
            if has_logprobs {
                choice["logprobs"] = self.text_logprobs(event.logprobs);
            }
            return choice;
        }
        let mut message = match is_first {
            true => json!({"role": "assistant", "content": null}),
            false => json!({}),
        };
        if !event.text.is_empty() || !self.streams {
            message["content"] = event.text.into();
        }
        if !event.reasoning.is_empty() {
            message["reasoning_content"] = event.reasoning.into();
        }
        if !event.calls.is_empty() {
            message["tool_calls"] = event
                .calls
                .into_iter()
                .map(|it| call(it, self.streams))
                .collect();
        }
        if has_logprobs {
            choice["logprobs"] = json!({"refusal": null});
            choice["logprobs"]["content"] = event.logprobs.into();
        }
        choice[if self.streams { "delta" } else { "message" }] = message;
        choice
    }

    /// Log-probabilities in the lists that OpenAI documents for completions, and in llama-server's `content`.
    fn text_logprobs(&mut self, tokens: Vec<Map<String, Value>>) -> Value {
        let column = |name| Value::from_iter(tokens.iter().map(|token| token.get(name).cloned()));
        let text =
            |token: Option<&Value>| token.and_then(Value::as_str).unwrap_or_default().to_owned();
        let top = tokens.iter().map(|token| {
            let others = token
                .get("top_logprobs")
                .and_then(Value::as_array)
                .into_iter()
                .flatten();
            Map::from_iter(others.map(|it| (text(it.get("token")), it["logprob"].clone())))
        });
        let offsets = tokens.iter().map(|token| {
            let next = self.offset + text(token.get("token")).chars().count();
            std::mem::replace(&mut self.offset, next)
        });
        let mut logprobs = json!({
            "tokens": column("token"),
            "token_logprobs": column("logprob"),
            "top_logprobs": Value::from_iter(top),
            "text_offset": Value::from_iter(offsets),
        });
        logprobs["content"] = tokens.into();
        logprobs
    }
}

impl Writer for ChoicesWriter {
    fn write(&mut self, choice: usize, mut event: Event, out: &mut Vec<u8>) {
        if !event.is_output() && !self.has_progress {
            return;
        }
        let is_first = std::mem::replace(&mut self.begun, choice + 1) <= choice;
        let rest = std::mem::take(&mut event.rest);
        if event.is_last() {
            self.closing = rest.clone();
        }
        if self.streams {
            let choice = self.choice(choice, event, is_first);
            return write_data(out, &self.object(rest, vec![choice]));
        }
        self.choices.resize_with(choice + 1, Event::default);
        append(&mut self.choices[choice], event);
    }

    fn finish(&mut self, tokens: Tokens, out: &mut Vec<u8>) {
        let choices = std::mem::take(&mut self.choices).into_iter().enumerate();
        let choices = choices
            .map(|(index, choice)| self.choice(index, choice, true))
            .collect();
        let mut object = self.object(self.closing.clone(), choices);
        let usage = json!({
            "prompt_tokens": tokens.input,
            "completion_tokens": tokens.output,
            "total_tokens": tokens.input + tokens.output,
            "prompt_tokens_details": {"cached_tokens": tokens.cached},
        });
        object.insert("usage".into(), usage);
        if !self.streams {
            return write_json(out, &object);
        }
        if self.has_usage {
            write_data(out, &object);
        }
        out.extend(b"data: [DONE]\n\n");
    }
}

fn head(prefix: &str, object: &str, model: &str) -> Value {
    json!({"id": new_id(prefix), "object": object, "created": unix_time(), "model": model})
}

fn append(whole: &mut Event, event: Event) {
    whole.reasoning += &event.reasoning;
    whole.text += &event.text;
    whole.logprobs.extend(event.logprobs);
    whole.finish = event.finish;
    for part in event.calls {
        match whole
            .calls
            .last_mut()
            .filter(|call| call.index == part.index)
        {
            Some(call) => call.function.arguments += &part.function.arguments,
            None => whole.calls.push(part),
        }
    }
}

fn call(part: CallDelta, streams: bool) -> Value {
    let mut call = json!({"function": {"arguments": part.function.arguments}});
    if streams {
        call["index"] = part.index.into();
    }
    if !part.id.is_empty() {
        (call["id"], call["type"]) = (part.id.into(), "function".into());
    }
    if !part.function.name.is_empty() {
        call["function"]["name"] = part.function.name.into();
    }
    call
}
