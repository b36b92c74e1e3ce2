//! The connections of one listener. When there are too many, the one that has been idle longest is closed.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use axum::Router;
use axum::http::Request;
use axum::serve::Listener;
use futures_util::TryFutureExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, timeout};

use crate::{paths, unread};

/// How long a new connection may go without a request.
const FIRST_REQUEST: Duration = Duration::from_secs(60);
/// The same after a request. Clients close idle connections sooner, so none sends a request just as we close.
const KEEP_ALIVE: Duration = Duration::from_secs(120);
const MAX_CONNECTIONS: u64 = 4096;

/// The state of one connection, which each of its requests has among its extensions.
#[derive(Debug)]
pub struct Connection {
    has_had_request: AtomicBool,
    busy: AtomicUsize,
    idle_since: Mutex<Instant>,
}

/// Keeps a connection from being closed for another, until it is dropped.
#[derive(Debug)]
pub struct Busy(Arc<Connection>);

impl Connection {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            has_had_request: false.into(),
            busy: 0.into(),
            idle_since: Instant::now().into(),
        })
    }

    pub fn occupy(self: &Arc<Self>) -> Busy {
        self.busy.fetch_add(1, Relaxed);
        Busy(Arc::clone(self))
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.busy.fetch_sub(1, Relaxed);
        *self.0.idle_since.lock() = Instant::now();
    }
}

/// The most connections. Each may need another to a VM or a remote, and the VMs need descriptors too.
pub fn most() -> usize {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    usize::try_from(MAX_CONNECTIONS.min(descriptors / 3)).expect("it is a small number")
}

/// Serves `router` until the future is dropped. Each request has its connection's `peer` as an extension.
pub async fn serve<L: Listener, P: Copy + Send + Sync + 'static>(
    mut listener: L,
    router: Router,
    peer: fn(&L::Io, L::Addr) -> P,
) {
    let (mut tasks, mut open, most) = (
        JoinSet::new(),
        HashMap::<_, (Arc<Connection>, AbortHandle)>::new(),
        most(),
    );
    loop {
        let (stream, address) = tokio::select! {
            biased;
            Some(ended) = tasks.join_next_with_id() => {
                open.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
                continue;
            }
            accepted = listener.accept() => accepted,
        };
        if open.len() >= most {
            let idle = open
                .values()
                .filter(|(connection, _)| connection.busy.load(Relaxed) == 0);
            let Some((_, task)) = idle.min_by_key(|(connection, _)| *connection.idle_since.lock())
            else {
                continue;
            };
            task.abort();
            // That frees its descriptor, and lets the latest connections be read before their turn comes.
            tokio::task::yield_now().await;
        }
        let connection = Connection::new();
        let peer = peer(&stream, address);
        let task = tasks.spawn(serve_one(
            stream,
            router.clone(),
            peer,
            Arc::clone(&connection),
        ));
        open.insert(task.id(), (connection, task));
    }
}

/// Serves `router` on one connection, until that is closed or has been idle for too long.
pub async fn serve_one(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    router: Router,
    peer: impl Copy + Send + Sync + 'static,
    connection: Arc<Connection>,
) {
    let (routes, shared) = (TowerToHyperService::new(router), Arc::clone(&connection));
    let service = service_fn(move |mut request: Request<Incoming>| {
        shared.has_had_request.store(true, Relaxed);
        paths::normalise(request.uri_mut());
        request.extensions_mut().insert(peer);
        request.extensions_mut().insert(Arc::clone(&shared));
        let (request, unread) = unread::watch(request);
        routes
            .call(request)
            .map_ok(|response| unread.close_if_any(response))
    });
    let mut serving = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(KEEP_ALIVE)
        .max_buf_size(net::MAX_BUFFER)
        .serve_connection(TokioIo::new(stream), service);
    if timeout(FIRST_REQUEST, &mut serving).await.is_err()
        && connection.has_had_request.load(Relaxed)
    {
        drop(serving.await);
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    /// The time after which a connection that has sent `bytes` is closed.
    async fn closed_after(bytes: &[u8]) -> Duration {
        let ((mut ours, theirs), start) = (tokio::io::duplex(1 << 10), Instant::now());
        tokio::spawn(serve_one(theirs, Router::new(), (), Connection::new()));
        ours.write_all(bytes).await.unwrap();
        ours.read_to_end(&mut Vec::new()).await.unwrap();
        start.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_with_no_request_is_closed_after_a_minute() {
        assert_eq!(closed_after(b"").await.as_secs(), 60);
        assert_eq!(closed_after(b"GET / HT").await.as_secs(), 60);
        assert_eq!(closed_after(b"GET / HTTP/1.1\r\n\r\n").await.as_secs(), 120);
    }
}
