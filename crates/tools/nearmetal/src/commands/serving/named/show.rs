//! `vm ls`, `vm show` and `vm snapshots`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use api::Client;
use fleet::tags::{self, Tag};
use fleet::{Phase, SnapshotCache};
use home::{Home, Record, Registry, Settings};
use plan::units::show;
use serde::Serialize;
use serde_json::Value;

use crate::output;

#[derive(Serialize)]
struct Row {
    name: String,
    state: Phase,
    model: String,
    model_path: PathBuf,
    /// Of the first of its files, and of all of them.
    model_sha256: Option<String>,
    files_sha256: Vec<String>,
    engine: String,
    autostart: bool,
    fallback: Option<String>,
    settings: Settings,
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
        })
    };
    records.into_iter().map(row).collect()
}

pub async fn list(home: &Home, json: bool) -> Result<()> {
    let warn = |problem| tracing::warn!("{problem}");
    let records = Registry::new(home).list().into_iter();
    let rows = rows(
        home,
        records.filter_map(|it| it.map_err(warn).ok()).collect(),
    )
    .await?;
    if json {
        return Ok(output::json(&rows)?);
    }
    let cells = |row: Row| {
        let (driver, count) = (
            row.settings.driver.to_string(),
            row.snapshots.len().to_string(),
        );
        [
            row.name,
            row.state.into_str().into(),
            row.model,
            driver,
            yes(row.autostart),
            count,
        ]
    };
    let header = ["NAME", "STATE", "MODEL", "DRIVER", "AUTOSTART", "SNAPSHOTS"];
    Ok(output::table(header, rows.into_iter().map(cells))?)
}

pub async fn one(home: &Home, name: &str, json: bool) -> Result<()> {
    let row = rows(home, vec![Registry::new(home).require(name)?])
        .await?
        .remove(0);
    if json {
        return Ok(output::json(&row)?);
    }
    let lines = [
        ("state", row.state.into_str().into()),
        ("model", row.model),
        ("file", row.model_path.display().to_string()),
        ("sha256", row.files_sha256.join(" ")),
        ("engine", format!("llama.cpp {}", row.engine)),
        ("settings", flags(&row.settings)?),
        ("autostart", yes(row.autostart)),
        ("fallback", row.fallback.unwrap_or_default()),
        ("snapshots", row.snapshots.join(", ")),
    ];
    let cells = |(key, value): (&str, String)| {
        [
            key.into(),
            if value.is_empty() { "-".into() } else { value },
        ]
    };
    Ok(output::table(["name", &row.name], lines.map(cells))?)
}

/// The settings that are set, as they would be typed.
fn flags(settings: &Settings) -> Result<String> {
    let all = serde_json::to_value(settings)?;
    let flag = |(key, value): (&String, &Value)| {
        let flag = format!("--{}", key.replace('_', "-"));
        match value {
            Value::Bool(true) => Some(flag),
            Value::String(text) => Some(format!("{flag} {text}")),
            Value::Number(_) if key.ends_with("memory") => {
                Some(format!("{flag} {}", show(value.as_u64()?)))
            }
            Value::Number(_) if key.ends_with("limit") => {
                Some(format!("{flag} {}/s", show(value.as_u64()?)))
            }
            Value::Number(number) => Some(format!("{flag} {number}")),
            Value::Array(rest) if !rest.is_empty() => {
                Some(format!("-- {}", settings.flags.join(" ")))
            }
            _ => None,
        }
    };
    Ok(all
        .as_object()
        .into_iter()
        .flatten()
        .filter_map(flag)
        .collect::<Vec<_>>()
        .join(" "))
}

pub fn snapshots(home: &Home, name: &str, json: bool) -> Result<()> {
    if !Registry::new(home).exists(name) {
        bail!(home::Error::UnknownVm(name.into()));
    }
    let rows = tags::list(home, name)?;
    for error in rows.iter().filter_map(|row| row.error.as_ref()) {
        tracing::warn!("{error}");
    }
    if json {
        return Ok(output::json(&rows)?);
    }
    let cells = |row: Tag| {
        let holds = match (&row.error, row.state) {
            (Some(_), _) => "unreadable",
            (_, true) => "memory and record",
            (_, false) => "record alone",
        };
        let [created, model] =
            [row.created, row.model].map(|cell| cell.unwrap_or_else(|| "-".into()));
        [row.tag, created, holds.into(), show(row.bytes), model]
    };
    Ok(output::table(
        ["TAG", "CREATED", "HOLDS", "SIZE", "MODEL"],
        rows.into_iter().map(cells),
    )?)
}

fn yes(flag: bool) -> String {
    if flag { "yes" } else { "no" }.into()
}
