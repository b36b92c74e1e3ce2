//! llama-server on the hardware itself, jailed. The baseline of every comparison.

use home::DeviceKind;

use super::{Driver, GuestSlot, server_command};
use crate::launch::Launch;
use crate::{BootInfo, Error, arguments};

pub struct Native;

impl Driver for Native {
    fn start(&self, launch: &Launch<'_>, _: &GuestSlot) -> Result<BootInfo, Error> {
        let (mut command, settings) = (server_command(launch)?, launch.settings);
        let mut arguments = match settings.is_plain {
            true => arguments::for_plain(launch),
            false => arguments::for_native(launch),
        };
        let hardware = launch.hardware_with_ggml()?;
        launch.report(&hardware);
        if let Some(gpu) = hardware.gpu() {
            gpu.backend.grant(&mut command);
            command.env("GGML_BACKEND_PATH", &gpu.backend.library);
        }
        // Unless it is named, a GPU that fails to load is passed over in silence.
        if !settings.is_plain || settings.device != DeviceKind::Auto {
            let device = hardware.gpu().map_or("none", |gpu| &gpu.info.device);
            arguments.extend(["--device".into(), device.into()]);
        }
        command.args(&arguments);
        launch.group.spawn("server", command)?;
        Ok(BootInfo {
            arguments: arguments
                .iter()
                .map(|it| it.to_string_lossy().into())
                .collect(),
            ..launch.boot_info()
        })
    }
}
