//! Answers of llama-server's own `/completion`, which keep their shape.

use serde_json::{Map, Value};

use super::{Writer, write_data, write_json};
use crate::{Event, Options, Tokens};

/// The fields of which a whole answer has what all the events of a stream have.
const LISTS: [&str; 2] = ["tokens", "completion_probabilities"];

#[derive(Debug)]
pub struct NativeWriter {
    model: String,
    streams: bool,
    has_progress: bool,
    /// The paths of the only fields that a choice's last object is to have, unless there are none.
    picked: Vec<String>,
    /// The text and the [`LISTS`] of this choice's events so far, if the answer is not streamed.
    text: String,
    lists: [Vec<Value>; LISTS.len()],
    choices: Vec<Value>,
}

impl NativeWriter {
    pub fn new(model: &str, options: &Options) -> Self {
        let picked = options
            .engine
            .get("response_fields")
            .and_then(Value::as_array)
            .into_iter()
            .flatten();
        Self {
            model: model.into(),
            streams: options.streams,
            has_progress: options.streams && options.is_set("return_progress"),
            picked: picked.filter_map(Value::as_str).map(String::from).collect(),
            text: String::new(),
            lists: Default::default(),
            choices: Vec::new(),
        }
    }

    /// Takes an event's part of the answer. The last event gets all the parts.
    fn gather(&mut self, event: &mut Event) {
        self.text += &event.text;
        for (name, list) in LISTS.into_iter().zip(&mut self.lists) {
            if let Some(Value::Array(items)) = event.rest.get_mut(name) {
                list.append(items);
            }
            if event.is_last() && !list.is_empty() {
                event.rest.insert(name.into(), std::mem::take(list).into());
            }
        }
        if event.is_last() {
            event
                .rest
                .insert("content".into(), std::mem::take(&mut self.text).into());
        }
    }

    fn pick(&self, object: Value) -> Value {
        let field =
            |path: &String| Some((path.clone(), object.pointer(&format!("/{path}"))?.clone()));
        match self.picked.is_empty() {
            true => object,
            false => Map::from_iter(self.picked.iter().filter_map(field)).into(),
        }
    }
}

impl Writer for NativeWriter {
    fn write(&mut self, choice: usize, mut event: Event, out: &mut Vec<u8>) {
        if !event.is_output() && !self.has_progress {
            return;
        }
        if !self.streams {
            self.gather(&mut event);
        }
        let is_last = event.is_last();
        let mut object = Value::from(event.rest);
        object["index"] = choice.into();
        if is_last {
            object["model"] = self.model.as_str().into();
            object = self.pick(object);
        }
        match self.streams {
            true => write_data(out, &object),
            false => self.choices.extend(is_last.then_some(object)),
        }
    }

    fn finish(&mut self, _: Tokens, out: &mut Vec<u8>) {
        match &self.choices[..] {
            [] => {}
            [only] => write_json(out, only),
            several => write_json(out, &several),
        }
    }
}
