//! `ps`, `stop` and `logs`.

use anyhow::Result;
use api::Client;
use bytesize::ByteSize;
use fleet::Status;
use home::Home;

use crate::output;

pub async fn ps(home: &Home, json: bool) -> Result<()> {
    let client = Client::find(home).await?;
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
    for Status {
        name,
        error,
        warnings,
        ..
    } in &vms
    {
        if let Some(error) = error {
            tracing::info!("{name} failed: {error}");
        }
        for warning in warnings {
            tracing::warn!("{name}: {warning}");
        }
    }
    Ok(())
}

fn row(vm: &Status) -> [String; 8] {
    [
        vm.name.clone(),
        vm.phase.into_str().into(),
        vm.driver.to_string(),
        vm.accel.into_str().into(),
        vm.active.to_string(),
        vm.queued.to_string(),
        (vm.guest_memory_bytes).map_or("-".into(), |bytes| ByteSize(bytes).to_string()),
        (vm.device_seconds).map_or("-".into(), |seconds| format!("{seconds:.1} s")),
    ]
}

pub async fn stop(home: &Home, target: &str) -> Result<()> {
    Ok(Client::find(home)
        .await?
        .stop(&home.absolute_name(target))
        .await?)
}

pub async fn logs(home: &Home, target: &str, follow: bool) -> Result<()> {
    let client = Client::find(home).await?;
    client
        .log(&home.absolute_name(target), follow, |text| {
            Ok(output::write(text)?)
        })
        .await
}
