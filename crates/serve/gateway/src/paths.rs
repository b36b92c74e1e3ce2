//! The paths that clients make of a base URL with a slash too many, or with no `/v1`, or with two.

use api::Endpoint;
use axum::http::Uri;
use strum::VariantArray;

/// Rewrites the path of `uri` to that of the route that it means.
pub fn normalise(uri: &mut Uri) {
    let segments = Vec::from_iter(uri.path().split('/').filter(|it| !it.is_empty()));
    // Cohere's clients rerank at /v2.
    let versions = segments
        .iter()
        .take_while(|it| matches!(**it, "v1" | "v2"))
        .count();
    let bare = format!("/{}", segments[versions..].join("/"));
    let is_meant = |path: &&str| path.strip_prefix("/v1").unwrap_or(path) == bare;
    let mut path = match Endpoint::VARIANTS.iter().map(|it| it.path()).find(is_meant) {
        Some(path) => path.into(),
        None if segments.get(versions) == Some(&"models") => format!("/v1{bare}"),
        None => format!("/{}", segments.join("/")),
    };
    if path != uri.path() {
        path.extend(uri.query().into_iter().flat_map(|query| ["?", query]));
        if let Ok(meant) = path.parse() {
            *uri = meant;
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_path_becomes_the_route_that_it_means() {
        for (given, meant) in [
            ("//v1//chat/completions/", "/v1/chat/completions"),
            ("/chat/completions", "/v1/chat/completions"),
            ("/v1/v1/messages?beta=true", "/v1/messages?beta=true"),
            ("/v1/tokenize", "/tokenize"),
            ("/v2/rerank", "/v1/rerank"),
            ("/models/org/name", "/v1/models/org/name"),
            ("/health/", "/health"),
            ("/v1/files", "/v1/files"),
            ("/", "/"),
        ] {
            let mut uri = given.parse().unwrap();
            super::normalise(&mut uri);
            assert_eq!(uri, meant);
        }
    }
}
