//! `vm export`, `vm import`, `vm push` and `vm pull`.

use std::path::PathBuf;

use anyhow::Result;
use api::execute;
use artifact::{Export, Import, Imported};
use bytesize::ByteSize;
use clap::{Args, Subcommand};
use home::Home;
use oci::{Archive, Repository, Source};
use serde_json::json;
use vmm::blocking;

use super::{Reference, change, describe, valid_name};
use crate::output::{self, OutputFormat};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Write a VM's whole environment to an OCI archive
    ///
    /// Only you can read the archive. It replaces no file but an OCI archive, and the FILE.nearmetal-partial of an
    /// interrupted export. With --json it prints {digest, bytes}.
    Export {
        #[command(flatten)]
        vm: ExportArgs,
        file: PathBuf,
    },
    /// Make a VM from an OCI archive
    ///
    /// If that VM is this environment already, nothing changes. With --json it prints {name, digest, changed,
    /// state}.
    Import {
        file: PathBuf,
        #[command(flatten)]
        vm: ImportArgs,
    },
    /// Send a VM's whole environment to a registry, and print the reference that pins it
    ///
    /// Files that the registry has are not sent again. For Docker Hub, name docker.io. With --json it prints
    /// {reference, digest, bytes}.
    Push {
        #[command(flatten)]
        vm: ExportArgs,
        /// HOST/NAME[:TAG]
        #[arg(value_name = "REFERENCE")]
        to: String,
        #[command(flatten)]
        registry: RegistryArgs,
    },
    /// Make a VM from an environment or a model in a registry
    ///
    /// A reference without a host is Docker Hub's. Otherwise this is like `vm import`.
    Pull {
        /// HOST/NAME[:TAG] or HOST/NAME@sha256:DIGEST
        #[arg(value_parser = oci::parse_reference)]
        reference: oci::Reference,
        #[command(flatten)]
        vm: ImportArgs,
        #[command(flatten)]
        registry: RegistryArgs,
    },
}

#[derive(Debug, Args)]
pub struct ExportArgs {
    #[arg(value_name = "NAME[@TAG]", value_parser = Reference::parse)]
    from: Reference,
    /// Add the snapshot's memory and KV cache, and so the prompts in it
    #[arg(long)]
    state: bool,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Debug, Args)]
pub struct ImportArgs {
    /// The VM's name [default: the one that it had]
    #[arg(long = "as", value_name = "NAME", value_parser = valid_name)]
    name: Option<String>,
    /// Replace the VM that --as names, as `vm set` would
    // An artifact's own name must not choose the VM that is replaced.
    #[arg(long, requires = "name")]
    replace: bool,
    /// Take its memory and KV cache too. Only from someone you trust: they decide what it answers
    #[arg(long)]
    state: bool,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Debug, Args)]
pub struct RegistryArgs {
    /// Reach the registry without TLS; one on loopback needs no flag
    #[arg(long)]
    plain_http: bool,
}

pub async fn run(home: Home, command: Command) -> Result<()> {
    let (its_home, options) = (home.clone(), home.store.registry_options());
    let options = move |RegistryArgs { plain_http }| oci::Options {
        plain_http,
        ..options
    };
    let (imported, format) = match command {
        Command::Export { vm, file } => return blocking(move || export(&home, &vm, file)).await,
        Command::Push { vm, to, registry } => {
            return blocking(move || push(&home, &vm, &to, &options(registry))).await;
        }
        Command::Import { file, vm } => {
            blocking(move || vm.import(&its_home, &Archive::open(&file)?, None)).await?
        }
        Command::Pull {
            reference,
            vm,
            registry,
        } => {
            let source = move || Repository::to_pull(&reference, &options(registry));
            blocking(move || {
                let source = source()?;
                vm.import(&its_home, &source, Some(source.reference()))
            })
            .await?
        }
    };
    store(home, imported, &format).await
}

fn export(home: &Home, vm: &ExportArgs, file: PathBuf) -> Result<()> {
    output::check_destination(&file, "it")?;
    Archive::check_replaceable(&file)?;
    let Export { package, .. } = &vm.export(home)?;
    Archive::write(&file, package, vm.from.tag.as_deref().unwrap_or("latest"))?;
    let (name, size) = (&vm.from.name, ByteSize(package.bytes()).display().si());
    tracing::info!("Exported {name} to {}, in {size}", file.display());
    match vm.format.json {
        true => output::json(&json!({"digest": package.digest(), "bytes": package.bytes()})),
        false => Ok(()),
    }
}

fn push(home: &Home, vm: &ExportArgs, to: &str, options: &oci::Options) -> Result<()> {
    let repository = Repository::to_push(to, options)?;
    let Export { package, .. } = &vm.export(home)?;
    let pinned = repository.push(package)?;
    tracing::info!("Pushed {} to {repository}", vm.from.name);
    let (digest, bytes) = (package.digest(), package.bytes());
    match vm.format.json {
        true => output::json(&json!({"reference": pinned, "digest": digest, "bytes": bytes})),
        false => output::line(pinned),
    }
}

impl ExportArgs {
    fn export(&self, home: &Home) -> Result<Export> {
        let Reference { name, tag } = &self.from;
        Ok(Export::new(home, name, tag.as_deref(), self.state)?)
    }
}

impl ImportArgs {
    fn import(
        self,
        home: &Home,
        source: &dyn Source,
        reference: Option<&oci::Reference>,
    ) -> Result<(Imported, OutputFormat)> {
        let import = Import {
            source,
            reference,
            name: self.name.as_deref(),
            replace: self.replace,
            with_state: self.state,
        };
        Ok((import.run(home)?, self.format))
    }
}

async fn store(home: Home, mut imported: Imported, format: &OutputFormat) -> Result<()> {
    let (record, old) = (&imported.record, imported.old.as_ref());
    let name = &old.unwrap_or(record).name;
    let drift = record.engine_drift(&home)?;
    let outcome = match imported.command.take() {
        Some(command) => Some(execute(home, name, command).await?),
        None => None,
    };
    let message = match (&outcome, old) {
        (None, _) => format!("{name} is like that already"),
        (Some(outcome), Some(old)) => change::report("Replaced", old, record, outcome.running),
        (Some(_), None) => {
            let (model, settings) = (&record.model.name, describe::settings(&record.settings));
            format!(
                "Created {name}, with {model} and `{}`; a request for the model {name} starts it",
                settings.join(" ")
            )
        }
    };
    tracing::info!("{message}");
    if let Some(drift) = drift {
        tracing::warn!("{drift}, so its text may differ");
    }
    if imported.has_skipped_state {
        tracing::info!("Its saved memory and KV cache were left out; --state takes them");
    }
    if !format.json {
        return Ok(());
    }
    let (changed, state) = (outcome.is_some(), outcome.is_some_and(|it| it.state));
    output::json(
        &json!({"name": name, "digest": imported.digest, "changed": changed, "state": state}),
    )
}
