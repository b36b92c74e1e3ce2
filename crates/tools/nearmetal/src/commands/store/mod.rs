//! The model store: `pull`, `ls`, `show`, `rm` and `prune`.

mod remove;
mod show;

use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use clap::{Args, Subcommand};
use home::{Home, Settings};
use models::Model;

use crate::output::{self, OutputFormat};
use crate::settings;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Store a model
    Pull(Pull),
    /// List the stored models
    #[command(visible_alias = "list")]
    Ls(OutputFormat),
    /// Describe a model
    Show(show::Show),
    /// Remove stored models. A file of your own is never deleted
    Rm(remove::Rm),
    /// Delete unfinished downloads, and files in the store and the cache that nothing needs
    Prune(OutputFormat),
}

#[derive(Debug, Args)]
pub struct Pull {
    /// A Hugging Face repository, oci://REFERENCE, a GGUF file, or a folder of safetensors
    pub model: String,
    /// Store it under this name
    #[arg(long = "as", value_name = "NAME")]
    pub name: Option<String>,
    /// A local mmproj file that lets the model see or hear; a repository's own is found unasked
    #[arg(long, value_name = "FILE")]
    pub projector: Option<PathBuf>,
    /// A prebuilt engine to quantise with
    #[arg(long, value_name = "DIR")]
    pub engine: Option<PathBuf>,
    /// Reach an oci:// registry without TLS; one on loopback needs no flag
    #[arg(long)]
    pub plain_http: bool,
    #[command(flatten)]
    pub format: OutputFormat,
}

pub fn run(home: &Home, command: Command) -> Result<()> {
    match command {
        Command::Pull(args) => pull(home, args),
        Command::Ls(format) => ls(home, &format),
        Command::Show(args) => show::run(home, &args),
        Command::Rm(args) => remove::rm(home, &args),
        Command::Prune(format) => remove::prune(home, format.json),
    }
}

fn pull(home: &Home, args: Pull) -> Result<()> {
    vmm::warn_of_missing_protections();
    let home = &Home {
        store: home.store.clone().with_plain_http(args.plain_http),
        ..home.clone()
    };
    let projector = args.projector.as_deref().map(models::Projector::at);
    // Before the model is stored, so that a failure has changed nothing.
    let projector = projector
        .map(|checked| home.store.import(&checked?.0))
        .transpose()?;
    let settings = Settings {
        engine: settings::prebuilt(args.engine),
        ..Settings::default()
    };
    let mut model = vmm::pull(home, &args.model, args.name.as_deref(), &settings)?;
    if let Some(projector) = projector {
        model = home.store.set_projector(&model.name, &projector)?;
    }
    if args.format.json {
        return output::json(&model);
    }
    output::line(model.name)
}

fn ls(home: &Home, format: &OutputFormat) -> Result<()> {
    let models = home.store.list();
    for problem in home.store.problems() {
        tracing::warn!("{problem}");
    }
    let row = |model: Model| {
        [
            model.name,
            size(model.bytes),
            model.architecture,
            model.quantization,
            model.task.to_string(),
        ]
    };
    let header = ["NAME", "SIZE", "ARCHITECTURE", "QUANTIZATION", "TASK"];
    format.list(header, models, row)
}

fn size(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}
