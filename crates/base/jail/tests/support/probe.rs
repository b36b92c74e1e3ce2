//! The program that the tests put in a Linux jail. It tries one action, and exits with 0 or with the
//! error number that stopped it.

#[cfg(target_os = "linux")]
mod actions;

fn main() {
    #[cfg(target_os = "linux")]
    actions::main();
}
