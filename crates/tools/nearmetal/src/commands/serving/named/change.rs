//! `vm create` and `vm set`.

use anyhow::{Result, bail};
use api::execute;
use clap::Args;
use fleet::{Edit, VmCommand};
use home::{Home, Record, Registry};

use super::valid_name;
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
    #[arg(long)]
    no_autostart: bool,
    /// The remote that answers when it cannot
    #[arg(long, value_name = "REMOTE", conflicts_with = "no_fallback")]
    fallback: Option<String>,
    #[arg(long)]
    no_fallback: bool,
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
    let record = change.apply(&home, None).await?;
    let (name, model) = (record.name.clone(), record.model.name.clone());
    execute(home, &name, VmCommand::Create { record }).await?;
    Ok(format!(
        "Created {name}, with {model}; a request for the model {name} starts it"
    ))
}

pub async fn set(home: Home, change: VmArgs) -> Result<String> {
    let old = Registry::new(&home).require(&change.name)?;
    let name = old.name.clone();
    let record = change.apply(&home, Some(old.clone())).await?;
    if *record == old {
        return Ok(format!("{name} is like that already"));
    }
    let outcome = execute(home, &name, VmCommand::Set { record }).await?;
    Ok(match outcome.running {
        true => format!("Changed {name}; it is serving"),
        false => format!("Changed {name}"),
    })
}

impl VmArgs {
    /// The new record. A setting that is not given stays as it is in `old`.
    async fn apply(self, home: &Home, old: Option<Record>) -> Result<Box<Record>> {
        let kept = old.as_ref().filter(|_| !self.reset);
        let kept = kept.map(|old| old.settings.clone());
        let edit = Edit {
            name: self.name,
            model: self.model,
            pins_engine: self.reset || self.settings.names_engine(),
            settings: self.settings.over(kept.unwrap_or_default())?,
            autostart: self.autostart
                || (old.as_ref().is_some_and(|old| old.autostart) && !self.no_autostart),
            fallback: (self.no_fallback || self.fallback.is_some()).then_some(self.fallback),
        };
        let home = home.clone();
        match vmm::blocking(move || edit.apply(&home, old)).await {
            Err(error @ fleet::Error::IdleAutostart) => bail!(usage_error(error)),
            record => Ok(record?.into()),
        }
    }
}
