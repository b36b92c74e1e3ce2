//! What a caller may see of VMs, of requests and of errors.

use fleet::{Fleet, Phase, Status};
use home::Registry;
use keys::Caller;
use ledger::Record;

/// The VMs and remotes that a caller may see. Its methods block.
pub struct Visible<'a> {
    fleet: &'a Fleet,
    /// The names that the caller's targets stand for. `None` if it may see all.
    names: Option<Vec<String>>,
}

impl<'a> Visible<'a> {
    pub fn to(caller: &Caller, fleet: &'a Fleet) -> Self {
        // A model has several names, and a key may have been given any of them.
        let resolve = |word: &String| match fleet.catalog.resolve(word) {
            Ok(Some(found)) => found.name().into(),
            _ => word.clone(),
        };
        let is_restricted = caller.sees_only().is_some() && !caller.targets().is_empty();
        Self {
            fleet,
            names: is_restricted.then(|| caller.targets().iter().map(resolve).collect()),
        }
    }

    pub fn includes(&self, name: &str) -> bool {
        (self.names.as_ref()).is_none_or(|names| names.iter().any(|it| it == name))
    }

    /// The fleet's VMs, and the named VMs that are stopped, sorted by name.
    pub fn vms(&self) -> Vec<Status> {
        let mut vms = self.fleet.statuses();
        let registry = Registry::new(self.fleet.home());
        for name in registry.names() {
            if !vms.iter().any(|vm| vm.name.eq_ignore_ascii_case(&name)) {
                vms.extend(stopped(registry, name));
            }
        }
        vms.retain(|vm| self.includes(&vm.name));
        vms.sort_by(|a, b| a.name.cmp(&b.name));
        vms
    }
}

/// The row of a named VM that is not in the fleet. One whose record cannot be read has failed.
fn stopped(registry: Registry, name: String) -> Option<Status> {
    Some(match registry.get(&name).transpose()? {
        Ok(record) => Status {
            name: record.name,
            model: record.model.name,
            driver: record.settings.driver,
            phase: Phase::Stopped,
            ..Status::default()
        },
        Err(error) => Status {
            name,
            phase: Phase::Failed,
            error: Some(error.to_string()),
            ..Status::default()
        },
    })
}

/// An error that may quote a log line or a host path. Only an admin is shown its text.
pub fn error(caller: &Caller, error: String) -> String {
    match caller.is_admin() {
        true => error,
        false => "an admin key shows why".into(),
    }
}

/// A request, without what only an admin may see: its cause, and another client's error message.
pub fn request(caller: &Caller, mut record: Record) -> Record {
    if caller.is_admin() {
        return record;
    }
    record.cause.clear();
    if record.client != caller.name() {
        // The message was for its own client: it may quote the request, or tell an admin more.
        let is_code = |c: &char| c.is_ascii_alphanumeric() || *c == '_';
        record.error = record.error.chars().take_while(is_code).collect();
    }
    record
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn only_an_admin_sees_a_cause_or_another_clients_message() {
        let seen = |caller: &Caller, client: &str| {
            let record = Record {
                client: client.into(),
                error: "vm_failed: a message".into(),
                cause: "/a/path".into(),
                ..Record::new(SystemTime::now())
            };
            let record = request(caller, record);
            [record.error, record.cause]
        };
        let sees_all = Caller::Anonymous { alone: true };
        assert_eq!(
            seen(&Caller::Owner, "a"),
            ["vm_failed: a message", "/a/path"]
        );
        assert_eq!(seen(&sees_all, "anonymous"), ["vm_failed: a message", ""]);
        assert_eq!(seen(&sees_all, "owner"), ["vm_failed", ""]);
    }
}
