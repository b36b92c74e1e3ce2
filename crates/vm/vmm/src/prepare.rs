//! What is done once before any VM starts: checks, downloads and the engine's build.

use std::sync::Once;

use home::{Destination, DeviceKind, DriverKind, Home, Settings, Target};

use crate::drivers::{self, lume};
use crate::gpu::{Effort, Hardware};
use crate::{Error, engine, flags, pull};

/// Resolves a user's words, which may also be files or references, and gets all that their VMs need.
/// `settings` are for the words that name models. With no words, they alone are prepared for.
///
/// What is quick to refuse comes first. Then the models are downloaded while the engine is built.
pub fn prepare(
    home: &Home,
    words: &[String],
    settings: &Settings,
) -> Result<Vec<Destination>, Error> {
    let of_model = |model| Destination::from(Target::new(model, settings.clone()));
    let (mut found, mut needed) = (
        Vec::new(),
        Vec::from_iter(words.is_empty().then(|| settings.clone())),
    );
    for word in words {
        let destination = match home.resolve(word, settings)? {
            None => home.store.find(word)?.map(of_model),
            known => known,
        };
        // Remotes need no engine and no QEMU.
        needed.extend(match &destination {
            Some(Destination::Remote(_)) => None,
            Some(Destination::Vm(target)) => Some(target.settings.clone()),
            None => Some(settings.clone()),
        });
        found.push(destination);
    }
    needed.dedup();
    for settings in &needed {
        check(settings)?;
        warn_of_missing_protections();
        drivers::of(settings.driver).check_host(home, settings)?;
    }
    let its_home = home.clone();
    // Not scoped: a model that cannot be had is reported at once, not after the build.
    let build = std::thread::Builder::new().spawn(move || {
        needed
            .iter()
            .try_for_each(|settings| build(&its_home, settings))
    })?;
    let fetch = |(word, found): (&String, Option<Destination>)| match found {
        Some(destination) => Ok(destination),
        None => pull(home, word, None, settings).map(of_model),
    };
    let destinations = words
        .iter()
        .zip(found)
        .map(fetch)
        .collect::<Result<_, _>>()?;
    build
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    Ok(destinations)
}

fn build(home: &Home, settings: &Settings) -> Result<(), Error> {
    let engine = engine(home, settings.engine.as_deref())?;
    // A GPU that was asked for by name must be there before anything is served.
    if matches!(settings.device, DeviceKind::Cuda | DeviceKind::Metal) {
        Hardware::find(home, &engine, settings.device, Effort::Prepare)?;
    }
    Ok(())
}

/// Warns once of each part of the jail that this host lacks.
pub fn warn_of_missing_protections() {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        for gap in jail::Protections::probe().missing() {
            tracing::warn!("{gap}");
        }
    });
}

/// Refuses settings that would be ignored, or would undo the isolation.
pub fn check(settings: &Settings) -> Result<(), Error> {
    let (not_linux, not_macos) = (
        settings.driver != DriverKind::Qemu,
        settings.driver != DriverKind::Lume,
    );
    let (no_vm, no_device) = (not_linux && not_macos, !settings.driver.has_device());
    let ignored = [
        ("--kernel", not_linux && settings.kernel.is_some()),
        ("--arch", not_linux && settings.arch.is_some()),
        ("--image", not_macos && settings.image.is_some()),
        ("--guest-memory", no_vm && settings.guest_memory.is_some()),
        (
            "--device-memory",
            no_device && settings.device_memory.is_some(),
        ),
        (
            "--graph-timeout",
            no_device && settings.graph_timeout.is_some(),
        ),
        (
            "--prompt-cache",
            no_device && settings.prompt_cache.is_some_and(|size| size > 0),
        ),
        ("--shares", no_device && settings.shares.is_some()),
        (
            "--bandwidth-limit",
            no_device && settings.bandwidth_limit.is_some(),
        ),
    ];
    if let Some((flag, _)) = ignored.into_iter().find(|&(_, ignored)| ignored) {
        return Err(Error::Inapplicable {
            flag,
            driver: settings.driver,
        });
    }
    lume::Image::parse(settings.image.as_deref())?;
    flags::check(&settings.flags, !no_device)
}
