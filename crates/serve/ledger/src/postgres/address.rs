//! A PostgreSQL's URL, in libpq's form. Nothing here prints the password.

use std::fmt;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, TargetSessionAttrs};

use super::connection::describe;
use super::tls::Tls;

/// The time after which the next of several hosts is tried.
const HOST_TIMEOUT: Duration = Duration::from_secs(2);
/// The time after which a connection counts as lost, if its peer acknowledges nothing.
const DEAD_PEER: Duration = Duration::from_secs(10);

pub struct Address {
    pub(super) config: Config,
    pub(super) tls: Tls,
    /// The variables that supplied a part of it.
    pub variables: Vec<String>,
}

impl Address {
    /// Parses a URL. libpq's variables, as `variable` gives them, supply the password and TLS settings that it lacks.
    pub fn parse(url: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let mut variables = Vec::new();
        let mut variable = |name: &str| {
            let value = variable(name).filter(|value| !value.is_empty());
            value.inspect(|_| variables.push(name.into()))
        };
        let Some(("postgres" | "postgresql", rest)) = url.split_once("://") else {
            return Err("it must be a URL such as postgres://user@db.example.com/nearmetal".into());
        };
        // A part of such a password would be taken for the host or the database, and so be printed.
        if (rest.rsplit_once('@')).is_some_and(|(login, _)| login.contains(['@', '/', '?'])) {
            let rule = "in a name or a password, write @ as %40, / as %2F and ? as %3F";
            return Err(format!("{rule}, or give the password in PGPASSWORD"));
        }
        let (base, query) = url.split_once('?').unwrap_or((url, ""));
        let mut parameters = Vec::from_iter(query.split('&').filter(|it| !it.is_empty()));
        // The client library knows only some of libpq's settings for TLS.
        let tls = Tls::new(|name| {
            let given = parameters.extract_if(.., |it| it.split('=').next() == Some(name));
            let given = given.last().and_then(|it| it.split_once('='));
            given
                .map(|(_, value)| percent_decode_str(value).decode_utf8_lossy().into())
                .or_else(|| variable(&format!("PG{}", name.to_uppercase())))
        })?;
        let rest = format!("{base}?{}", parameters.join("&"));
        let mut config: Config =
            rest.parse()
                .map_err(|error| match query.contains("password=") {
                    // The cause may quote what follows an & in the password.
                    true => "a part of it is wrong; in its password, write & as %26".into(),
                    false => describe(&error),
                })?;
        if config.get_hosts().is_empty() {
            return Err("it names no host; for a socket, add ?host=/var/run/postgresql".into());
        }
        if config.get_password().is_none()
            && let Some(password) = variable("PGPASSWORD")
        {
            // A Secret that was made from a file often ends with a line break.
            config.password(password.trim_end_matches(['\r', '\n']));
        }
        // As in libpq, a Unix socket needs no TLS.
        if (config.get_hosts().iter()).any(|host| matches!(host, Host::Tcp(_))) {
            config.ssl_mode(tls.mode);
        }
        // Or a standby that is listed first would be chosen at every attempt, and take no row.
        if config.get_hosts().len() > 1 {
            config.target_session_attrs(TargetSessionAttrs::ReadWrite);
        }
        if config.get_application_name().is_none() {
            config.application_name("nearmetal");
        }
        if config.get_connect_timeout().is_none() {
            config.connect_timeout(HOST_TIMEOUT);
        }
        if config.get_tcp_user_timeout().is_none() {
            config.tcp_user_timeout(DEAD_PEER);
        }
        config.keepalives_idle(config.get_keepalives_idle().min(DEAD_PEER));
        Ok(Self {
            config,
            tls,
            variables,
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ports = self.config.get_ports();
        let host = |(index, host): (usize, &Host)| {
            let port = ports.get(index).or(ports.first()).unwrap_or(&5432);
            match host {
                Host::Tcp(name) if name.contains(':') => format!("[{name}]:{port}"),
                Host::Tcp(name) => format!("{name}:{port}"),
                Host::Unix(folder) => format!("{}:{port}", folder.display()),
            }
        };
        let hosts = Vec::from_iter(self.config.get_hosts().iter().enumerate().map(host));
        let user = self.config.get_user().map(|user| format!("{user}@"));
        let database = self.config.get_dbname().unwrap_or_default();
        let (user, hosts) = (user.unwrap_or_default(), hosts.join(","));
        write!(f, "postgres://{user}{hosts}/{database}")
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use tokio_postgres::config::SslMode;

    use super::*;

    fn parse(url: &str) -> Result<Address, String> {
        Address::parse(url, |name| match name {
            "PGPASSWORD" => Some("from a secret\n".into()),
            "PGSSLMODE" => Some("disable".into()),
            _ => None,
        })
    }

    #[test]
    fn the_url_comes_before_the_variables() {
        let bare = parse("postgresql://me@[::1],b:1/db").unwrap();
        assert_eq!(bare.config.get_password(), Some(&b"from a secret"[..]));
        assert_eq!(bare.config.get_ssl_mode(), SslMode::Disable);
        assert_eq!(bare.to_string(), "postgres://me@[::1]:5432,b:1/db");

        let full = parse("postgres://me:s%40cret@a/db?sslmode=verify-full&options=-x").unwrap();
        assert_eq!(full.config.get_password(), Some(&b"s@cret"[..]));
        assert_eq!(full.config.get_ssl_mode(), SslMode::Require);
        assert_eq!(format!("{full:?}"), "postgres://me@a:5432/db");
    }

    #[test]
    fn a_wrong_url_is_explained_without_its_password() {
        for (url, words) in [
            ("host=a password=sesame", "must be a URL"),
            ("mysql://me:sesame@a/db", "must be a URL"),
            ("postgres://me:open@sesame@a/db", "%40"),
            ("postgres://me:open/sesame@a/db", "%2F"),
            ("postgres://a/db?password=open@sesame", "%40"),
            ("postgres://a/db?password=open&sesame=1", "%26"),
            ("postgres://me:sesame", "port"),
            ("postgres://me:sesame@/db", "no host"),
            ("postgres://me:sesame@a/db?colour=red", "colour"),
            ("postgres://me:sesame@a/db?sslmode=on", "verify-full"),
            ("postgres://me:sesame@a/db?sslmode=verify-ca", "sslrootcert"),
            ("postgres://me:sesame@a/db?sslcert=/a", "sslkey"),
        ] {
            let error = parse(url).unwrap_err();
            assert!(error.contains(words), "{url}: {error}");
            assert!(!error.contains("sesame"), "{url}: {error}");
        }
    }
}
