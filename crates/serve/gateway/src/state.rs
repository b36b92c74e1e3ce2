//! The state that a gateway's routes share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use fleet::Fleet;
use home::Config;
use keys::Keyring;
use ledger::Ledger;
use monitor::Monitor;

use crate::history::Responses;
use crate::quota::Quotas;
use crate::shutdown::Shutdown;

#[derive(Debug)]
pub struct GatewayState {
    pub fleet: Arc<Fleet>,
    /// The gateway's own settings. A private gateway has the defaults, and so no fallback of a model.
    pub config: Config,
    pub remotes: net::Client,
    pub quotas: Quotas,
    pub responses: Arc<Responses>,
    /// A private gateway has none of these three, or only the ledger.
    pub keyring: Option<Arc<Keyring>>,
    pub ledger: Option<Ledger>,
    pub monitor: Option<Monitor>,
    /// Whether the targets that `serve` was given have come up.
    pub is_up: AtomicBool,
    pub shutdown: Shutdown,
}

impl GatewayState {
    pub fn new(fleet: Arc<Fleet>, ledger: Option<Ledger>) -> Self {
        Self {
            fleet,
            config: Config::default(),
            remotes: net::Client::new(net::Proxy::ForTls),
            quotas: Quotas::new(crate::connections::most()),
            responses: Arc::default(),
            keyring: None,
            ledger,
            monitor: None,
            is_up: false.into(),
            shutdown: Shutdown::default(),
        }
    }
}

impl Drop for GatewayState {
    /// Closes the ledger. By now the requests that the gateway's end cut short have been recorded too.
    fn drop(&mut self) {
        self.ledger.iter().for_each(Ledger::close);
    }
}
