//! The fields of a case: the names of columns and keys, and the values that they may hold.

use strum::VariantArray;

use crate::Fault;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Field {
    Prompt,
    System,
    Messages,
    Tools,
    ToolChoice,
    MaxTokens,
    Equals,
    Contains,
    Regex,
    Schema,
    ToolCalls,
}

/// The last words of names that describe an expectation and are not one, as in `schema_version`.
const METADATA_SUFFIXES: [&str; 6] = ["note", "notes", "comment", "id", "name", "version"];

/// The limit on a name, far above any field's. Comparing names takes quadratic time.
const MAX_NAME_BYTES: usize = 64;

impl Field {
    pub fn is_expectation(self) -> bool {
        self.takes_values() || matches!(self, Self::Regex | Self::Schema | Self::ToolCalls)
    }

    /// Whether a number or a truth value in this field counts by its value, and not as text.
    pub fn takes_values(self) -> bool {
        matches!(self, Self::Equals | Self::Contains)
    }

    /// Whether the field holds JSON, which is read from its text in both formats.
    pub fn is_json(self) -> bool {
        matches!(
            self,
            Self::Messages | Self::Tools | Self::ToolChoice | Self::Schema | Self::ToolCalls
        )
    }

    /// The field with this name, ignoring case, spaces and punctuation.
    pub fn named(name: &str) -> Option<Self> {
        match words(name).concat().as_str() {
            "systemprompt" => Some(Self::System),
            name => Self::VARIANTS
                .iter()
                .copied()
                .find(|field| field.into_str().replace('_', "") == name),
        }
    }

    /// The field that an unknown name was likely meant for. Ignoring it would let answers pass.
    pub fn misspelt_as(name: &str) -> Option<Self> {
        let words = words(name);
        if METADATA_SUFFIXES.contains(&words.last()?.as_str()) {
            return None;
        }
        let whole = words.concat();
        Self::VARIANTS.iter().copied().find(|field| {
            let meant = field.into_str().replace('_', "");
            let is_near = |word: &String| strsim::osa_distance(word, &meant) <= 1;
            let is_part = || words.iter().any(is_near) || whole.ends_with(&meant);
            is_near(&whole) || (field.is_expectation() && is_part())
        })
    }

    /// The field of each name, if it has one.
    pub fn of_all<'a>(names: impl Iterator<Item = &'a str>) -> Result<Vec<Option<Self>>, Fault> {
        let mut fields = Vec::new();
        for name in names {
            let field = Self::named(name);
            if let Some(twice) = field.filter(|_| fields.contains(&field)) {
                return Err(Fault::Duplicate(twice.into_str()));
            }
            if let (None, Some(meant)) = (field, Self::misspelt_as(name)) {
                let (name, meant) = (name.into(), meant.into_str());
                return Err(Fault::Misspelt { name, meant });
            }
            fields.push(field);
        }
        Ok(fields)
    }
}

fn words(name: &str) -> Vec<String> {
    let name = Some(name.trim()).filter(|name| name.len() <= MAX_NAME_BYTES);
    (name
        .unwrap_or_default()
        .split(|c: char| !c.is_alphanumeric()))
    .filter(|word| !word.is_empty())
    .map(str::to_lowercase)
    .collect()
}

/// The value of a cell or a key.
#[derive(Debug)]
pub enum FieldValue {
    Text(String),
    /// A number or a truth value, as it was written.
    Scalar(String),
    List(Vec<String>),
    /// A JSON object, as it was written.
    Object(String),
}

impl FieldValue {
    /// Whether the value is blank. That counts as absent in both formats, as a table omits no cell.
    pub fn is_blank(&self) -> bool {
        match self {
            Self::Text(text) => text.trim().is_empty(),
            Self::List(items) => items.is_empty(),
            Self::Scalar(_) | Self::Object(_) => false,
        }
    }
}
