//! `mcp`.

use std::io::IsTerminal;

use anyhow::Result;
use gateway::Client;
use machine::Host;
use mcp::{Exchange, Pull, Stdio};

pub async fn serve(host: Host, verbose: bool) -> Result<()> {
    if std::io::stdin().is_terminal() {
        tracing::info!("Waiting for an MCP client on stdin; Ctrl-D ends it");
    }
    let home = host.home.clone();
    // Found for each call, as an agent's session outlasts a gateway.
    let exchange = Exchange::new(move |request| {
        let home = home.clone();
        async move { Client::find(&home).await?.request(request).await }
    });
    let server = Stdio {
        home: host.home.clone(),
        exchange,
        // Set but empty is a key that went missing, and must not make its client the owner.
        secret: std::env::var_os("NEARMETAL_KEY").map(|key| key.to_string_lossy().into()),
        pull: Pull::new(move |model| {
            let stored = host.pull(model, None, None);
            stored
                .map(|model| model.name)
                .map_err(|error| error.to_string())
        }),
        verbose,
    };
    Ok(server.serve().await?)
}
