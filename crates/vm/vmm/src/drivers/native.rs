//! llama-server on the hardware itself, jailed. The baseline of every comparison.

use super::{Driver, GuestSlot, server_command};
use crate::launch::Launch;
use crate::{BootInfo, Error, arguments};

pub struct Native;

impl Driver for Native {
    fn start(&self, launch: &Launch<'_>, _: &GuestSlot) -> Result<BootInfo, Error> {
        let mut command = server_command(launch)?;
        command.args(arguments::for_native(launch));
        let hardware = launch.hardware()?;
        launch.report(&hardware);
        match hardware.gpu() {
            Some(gpu) => {
                gpu.backend.grant(&mut command);
                // Unless it is named, a GPU that fails to load is passed over in silence.
                command
                    .env("GGML_BACKEND_PATH", &gpu.backend.library)
                    .args(["--device", &gpu.info.device])
            }
            None => command.args(["--device", "none"]),
        };
        launch.group.spawn("server", command)?;
        Ok(launch.boot_info())
    }
}
