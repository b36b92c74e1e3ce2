//! In a VM, the driver also carries the server's HTTP to the host.
//!
//! Init could do that, but then each token would switch address spaces twice. An emulator flushes
//! its page mappings and jump targets at every switch, which costs about a millisecond a token.

use wire::boot::{LINK_FD, SERVER_SOCKET};
use wire::mux::{self, Side};

use crate::{fatal, inherited, threads};

/// Starts the HTTP link. Call once. Outside a VM it does nothing, as the gateway connects directly.
pub fn start_link() {
    if std::env::var_os(LINK_FD).is_none() {
        return;
    }
    threads::run_until_blocked();
    let link = inherited(LINK_FD);
    std::thread::spawn(|| match mux::run(link, Side::Guest(SERVER_SOCKET.into())) {
        Ok(()) => fatal("the host has gone"),
        Err(error) => fatal(error),
    });
}
