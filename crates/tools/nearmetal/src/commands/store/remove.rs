//! `rm` and `prune`.

use anyhow::{Result, bail};
use clap::Args;
use gateway::Client;
use machine::Home;
use serde_json::json;

use super::size;
use crate::cli::Format;
use crate::output;

#[derive(Debug, Args)]
pub struct Rm {
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
    #[command(flatten)]
    format: Format,
}

/// A VM that could not run, or start again, without a model.
struct Dependant {
    vm: String,
    model: String,
    /// How to end that.
    remedy: String,
}

pub fn rm(home: &Home, args: &Rm) -> Result<()> {
    // One wrong name, or one model that is needed, and nothing is removed.
    let dependants = tokio::runtime::Handle::current().block_on(dependants(home))?;
    let mut names = Vec::new();
    for model in &args.models {
        let name = home.store.stored_name(model)?;
        home.check_unneeded(&name)?;
        if let Some(Dependant { vm, remedy, .. }) = dependants.iter().find(|it| it.model == name) {
            bail!("the VM {vm} needs the model {name}; {remedy}");
        }
        if !names.contains(&name) {
            names.push(name);
        }
    }

    let mut rows = Vec::new();
    for name in names {
        let freed = home.remove(&name)?.freed_bytes;
        if !args.format.json {
            output::line(format_args!("Removed {name}, and freed {}", size(freed)))?;
        }
        rows.push(json!({"name": name, "freed_bytes": freed}));
    }
    if args.format.json {
        output::json(&rows)?;
    }
    Ok(())
}

async fn dependants(home: &Home) -> Result<Vec<Dependant>> {
    let gateway = match Client::find(&home.dir).await {
        Err(gateway::Error::NotRunning) => return Ok(Vec::new()),
        result => result?,
    };
    let named = gateway.named_targets().await?;
    let named = named.into_iter().map(|(vm, model)| Dependant {
        vm,
        model,
        remedy: "`nearmetal serve` was started with it, so end that first".into(),
    });
    let vms = gateway.vms().await?;
    let running = vms
        .iter()
        .filter(|vm| vm["state"] == "running" || vm["state"] == "starting");
    let running = running.filter_map(|row| {
        let vm = row["name"].as_str()?;
        Some(Dependant {
            vm: vm.into(),
            model: row["model"].as_str()?.into(),
            remedy: format!("run `nearmetal stop {vm}` first"),
        })
    });
    Ok(named.chain(running).collect())
}

pub fn prune(home: &Home, json: bool) -> Result<()> {
    let mut freed = home.prune()?;
    freed.extend(measure::prune_synthetic(home)?);
    let total: u64 = freed.iter().map(|it| it.bytes).sum();
    let rows = freed
        .iter()
        .map(|it| (it.kind, it.bytes, it.path.display().to_string()));
    if json {
        let rows =
            rows.map(|(kind, bytes, path)| json!({"kind": kind, "bytes": bytes, "path": path}));
        let removed: Vec<_> = rows.collect();
        return Ok(output::json(
            &json!({"freed_bytes": total, "removed": removed}),
        )?);
    }
    if !freed.is_empty() {
        let rows = rows.map(|(kind, bytes, path)| [kind.into(), size(bytes), path]);
        output::table(["KIND", "SIZE", "PATH"], rows)?;
    }
    Ok(output::line(format_args!("Freed {}", size(total)))?)
}
