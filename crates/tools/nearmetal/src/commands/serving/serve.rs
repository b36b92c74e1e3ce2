//! `serve`.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
use clap::Args;
use fleet::{Catalog, Fleet, HostLauncher};
use gateway::{Gateway, Reservation};
use home::{Config, Destination, Home, Registry, Settings, config};
use models::Task;
use serde_json::json;
use vmm::blocking;

use crate::settings::SettingsArgs;
use crate::signals::Signals;

#[derive(Debug, Args)]
pub struct Serve {
    /// Started at once, as are VMs with --autostart. Others start when a request names them
    #[arg(value_name = "TARGET")]
    pub targets: Vec<String>,
    /// Port 0 picks a free port. Any but a loopback address takes a key [default: config.toml's, or 127.0.0.1:8080]
    #[arg(long, value_name = "ADDRESS", value_parser = config::address)]
    pub listen: Option<SocketAddr>,
    #[command(flatten)]
    pub settings: SettingsArgs,
}

/// Serves until a signal, lets requests finish, and closes the gateway. Each further signal cuts one of those short.
pub async fn serve(home: Home, args: Serve) -> Result<()> {
    let mut signals = Signals::listen()?;
    let gateway = tokio::select! {
        gateway = start(home, args) => gateway?,
        _ = signals.next() => return Ok(()),
    };
    signals.next().await;
    gateway.drain(signals.next()).await;
    tokio::select! {
        () = gateway.close() => {}
        _ = signals.next() => {}
    }
    Ok(())
}

async fn start(home: Home, args: Serve) -> Result<Gateway> {
    let settings: Settings = args.settings.try_into()?;
    let mut config = Config::load(&home)?;
    config.listen = args.listen.unwrap_or(config.listen);
    let mut reservation = Reservation::new(&home.dir, &config).await?;
    let (mut address, needs_key) = (reservation.address(), reservation.needs_key()?);
    if address.ip().is_unspecified() {
        tracing::info!("Listening on {address}, without TLS");
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let fleet = blocking(move || prepare(home, &args.targets, &settings, config));
    let fleet = reservation.refuse_during(fleet).await?;
    let example = example(&fleet.catalog);
    let gateway = Gateway::public(reservation, fleet)?;
    gateway.start().await?;
    tracing::info!("Serving on http://{address}/v1 until Ctrl-C");
    match example.map(|it| curl(address, &it, needs_key)) {
        Some(curl) => tracing::info!("Try it from another terminal:\n\n  {curl}\n"),
        None => tracing::info!(
            "There is no model yet. Get one with `nearmetal pull {}`",
            vmm::DEFAULT_MODEL
        ),
    }
    Ok(gateway)
}

/// Builds and downloads whatever the targets lack.
fn prepare(
    home: Home,
    words: &[String],
    settings: &Settings,
    config: Config,
) -> Result<Arc<Fleet>> {
    let records = Registry::new(&home).list();
    for problem in records.into_iter().filter_map(Result::err) {
        tracing::warn!("{problem}");
    }
    let given = vmm::prepare(&home, words, settings)?;
    let is_named = |it: &Destination| matches!(it, Destination::Vm(vm) if vm.record.is_some());
    if given.iter().any(is_named) && *settings != Settings::default() {
        tracing::warn!("the VM settings are for models; named VMs keep their own");
    }
    let mut catalog = Catalog::new(home, settings.clone());
    for (word, destination) in words.iter().zip(given) {
        catalog.give(word, destination)?;
    }
    Ok(Fleet::public(catalog, config, Arc::new(HostLauncher))?)
}

/// The destination of the suggested request: the first target, or without one, preferably a chat model.
fn example(catalog: &Catalog) -> Option<Destination> {
    match catalog.given().first() {
        Some(name) => catalog.resolve(name).ok()?,
        None => (catalog.list().into_iter()).min_by_key(|it| task(it) != Task::Generation),
    }
}

fn task(destination: &Destination) -> Task {
    match destination {
        Destination::Vm(target) => target.model.task,
        Destination::Remote(_) => Task::Generation,
    }
}

/// A command that sends `destination` a request of its kind.
fn curl(address: SocketAddr, destination: &Destination, needs_key: bool) -> String {
    let (model, question) = (destination.name(), "What is the capital of France?");
    let (route, body) = match task(destination) {
        Task::Generation => (
            "chat/completions",
            json!({"model": model, "messages": [{"role": "user", "content": question}], "max_tokens": 100}),
        ),
        Task::Embedding => ("embeddings", json!({"model": model, "input": question})),
        Task::Reranking => (
            "rerank",
            json!({"model": model, "query": question, "documents": ["It is raining.", "Paris is the capital."]}),
        ),
    };
    let quoted = body.to_string().replace('\'', r"'\''");
    let key = if needs_key {
        r#" -H "Authorization: Bearer $NEARMETAL_KEY""#
    } else {
        ""
    };
    format!(
        "curl 'http://{address}/v1/{route}'{key} -H 'Content-Type: application/json' -d '{quoted}'"
    )
}
