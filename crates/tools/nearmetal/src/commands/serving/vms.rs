//! `ps`, `stop` and `logs`.

use anyhow::Result;
use api::Client;
use bytesize::ByteSize;
use fleet::Status;
use home::Home;

use crate::output::{self, or_dash};

pub async fn ps(home: &Home, json: bool) -> Result<()> {
    let client = Client::find(home).await?;
    let vms = client.vms().await?;
    if let Some(sign) = client.pressure().await? {
        tracing::warn!("{sign}");
    }
    if json {
        return output::json(&vms);
    }
    let header = [
        "NAME",
        "STATE",
        "DRIVER",
        "ACCEL",
        "ACTIVE",
        "QUEUED",
        "GUEST MEMORY",
        "DEVICE TIME",
    ];
    output::table(header, vms.iter().map(row))?;
    for vm in &vms {
        if let Some(error) = &vm.error {
            tracing::info!("{} failed: {error}", vm.name);
        }
        if let Some(reason) = &vm.kernels_reason {
            tracing::info!("{}: it needs llama.cpp's kernels, as {reason}", vm.name);
        }
        if let Some(reason) = vm
            .executor_reason
            .as_ref()
            .filter(|_| vm.driver.has_device())
        {
            tracing::info!("{}: it computes privately, as {reason}", vm.name);
        }
        for warning in &vm.warnings {
            tracing::warn!("{}: {warning}", vm.name);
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
        or_dash(vm.guest_memory_bytes.map(ByteSize)),
        or_dash(vm.device_seconds.map(|seconds| format!("{seconds:.1} s"))),
    ]
}

pub async fn stop(home: &Home, target: &str) -> Result<()> {
    let client = Client::find(home).await?;
    Ok(client.stop(&home.absolute_name(target)).await?)
}

pub async fn logs(home: &Home, target: &str, follow: bool) -> Result<()> {
    let client = Client::find(home).await?;
    let name = home.absolute_name(target);
    client.log(&name, follow, |text| output::write(text)).await
}
