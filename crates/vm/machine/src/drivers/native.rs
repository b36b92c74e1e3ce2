//! llama-server on the hardware itself, jailed. The baseline of every comparison.

use super::{Driver, Launch, Started};
use crate::{Error, server};

pub struct Native;

impl Driver for Native {
    fn start(&self, launch: &Launch<'_>) -> Result<Started, Error> {
        let held = launch.hold()?;
        let mut command = launch.server()?;
        command.args(server::native_arguments(launch));
        let hardware = launch.hardware()?;
        launch.report(&hardware);
        match hardware.gpu() {
            Some(gpu) => {
                gpu.backend.grant(&mut command);
                // Unless it is named, a card that fails to load is passed over in silence.
                command
                    .env("GGML_BACKEND_PATH", &gpu.backend.library)
                    .args(["--device", &gpu.info.device])
            }
            None => command.args(["--device", "none"]),
        };
        launch.group.spawn("server", command)?;
        Ok(Started {
            _held: held,
            ..Started::default()
        })
    }
}
