//! `vm create`, `vm set` and `vm undo`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use api::execute;
use clap::Args;
use fleet::{Change, Edit, Edited, EnvironmentEdit, VmCommand};
use home::{Home, Record, Registry};

use super::{describe, valid_name};
use crate::settings::SettingsArgs;
use crate::usage_error;

#[derive(Debug, Args)]
pub struct VmArgs {
    #[arg(value_parser = valid_name)]
    name: String,
    /// Pulled if need be [default for a new VM: the default model]
    #[arg(long)]
    model: Option<String>,
    /// Start it with `serve`, and never suspend it
    #[arg(long, conflicts_with = "no_autostart")]
    autostart: bool,
    /// Take --autostart away
    #[arg(long)]
    no_autostart: bool,
    /// The remote that answers when it cannot
    #[arg(long, value_name = "REMOTE", conflicts_with = "no_fallback")]
    fallback: Option<String>,
    /// Take --fallback away
    #[arg(long)]
    no_fallback: bool,
    /// The system prompt of the chats that have none
    #[arg(
        long,
        value_name = "TEXT",
        conflicts_with = "no_system",
        allow_hyphen_values = true
    )]
    system: Option<String>,
    /// Take --system away
    #[arg(long)]
    no_system: bool,
    /// A Jinja chat template, in place of the model's own
    #[arg(long, value_name = "FILE", conflicts_with = "no_template")]
    template: Option<PathBuf>,
    /// Take --template away
    #[arg(long)]
    no_template: bool,
    /// A LoRA adapter, as a GGUF
    #[arg(long, value_name = "FILE", conflicts_with = "no_lora")]
    lora: Option<PathBuf>,
    /// Take --lora away
    #[arg(long)]
    no_lora: bool,
    /// A small model with the same tokenizer, which proposes tokens; pulled if need be
    #[arg(long, value_name = "MODEL", conflicts_with = "no_draft")]
    draft: Option<String>,
    /// Take --draft away
    #[arg(long)]
    no_draft: bool,
    /// Put the VM settings that are not given back to their defaults
    #[arg(long)]
    reset: bool,
    #[command(flatten)]
    settings: SettingsArgs,
}

pub async fn create(home: Home, change: VmArgs) -> Result<String> {
    // Before a download, which may be long. The command checks again.
    if Registry::new(&home).exists(&change.name) {
        bail!(home::Error::VmExists(change.name));
    }
    home.check_unused(&change.name)?;
    let edited = change.apply(&home, None).await?;
    let record = Box::new(edited.record.clone());
    let (name, model) = (record.name.clone(), record.model.name.clone());
    execute(
        home,
        &name,
        VmCommand::Create {
            record,
            state: None,
        },
    )
    .await?;
    Ok(format!(
        "Created {name}, with {model}; a request for the model {name} starts it"
    ))
}

pub async fn set(home: Home, change: VmArgs) -> Result<String> {
    let old = Registry::new(&home).require(&change.name)?;
    let name = old.name.clone();
    let edited = change.apply(&home, Some(old.clone())).await?;
    let record = Box::new(edited.record.clone());
    if *record == old {
        return Ok(format!("{name} is like that already"));
    }
    let outcome = execute(
        home,
        &name,
        VmCommand::Set {
            record,
            state: None,
        },
    )
    .await?;
    Ok(report("Changed", &old, &edited.record, outcome.running))
}

pub async fn undo(home: Home, name: &str) -> Result<String> {
    let old = Registry::new(&home).require(name)?;
    let outcome = execute(home.clone(), name, VmCommand::Undo).await?;
    let new = Registry::new(&home).require(name)?;
    Ok(report(
        "Undid the last change to",
        &old,
        &new,
        outcome.running,
    ))
}

/// Says what has been done to a VM, and what that has replaced.
pub fn report(done: &str, old: &Record, new: &Record, is_serving: bool) -> String {
    let (name, serving) = (&old.name, if is_serving { "; it is serving" } else { "" });
    match describe::replaced(old, new).join(", ") {
        replaced if replaced.is_empty() => format!("{done} {name}{serving}"),
        replaced => format!(
            "{done} {name}{serving}. That replaced {replaced}; `nearmetal vm undo {name}` goes back"
        ),
    }
}

fn change<T>(value: Option<T>, is_removed: bool) -> Change<T> {
    (is_removed || value.is_some()).then_some(value)
}

impl VmArgs {
    /// The new record. A setting that is not given stays as it is in `old`.
    async fn apply(self, home: &Home, old: Option<Record>) -> Result<Edited> {
        let kept = old.as_ref().filter(|_| !self.reset);
        let kept = kept.map(|old| old.settings.clone());
        let edit = Edit {
            name: self.name,
            model: self.model,
            pins_engine: self.reset || self.settings.names_engine(),
            settings: self.settings.over(kept.unwrap_or_default())?,
            autostart: self.autostart
                || (old.as_ref().is_some_and(|old| old.autostart) && !self.no_autostart),
            fallback: change(self.fallback, self.no_fallback),
            environment: EnvironmentEdit {
                system: change(self.system, self.no_system)
                    .map(|it| it.filter(|text| !text.is_empty())),
                template: change(self.template, self.no_template),
                lora: change(self.lora, self.no_lora),
                draft: change(self.draft, self.no_draft),
            },
        };
        let home = home.clone();
        match vmm::blocking(move || edit.apply(&home, old)).await {
            Err(error @ (fleet::Error::IdleAutostart | fleet::Error::TwoTemplates)) => {
                bail!(usage_error(error))
            }
            edited => Ok(edited?),
        }
    }
}
