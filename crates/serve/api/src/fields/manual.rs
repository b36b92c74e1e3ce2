//! The table in words: the manual's page, and what an error says that a value must be.

use std::fmt::{self, Write};

use strum::VariantArray;

use super::{Field, Group, Kind, Object, Outcome};
use crate::Endpoint;

const INTRODUCTION: &str = "\
# Request fields

What a VM does with each field of a request. This page is generated from the table that the gateway checks them against.
[The APIs](apis.md) has the rules that hold for all of them.

A null is the same as a field that is left out. A field that is not listed has no bearing on the answer,
and a `type` that is not listed is refused. A value out of its range is refused too. `[text]` stands
for the items whose `type` is `text`.
";

/// The page docs/reference/fields.md.
pub fn manual() -> String {
    let mut page = Page {
        text: INTRODUCTION.into(),
        ..Page::default()
    };
    // Counting tokens has the fields of a message.
    for &endpoint in Endpoint::VARIANTS
        .iter()
        .filter(|it| **it != Endpoint::CountTokens)
    {
        page.heading(&format!("`{}`", endpoint.path()));
        page.object("", super::of(endpoint));
    }
    for group in std::mem::take(&mut page.groups) {
        page.heading(group.title);
        group.fields.iter().for_each(|field| page.field("", field));
    }
    page.text
}

#[derive(Default)]
struct Page {
    text: String,
    groups: Vec<Group>,
    /// The objects that the present section has described, each with its path.
    described: Vec<(Object, String)>,
}

impl Page {
    fn heading(&mut self, title: &str) {
        self.described.clear();
        self.text += &format!("\n## {title}\n\n| field | outcome | |\n| --- | --- | --- |\n");
    }

    fn row(&mut self, names: &str, outcome: &str, words: &[&str]) {
        let words = Vec::from_iter(words.iter().copied().filter(|it| !it.is_empty()));
        writeln!(self.text, "| {names} | {outcome} | {} |", words.join("; "))
            .expect("it is a string");
    }

    fn object(&mut self, path: &str, object: &Object) {
        let earlier = self.described.iter().find(|(other, _)| other == object);
        if let Some((_, earlier)) = earlier.filter(|_| object.fields.len() > 1) {
            return self.row(
                &format!("`{path}`"),
                "honoured",
                &[&format!("as `{earlier}`")],
            );
        }
        self.described.push((*object, path.into()));
        let prefix = format!("{path}{}", if path.is_empty() { "" } else { "." });
        object
            .fields
            .iter()
            .for_each(|field| self.field(&prefix, field));
        if object.is_open {
            self.row(
                &format!("`{prefix}*`"),
                "honoured",
                &["other fields go to the chat template"],
            );
        }
        for group in object.groups {
            let anchor = group
                .title
                .to_lowercase()
                .replace(' ', "-")
                .replace('\'', "");
            self.row(
                &format!("`{prefix}*`"),
                "",
                &[&format!("[{}](#{anchor})", group.title)],
            );
            if !self.groups.contains(group) {
                self.groups.push(*group);
            }
        }
    }

    fn field(&mut self, prefix: &str, field: &Field) {
        let paths = Vec::from_iter(
            field
                .names
                .split_whitespace()
                .map(|name| format!("{prefix}{name}")),
        );
        let names = format!("`{}`", paths.join("`, `"));
        match field.outcome {
            Outcome::NoBearing => self.row(&names, "no bearing", &[field.note]),
            Outcome::Refused("") => self.row(&names, "refused", &[field.note]),
            Outcome::Refused(allowed) => {
                let allowed = format!("`{}` is accepted", allowed.replace(' ', "` or `"));
                self.row(&names, "refused", &[field.note, &allowed]);
            }
            Outcome::Honoured(kind) => {
                let need = if field.is_required { "required" } else { "" };
                self.row(&names, "honoured", &[need, &kind.to_string(), field.note]);
                self.inside(&paths[0], &kind);
            }
        }
    }

    fn inside(&mut self, path: &str, kind: &Kind) {
        match kind {
            Kind::List(item, _) => self.inside(&format!("{path}[]"), item),
            Kind::Either(kinds) => kinds.iter().for_each(|kind| self.inside(path, kind)),
            Kind::Object(object) => self.object(path, object),
            Kind::Tagged(variants) => {
                for variant in *variants {
                    let path = format!(
                        "{}[{}]",
                        path.trim_end_matches("[]"),
                        variant.types.replace(' ', ", ")
                    );
                    match variant.fields {
                        [] => self.row(&format!("`{path}`"), "honoured", &[]),
                        _ => self.object(&path, variant),
                    }
                }
            }
            _ => {}
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Bool => f.write_str("true or false"),
            Self::Integer(i64::MIN, _) => f.write_str("a whole number of 64 bits"),
            Self::Integer(least, most) => write!(f, "a whole number from {least} to {most}"),
            Self::Number(least, most) => write!(f, "a number from {least} to {most}"),
            Self::Text(None) => f.write_str("text"),
            Self::Text(Some(most)) => write!(f, "text of up to {most} bytes"),
            Self::Word(words) => write!(f, "one of {}", words.replace(' ', ", ")),
            Self::List(Self::Object(_) | Self::Tagged(_), most) => {
                write!(f, "a list of up to {most} objects")
            }
            Self::List(item, most) => write!(f, "a list of up to {most} items (each {item})"),
            Self::Map(value, most) => write!(f, "an object of up to {most} values (each {value})"),
            Self::Json(most) => write!(f, "an object of up to {most} bytes"),
            Self::Schema => f.write_str("a JSON schema"),
            Self::Object(_) | Self::Tagged(_) => f.write_str("an object"),
            Self::Either(kinds) => {
                f.write_str(&Vec::from_iter(kinds.iter().map(Self::to_string)).join(", or "))
            }
        }
    }
}
