//! `ps`, `stop` and `logs`.

use anyhow::Result;
use bytesize::ByteSize;
use gateway::Client;
use machine::Home;
use serde_json::Value;

use super::gateway_name;
use crate::output;

pub async fn ps(home: &Home, json: bool) -> Result<()> {
    let client = Client::find(&home.dir).await?;
    let vms = client.vms().await?;
    if let Some(sign) = client.pressure().await? {
        tracing::warn!("{sign}");
    }
    if json {
        return Ok(output::json(&vms)?);
    }
    output::table(
        [
            "NAME",
            "STATE",
            "DRIVER",
            "ACCEL",
            "ACTIVE",
            "QUEUED",
            "GUEST MEMORY",
            "DEVICE TIME",
        ],
        vms.iter().map(row),
    )?;
    for vm in &vms {
        let name = vm["name"].as_str().unwrap_or_default();
        if let Some(error) = vm["error"].as_str() {
            tracing::info!("{name} failed: {error}");
        }
        for warning in vm["warnings"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
        {
            tracing::warn!("{name}: {warning}");
        }
    }
    Ok(())
}

fn row(vm: &Value) -> [String; 8] {
    let text = |key: &str| vm[key].as_str().map(String::from);
    let count = |key: &str| vm[key].as_u64().map(|count| count.to_string());
    let memory = vm["guest_memory_bytes"]
        .as_u64()
        .map(|bytes| ByteSize(bytes).to_string());
    let time = vm["device_seconds"]
        .as_f64()
        .map(|seconds| format!("{seconds:.1} s"));
    [
        text("name"),
        text("state"),
        text("driver"),
        text("accel"),
        count("active"),
        count("queued"),
        memory,
        time,
    ]
    .map(|cell| cell.unwrap_or_else(|| "-".into()))
}

pub async fn stop(home: &Home, target: &str) -> Result<()> {
    Ok(Client::find(&home.dir)
        .await?
        .stop(&gateway_name(home, target))
        .await?)
}

pub async fn logs(home: &Home, target: &str, follow: bool) -> Result<()> {
    let client = Client::find(&home.dir).await?;
    client
        .log(&gateway_name(home, target), follow, |text| {
            Ok(output::write(text)?)
        })
        .await
}
