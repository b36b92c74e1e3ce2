//! libpq's settings for TLS, on rustls.

use std::error::Error;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

pub struct Tls {
    pub mode: SslMode,
    trust: Trust,
    /// The files of the client's certificate and of its key.
    identity: Option<(String, String)>,
}

/// The servers that are accepted.
enum Trust {
    Any,
    /// One whose name and certificate the system's authorities vouch for.
    System,
    /// One whose certificate is in this file, or is signed by one that is.
    File {
        path: String,
        checks_name: bool,
    },
}

impl Tls {
    /// Reads the settings, which `setting` gives by libpq's names.
    pub fn new(mut setting: impl FnMut(&str) -> Option<String>) -> Result<Self, &'static str> {
        let (mode, roots) = (setting("sslmode"), setting("sslrootcert"));
        let is_system = roots.as_deref() == Some("system");
        let default = if is_system { "verify-full" } else { "prefer" };
        let mode = mode.as_deref().unwrap_or(default);
        let trust = match (mode, roots.filter(|_| !is_system)) {
            ("disable", _) => Trust::Any,
            (_, Some(path)) => Trust::File {
                path,
                checks_name: mode == "verify-full",
            },
            ("verify-full", None) => Trust::System,
            ("verify-ca", None) => return Err("sslmode=verify-ca needs sslrootcert=FILE"),
            _ if is_system => return Err("sslrootcert=system needs sslmode=verify-full"),
            _ => Trust::Any,
        };
        let mode = match mode {
            "disable" => SslMode::Disable,
            "allow" | "prefer" => SslMode::Prefer,
            "require" | "verify-ca" | "verify-full" => SslMode::Require,
            _ => return Err("sslmode must be disable, prefer, require, verify-ca or verify-full"),
        };
        let identity = match (setting("sslcert"), setting("sslkey")) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => return Err("sslcert and sslkey must be given together"),
        };
        Ok(Self {
            mode,
            trust,
            identity,
        })
    }

    /// A connector. The files are read each time, so that a renewed certificate needs no restart.
    pub fn connector(&self) -> Result<MakeRustlsConnect, Box<dyn Error>> {
        // The provider that `net` uses too.
        #[allow(deprecated)]
        let crypto = Arc::new(rustls::crypto::ring::default_provider());
        let mut verifier = Verifier {
            algorithms: crypto.signature_verification_algorithms,
            trusted: None,
            checks_name: false,
        };
        if let Trust::File { path, checks_name } = &self.trust {
            (verifier.trusted, verifier.checks_name) = (Some(certificates(path)?), *checks_name);
        }
        let builder =
            ClientConfig::builder_with_provider(crypto).with_safe_default_protocol_versions()?;
        let builder = match self.trust {
            Trust::System => builder.with_platform_verifier()?,
            _ => (builder.dangerous()).with_custom_certificate_verifier(Arc::new(verifier)),
        };
        let mut config = match &self.identity {
            Some((certificate, key)) => {
                let key = PrivateKeyDer::from_pem_file(key).map_err(unreadable(key))?;
                builder.with_client_auth_cert(certificates(certificate)?, key)?
            }
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"postgresql".into()];
        Ok(MakeRustlsConnect::new(config))
    }
}

fn certificates(path: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let all = CertificateDer::pem_file_iter(path).and_then(Result::<Vec<_>, _>::from_iter);
    let all = all.map_err(unreadable(path))?;
    match all.is_empty() {
        true => Err(format!("{path} holds no certificate in PEM")),
        false => Ok(all),
    }
}

fn unreadable(path: &str) -> impl Fn(pem::Error) -> String {
    move |cause| format!("cannot read {path}: {cause}")
}

/// A verifier for the modes that rustls has none for.
#[derive(Debug)]
struct Verifier {
    algorithms: WebPkiSupportedAlgorithms,
    /// `None` accepts every certificate.
    trusted: Option<Vec<CertificateDer<'static>>>,
    checks_name: bool,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let parsed = ParsedCertificate::try_from(certificate)?;
        // A self-signed server is its own authority, which rustls would not accept as a chain.
        if let Some(trusted) = (self.trusted.as_ref()).filter(|it| !it.contains(certificate)) {
            let (mut roots, algorithms) = (RootCertStore::empty(), self.algorithms.all);
            roots.add_parsable_certificates(trusted.iter().cloned());
            verify_server_cert_signed_by_trust_anchor(&parsed, &roots, chain, now, algorithms)?;
        }
        if self.checks_name {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
