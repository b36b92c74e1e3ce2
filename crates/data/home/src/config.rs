//! `config.toml`, which the user writes. A command reads it when it starts.

use std::collections::BTreeMap;
use std::fmt;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use files::{At, Format};
use plan::units;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use toml::{Spanned, Value};

use crate::{Error, Home, Remotes};

const FILE: &str = "config.toml";
const FORMAT: Format = Format {
    version: 1,
    remedy: "fix it",
};

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The version of this format, which is 1. A newer one is refused.
    pub version: u32,
    /// The address, unless `--listen` is given. Any but loopback takes a key. The default is `"127.0.0.1:8080"`.
    #[serde(deserialize_with = "listen")]
    pub listen: SocketAddr,
    /// The names that `Host` may have, beside loopback and the address that was called, such as
    /// `["llm.example.com"]`. Each may have one `*`.
    #[serde(deserialize_with = "hosts")]
    pub allowed_hosts: Vec<String>,
    /// The web pages that may call, beside those on loopback and the gateway's own, such as
    /// `["chrome-extension://*"]`. Each may have one `*`.
    #[serde(deserialize_with = "origins")]
    pub allowed_origins: Vec<String>,
    /// Whether callers on this host need no key even once keys exist. The default is `false`.
    pub allow_anonymous_loopback: bool,
    /// The requests of one key that may wait for one VM. Active requests do not count. The default is 64.
    pub max_queue: u16,
    /// The time for which new requests are still answered after SIGTERM. The default is 0.
    #[serde(deserialize_with = "duration")]
    pub shutdown_delay: Duration,
    /// The time that requests have to finish after that. The default is `"20s"`.
    #[serde(deserialize_with = "duration")]
    pub shutdown_grace: Duration,
    /// The time for which a gateway that has stopped serving then waits for a PostgreSQL that is away. The default
    /// is 0.
    #[serde(deserialize_with = "duration")]
    pub ledger_grace: Duration,
    /// The most memory that the VMs of one process may need together, such as `"24GB"`. It holds for `serve`,
    /// `run`, `eval` and `bench`.
    #[serde(deserialize_with = "size")]
    pub memory_limit: Option<u64>,
    /// The performance cores that all VMs stay off. One core is always left to the VMs. The default is 0.
    pub reserve_cores: u16,
    /// The memory bandwidth that VMs on the CPU leave for the host's own work, such as `"10GB/s"`.
    #[serde(deserialize_with = "rate")]
    pub reserve_bandwidth: Option<u64>,
    /// The disk space for automatic snapshots and cached prompts. With 0, both stay off the disk. The default is
    /// `"10GB"`.
    #[serde(deserialize_with = "budget")]
    pub snapshot_budget: u64,
    /// A file of pressure stall information, such as a slice's `memory.pressure`, to read in place of the host's
    /// and our cgroup's.
    #[serde(deserialize_with = "existing")]
    pub pressure_file: Option<PathBuf>,
    /// The PostgreSQL that holds the ledger, such as `"postgres://nearmetal@db/nearmetal"`, in place of the home's
    /// own file. `NEARMETAL_LEDGER` overrides it.
    pub ledger: Option<SecretUrl>,
    /// A table that names the remote that answers when a target cannot, such as `"org/repo" = "cloud"`.
    pub fallback: BTreeMap<String, Spanned<String>>,
}

/// A URL that may hold a password, and so is never printed.
#[derive(Clone, Deserialize)]
#[serde(transparent)]
pub struct SecretUrl(String);

impl fmt::Debug for SecretUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SecretUrl").finish_non_exhaustive()
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            version: FORMAT.version,
            listen: (Ipv4Addr::LOCALHOST, 8080).into(),
            allowed_hosts: Vec::new(),
            allowed_origins: Vec::new(),
            allow_anonymous_loopback: false,
            max_queue: 64,
            shutdown_delay: Duration::ZERO,
            shutdown_grace: Duration::from_secs(20),
            ledger_grace: Duration::ZERO,
            memory_limit: None,
            reserve_cores: 0,
            reserve_bandwidth: None,
            snapshot_budget: 10_000_000_000,
            pressure_file: None,
            ledger: None,
            fallback: BTreeMap::new(),
        }
    }
}

impl Config {
    /// Reads the home's `config.toml`, or returns the defaults if there is none.
    pub fn load(home: &Home) -> Result<Self, Error> {
        let path = home.dir.join(FILE);
        let bytes = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Self::default()),
            result => result.at("read", &path)?,
        };
        // Malformed bytes are replaced, as only a comment is likely to hold any.
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        let wrong = |at: usize, cause: String| Error::Config {
            path: path.clone(),
            line: text.bytes().take(at).filter(|&byte| byte == b'\n').count() + 1,
            cause,
        };
        let config = Self::parse(&path, &text).map_err(|(at, cause)| wrong(at, cause))?;
        for (target, remote) in &config.fallback {
            let name = remote.get_ref();
            if name.contains("://") {
                let cause = format!(
                    "`{target}` is under [fallback], and so must name a remote; settings go above that"
                );
                return Err(wrong(remote.span().start, cause));
            }
            if Remotes::new(home).get(name)?.is_none() {
                let cause =
                    format!("there is no remote {name:?}; add it with `nearmetal remote add`");
                return Err(wrong(remote.span().start, cause));
            }
        }
        Ok(config)
    }

    /// As [`load`](Self::load), for a command that needs only `ledger`. A file that cannot be meant to set
    /// that is ignored, however wrong it is.
    pub fn load_for_ledger(home: &Home) -> Result<Self, Error> {
        let may_set_it = |bytes: Vec<u8>| {
            let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
            text.contains("ledger") || text.contains("postgres")
        };
        match std::fs::read(home.dir.join(FILE)).map(may_set_it) {
            Ok(false) => Ok(Self::default()),
            _ => Self::load(home),
        }
    }

    pub fn ledger_url(&self) -> Option<&str> {
        self.ledger.as_ref().map(|url| url.0.trim())
    }

    /// Parses the file's text. An error comes with its offset in the text.
    fn parse(path: &Path, text: &str) -> Result<Self, (usize, String)> {
        #[derive(Deserialize)]
        struct Versioned {
            version: Option<Spanned<u64>>,
        }
        let explain = |error: toml::de::Error| {
            let at = error.span().map_or(0, |span| span.start);
            let start = text[..at].rfind('\n').map_or(0, |end| end + 1);
            let line = text[start..].lines().next().unwrap_or_default();
            let cause = error.message().replace("unknown field", "unknown key");
            // The ledger's URL may hold a password, also under a misspelt key.
            let is_secret = |it: &str| line.contains(it);
            if ["postgres", "password", "@"].into_iter().any(is_secret) {
                return (at, cause);
            }
            let line = format!("{:.200}", line.trim());
            (at, format!("{cause}, in {line:?}"))
        };
        // The version first, as a newer file may have any keys.
        let Versioned { version } = toml::from_str(text).map_err(explain)?;
        if let Some(version) = version {
            let checked = FORMAT.check_version(path, *version.get_ref());
            checked.map_err(|newer| (version.span().start, newer.to_string()))?;
        }
        toml::from_str(text).map_err(explain)
    }
}

/// Parses an address and a port, or a port of loopback.
pub fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let text = match text.trim_start_matches(':').parse::<u16>() {
        Ok(port) => format!("127.0.0.1:{port}"),
        Err(_) => text.replacen("localhost:", "127.0.0.1:", 1),
    };
    text.parse()
        .map_err(|_| "it must be an address and a port, such as 127.0.0.1:8080")
}

/// A string, or a number that was left unquoted.
fn string_or_number<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    Ok(match Value::deserialize(from)? {
        Value::String(text) => text.trim().into(),
        Value::Integer(number) => number.to_string(),
        _ => String::new(),
    })
}

fn listen<'de, D: Deserializer<'de>>(from: D) -> Result<SocketAddr, D::Error> {
    address(&string_or_number(from)?).map_err(D::Error::custom)
}

fn size<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    units::size(&string_or_number(from)?)
        .map(Some)
        .map_err(D::Error::custom)
}

fn budget<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    match string_or_number(from)?.as_str() {
        "0" => Ok(0),
        size => units::size(size).map_err(D::Error::custom),
    }
}

fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    let text = string_or_number(from)?;
    let seconds = text.parse().map(Duration::from_secs);
    seconds
        .or_else(|_| humantime::parse_duration(&text))
        .map_err(D::Error::custom)
}

fn existing<'de, D: Deserializer<'de>>(from: D) -> Result<Option<PathBuf>, D::Error> {
    let path = Some(PathBuf::from(string_or_number(from)?))
        .filter(|path| path.is_absolute() && path.exists());
    path.map(Some)
        .ok_or_else(|| D::Error::custom("it must be the full path of a file that exists"))
}

fn rate<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    match string_or_number(from)?.as_str() {
        "0" => Ok(None),
        rate => units::rate(rate).map(Some).map_err(D::Error::custom),
    }
}

fn hosts<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    patterns(from, "a host, such as \"llm.example.com\"", |host| {
        !host.is_empty() && !host.contains('/')
    })
}

fn origins<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let what = "an origin, such as \"https://app.example.com\"";
    patterns(from, what, |origin| {
        let site = origin.split_once("://").map(|(_, site)| site);
        matches!(origin, "*" | "null") || site.is_some_and(|site| !site.contains('/'))
    })
}

/// Parses a list of host or origin patterns, and refuses any that could never match.
fn patterns<'de, D: Deserializer<'de>>(
    from: D,
    what: &str,
    is_valid: fn(&str) -> bool,
) -> Result<Vec<String>, D::Error> {
    let pattern = |text: String| {
        let pattern = text.trim().trim_end_matches('/').to_ascii_lowercase();
        if is_valid(&pattern) && pattern.matches('*').count() <= 1 {
            return Ok(pattern);
        }
        Err(D::Error::custom(format!("{text:?} is not {what}")))
    };
    Vec::deserialize(from)?.into_iter().map(pattern).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(bytes: impl AsRef<[u8]>) -> Result<Config, String> {
        let home = tempfile::tempdir().unwrap();
        std::fs::write(home.path().join(FILE), bytes).unwrap();
        Config::load(&Home::new(home.path().into(), PathBuf::new()))
            .map_err(|error| error.to_string())
    }

    #[test]
    fn a_file_is_read_as_people_save_it() {
        let text = "\u{feff}listen = 81\r\nallowed_origins = ['HTTPS://a.example/']\r\nmemory_limit = '2 GB'";
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for config in [load(text).unwrap(), load(utf16).unwrap()] {
            assert_eq!(config.listen.to_string(), "127.0.0.1:81");
            assert_eq!(config.allowed_origins, ["https://a.example"]);
            assert_eq!(config.memory_limit, Some(2_000_000_000));
        }
    }

    #[test]
    fn the_ledgers_password_is_never_printed() {
        let url = "postgres://me:sesame@db/ledger";
        let config = load(format!("ledger = '{url}'")).unwrap();
        assert_eq!(config.ledger_url(), Some(url));
        assert!(!format!("{config:?}").contains("sesame"));
        for start in [
            "leger = '",
            "ledger = ",
            "ledger = \"",
            "[fallback]\nledger = '",
        ] {
            let error = load(format!("{start}{url}'")).unwrap_err();
            assert!(error.contains(", line "), "{error}");
            assert!(!error.contains("sesame"), "{error}");
        }
    }

    #[test]
    fn what_is_wrong_is_named_with_its_line() {
        for (line, words) in [
            ("alowed_hosts = []", "unknown key `alowed_hosts`"),
            ("max_queue = -1", "max_queue = -1"),
            ("memory_limit = 24", "with its unit"),
            ("allowed_origins = ['a.example']", "is not an origin"),
            ("fallback.m = 'cloud'", "no remote \"cloud\""),
            ("version = 2\nnew = 1", "version 2, which is newer"),
            ("listen = é", "listen = é"),
        ] {
            let error = load(format!("# Mine\n\n{line}\n")).unwrap_err();
            assert!(error.contains("config.toml, line 3: "), "{error}");
            assert!(error.contains(words), "{error}");
        }
    }
}
