//! Commands for jobs that run in a jailed copy of this program.

use control::Job;
use engine::Engine;
use serde::Serialize;

use crate::Error;

/// A command for a job that calls ggml. `describe` returns it, after granting the command what it needs.
pub fn command(
    engine: &Engine,
    describe: impl FnOnce(&mut jail::Command) -> Job,
) -> Result<jail::Command, Error> {
    for_job("worker", |command| describe(command.read(engine.dir())))
}

/// The same for any job, which the internal command `name` does.
pub fn for_job<T: Serialize>(
    name: &str,
    describe: impl FnOnce(&mut jail::Command) -> T,
) -> Result<jail::Command, Error> {
    // This very program and no later release: the device must match the guest's driver.
    let mut command = jail::Command::new(platform::program().map_err(Error::Program)?);
    let json = serde_json::to_vec(&describe(&mut command)).map_err(std::io::Error::other)?;
    let number = command.inherit(platform::sealed("job", &json)?);
    command.args(["internal", name, &number.to_string()]);
    Ok(command)
}
