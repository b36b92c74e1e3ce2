//! llama-server, as the host reaches it.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use home::SocketPath;
use net::http::Method;
use serde::Deserialize;
use tokio::net::UnixStream;
use wire::boot::SERVER_SOCKET;

/// How long a start may take. Loading reads all the weights once, perhaps from a slow disk.
pub const START_TIMEOUT: Duration = Duration::from_secs(15 * 60);
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_ANSWER_BYTES: usize = 16 << 20;

/// The encoded images and sound that may be in a server at once. They are never tokenised.
pub const MEDIA_BYTES: u32 = 32 << 20;

/// The bytes of the requests that may be in a server at once, media aside.
pub fn text_budget(ctx: u32, slots: u16) -> u32 {
    // Prose takes about 4 bytes a token, and escaped JSON at most a few times that.
    let slot = ctx.saturating_mul(16).max(16 << 10);
    // The rest is for schemas, tools and stop words, whatever the context.
    slot.saturating_mul(slots.into()).saturating_add(1 << 20)
}

#[derive(Clone, Debug)]
pub struct Server(Arc<SocketPath>);

impl Server {
    pub fn in_folder(dir: &Path) -> Result<Self, files::Error> {
        Ok(Self(SocketPath::new(dir, SERVER_SOCKET)?.into()))
    }

    pub fn socket(&self) -> &Path {
        (*self.0).as_ref()
    }

    pub async fn connect(&self) -> io::Result<UnixStream> {
        UnixStream::connect(self.socket()).await
    }

    pub fn is_up(&self) -> bool {
        self.get("/health").is_some()
    }

    /// Whether the server has finished every request, also the cancelled ones, and is not in a graph either.
    pub fn is_idle(&self) -> bool {
        self.slots_are_busy() == Some(false)
    }

    /// `None` if the server's main loop does not answer. Any other thread can answer for its health.
    pub fn slots_are_busy(&self) -> Option<bool> {
        #[derive(Deserialize)]
        struct Slot {
            is_processing: bool,
        }
        let slots: Vec<Slot> = serde_json::from_slice(&self.get("/slots")?).ok()?;
        Some(slots.iter().any(|slot| slot.is_processing))
    }

    /// Sends a GET request. It blocks, but only until a timeout, whatever the guest does.
    fn get(&self, path: &str) -> Option<net::Bytes> {
        let answer = async {
            let stream = self.connect().await.ok()?;
            net::unix::fetch(stream, Method::GET, path, "".into(), MAX_ANSWER_BYTES).await
        };
        net::block_on(async { tokio::time::timeout(ANSWER_TIMEOUT, answer).await.ok()? })
    }
}
