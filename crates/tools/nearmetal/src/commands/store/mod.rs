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
    ///
    /// A stored model needs no network, and is not updated: `rm` it first. --as replaces any model of that name,
    /// whose file stays until `prune`.
    ///
    /// Without a tag, a repository gives the first that it has of Q4_K_M, Q4_0, MXFP4, Q5_K_M, Q6_K, Q8_0, F16,
    /// BF16 and F32, or else its only GGUF. A tag prefers m-Q4_K_M.gguf to a variant such as m-UD-Q4_K_M.gguf. A
    /// file's name, or the link to it, works as a tag too.
    ///
    /// A folder needs a config.json, and is only read. Write ./models/tuned, as models/tuned is a repository. It is
    /// stored under the folder's name, and pulling it again replaces it.
    Pull(Pull),
    /// List the stored models
    #[command(visible_alias = "list")]
    Ls(OutputFormat),
    /// Describe a model
    Show(show::Show),
    /// Remove stored models. A file of your own is never deleted
    ///
    /// It refuses a model that a named VM, a snapshot or a running process needs. The model's repacked copies and
    /// automatic snapshots go with it. With --json it prints [{name, freed_bytes}].
    Rm(remove::Rm),
    /// Delete unfinished downloads, and files in the store and the cache that nothing needs
    ///
    /// Those are damaged or unused blobs, unfinished and stale automatic snapshots, stale repacked weights,
    /// synthetic models, and the engines, GPU back ends and guest images of other versions or of an --engine that
    /// no named VM has.
    ///
    /// It leaves what any process is using or making, and what other homes that share the cache need, so it is safe
    /// at any time. With --json it prints {freed_bytes, removed: [{kind, bytes, path}]}.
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
