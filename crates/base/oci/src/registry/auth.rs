//! Answers a registry's `WWW-Authenticate`: with a password, or by asking its token server.

use net::http::Method;
use net::url::form_urlencoded;
use net::{Bytes, Call, Payload, Proxy, Url};
use serde::Deserialize;

use super::credentials::Credentials;

#[derive(Debug, PartialEq, Eq)]
pub enum Challenge {
    Basic,
    Bearer { realm: Url, service: Option<String> },
}

impl Challenge {
    /// The first challenge in the header that we can answer.
    pub fn parse(header: &str) -> Option<Self> {
        let challenges = http_auth::parse_challenges(header).ok()?;
        challenges.iter().find_map(|challenge| {
            let parameter = |name: &str| {
                let mut all = challenge.params.iter();
                let found = all.find(|(key, _)| key.eq_ignore_ascii_case(name));
                found.map(|(_, value)| value.to_unescaped())
            };
            match challenge.scheme.to_ascii_lowercase().as_str() {
                "basic" => Some(Self::Basic),
                "bearer" => Some(Self::Bearer {
                    realm: parameter("realm")?.parse().ok()?,
                    service: parameter("service"),
                }),
                _ => None,
            }
        })
    }
}

/// The request for a token that grants `scopes`.
pub fn token_request(
    mut realm: Url,
    service: Option<&str>,
    scopes: &[String],
    credentials: &Credentials,
) -> (Method, Call, Payload) {
    let service = service.map(|service| ("service", service));
    let call = |url: Url| Call::new(url).proxy(Proxy::ForTls);
    if let Credentials::Identity(token) = credentials {
        let form = form_urlencoded::Serializer::new(String::new())
            .extend_pairs([("grant_type", "refresh_token"), ("client_id", "nearmetal")])
            .extend_pairs([("refresh_token", token), ("scope", &scopes.join(" "))])
            .extend_pairs(service)
            .finish();
        // A redirect would take the token with it.
        let call = call(realm).without_redirects();
        let call = call.header("content-type", "application/x-www-form-urlencoded");
        return (Method::POST, call, Bytes::from(form).into());
    }
    let scopes = scopes.iter().map(|scope| ("scope", scope.as_str()));
    realm.query_pairs_mut().extend_pairs(scopes.chain(service));
    let call = call(realm).authorization(credentials.basic());
    (Method::GET, call, Payload::default())
}

/// The `Authorization` for the token in a token server's answer.
pub fn bearer(answer: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct Answer {
        token: Option<String>,
        access_token: Option<String>,
    }
    let answer: Answer = serde_json::from_slice(answer).ok()?;
    let mut tokens = answer.token.into_iter().chain(answer.access_token);
    let token = tokens.find(|token| !token.is_empty())?;
    Some(format!("Bearer {token}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_challenge_may_quote_commas_and_follow_an_unknown_one() {
        let header = r#"Negotiate, BEARER scope="repository:a:pull,push",Realm="https://a.example/t",service=reg"#;
        let (realm, service) = ("https://a.example/t".parse().unwrap(), Some("reg".into()));
        assert_eq!(
            Challenge::parse(header),
            Some(Challenge::Bearer { realm, service })
        );
        assert_eq!(Challenge::parse("Bearer service=reg"), None);
    }
}
