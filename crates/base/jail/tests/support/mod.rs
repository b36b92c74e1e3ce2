//! Ways to run the probe.

use std::io::{BufRead, BufReader};
use std::process::{self, Child, Stdio};

pub const PROBE: &str = env!("CARGO_BIN_EXE_jail-probe");

pub fn jailed(action: &[&str]) -> jail::Command {
    let mut command = jail::Command::new(PROBE);
    command.args(action).stdout(Stdio::piped());
    command
}

pub fn unconfined(action: &[&str]) -> process::Command {
    let mut command = process::Command::new(PROBE);
    command.args(action).stdout(Stdio::piped());
    command
}

/// Waits until the probe says that it is ready.
pub fn first_line(child: &mut Child) -> String {
    let stdout = BufReader::new(child.stdout.as_mut().unwrap());
    stdout.lines().next().unwrap().unwrap()
}
