//! Commands in a guest, through `lume ssh`, which knows only passwords.

use std::process::Command;

use super::cli::Cli;
use crate::Error;
use crate::LumeError as Lume;

/// The user that every image has. The name is its default password too.
const USER: &str = "lume";

#[derive(Clone, Copy)]
pub struct Login<'a> {
    pub lume: &'a Cli,
    pub name: &'a str,
    pub password: &'a str,
}

impl Login<'_> {
    /// Runs a command in the guest. Lume hands `line` to the guest's shell as it is, so it must hold no
    /// user's words.
    pub fn run(self, line: &str) -> Result<String, Error> {
        (self.lume).call_guest(&["ssh", self.name, "--password", self.password, line])
    }

    /// Like `run`, for a command with no timeout.
    pub fn command(self, line: &str) -> Command {
        let Self { name, password, .. } = self;
        (self.lume).command(&["ssh", name, "--password", password, "--timeout", "0", line])
    }

    /// Replaces the default password with ours.
    pub fn secure(self) -> Result<(), Error> {
        let default = Login {
            password: USER,
            ..self
        };
        default.run("true").map_err(explain(Lume::Login))?;
        let password = shlex::try_quote(self.password).or(Err(Lume::Nul))?;
        let change = format!("dscl . -passwd /Users/{USER} {USER} {password}");
        // What counts is whether the new password works.
        (default.run(&change).and_then(|_| self.run("true")))
            .map(drop)
            .map_err(explain(Lume::Password))
    }
}

/// Puts a failed command's words into an error that says what to do.
pub fn explain(error: fn(String) -> Lume) -> impl Fn(Error) -> Error {
    move |failure| match failure {
        Error::Lume(Lume::Failed { cause, .. }) => error(cause).into(),
        other => other,
    }
}
