//! Gives a guest's server the Unix socket that every VM has, and adds the key to each request.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, UnixListener, UnixStream};
use tokio::sync::oneshot;

/// A relay to a guest's server. Dropping it closes every connection, which a guest that has lost its
/// power never does.
#[derive(Debug)]
pub struct Relay(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl Relay {
    pub fn start(socket: &Path, server: SocketAddr, key: &str) -> io::Result<Self> {
        // An earlier boot may have left its socket.
        drop(std::fs::remove_file(socket));
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let listener = {
            let _inside = runtime.enter();
            UnixListener::bind(socket)
        };
        let listener = match listener {
            Ok(listener) => listener,
            Err(error) => {
                // A runtime may not simply be dropped on a thread of another.
                runtime.shutdown_background();
                return Err(error);
            }
        };
        let header: Arc<str> = format!("Authorization: Bearer {key}\r\n").into();
        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::Builder::new().name("relay".into());
        let thread = thread.spawn(move || {
            runtime.spawn(accept(listener, server, header));
            drop(runtime.block_on(stopped));
        })?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            drop(thread.join());
        }
    }
}

async fn accept(listener: UnixListener, server: SocketAddr, header: Arc<str>) {
    loop {
        match listener.accept().await {
            Ok((client, _)) => drop(tokio::spawn(carry(client, server, Arc::clone(&header)))),
            // We are out of descriptors, for now.
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

/// Relays one connection. The client is this program, which sends one request on a connection.
async fn carry(mut client: UnixStream, server: SocketAddr, header: Arc<str>) -> io::Result<()> {
    let (request, mut to_client) = client.split();
    let (mut request, mut head) = (BufReader::new(request), String::new());
    if request.read_line(&mut head).await? == 0 {
        return Ok(());
    }
    let mut server = TcpStream::connect(server).await?;
    server.set_nodelay(true)?;
    let (mut answer, mut to_server) = server.split();
    to_server.write_all((head + &header).as_bytes()).await?;
    let send = async {
        // A server that refuses a request before it has read it all still has an answer for us.
        if tokio::io::copy_buf(&mut request, &mut to_server)
            .await
            .is_err()
        {
            std::future::pending().await
        }
    };
    // A client that hangs up cancels its request, so either end closes both.
    tokio::select! {
        () = send => Ok(()),
        copied = tokio::io::copy(&mut answer, &mut to_client) => copied.map(drop),
    }
}
