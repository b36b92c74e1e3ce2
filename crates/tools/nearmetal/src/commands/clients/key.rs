//! `key`.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use api::Client;
use clap::{Args, Subcommand};
use fleet::{Catalog, Fleet};
use home::{Config, Home, Settings};
use keys::{Key, KeyStore, Keyring, Name, Permissions, RateLimit};
use serde::Serialize;
use tokio::runtime::Handle;
use vmm::blocking;

use crate::output::{self, OutputFormat, or_dash};
use crate::settings::{OrNone, or_none};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Make a key, and print it. It cannot be shown again
    ///
    /// A name is one line of up to 64 characters. A period is s, min, hour, day, week or month (30 days), and it
    /// slides: 1M/day is a million in any 24 hours.
    Add(KeyArgs),
    /// Change what a key allows. What is not given stays
    Set(KeyArgs),
    /// Give a key a new secret, and print it. The old one stops at once
    Rotate { name: Name },
    /// List the keys
    Ls(OutputFormat),
    /// Revoke a key, and drop its cached prompts. Its usage stays in the ledger
    Rm { name: Name },
}

#[derive(Debug, Args)]
pub struct KeyArgs {
    /// The client's name in the ledger
    name: Name,
    /// It may manage VMs, and see every client's usage
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    admin: Option<bool>,
    /// It may see every client's usage and metrics
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    monitor: Option<bool>,
    /// It may use only these; repeat it for more [default: all]
    #[arg(long = "target", value_name = "TARGET")]
    targets: Vec<String>,
    /// It may use every target
    #[arg(long, conflicts_with = "targets")]
    all_targets: bool,
    /// Requests in any such period, such as 60/min, or `none`
    #[arg(long, value_name = "N/PERIOD", value_parser = limit)]
    rate: Option<OrNone<RateLimit>>,
    /// Input and output tokens in any such period, such as 1M/day, or `none`
    #[arg(long, value_name = "N/PERIOD", value_parser = limit)]
    tokens: Option<OrNone<RateLimit>>,
}

fn limit(text: &str) -> Result<OrNone<RateLimit>, &'static str> {
    or_none(text, str::parse)
}

impl KeyArgs {
    fn apply(&self, home: &Home, grant: &mut Permissions) {
        grant.admin = self.admin.unwrap_or(grant.admin);
        grant.monitor = self.monitor.unwrap_or(grant.monitor);
        grant.rate = self.rate.map_or(grant.rate, |OrNone(limit)| limit);
        grant.tokens = self.tokens.map_or(grant.tokens, |OrNone(limit)| limit);
        if self.all_targets || !self.targets.is_empty() {
            let names = self.targets.iter().map(|target| full_name(home, target));
            grant.targets = names.collect();
        }
    }
}

/// The name under which the gateway lists `target`. A target that does not exist yet may come later.
fn full_name(home: &Home, target: &str) -> String {
    let catalog = Catalog::new(home.clone(), Settings::default());
    if let Ok(Some(found)) = catalog.resolve(target) {
        return found.name().into();
    }
    // Only the gateway knows the files that `serve` was given.
    let is_served = Handle::current().block_on(async {
        let client = Client::if_running(home).await.ok()??;
        client.knows(target).await.ok()
    });
    if is_served != Some(true) {
        tracing::warn!(
            "no VM, stored model or remote is called {target:?}; /v1/models lists the targets"
        );
    }
    target.into()
}

pub async fn run(home: Home, command: Command) -> Result<()> {
    let (revokes, its_home) = (matches!(command, Command::Rm { .. }), home.clone());
    blocking(move || change(&its_home, command)).await?;
    if revokes {
        let dropped = drop_revoked_prompts(home).await;
        dropped.map_err(|cause| {
            anyhow!("the key is revoked, but its cached prompts remain: {cause}")
        })?;
    }
    Ok(())
}

/// Drops them through the gateway if that is running, as it has some in memory.
async fn drop_revoked_prompts(home: Home) -> Result<()> {
    if let Some(client) = Client::if_running(&home).await? {
        return Ok(client.drop_revoked_prompts().await?);
    }
    blocking(move || {
        let keyring = Keyring::open(&home.dir)?;
        let fleet = Fleet::private(home, Config::default());
        fleet.watch_revocations(Arc::new(keyring));
        Ok(fleet.drop_revoked_prompts()?)
    })
    .await
}

fn change(home: &Home, command: Command) -> Result<()> {
    let store = KeyStore::new(&home.dir);
    match command {
        Command::Add(args) => add(home, &store, args),
        Command::Set(args) => Ok(store.set(&args.name, |grant| args.apply(home, grant))?),
        Command::Rotate { name } => rotate(&store, &name),
        Command::Ls(format) => ls(&store.list()?, &format),
        Command::Rm { name } => rm(&store, &name),
    }
}

fn add(home: &Home, store: &KeyStore, args: KeyArgs) -> Result<()> {
    let is_first = store.list()?.is_empty();
    let mut grant = Permissions::default();
    args.apply(home, &mut grant);
    let secret = store.add(args.name.clone(), grant)?;
    print_secret(&secret, || store.remove(&args.name))?;
    let is_open = Config::load(home).is_ok_and(|config| config.allow_anonymous_loopback);
    if is_first && !is_open {
        tracing::warn!(
            "now that there is a key, clients on this machine need one too. To move them \
             over one by one, set `allow_anonymous_loopback = true` in {} and restart the gateway",
            home.dir.join("config.toml").display()
        );
    }
    Ok(())
}

fn rotate(store: &KeyStore, name: &Name) -> Result<()> {
    let old = store.list()?.into_iter().find(|key| key.name == *name);
    let secret = store.rotate(name)?;
    print_secret(&secret, || old.map_or(Ok(()), |key| store.put_back(key)))
}

/// Prints a new secret. One that cannot be printed is lost, so then its change is undone.
fn print_secret(secret: &str, undo: impl FnOnce() -> Result<(), keys::Error>) -> Result<()> {
    output::line(secret).or_else(|cause| {
        undo()?;
        Err(anyhow!(
            "the secret cannot be printed, so nothing has changed: {cause}"
        ))
    })
}

fn rm(store: &KeyStore, name: &Name) -> Result<()> {
    store.remove(name)?;
    if store.list()?.is_empty() {
        tracing::warn!("that was the last key, so clients on this machine now need none");
    }
    Ok(())
}

#[derive(Serialize)]
struct Row<'a> {
    name: &'a Name,
    /// The secret's first characters.
    hint: &'a str,
    created: String,
    #[serde(flatten)]
    grant: &'a Permissions,
}

fn ls(keys: &[Key], format: &OutputFormat) -> Result<()> {
    let rows = keys.iter().map(|key| Row {
        name: &key.name,
        hint: &key.hint,
        created: humantime::format_rfc3339_seconds(key.created()).to_string(),
        grant: &key.grant,
    });
    let header = [
        "NAME", "KEY", "ROLE", "RATE", "TOKENS", "TARGETS", "CREATED",
    ];
    format.list(header, rows.collect(), cells)
}

fn cells(row: Row) -> [String; 7] {
    let limit = |limit: Option<RateLimit>| or_dash(limit.map(String::from));
    let role = match row.grant {
        Permissions { admin: true, .. } => "admin",
        Permissions { monitor: true, .. } => "monitor",
        _ => "client",
    };
    let targets = match row.grant.targets.as_slice() {
        [] => "all".into(),
        targets => targets.join(", "),
    };
    [
        row.name.to_string(),
        format!("{}…", row.hint),
        role.into(),
        limit(row.grant.rate),
        limit(row.grant.tokens),
        targets,
        row.created,
    ]
}
