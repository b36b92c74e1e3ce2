//! `remote`.

use anyhow::Result;
use clap::Subcommand;
use home::{Home, Remote, Remotes};

use crate::output::{OutputFormat, or_dash};
use crate::usage_error;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Add an endpoint, which requests then name as their model
    ///
    /// A running gateway sees it at once.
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
    Ls(OutputFormat),
    /// Remove a remote
    Rm { name: String },
}

pub fn run(home: &Home, command: Command) -> Result<()> {
    match command {
        Command::Add {
            name,
            url,
            model,
            key_env,
        } => {
            let remote =
                Remote::new(&name, &url, &model, key_env.as_deref()).map_err(usage_error)?;
            home.add_remote(remote.clone())?;
            tracing::info!("Requests for the model {name} now go to {}", remote.url);
            if let Some(variable) = key_env.filter(|name| std::env::var_os(name).is_none()) {
                tracing::warn!(
                    "{variable} is not set here; the gateway needs it in its environment"
                );
            }
        }
        Command::Ls(format) => {
            let row = |it: Remote| [it.name, it.url, it.model, or_dash(it.key_env)];
            let remotes = Remotes::new(home).list()?;
            format.list(["NAME", "URL", "MODEL", "KEY FROM"], remotes, row)?;
        }
        Command::Rm { name } => home.remove_remote(&name)?,
    }
    Ok(())
}
