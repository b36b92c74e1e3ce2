//! `ps`, `stop` and `logs`.

use anyhow::Result;
use bytesize::ByteSize;
use gateway::Client;
use machine::Host;
use serde_json::Value;

use super::gateway_name;
use crate::output;

pub async fn ps(host: &Host, json: bool) -> Result<()> {
    let client = Client::find(&host.home).await?;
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

pub async fn stop(host: &Host, target: &str) -> Result<()> {
    Ok(Client::find(&host.home)
        .await?
        .stop(&gateway_name(host, target))
        .await?)
}

pub async fn logs(host: &Host, target: &str, follow: bool) -> Result<()> {
    let client = Client::find(&host.home).await?;
    client
        .log(&gateway_name(host, target), follow, |text| {
            Ok(output::write(text)?)
        })
        .await
}
