//! The tools that a model may call.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Invalid;
use crate::fields::MAX_TOOLS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ToolMode {
    None,
    Auto,
    Required,
}

/// A tool, which the model always sees as a function.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Tool {
    pub name: String,
    pub description: String,
    #[serde(alias = "input_schema")]
    pub parameters: Option<Value>,
    /// Whether the prompt leaves the tool out until a message refers to it.
    #[serde(rename = "defer_loading")]
    pub is_deferred: bool,
    #[serde(skip)]
    pub namespace: Option<String>,
    /// Whether the client takes the argument `input` as the whole call.
    #[serde(skip)]
    pub is_custom: bool,
}

/// The name by which the model knows a tool in a namespace.
pub fn full_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
        None => name.into(),
    }
}

impl Tool {
    pub fn full_name(&self) -> String {
        full_name(self.namespace.as_deref(), &self.name)
    }

    pub fn answers_to(&self, name: &str) -> bool {
        self.name == name || (self.namespace.is_some() && self.full_name() == name)
    }

    /// The schema of the arguments, which are always an object.
    pub fn schema(&self) -> Value {
        let given = self.parameters.clone().filter(|it| *it != json!({}));
        given.unwrap_or_else(|| json!({"type": "object", "properties": {}}))
    }

    pub fn definition(&self) -> Value {
        let mut function = json!({"name": self.full_name(), "description": self.description, "parameters": self.schema()});
        if self.is_deferred {
            function["defer_loading"] = true.into();
        }
        json!({"type": "function", "function": function})
    }
}

pub fn check(tools: &[Tool]) -> Result<(), Invalid> {
    if tools.len() > MAX_TOOLS {
        return Err(Invalid::new(
            "tools",
            format!("must be at most {MAX_TOOLS} in all"),
        ));
    }
    let mut names = HashSet::new();
    let is_new = |tool: &Tool| !tool.name.is_empty() && names.insert(tool.full_name());
    let are_unique = tools.iter().all(is_new);
    are_unique
        .then_some(())
        .ok_or_else(|| Invalid::new("tools", "must each have a name of their own"))
}
