//! `mcp`.

use std::io::IsTerminal;

use anyhow::Result;
use api::Client;
use home::{Home, Settings};
use mcp::{Pull, Stdio, Transport};

pub async fn serve(home: Home, verbose: bool) -> Result<()> {
    if std::io::stdin().is_terminal() {
        tracing::info!("Waiting for an MCP client on stdin; Ctrl-D ends it");
    }
    let its_home = home.clone();
    // The gateway is found for each call, as an agent's session outlasts a gateway.
    let transport = Transport::new(move |request| {
        let home = its_home.clone();
        async move { Client::find(&home).await?.request(request).await }
    });
    let server = Stdio {
        home: home.dir.clone(),
        ledger: super::ledger::location(&home)?,
        transport,
        // Set but empty is a key that went missing, and must not make its client the owner.
        secret: std::env::var_os("NEARMETAL_KEY").map(|key| key.to_string_lossy().into()),
        pull: Pull::new(move |model| {
            let stored = vmm::pull(&home, model, None, &Settings::default())
                .map_err(|error| error.to_string())?;
            Ok(stored.name)
        }),
        verbose,
    };
    Ok(server.serve().await?)
}
