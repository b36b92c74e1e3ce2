//! Opens a connection: TCP, then a proxy's tunnel if there is one, then TLS for `https`.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::Uri;
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::connect::proxy::{SocksV4, SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connection, HttpConnector};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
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
pub struct Connector {
    proxy: Option<Intercept>,
    scope: Proxy,
    /// The hosts that are reached directly, with commas between.
    no_proxy: Arc<str>,
}

/// Which requests go through the proxy that the environment names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proxy {
    ForAll,
    /// Those to other hosts whose contents the proxy cannot read.
    ForTls,
}

impl Connector {
    pub fn new(scope: Proxy) -> Self {
        let values =
            |name: &str| [name.into(), name.to_lowercase()].map(|name: String| std::env::var(name));
        let proxies = ["ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY"].map(values);
        let no_proxy = values("NO_PROXY").into_iter().flatten().next();
        Self {
            proxy: proxies
                .into_iter()
                .flatten()
                .flatten()
                .find_map(|url| proxy(&url)),
            scope,
            no_proxy: no_proxy.unwrap_or_default().to_lowercase().into(),
        }
    }

    /// A rule is a host, or its end as in `.lan` or `*.lan`, or its start as in `10.` or `10.*`.
    fn is_direct(&self, server: &Uri) -> bool {
        let host = server.host().unwrap_or_default().to_lowercase();
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
        let is_local = host == "localhost" || address.is_ok_and(|it| it.is_loopback());
        if self.scope == Proxy::ForTls && (is_local || server.scheme_str() != Some("https")) {
            return true;
        }
        self.no_proxy.split(',').map(str::trim).any(|rule| {
            (rule.starts_with(['.', '*']) && host.ends_with(rule.trim_start_matches('*')))
                || (rule.ends_with(['.', '*']) && host.starts_with(rule.trim_end_matches('*')))
                || host == rule
        })
    }

    async fn hop(self, server: Uri) -> Result<Hop, BoxError> {
        let Some(proxy) = self.proxy.as_ref().filter(|_| !self.is_direct(&server)) else {
            return Ok(MaybeHttpsStream::Http(open(tcp(), server).await?));
        };
        let (server, address) = (with_port(&server)?, with_port(proxy.uri())?);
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

/// Parses a proxy's address.
fn proxy(url: &str) -> Option<Intercept> {
    let matcher = Matcher::builder().all(url.replacen("socks://", "socks5://", 1));
    matcher.build().intercept(&Uri::from_static("http://any"))
}

/// The tunnels would take a missing port for 443.
fn with_port(uri: &Uri) -> Result<Uri, BoxError> {
    let (scheme, host) = (
        uri.scheme_str().unwrap_or_default(),
        uri.host().unwrap_or_default(),
    );
    let port = uri.port_u16().unwrap_or(match scheme {
        "http" => 80,
        "https" => 443,
        _ => 1080,
    });
    Ok(format!("{scheme}://{host}:{port}").parse()?)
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

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    #[test]
    fn a_socks_proxy_is_asked_for_every_host_that_no_rule_exempts() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = proxy(&format!("socks5h://{}", listener.local_addr().unwrap()));
        let connector = Connector {
            scope: Proxy::ForAll,
            proxy,
            no_proxy: "*.lan, 10.*,box".into(),
        };
        let hosts = [
            "http://A.lan",
            "http://10.0.0.1",
            "http://box",
            "http://plan",
            "http://a.box",
        ];
        let direct = hosts.map(|url| connector.is_direct(&Uri::from_static(url)));
        assert_eq!(direct, [true, true, true, false, false]);

        let server = std::thread::spawn(move || {
            let (mut stream, mut request) = (listener.accept().unwrap().0, [0; 11]);
            stream.read_exact(&mut [0; 3]).unwrap();
            stream.write_all(&[5, 0]).unwrap();
            stream.read_exact(&mut request).unwrap();
            stream.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
            request
        });
        crate::block_on(connector.oneshot(Uri::from_static("http://plan"))).unwrap();
        assert_eq!(&server.join().unwrap(), b"\x05\x01\x00\x03\x04plan\x00\x50");
        let plain = super::proxy("socks://proxy").unwrap();
        assert_eq!(with_port(plain.uri()).unwrap(), "socks5://proxy:1080");
    }
}
