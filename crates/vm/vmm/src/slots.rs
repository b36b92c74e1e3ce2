//! Saves, restores and erases llama-server's slots.

use std::os::unix::net::UnixStream;

use control::Offer;
use net::http::Method;
use wire::boot::SLOT_FILE;

use crate::server::Server;

const MAX_ANSWER_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub enum SlotAction {
    /// Writes the slot's state to the offered file if that is for writing, and otherwise restores it from there.
    Copy(Offer),
    Erase,
}

/// The host's way to a server's slots.
#[derive(Debug, Default)]
pub struct SlotPort {
    /// The socket on which the device takes offers. `None` if the server cannot save its slots.
    pub offers: Option<UnixStream>,
    /// Held from an offer until the server has answered, as the device knows only the latest offer.
    copying: tokio::sync::Mutex<()>,
}

impl SlotPort {
    pub fn new(offers: Option<UnixStream>) -> Self {
        Self {
            offers,
            ..Self::default()
        }
    }

    /// Does `action`, and returns whether that has succeeded. A busy slot is waited for.
    pub async fn act(&self, server: &Server, slot: usize, action: SlotAction) -> bool {
        let post = async |path: String, json: String| {
            let stream = server.connect().await.ok()?;
            net::unix::fetch(stream, Method::POST, &path, json.into(), MAX_ANSWER_BYTES).await
        };
        let ask = async |name| {
            let json = format!(r#"{{"filename": "{SLOT_FILE}"}}"#);
            post(format!("/slots/{slot}?action={name}"), json)
                .await
                .is_some()
        };
        match action {
            SlotAction::Copy(offer) => {
                let _copying = self.copying.lock().await;
                let is_offered = self
                    .offers
                    .as_ref()
                    .is_some_and(|to| offer.send(to).is_ok());
                is_offered && ask(if offer.writes { "save" } else { "restore" }).await
            }
            // A guest from a snapshot may have been started without these actions. One token overwrites a slot too.
            SlotAction::Erase => {
                let json = format!(
                    r#"{{"id_slot": {slot}, "prompt": [0], "cache_prompt": false, "n_predict": 1}}"#
                );
                ask("erase").await || post("/completion".into(), json).await.is_some()
            }
        }
    }
}
