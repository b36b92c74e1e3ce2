//! Downloads from a loopback server that misbehaves on cue.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use net::{Download, Error};
use sha2::{Digest, Sha256};

const BODY: &str = "0123456789";

fn checked(call: net::Call) -> Download {
    Download::from(call).sha256(hex::encode(Sha256::digest(BODY)))
}

/// Gives one scripted reply to each connection, and keeps the requests in lower case.
struct Server {
    port: u16,
    requests: Arc<Mutex<Vec<String>>>,
    folder: tempfile::TempDir,
}

impl Server {
    /// `PORT` in a reply stands for the server's port. After `STALL` it falls silent.
    fn start(replies: &[String]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let requests = Arc::new(Mutex::new(Vec::new()));
        let (seen, replies) = (requests.clone(), replies.to_vec());
        std::thread::spawn(move || {
            let mut stalled = Vec::new();
            for reply in replies {
                let (mut stream, _) = listener.accept().unwrap();
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                seen.lock().unwrap().push(head.join("\n").to_lowercase());
                let text = reply.replace("PORT", &port.to_string());
                write!(stream, "{}", text.trim_end_matches("STALL")).unwrap();
                if reply.ends_with("STALL") {
                    stalled.push(stream);
                }
            }
        });
        Self {
            port,
            requests,
            folder: tempfile::tempdir().unwrap(),
        }
    }

    fn with_partial(self, bytes: &str) -> Self {
        fs::write(self.folder.path().join("é f.bin.partial"), bytes).unwrap();
        self
    }

    fn dest(&self) -> PathBuf {
        self.folder.path().join("é f.bin")
    }

    fn call(&self) -> net::Call {
        net::Call::new(format!("http://127.0.0.1:{}/f", self.port))
    }

    fn download(&self) -> Download {
        checked(self.call())
    }

    fn assert_saves(&self, download: Download) {
        download.save(self.dest()).unwrap();
        assert_eq!(fs::read_to_string(self.dest()).unwrap(), BODY);
        assert_eq!(fs::read_dir(&self.folder).unwrap().count(), 1);
    }

    /// For each request so far, whether it held `text`.
    fn saw(&self, text: &str) -> Vec<bool> {
        let requests = self.requests.lock().unwrap();
        requests.iter().map(|head| head.contains(text)).collect()
    }
}

fn reply(status: u16, header: &str, length: usize, body: &str) -> String {
    format!(
        "HTTP/1.1 {status} X\r\n{header}connection: close\r\ncontent-length: {length}\r\n\r\n{body}"
    )
}

fn whole() -> String {
    reply(200, "", 10, BODY)
}

fn part(from: usize, cut_at: usize) -> String {
    let range = format!("content-range: bytes {from}-9/10\r\n");
    reply(206, &range, 10 - from, &BODY[from..cut_at])
}

fn redirect(to: &str) -> String {
    reply(302, &format!("location: {to}\r\n"), 0, "")
}

#[test]
fn a_body_that_is_cut_off_twice_resumes_and_is_then_kept() {
    let server = Server::start(&[reply(200, "", 10, "012"), part(3, 6), part(6, 10)]);
    server.assert_saves(server.download());
    server.assert_saves(server.download());
    assert_eq!(server.saw("range: bytes=6-"), [false, false, true]);
}

#[test]
fn a_stalled_body_resumes() {
    let server = Server::start(&[reply(200, "", 10, "012STALL"), part(3, 10)]);
    let call = server.call().stall_timeout(Duration::from_secs(2));
    server.assert_saves(checked(call));
}

#[test]
fn a_partial_that_cannot_be_continued_starts_over() {
    for (partial, replies) in [
        ("0123456789ab", vec![reply(416, "", 0, ""), whole()]),
        ("xxx", vec![part(3, 10), whole()]),
        ("012", vec![part(5, 10), whole()]),
        ("012", vec![whole()]),
    ] {
        let server = Server::start(&replies).with_partial(partial);
        server.assert_saves(server.download());
    }
}

#[test]
fn a_complete_partial_is_not_downloaded_again() {
    let server = Server::start(&[reply(416, "", 0, "")]).with_partial(BODY);
    server.assert_saves(server.download());
}

#[test]
fn a_wrong_hash_leaves_nothing() {
    let server = Server::start(&[reply(200, "", 3, "abc")]);
    let error = server.download().save(server.dest()).unwrap_err();
    assert!(matches!(error, Error::Hash { .. }), "{error}");
    assert_eq!(fs::read_dir(&server.folder).unwrap().count(), 0);
}

#[test]
fn a_wait_that_the_server_asks_for_is_kept_unless_it_is_long() {
    let limited = reply(429, "RateLimit: \"api\";r=0;t=1\r\n", 0, "");
    let server = Server::start(&[limited, reply(503, "Retry-After: 301\r\n", 0, "")]);
    let start = std::time::Instant::now();
    let error = server.download().save(server.dest()).unwrap_err();
    assert!(
        matches!(error, Error::Status { status: 503, .. }),
        "{error}"
    );
    assert!(start.elapsed().as_secs() >= 1);
}

#[test]
fn a_busy_server_is_retried_a_few_times_and_a_refusal_never() {
    for (code, tries) in [(503, 4), (404, 1)] {
        let server = Server::start(&vec![reply(code, "", 0, ""); 9]);
        let error = server.download().save(server.dest()).unwrap_err();
        assert!(matches!(error, Error::Status { status, .. } if status == code));
        assert_eq!(server.saw("").len(), tries);
    }
}

#[test]
fn redirects_keep_the_range_but_take_the_token_to_no_other_host() {
    let server = Server::start(&[
        redirect("/same-host"),
        redirect("http://localhost:PORT/other-host"),
        redirect("/still-the-other-host"),
        part(3, 10),
    ])
    .with_partial("012");
    server.assert_saves(server.download().bearer("secret"));
    assert_eq!(server.saw("bearer secret"), [true, true, false, false]);
    assert_eq!(server.saw("range: bytes=3-"), [true; 4]);
}

#[test]
fn a_redirect_takes_the_token_to_no_other_port() {
    let other = Server::start(&[whole()]);
    let server = Server::start(&[redirect(&format!("http://127.0.0.1:{}/f", other.port))]);
    server.assert_saves(server.download().bearer("secret"));
    assert_eq!(server.saw("bearer secret"), [true]);
    assert_eq!(other.saw("bearer secret"), [false]);
}

#[test]
fn a_password_in_the_address_is_sent_and_not_printed() {
    let server = Server::start(&[reply(404, "", 0, "")]);
    let place = format!("127.0.0.1:{}/f@1", server.port);
    let error = Download::new(format!("http://me:secret@{place}")).read(10);
    let error = error.unwrap_err().to_string();
    assert!(error.contains(&format!(" http://{place}: ")), "{error}");
    assert_eq!(server.saw("authorization: basic bwu6c2vjcmv0"), [true]);
}

#[test]
fn a_document_has_a_limit_and_a_next_page() {
    let link = "link: <http://a/1>; rel=\"prev\", <http://a/3>; rel=\"next\"\r\n";
    let server = Server::start(&[reply(200, link, 10, BODY), whole()]);
    let document = server.download().read(10).unwrap();
    assert_eq!(document.bytes, BODY.as_bytes());
    assert_eq!(document.next_page.as_deref(), Some("http://a/3"));
    let error = server.download().read(9).unwrap_err();
    assert!(matches!(error, Error::TooLarge { limit: 9, .. }), "{error}");
}

#[test]
fn a_misspelt_scheme_is_not_taken_for_plain_http() {
    let server = Server::start(&[]);
    let download = Download::new(format!("htps://127.0.0.1:{}/f", server.port));
    let error = download.bearer("secret").read(10).unwrap_err().to_string();
    assert!(error.contains("no http or https address"), "{error}");
}

#[test]
fn a_hash_is_read_from_any_header_that_is_meant_for_one() {
    let md5 = "900150983cd24fb0d6963f7d28e17f72";
    let sha256 = hex::encode(Sha256::digest("abc"));
    for (headers, expected) in [
        ("content-md5: kAFQmDzST7DWlj99KOF/cg==", Some(md5)),
        (
            "x-goog-hash: crc32c=Nks/tw==\r\nx-goog-hash: md5=kAFQmDzST7DWlj99KOF/cg==",
            Some(md5),
        ),
        (
            "repr-digest: md5=:kAFQmDzST7DWlj99KOF/cg==:, \
             sha-256=:ungWv48Bz+pBQUDeXa4iI7ADYaOWF3qctBD/YfIAFa0=:",
            Some(&*sha256),
        ),
        ("digest: blake2s=kAFQmDzST7DWlj99KOF/cg==", None),
    ] {
        let server = Server::start(&[reply(200, &format!("{headers}\r\n"), 3, "")]);
        let found = server.download().head().unwrap().checksum();
        assert_eq!(found.as_ref().map(net::Checksum::hex), expected);
    }
}
