//! Jobs that need a jailed process, but no VM.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use home::{Home, Settings};
use models::Model;

use crate::engines::engine;
use crate::process::ProcessGroup;
use crate::{Error, fit};

/// The quantiser's buffer size. Left to itself, it takes a whole tensor at once, which can be gigabytes.
const QUANTIZER_BUFFER_MIB: &str = "32";

/// The time for llama-server to read its arguments. A template may loop without end.
const ARGUMENTS_DEADLINE: Duration = Duration::from_secs(60);

/// Stores `model`, after a warning if a VM with `settings` would not fit this host.
///
/// The engine is waited for only if the model has to be quantised.
pub fn pull(
    home: &Home,
    model: &str,
    name: Option<&str>,
    settings: &Settings,
) -> Result<Model, Error> {
    fit::warn_before_download(home, model, settings)?;
    let quantize = |from: &Path, to: &Path, kind: &str| {
        let engine = engine(home, settings.engine.as_deref())?;
        let mut command = engine.command(engine::QUANTIZER);
        command
            .read(from)
            .write(to.parent().unwrap_or(to))
            .args(["--max-buffer-size", QUANTIZER_BUFFER_MIB])
            .args([from, to])
            .arg(kind);
        Arc::<ProcessGroup>::default().run("quantiser", command)
    };
    Ok(home.store.pull(model, name, &|from, to, kind| {
        quantize(from, to, kind).map_err(|error| error.to_string())
    })?)
}

/// Has llama-server read the user's flags and `template`, and nothing else. So a VM is not stored with
/// arguments that it could never start with.
pub fn check_arguments(
    home: &Home,
    settings: &Settings,
    template: Option<&str>,
) -> Result<(), Error> {
    let flags = Some(settings.flags.iter().map(String::as_str).collect())
        .filter(|it: &Vec<_>| !it.is_empty());
    let template = template.map(|text| vec!["--chat-template", text]);
    for (what, arguments) in [("what follows --", flags), ("the template", template)] {
        let Some(arguments) = arguments else { continue };
        let mut command = engine(home, settings.engine.as_deref())?.command(engine::SERVER);
        // It prints its help only after it has accepted all the rest.
        command
            .args(["--help", "--offline", "--log-colors", "off"])
            .args(arguments);
        let group = Arc::<ProcessGroup>::default();
        match group.run_within(ARGUMENTS_DEADLINE, "server", command) {
            Err(Error::Ended(_)) => {
                let cause = first_error(&group.log.since(0).0);
                return Err(Error::Arguments { what, cause });
            }
            Err(late @ Error::Deadline { .. }) => {
                let cause = late.to_string();
                return Err(Error::Arguments { what, cause });
            }
            outcome => outcome?,
        }
    }
    Ok(())
}

/// The most telling line of a server that has refused its arguments.
fn first_error(log: &str) -> String {
    let after = |mark| {
        log.lines()
            .find_map(|line| line.split_once(mark).map(|it| it.1))
    };
    let marks = [
        "templates_init: error: ",
        "failed to apply template: ",
        "error: ",
        "error ",
    ];
    format!("{:.300}", marks.into_iter().find_map(after).unwrap_or(log))
}
