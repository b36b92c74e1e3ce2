//! Ways to run the probe.

use std::io::{BufRead, BufReader};
use std::process::{self, Child, Stdio};

/// The probe's path. `make test-cluster` runs the tests in a pod, which has the probe elsewhere.
pub fn probe() -> String {
    std::env::var("JAIL_PROBE").unwrap_or_else(|_| env!("CARGO_BIN_EXE_jail-probe").into())
}

pub fn jailed(action: &[&str]) -> jail::Command {
    let mut command = jail::Command::new(probe());
    command.args(action).stdout(Stdio::piped());
    command
}

pub fn unconfined(action: &[&str]) -> process::Command {
    let mut command = process::Command::new(probe());
    command.args(action).stdout(Stdio::piped());
    command
}

/// Waits until the probe says that it is ready.
pub fn first_line(child: &mut Child) -> String {
    let stdout = BufReader::new(child.stdout.as_mut().unwrap());
    stdout.lines().next().unwrap().unwrap()
}
