//! `remote`.

use anyhow::{Result, bail};
use clap::Subcommand;
use gateway::Config;
use gateway::remote::{Remote, Remotes};
use machine::Home;
use machine::named::Registry;

use crate::cli::Format;
use crate::{WrongCall, output};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Add an endpoint, which requests then name as their model
    Add {
        name: String,
        /// Its base URL, such as https://api.example.com/v1
        #[arg(long)]
        url: String,
        /// Its own name for the model
        #[arg(long, value_name = "NAME")]
        model: String,
        /// The variable in the gateway's environment that holds its key
        #[arg(long, value_name = "VAR")]
        key_env: Option<String>,
    },
    /// List the remotes
    Ls(Format),
    /// Remove a remote
    Rm { name: String },
}

pub fn run(home: &Home, command: Command) -> Result<()> {
    let remotes = Remotes::new(&home.dir);
    match command {
        Command::Add {
            name,
            url,
            model,
            key_env,
        } => {
            let remote = Remote::new(&name, &url, &model, key_env.as_deref())
                .map_err(|error| WrongCall(error.to_string()))?;
            if home.store.get(&name)?.is_some() {
                bail!("{name} is the name of a model; choose another for the remote");
            }
            if Registry::new(home).exists(&name) {
                bail!("{name} is the name of a VM; choose another for the remote");
            }
            remotes.add(remote.clone())?;
            tracing::info!("Requests for the model {name} now go to {}", remote.url);
            if let Some(variable) = key_env.filter(|name| std::env::var_os(name).is_none()) {
                tracing::warn!(
                    "{variable} is not set here; the gateway needs it in its environment"
                );
            }
        }
        Command::Ls(Format { json: true }) => output::json(&remotes.list()?)?,
        Command::Ls(_) => {
            let row = |remote: Remote| {
                let key = remote.key_env.unwrap_or_else(|| "-".into());
                [remote.name, remote.url, remote.model, key]
            };
            let rows = remotes.list()?.into_iter().map(row);
            output::table(["NAME", "URL", "MODEL", "KEY FROM"], rows)?;
        }
        Command::Rm { name } => {
            // The gateway would not start without it.
            let fallbacks = Config::load(&home.dir).unwrap_or_default().fallback;
            let mut pairs = fallbacks.iter();
            if let Some((target, _)) =
                pairs.find(|(_, remote)| remote.get_ref().eq_ignore_ascii_case(&name))
            {
                bail!("{name} is the fallback of {target}; take that out of config.toml first");
            }
            for record in Registry::new(home).list().into_iter().flatten() {
                if record
                    .fallback
                    .is_some_and(|it| it.eq_ignore_ascii_case(&name))
                {
                    let vm = record.name;
                    bail!(
                        "{name} is the fallback of {vm}; first run `nearmetal vm set {vm} --no-fallback`"
                    );
                }
            }
            remotes.remove(&name)?;
        }
    }
    Ok(())
}
