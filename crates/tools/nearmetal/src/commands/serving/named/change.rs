//! `vm create` and `vm set`.

use anyhow::{Result, bail};
use clap::Args;
use gateway::remote::{self, Remotes};
use machine::named::{self, Record, Registry, VmCommand};
use machine::{Home, Idle, Settings};
use models::Model;

use super::{submit, word};
use crate::WrongCall;
use crate::commands::blocking;
use crate::settings::SettingsArgs;

#[derive(Debug, Args)]
pub struct Change {
    #[arg(value_parser = word)]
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

pub async fn create(home: Home, change: Change) -> Result<String> {
    // Before a download, which may be long. The order checks again.
    if Registry::new(&home).exists(&change.name) {
        bail!(named::Error::Exists(change.name));
    }
    Remotes::new(&home.dir).check_free(&change.name)?;
    let its_home = home.clone();
    let record = Box::new(blocking(move || change.apply(&its_home, None)).await?);
    let (name, model) = (record.name.clone(), record.model.name.clone());
    submit(home, &name, VmCommand::Create { record }).await?;
    Ok(format!(
        "Created {name}, with {model}; a request for the model {name} starts it"
    ))
}

pub async fn set(home: Home, change: Change) -> Result<String> {
    let (old, its_home) = (Registry::new(&home).require(&change.name)?, home.clone());
    let (name, its_old) = (old.name.clone(), old.clone());
    let record = Box::new(blocking(move || change.apply(&its_home, Some(its_old))).await?);
    if *record == old {
        return Ok(format!("{name} is like that already"));
    }
    Ok(
        match submit(home, &name, VmCommand::Set { record })
            .await?
            .running
        {
            true => {
                format!("Changed {name}; it is serving, without the prompts that it had cached")
            }
            false => format!("Changed {name}"),
        },
    )
}

impl Change {
    fn apply(self, home: &Home, old: Option<Record>) -> Result<Record> {
        let repins_engine = self.reset || self.settings.names_engine();
        let kept = old
            .as_ref()
            .filter(|_| !self.reset)
            .map(|old| old.settings.clone());
        let settings = self.settings.over(kept.unwrap_or_default())?;
        let autostart =
            self.autostart || (old.as_ref().is_some_and(|old| old.autostart) && !self.no_autostart);
        if autostart && matches!(settings.idle, Some(Idle::After(_))) {
            bail!(WrongCall(
                "a VM with --autostart is never idled; give --idle never, or --no-autostart".into()
            ));
        }
        let fallback = match self.fallback {
            Some(name) => Some(
                Remotes::new(&home.dir)
                    .get(&name)?
                    .ok_or(remote::Error::Unknown(name))?
                    .name,
            ),
            None => old
                .as_ref()
                .filter(|_| !self.no_fallback)
                .and_then(|old| old.fallback.clone()),
        };
        if let Some(kernel) = settings.kernel.as_ref().filter(|path| !path.is_file()) {
            bail!("there is no kernel at {}", kernel.display());
        }
        if repins_engine && settings.engine.is_some() {
            home.engine(settings.engine.as_deref())?;
        }
        let Some(mut record) = old else {
            let model = obtain(
                home,
                self.model.as_deref().unwrap_or(models::DEFAULT_MODEL),
                &settings,
            )?;
            return Ok(Record {
                autostart,
                fallback,
                ..Record::new(home, &self.name, model, settings)?
            });
        };
        if let Some(model) = &self.model {
            record.pin_model(home, obtain(home, model, &settings)?)?;
        }
        record.settings = settings;
        if repins_engine {
            record.pin_engine(home)?;
        }
        Ok(Record {
            autostart,
            fallback,
            ..record
        })
    }
}

fn obtain(home: &Home, model: &str, settings: &Settings) -> Result<Model> {
    match home.store.find(model)? {
        Some(found) => Ok(found),
        None => Ok(home.pull(model, None, settings.engine.as_deref())?),
    }
}
