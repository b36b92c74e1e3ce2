//! `serve`.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Result, bail};
use clap::Args;
use gateway::remote::Remotes;
use gateway::{Claim, Config, Gateway, config};
use machine::named::Registry;
use machine::{Fleet, Home, Settings};
use plan::units::show;
use serde_json::json;

use crate::commands::{blocking, warn_of_missing_protections};
use crate::settings::SettingsArgs;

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

pub async fn serve(home: Home, args: Serve) -> Result<()> {
    let settings: Settings = args.settings.try_into()?;
    let mut config = Config::load(&home.dir)?;
    config.listen = args.listen.unwrap_or(config.listen);
    let its_config = config.clone();
    let claim = Claim::new(&home.dir, config).await?;
    let (mut address, needs_key) = (claim.address(), claim.needs_key()?);
    if address.ip().is_unspecified() {
        tracing::info!("Listening on {address}, without TLS");
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let (fleet, remotes) = claim
        .stand_by(blocking(move || {
            prepare(home, args.targets, settings, &its_config)
        }))
        .await?;
    let example = remotes.first().cloned();
    let example = example.or_else(|| Some(fleet.targets().first()?.name().into()));
    let example = example.map(|model| curl(address, &model, needs_key));
    let gateway = Gateway::public(claim, fleet, remotes)?;
    gateway.start().await?;
    tracing::info!("Serving on http://{address}/v1 until Ctrl-C");
    tracing::info!(
        "{}",
        match example {
            Some(curl) => format!("Try it from another terminal:\n\n  {curl}\n"),
            None => format!(
                "There is no model yet. Get one with `nearmetal pull {}`",
                models::DEFAULT_MODEL
            ),
        }
    );
    std::future::pending().await
}

/// Builds and downloads whatever `targets` lack. Also returns the names of the remotes among them.
fn prepare(
    home: Home,
    targets: Vec<String>,
    settings: Settings,
    config: &Config,
) -> Result<(Fleet, Vec<String>)> {
    let (mut vms, mut models, mut remotes) = (Vec::new(), Vec::new(), Vec::new());
    for word in targets {
        match (home.named(&word)?, Remotes::new(&home.dir).get(&word)?) {
            (Some(vm), _) => vms.push(vm),
            (_, Some(remote)) if remotes.contains(&remote.name) => {}
            (_, Some(remote)) => remotes.push(remote.name),
            _ => models.push(word),
        }
    }
    for problem in Registry::new(&home)
        .list()
        .into_iter()
        .filter_map(Result::err)
    {
        tracing::warn!("{problem}");
    }
    let mut given = Vec::new();
    // Remotes alone need no engine and no QEMU, and a named VM needs what its own settings say.
    if !models.is_empty() || (remotes.is_empty() && vms.is_empty()) {
        let words = models.iter().map(|word| super::gateway_name(&home, word));
        given.extend(words.zip(home.prepare(&models, &settings)?));
    }
    for vm in &vms {
        home.prepare(&[], &vm.settings)?;
    }
    if !vms.is_empty() && settings != Settings::default() {
        tracing::warn!("the VM settings are for models; named VMs keep their own");
    }
    if remotes.is_empty() || !models.is_empty() || !vms.is_empty() {
        warn_of_missing_protections();
    }
    let mut limits = config.limits();
    limits.bandwidth = config.reserve_bandwidth.map(unreserved).transpose()?;
    let names = vms.iter().map(|vm| vm.name().into()).collect();
    Ok((
        Fleet::within(limits, home, settings, given)?.with_vms(names),
        remotes,
    ))
}

/// The bytes a second that VMs may read, once the host has its own.
fn unreserved(reserved: u64) -> Result<u64> {
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss)]
    let all = measure::read_bandwidth()? as u64;
    let Some(left @ 1..) = all.checked_sub(reserved) else {
        bail!(
            "reserve_bandwidth in config.toml is {}/s, and this host reads only {}/s; lower it",
            show(reserved),
            show(all)
        );
    };
    tracing::info!(
        "This host reads {}/s, of which VMs get {}/s",
        show(all),
        show(left)
    );
    Ok(left)
}

fn curl(address: SocketAddr, model: &str, needs_key: bool) -> String {
    let body = json!({"model": model, "messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 100});
    let quoted = body.to_string().replace('\'', r"'\''");
    let key = if needs_key {
        r#" -H "Authorization: Bearer $NEARMETAL_KEY""#
    } else {
        ""
    };
    format!(
        "curl 'http://{address}/v1/chat/completions'{key} -H 'Content-Type: application/json' -d '{quoted}'"
    )
}
