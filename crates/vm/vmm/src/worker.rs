//! Commands for jobs that call ggml, and so run in a jailed copy of this program.

use control::Job;
use engine::Engine;

use crate::Error;

/// A command for the job that `describe` returns, after granting the command what the job needs.
pub fn command(
    engine: &Engine,
    describe: impl FnOnce(&mut jail::Command) -> Job,
) -> Result<jail::Command, Error> {
    // This very program and no later release: the device must match the guest's driver.
    let mut command = jail::Command::new(platform::program().map_err(Error::Program)?);
    let job = describe(command.read(engine.dir()));
    let json = serde_json::to_vec(&job).map_err(std::io::Error::other)?;
    let number = command.inherit(platform::sealed("job", &json)?);
    command.args(["internal", "worker", &number.to_string()]);
    Ok(command)
}
