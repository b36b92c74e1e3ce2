//! Saves a VM: when it is asked to, when it has first booted, and when it is idle.

use std::path::Path;
use std::time::{Duration, Instant};

use tempfile::NamedTempFile;

use super::{Draft, Manifest, SnapshotCache};
use crate::drivers::qemu::Guest;
use crate::group::Stop;
use crate::roster::Roster;
use crate::{Error, Vm, server};

/// A cancelled request keeps the server busy to the end of its batch.
const REST_DEADLINE: Duration = Duration::from_secs(60);
const REST_POLL: Duration = Duration::from_millis(25);

#[derive(PartialEq)]
enum Then {
    GoOn,
    End,
}

/// Lets the requests in a ready VM finish, and holds new ones back until it has been saved in
/// `folder`. `None` if its driver cannot do that.
pub fn take(vm: &Vm, folder: &Path) -> Result<Option<NamedTempFile>, Error> {
    let is_saveable = vm.guest().is_some();
    let Some(admission) = vm.admission.get().filter(|_| is_saveable) else {
        return if vm.has_ended() {
            Err(Error::Stopped)
        } else {
            Ok(None)
        };
    };
    let draft = Draft::new(folder, u64::MAX)?;
    let _pause = admission.pause();
    let mut guest = vm.guest();
    save(vm, guest.as_mut().ok_or(Error::Stopped)?, draft, Then::GoOn).map(Some)
}

/// For a VM that has just booted, and has had no request.
pub fn keep_ready(vm: &Vm, shelf: &SnapshotCache, path: &Path) {
    if let Err(error) = shelve(vm, shelf, path, Then::GoOn) {
        vm.warn(format_args!("its next start will be a boot too: {error}"));
    }
}

/// For a VM that takes no more requests.
pub fn suspend(vm: &Vm, roster: &Roster) {
    if let Some((shelf, path)) = roster.shelf().zip(roster.suspended(vm.target.name()))
        && let Err(error) = shelve(vm, &shelf, &path, Then::End)
    {
        vm.warn(format_args!("it is stopped, and not suspended: {error}"));
    }
}

fn shelve(vm: &Vm, shelf: &SnapshotCache, path: &Path, then: Then) -> Result<(), Error> {
    // Held to the end, so that no snapshot appears after the VM has been stopped.
    let mut guest = vm.guest();
    let Some(guest) = guest.as_mut() else {
        return Ok(());
    };
    match save(vm, guest, shelf.draft(path)?, then) {
        Ok(file) => shelf.put(file, path)?,
        Err(Error::Stopped) => return Ok(()),
        Err(error) => return Err(error),
    }
    vm.note(&format!("Saved as {}", path.display()));
    Ok(())
}

fn save(vm: &Vm, guest: &mut Guest, mut draft: Draft, then: Then) -> Result<NamedTempFile, Error> {
    let start = Instant::now();
    while !(vm.place.get()).is_some_and(|place| server::is_at_rest(place.socket.as_ref())) {
        vm.group.check()?;
        if start.elapsed() > REST_DEADLINE {
            return Err(super::Error::Restless.into());
        }
        std::thread::sleep(REST_POLL);
    }
    let mut saved = guest.save(&mut draft);
    if then == Then::GoOn {
        saved = saved.and_then(|saved| guest.resume().map(|()| saved));
    }
    let saved = saved.or_else(|error| {
        vm.group.check()?;
        vm.group
            .stop(Stop::Fault(format!("it failed during a snapshot: {error}")));
        Err(error)
    })?;
    let saved = saved.ok_or(super::Error::Restless)?;
    Ok(draft.finish(Manifest::new(&vm.target, Some(saved)))?)
}
