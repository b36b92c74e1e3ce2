//! `rm` and `prune`.

use anyhow::Result;
use api::Client;
use clap::Args;
use files::Freed;
use home::Home;
use serde_json::json;

use super::size;
use crate::output::{self, OutputFormat};

#[derive(Debug, Args)]
pub struct Rm {
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
    #[command(flatten)]
    format: OutputFormat,
}

pub fn rm(home: &Home, args: &Rm) -> Result<()> {
    // One wrong name, or one model that is needed, and nothing is removed.
    let runtime = tokio::runtime::Handle::current();
    let (gateway, mut names) = (runtime.block_on(Client::if_running(home))?, Vec::new());
    for model in &args.models {
        let name = home.store.stored_name(model)?;
        fleet::tags::check_unpinned(home, &name)?;
        if let Some(gateway) = &gateway {
            runtime.block_on(gateway.check_unused(&name))?;
        }
        if !names.contains(&name) {
            names.push(name);
        }
    }

    let mut rows = Vec::new();
    for name in names {
        let freed = fleet::remove_model(home, &name)?.freed_bytes;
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

pub fn prune(home: &Home, json: bool) -> Result<()> {
    let freed = fleet::prune(home)?;
    let total: u64 = freed.iter().map(|it| it.bytes).sum();
    let row = |it: &Freed| (it.kind, it.bytes, it.path.display().to_string());
    let rows = freed.iter().map(row);
    if json {
        let object = |(kind, bytes, path)| json!({"kind": kind, "bytes": bytes, "path": path});
        let removed: Vec<_> = rows.map(object).collect();
        return output::json(&json!({"freed_bytes": total, "removed": removed}));
    }
    if !freed.is_empty() {
        let rows = rows.map(|(kind, bytes, path)| [kind.into(), size(bytes), path]);
        output::table(["KIND", "SIZE", "PATH"], rows)?;
    }
    output::line(format_args!("Freed {}", size(total)))
}
