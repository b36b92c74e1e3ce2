//! `vm ls`, `vm show` and `vm snapshots`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use api::Client;
use fleet::tags::{self, Tag};
use fleet::{Phase, SnapshotCache};
use home::{Environment, Home, Record, Registry, Settings};
use plan::units::show;
use serde::Serialize;

use super::describe;
use crate::output::{self, OutputFormat, or_dash, yes_no};

#[derive(Serialize)]
struct Row {
    name: String,
    state: Phase,
    model: String,
    model_path: PathBuf,
    /// The hash of the model's first file.
    model_sha256: Option<String>,
    /// The hashes of all its files.
    files_sha256: Vec<String>,
    /// The commit of llama.cpp, with a hash of a prebuilt `--engine`.
    engine: String,
    autostart: bool,
    fallback: Option<String>,
    /// The VM settings. One that is `None` follows from the model and the host.
    settings: Settings,
    #[serde(flatten)]
    environment: Environment,
    snapshots: Vec<String>,
}

async fn rows(home: &Home, records: Vec<Record>) -> Result<Vec<Row>> {
    let running = match Client::if_running(home).await? {
        Some(client) => client.vms().await?,
        None => Vec::new(),
    };
    let row = |record: Record| {
        let state = match running.iter().find(|vm| vm.name == record.name) {
            Some(vm) => vm.phase,
            None if SnapshotCache::new(home).suspended(&record.name).exists() => Phase::Suspended,
            None => Phase::Stopped,
        };
        let snapshots = tags::list(home, &record.name)?;
        Ok(Row {
            state,
            snapshots: snapshots.into_iter().map(|it| it.tag).collect(),
            name: record.name,
            model: record.model.name,
            model_path: record.model.path,
            model_sha256: record.model_sha256.first().cloned(),
            files_sha256: record.model_sha256,
            engine: record.engine,
            autostart: record.autostart,
            fallback: record.fallback,
            settings: record.settings,
            environment: record.environment,
        })
    };
    records.into_iter().map(row).collect()
}

pub async fn list(home: &Home, format: &OutputFormat) -> Result<()> {
    let warn = |problem| tracing::warn!("{problem}");
    let records = Registry::new(home).list().into_iter();
    let records = records.filter_map(|it| it.map_err(warn).ok()).collect();
    let cells = |row: Row| {
        [
            row.name,
            row.state.into_str().into(),
            row.model,
            row.settings.driver.to_string(),
            yes_no(row.autostart),
            row.snapshots.len().to_string(),
        ]
    };
    let header = ["NAME", "STATE", "MODEL", "DRIVER", "AUTOSTART", "SNAPSHOTS"];
    format.list(header, rows(home, records).await?, cells)
}

pub async fn one(home: &Home, name: &str, json: bool) -> Result<()> {
    let record = Registry::new(home).require(name)?;
    let environment = describe::environment(&record);
    let row = rows(home, vec![record]).await?.remove(0);
    if json {
        return output::json(&row);
    }
    let lines = [
        ("state", row.state.into_str().into()),
        ("model", row.model),
        ("file", row.model_path.display().to_string()),
        ("sha256", row.files_sha256.join(" ")),
        ("engine", format!("llama.cpp {}", row.engine)),
        ("settings", describe::settings(&row.settings).join(" ")),
        ("autostart", yes_no(row.autostart)),
        ("fallback", row.fallback.unwrap_or_default()),
        ("snapshots", row.snapshots.join(", ")),
    ];
    let cell = |value: String| if value.is_empty() { "-".into() } else { value };
    let pinned = environment
        .into_iter()
        .filter_map(|(key, value)| Some((key, value?)));
    let lines = lines
        .into_iter()
        .chain(pinned)
        .map(|(key, value)| [key.into(), cell(value)]);
    output::table(["name", &row.name], lines)
}

pub fn snapshots(home: &Home, name: &str, format: &OutputFormat) -> Result<()> {
    if !Registry::new(home).exists(name) {
        bail!(home::Error::UnknownVm(name.into()));
    }
    let rows = tags::list(home, name)?;
    for error in rows.iter().filter_map(|row| row.error.as_ref()) {
        tracing::warn!("{error}");
    }
    let cells = |row: Tag| {
        let holds = match (&row.error, row.state) {
            (Some(_), _) => "unreadable",
            (_, true) => "memory and record",
            (_, false) => "record alone",
        };
        let [created, model] = [row.created, row.model].map(or_dash);
        [row.tag, created, holds.into(), show(row.bytes), model]
    };
    format.list(["TAG", "CREATED", "HOLDS", "SIZE", "MODEL"], rows, cells)
}
