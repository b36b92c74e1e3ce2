//! One request to llama-server, and the limits on what it may hold.

use bytes::Bytes;
use fleet::{RequestSize, SlotRequest};
use prompts::{Fingerprint, Tenant, Wanted};
use serde_json::Value;

use crate::failure::Failure;

/// No real text has so many bytes for each token. Tokenising takes a guest long, so more is refused unread.
const MAX_BYTES_PER_TOKEN: usize = 16;
/// The least that a template puts around a turn.
const TOKENS_PER_TURN: usize = 2;
/// The text that may be counted or tokenised, however small the context is.
const LEAST_QUERY_BYTES: usize = 128 << 10;
const MAX_MEDIA: usize = 100;

#[derive(Debug)]
pub struct Piece {
    pub path: &'static str,
    /// The JSON of an object, or nothing.
    body: Bytes,
    pub size: RequestSize,
    pub slot: Option<SlotRequest>,
}

/// What pieces are made for: one tenant in one VM.
#[derive(Clone, Debug)]
pub struct Limits {
    pub tenant: Tenant,
    pub ctx: usize,
    pub takes_media: bool,
}

/// The parts of a body that become the prompt, in about the order in which a chat template lays them out.
#[derive(Debug, Default)]
struct Prompt<'a> {
    parts: Vec<Part<'a>>,
    turns: usize,
}

#[derive(Clone, Copy, Debug)]
enum Part<'a> {
    Text(&'a str),
    /// Text that a template may leave out.
    Aside(&'a str),
    Medium(&'a str),
    Token(u64),
}

impl Limits {
    /// A piece that generates text.
    pub fn generation(&self, path: &'static str, body: &Value) -> Result<Piece, Failure> {
        let prompt = Prompt::of(body);
        self.check_length(&prompt)?;
        let slot = SlotRequest {
            wanted: Wanted {
                tenant: self.tenant.clone(),
                text: prompt.fingerprint(),
            },
            reuses: body["cache_prompt"] != false,
        };
        Ok(Piece {
            slot: Some(slot),
            ..self.piece(path, body, &prompt, true)?
        })
    }

    /// A piece that embeds or ranks `inputs` texts. If there are several, they are short.
    pub fn batch(&self, path: &'static str, body: &Value, inputs: usize) -> Result<Piece, Failure> {
        let prompt = Prompt::of(body);
        if inputs == 1 {
            self.check_length(&prompt)?;
        }
        self.piece(path, body, &prompt, true)
    }

    /// A piece that does not run the model. With a null `body`, it is a GET.
    pub fn query(&self, path: &'static str, body: &Value) -> Result<Piece, Failure> {
        self.check_query(body)?;
        self.piece(path, body, &Prompt::of(body), false)
    }

    /// Refuses more text than may be counted or tokenised.
    pub fn check_query(&self, body: &Value) -> Result<(), Failure> {
        let most = LEAST_QUERY_BYTES.max(MAX_BYTES_PER_TOKEN * self.ctx);
        if Prompt::of(body).texts().map(str::len).sum::<usize>() > most {
            return Err(Failure::too_large(format!(
                "the text is over this VM's limit of {most} bytes to tokenise"
            )));
        }
        Ok(())
    }

    /// Refuses one prompt of a list of completions, if it cannot fit.
    pub fn check_prompt(&self, value: &Value) -> Result<(), Failure> {
        let mut prompt = Prompt::default();
        prompt.add(value);
        self.check_length(&prompt)
    }

    /// Refuses a prompt that cannot fit, as it has more words than the context has tokens, or too many bytes.
    fn check_length(&self, prompt: &Prompt<'_>) -> Result<(), Failure> {
        let mut least = prompt
            .texts()
            .map(str::len)
            .sum::<usize>()
            .div_ceil(MAX_BYTES_PER_TOKEN);
        if least <= self.ctx {
            let tokens = prompt
                .parts
                .iter()
                .filter(|part| matches!(part, Part::Token(_)))
                .count();
            least = tokens
                + TOKENS_PER_TURN * prompt.turns
                + prompt.texts().flat_map(str::split_ascii_whitespace).count();
        }
        (least <= self.ctx)
            .then_some(())
            .ok_or_else(|| Failure::too_long(least, false, self.ctx))
    }

    fn piece(
        &self,
        path: &'static str,
        body: &Value,
        prompt: &Prompt<'_>,
        computes: bool,
    ) -> Result<Piece, Failure> {
        let media = Vec::from_iter(prompt.media());
        let refusal = if media
            .iter()
            .any(|it| it.starts_with("http") || it.starts_with("file:"))
        {
            Some("a VM fetches no URL and opens no file; send the image inline, in base64".into())
        } else if !media.is_empty() && !self.takes_media {
            Some(
                "this model takes only text; images and sound need a model with a projector".into(),
            )
        } else {
            (media.len() > MAX_MEDIA)
                .then(|| format!("a prompt may have {MAX_MEDIA} images or sounds at most"))
        };
        refusal.map(Failure::bad_request).map_or(Ok(()), Err)?;
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        let media_bytes = media.iter().map(|it| it.len()).sum();
        let size = RequestSize {
            text_bytes: body.len() - media_bytes,
            media_bytes,
            computes,
        };
        Ok(Piece {
            path,
            body: body.into(),
            size,
            slot: None,
        })
    }
}

impl Piece {
    /// The body, which names the `slot` if there is one. No field of the client's is left that could name another.
    pub fn into_body(self, slot: Option<usize>) -> Bytes {
        match slot {
            Some(slot) => [
                format!(r#"{{"id_slot":{slot},"#).as_bytes(),
                &self.body[1..],
            ]
            .concat()
            .into(),
            None => self.body,
        }
    }
}

impl<'a> Prompt<'a> {
    fn of(body: &'a Value) -> Self {
        let mut prompt = Self::default();
        let turns = body["messages"].as_array().map_or(&[][..], Vec::as_slice);
        let is_system = |turn: &&Value| turn["role"] == "system" || turn["role"] == "developer";
        // Agents that share their tools differ by their system prompts, so those must come first.
        let (opening, turns) = turns.split_at(turns.iter().take_while(is_system).count());
        opening.iter().for_each(|turn| prompt.add_turn(turn));
        for tool in body["tools"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|tool| &tool["function"])
        {
            let is_shown = tool["defer_loading"] != true && body["tool_choice"] != "none";
            prompt.add_data(tool, if is_shown { Part::Text } else { Part::Aside });
        }
        turns.iter().for_each(|turn| prompt.add_turn(turn));
        ["prompt", "input", "query", "documents", "content"]
            .iter()
            .for_each(|name| prompt.add(&body[name]));
        prompt
    }

    fn add_turn(&mut self, turn: &'a Value) {
        self.turns += 1;
        self.add_data(&turn["reasoning_content"], Part::Aside);
        self.add(&turn["content"]);
        self.add_data(&turn["tool_calls"], Part::Aside);
    }

    /// Adds content, where llama-server looks for media.
    fn add(&mut self, value: &'a Value) {
        match value {
            Value::String(text) => self.parts.push(Part::Text(text)),
            Value::Number(id) => self.parts.extend(id.as_u64().map(Part::Token)),
            Value::Array(items) => items.iter().for_each(|item| self.add(item)),
            Value::Object(fields) => {
                for (name, value) in fields {
                    match name.as_str() {
                        "type" => {}
                        "text" | "content" | "prompt_string" | "name" | "refusal" => {
                            self.add(value)
                        }
                        _ => self.add_data(value, Part::Medium),
                    }
                }
            }
            Value::Null | Value::Bool(_) => {}
        }
    }

    /// Adds every string in `value` as one kind of part.
    fn add_data(&mut self, value: &'a Value, part: fn(&'a str) -> Part<'a>) {
        match value {
            Value::String(text) => self.parts.push(part(text)),
            Value::Array(items) => items.iter().for_each(|item| self.add_data(item, part)),
            Value::Object(fields) => fields.values().for_each(|value| self.add_data(value, part)),
            _ => {}
        }
    }

    fn texts(&self) -> impl Iterator<Item = &'a str> {
        self.parts.iter().filter_map(|part| match *part {
            Part::Text(text) => Some(text),
            _ => None,
        })
    }

    fn media(&self) -> impl Iterator<Item = &'a str> {
        self.parts.iter().filter_map(|part| match *part {
            Part::Medium(data) => Some(data),
            _ => None,
        })
    }

    /// What the prompt cache matches. It leaves out how the text is wrapped, which differs from turn to turn.
    fn fingerprint(&self) -> Fingerprint {
        let mut fingerprint = Fingerprint::default();
        for part in &self.parts {
            match part {
                Part::Text(text) | Part::Aside(text) => fingerprint.push(text.as_bytes()),
                Part::Medium(data) => fingerprint.push_opaque(data.as_bytes()),
                Part::Token(id) => fingerprint.push_opaque(&id.to_le_bytes()),
            }
        }
        fingerprint
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn piece(body: Value) -> Result<Piece, String> {
        let limits = Limits {
            tenant: Tenant::keyless(),
            ctx: 8,
            takes_media: true,
        };
        limits
            .generation("", &body)
            .map_err(|failure| failure.message)
    }

    #[test]
    fn the_system_prompt_comes_before_the_tools() {
        let messages = json!([{"role": "system", "content": "Be brief"}, {"role": "user", "content": [{"type": "text", "text": " Hi"}]}]);
        let piece = piece(json!({"tools": [{"function": {"name": " add"}}], "messages": messages}));
        assert_eq!(
            piece.unwrap().slot.unwrap().wanted.text,
            Fingerprint::of("Be brief add Hi")
        );
    }

    #[test]
    fn links_are_found_wherever_media_are_and_nowhere_else() {
        let chat = |turn| json!({"messages": [turn]});
        for body in [
            chat(json!({"content": [{"image_url": {"url": "https://a"}}]})),
            json!({"input": [{"content": [{"input_audio": {"data": "file:///a"}}]}]}),
            json!({"documents": [{"image": ["AAAA", "http://a"]}]}),
            json!({"prompt": {"multimodal_data": ["http://a"]}}),
        ] {
            assert!(piece(body).unwrap_err().contains("fetches no URL"));
        }
        let turn =
            json!({"content": "http://a", "tool_calls": [{"function": {"arguments": "http://a"}}]});
        assert_eq!(piece(chat(turn)).unwrap().size.media_bytes, 0);
    }

    #[test]
    fn only_what_is_surely_too_long_is_refused() {
        assert!(
            piece(json!({"prompt": "a ".repeat(9)}))
                .unwrap_err()
                .contains("at least 9 tokens")
        );
        assert!(piece(json!({"prompt": "a".repeat(129)})).is_err());
        assert!(piece(json!({"messages": [{"content": "a ".repeat(6), "reasoning_content": "a ".repeat(99)}]})).is_ok());
    }
}
