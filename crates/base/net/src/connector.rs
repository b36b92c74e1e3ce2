//! Opens a connection: TCP, then a proxy's tunnel if there is one, then TLS for `https`.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::Uri;
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::connect::proxy::{SocksV4, SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connection, HttpConnector};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tower::{BoxError, Service, ServiceExt, service_fn};

const TIMEOUT: Duration = Duration::from_secs(15);

/// A connection to the server or to a proxy, which may itself speak TLS.
type Hop = MaybeHttpsStream<TokioIo<TcpStream>>;
type Opening<T> = Pin<Box<dyn Future<Output = Result<T, BoxError>> + Send>>;

#[derive(Clone, Debug)]
pub struct Connector(Arc<Matcher>);

impl Connector {
    pub fn new(uses_proxy: bool) -> Self {
        let first = |names: &[&str]| {
            let names = names
                .iter()
                .flat_map(|&name| [name.into(), name.to_lowercase()]);
            let mut values = names.filter_map(|name: String| std::env::var(name).ok());
            values
                .find(|value| uses_proxy && !value.is_empty())
                .unwrap_or_default()
        };
        let proxy = Matcher::builder().all(first(&["ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY"]));
        Self(Arc::new(proxy.no(first(&["NO_PROXY"])).build()))
    }

    async fn hop(self, server: Uri) -> Result<Hop, BoxError> {
        let Some(proxy) = self.0.intercept(&server) else {
            return Ok(MaybeHttpsStream::Http(open(tcp(), server).await?));
        };
        // The tunnels would take a missing port for 443.
        let port = server
            .port_u16()
            .unwrap_or(if is_https(&server) { 443 } else { 80 });
        let server = format!("{}:{port}", server.host().unwrap_or_default()).parse()?;
        let address = proxy.uri().clone();
        let to_proxy = service_fn(|proxy| with_tls(open(tcp(), Uri::clone(&proxy)), proxy));
        Ok(match proxy.uri().scheme_str().unwrap_or_default() {
            scheme @ ("socks4" | "socks4a") => {
                let socks = SocksV4::new(address, to_proxy).local_dns(scheme == "socks4");
                open(socks, server).await?
            }
            scheme @ ("socks5" | "socks5h") => {
                let mut socks = SocksV5::new(address, to_proxy).local_dns(scheme == "socks5");
                if let Some((user, password)) = proxy.raw_auth() {
                    socks = socks.with_auth(user.into(), password.into());
                }
                open(socks, server).await?
            }
            _ => {
                let auth = proxy.basic_auth().cloned().into_iter();
                let tunnel = auth.fold(Tunnel::new(address, to_proxy), Tunnel::with_auth);
                open(tunnel, server).await?
            }
        })
    }
}

impl Service<Uri> for Connector {
    type Response = MaybeHttpsStream<Hop>;
    type Error = BoxError;
    type Future = Opening<Self::Response>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, server: Uri) -> Self::Future {
        let opening = with_tls(Box::pin(self.clone().hop(server.clone())), server);
        Box::pin(async {
            let opened = tokio::time::timeout(TIMEOUT, opening).await;
            opened.map_err(|_| format!("no connection within {TIMEOUT:?}"))?
        })
    }
}

fn tcp() -> HttpConnector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(Duration::from_secs(4)));
    tcp
}

fn is_https(uri: &Uri) -> bool {
    uri.scheme_str() == Some("https")
}

fn open<C>(connector: C, uri: Uri) -> Opening<C::Response>
where
    C: Service<Uri, Error: Into<BoxError>, Future: Send> + Send + 'static,
{
    Box::pin(connector.map_err(Into::into).oneshot(uri))
}

/// Adds TLS to a connection to `uri`, if that is an `https` address.
fn with_tls<T>(plain: Opening<T>, uri: Uri) -> Opening<MaybeHttpsStream<T>>
where
    T: Connection + hyper::rt::Read + hyper::rt::Write + Send + Unpin + 'static,
{
    // Made when it is first needed: it reads the system's root certificates, and there may be none.
    static CONFIG: OnceCell<Arc<ClientConfig>> = OnceCell::const_new();
    Box::pin(async {
        if !is_https(&uri) {
            return Ok(MaybeHttpsStream::Http(plain.await?));
        }
        let config = CONFIG.get_or_try_init(|| async { tokio::task::spawn_blocking(tls).await? });
        let (config, mut plain) = (Arc::clone(config.await?), Some(plain));
        let plain = service_fn(move |_| plain.take().expect("it is called once"));
        open(HttpsConnector::from((plain, config)), uri).await
    })
}

fn tls() -> Result<Arc<ClientConfig>, BoxError> {
    // Deprecated for its lack of post-quantum key exchange, but far quicker to build than AWS-LC.
    #[allow(deprecated)]
    let crypto = Arc::new(rustls::crypto::ring::default_provider());
    let config =
        ClientConfig::builder_with_provider(crypto).with_safe_default_protocol_versions()?;
    Ok(Arc::new(
        config.with_platform_verifier()?.with_no_client_auth(),
    ))
}
