//! `show`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use home::Home;
use models::Model;
use models::gguf::{Header, Value};
use serde::Serialize;
use terminal::printable;

use super::size;
use crate::output::{self, OutputFormat};

#[derive(Debug, Args)]
pub struct Show {
    model: String,
    /// Print only its chat template
    #[arg(long, conflicts_with = "json")]
    template: bool,
    /// Print all its metadata and tensors, as JSON. This takes any GGUF file, model or not
    #[arg(long, conflicts_with = "template")]
    header: bool,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Serialize)]
struct Description<'a> {
    #[serde(flatten)]
    model: &'a Model,
    parameters: u64,
    context_length: Option<u64>,
    embedding_length: Option<u64>,
    layers: Option<u64>,
    experts: Option<u64>,
    vocabulary: Option<u64>,
    license: Option<&'a str>,
    template: Option<&'a str>,
}

pub fn run(home: &Home, args: &Show) -> Result<()> {
    let name = &args.model;
    if args.header && Path::new(name).is_file() && home.store.get(name)?.is_none() {
        return output::json(&Header::read(name)?);
    }
    let model = home.store.find(name)?;
    let model =
        model.with_context(|| format!("{name} is not stored; run `nearmetal pull {name}`"))?;
    let header = model.header()?;
    let description = Description::new(&model, &header);
    if args.header {
        output::json(&header)?;
    } else if args.template {
        let template = description.template;
        let template = template.with_context(|| format!("{name} has no chat template"))?;
        output::line(printable(template))?;
    } else if args.format.json {
        output::json(&description)?;
    } else {
        output::table(["name", &model.name], description.rows())?;
    }
    Ok(())
}

impl<'a> Description<'a> {
    fn new(model: &'a Model, header: &'a Header) -> Self {
        let text = |key| header.metadata.get(key).and_then(Value::as_str);
        Self {
            model,
            parameters: header.parameters(),
            context_length: header.context_length(),
            embedding_length: header.hyperparameter("embedding_length"),
            layers: header.hyperparameter("block_count"),
            experts: header.hyperparameter("expert_count").filter(|&n| n > 0),
            vocabulary: header.vocab_size(),
            license: text("general.license"),
            template: text("tokenizer.chat_template"),
        }
    }

    fn rows(&self) -> impl Iterator<Item = [String; 2]> {
        let model = self.model;
        let number = |number: Option<u64>| number.map(|number| number.to_string());
        let path = |path: &PathBuf| path.display().to_string();
        let origin = model.origin.as_ref();
        let mut facts = vec![
            ("architecture", Some(model.architecture.clone())),
            ("task", Some(model.task.to_string())),
            ("parameters", Some(rounded(self.parameters))),
            ("quantization", Some(model.quantization.clone())),
            ("size", Some(size(model.bytes))),
            ("context length", number(self.context_length)),
            ("embedding length", number(self.embedding_length)),
            ("layers", number(self.layers)),
            ("experts", number(self.experts)),
            ("vocabulary", number(self.vocabulary)),
            ("license", self.license.map(String::from)),
            ("repository", origin.map(|it| it.repository.clone())),
            ("revision", origin.map(|it| it.revision.clone())),
        ];
        facts.extend(model.shards.iter().map(|it| ("weights", Some(path(it)))));
        facts.push(("projector", model.projector.as_ref().map(path)));
        let row = |(label, value): (&str, Option<String>)| Some([label.into(), value?]);
        facts.into_iter().filter_map(row)
    }
}

/// A parameter count as models' names have it: `135M`, `7.2B`.
fn rounded(parameters: u64) -> String {
    match parameters as f64 {
        count @ 999.5e6.. => format!("{:.1}B", count / 1e9),
        count @ 1e6.. => format!("{:.0}M", count / 1e6),
        _ => parameters.to_string(),
    }
}
