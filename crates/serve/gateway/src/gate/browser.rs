//! `Host`, `Origin` and CORS. Any page that the user visits can send requests to a loopback port,
//! and with a name of its own that resolves there it can read the answers too.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS,
    ACCESS_CONTROL_REQUEST_METHOD, HOST, ORIGIN, VARY, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use home::Config;

use crate::failure::Failure;
use crate::text::quoted;

const EXPOSED: &str = "retry-after, x-should-retry, x-request-id, request-id, x-nearmetal-answered-by, mcp-session-id";

/// Checks `Host` and `Origin`, and returns the origin, if any. `local` is the address that the request came to.
pub fn check(
    config: &Config,
    headers: &HeaderMap,
    local: Option<IpAddr>,
) -> Result<Option<HeaderValue>, Failure> {
    let refuse = |header, value: &HeaderValue, setting| {
        let value = quoted(&String::from_utf8_lossy(value.as_bytes()));
        Failure::forbidden(format!(
            "the {header} {value} is not allowed; add it to {setting} in config.toml"
        ))
    };
    let is_our_host = |host: &&HeaderValue| {
        let host = host.to_str().unwrap_or_default();
        let name = name(host);
        is_loopback(&name)
            || local.is_some_and(|local| address(&name) == Some(local))
            || (config.allowed_hosts.iter()).any(|rule| matches(rule, &name) || matches(rule, host))
    };
    if let Some(host) = headers.get_all(HOST).iter().find(|host| !is_our_host(host)) {
        return Err(refuse("Host", host, "allowed_hosts"));
    }
    let is_our_origin = |origin: &&HeaderValue| {
        let origin = origin.to_str().unwrap_or_default();
        let site = origin.strip_prefix("http://");
        let site = site.or(origin.strip_prefix("https://"));
        site.is_some_and(|site| {
            is_loopback(&name(site)) || headers.get(HOST).is_some_and(|host| host == site)
        }) || (config.allowed_origins.iter()).any(|rule| matches(rule, origin))
    };
    match (headers.get_all(ORIGIN).iter()).find(|origin| !is_our_origin(origin)) {
        Some(origin) => Err(refuse("Origin", origin, "allowed_origins")),
        None => Ok(headers.get(ORIGIN).cloned()),
    }
}

/// The answer, if the request is a preflight. SDKs keep adding headers, so any are allowed.
pub fn preflight(request: &Request) -> Option<Response> {
    let asked = |name| request.headers().get(name).cloned();
    let method = asked(ACCESS_CONTROL_REQUEST_METHOD)?;
    if request.method() != Method::OPTIONS {
        return None;
    }
    let mut allowed = HeaderMap::new();
    allowed.insert(ACCESS_CONTROL_ALLOW_METHODS, method);
    allowed.extend(
        asked(ACCESS_CONTROL_REQUEST_HEADERS).map(|names| (ACCESS_CONTROL_ALLOW_HEADERS, names)),
    );
    allowed.insert(ACCESS_CONTROL_MAX_AGE, 600.into());
    let private_network = [("access-control-allow-private-network", "true")];
    Some((StatusCode::NO_CONTENT, allowed, private_network).into_response())
}

/// Lets a page from a [checked](check) origin read the response.
pub fn allow(headers: &mut HeaderMap, origin: Option<HeaderValue>) {
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    if let Some(origin) = origin {
        headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(
            ACCESS_CONTROL_EXPOSE_HEADERS,
            HeaderValue::from_static(EXPOSED),
        );
        headers.append(VARY, HeaderValue::from_name(ORIGIN));
    }
}

/// The host in `authority`, without the port. Empty if there is no valid host.
fn name(authority: &str) -> String {
    let authority = authority.parse::<Authority>();
    authority.map_or_else(|_| String::new(), |authority| authority.host().into())
}

fn address(name: &str) -> Option<IpAddr> {
    name.trim_matches(['[', ']']).parse().ok()
}

fn is_loopback(name: &str) -> bool {
    name.eq_ignore_ascii_case("localhost") || address(name).is_some_and(|ip| ip.is_loopback())
}

/// Whether `text` matches a rule. The rule is in lower case, and may have one `*`, which matches anything.
fn matches(rule: &str, text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    match rule.split_once('*') {
        Some((start, end)) => (text.strip_prefix(start)).is_some_and(|rest| rest.ends_with(end)),
        None => rule == text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(host: &'static str, origin: Option<&'static str>) -> bool {
        let config = Config {
            allowed_hosts: vec!["*.lan".into(), "box:81".into()],
            allowed_origins: vec!["https://app.example".into()],
            ..Config::default()
        };
        let headers = [(HOST, Some(host)), (ORIGIN, origin)].into_iter();
        let headers =
            headers.filter_map(|(name, text)| Some((name, HeaderValue::from_static(text?))));
        check(&config, &headers.collect(), Some([192, 0, 2, 1].into())).is_ok()
    }

    #[test]
    fn a_host_is_loopback_our_own_address_or_listed() {
        for host in [
            "LOCALHOST:80",
            "[::1]:80",
            "192.0.2.1:80",
            "A.lan:80",
            "box:81",
        ] {
            assert!(passes(host, None), "{host}");
        }
        for host in [
            "",
            "localhost.example",
            "localhost@example.com",
            "192.0.2.2",
            "plan",
            "box",
        ] {
            assert!(!passes(host, None), "{host}");
        }
    }

    #[test]
    fn an_origin_is_loopback_our_own_or_listed() {
        for origin in [
            "http://localhost:3000",
            "https://a.lan",
            "https://app.example",
        ] {
            assert!(passes("a.lan", Some(origin)), "{origin}");
        }
        for origin in [
            "null",
            "https://127.0.0.1.example",
            "http://b.lan",
            "http://app.example",
        ] {
            assert!(!passes("a.lan", Some(origin)), "{origin}");
        }
    }
}
