//! The dashboard's files. They are in the binary, and the browser is told to load no others.

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};
use axum::routing::get;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! asset {
    ($name:literal, $kind:literal) => {
        asset!(concat!("/dashboard/", $name), $name, $kind)
    };
    ($path:expr, $name:literal, $kind:literal) => {
        (
            $path,
            concat!($kind, "; charset=utf-8"),
            include_str!(concat!("../dashboard/", $name)),
        )
    };
}

const FILES: &[(&str, &str, &str)] = &[
    asset!("/", "index.html", "text/html"),
    asset!("icon.svg", "image/svg+xml"),
    asset!("style.css", "text/css"),
    asset!("api.js", "text/javascript"),
    asset!("chart.js", "text/javascript"),
    asset!("dom.js", "text/javascript"),
    asset!("format.js", "text/javascript"),
    asset!("live.js", "text/javascript"),
    asset!("main.js", "text/javascript"),
    asset!("prompt.js", "text/javascript"),
    asset!("recent.js", "text/javascript"),
    asset!("target.js", "text/javascript"),
    asset!("usage.js", "text/javascript"),
];

/// The routes of `/` and the files that it loads. They hold no data, and so need no key: the page asks for one.
pub fn page() -> Router {
    FILES
        .iter()
        .fold(Router::new(), |routes, &(path, kind, text)| {
            let headers = [
                (CONTENT_TYPE, kind),
                (CONTENT_SECURITY_POLICY, POLICY),
                (X_CONTENT_TYPE_OPTIONS, "nosniff"),
                (CACHE_CONTROL, "no-cache"),
            ];
            routes.route(path, get((headers, text)))
        })
}
