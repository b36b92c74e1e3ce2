//! The log of a VM's processes. It is kept in memory, bounded, and safe to show.

use std::collections::VecDeque;
use std::fmt::Display;
use std::io::{BufRead, BufReader, Read};
use std::time::{Duration, Instant};

use terminal::printable;
use tokio::sync::watch;

use crate::redact::redact;

/// The source of the device's lines.
pub const DEVICE: &str = "device";

/// The source of our own lines.
const OURS: &str = "nearmetal";

const MAX_LINES: usize = 2000;
/// The length at which a line is cut.
const MAX_LINE_BYTES: u64 = 1024;

/// The rate past which a process has to wait, so that flooding the log costs the host next to nothing.
const MAX_BYTES_A_SECOND: usize = 1 << 20;

#[derive(Debug)]
struct Line {
    at: Instant,
    source: &'static str,
    text: String,
}

#[derive(Debug, Default)]
struct Lines {
    kept: VecDeque<Line>,
    /// How many lines came before the first that is kept.
    dropped: usize,
    closed: bool,
    /// Whether the server may have had a request.
    has_served: bool,
    /// The warnings that still hold.
    warnings: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Log {
    /// The VM's name.
    name: String,
    lines: watch::Sender<Lines>,
}

impl Log {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            ..Self::default()
        }
    }

    /// Adds a line of our own.
    pub fn note(&self, text: impl Display) {
        self.add(OURS, text.to_string().as_bytes());
    }

    /// Adds a line here, and to the process's log.
    pub fn announce(&self, text: impl Display) {
        tracing::info!("{text}");
        self.note(text);
    }

    /// Adds a warning here, to the process's log and to `ps`.
    pub fn warn(&self, text: impl Display) {
        tracing::warn!("{}: {text}", self.name);
        self.note(format_args!("Warning: {text}"));
        self.lines
            .send_modify(|lines| lines.warnings.push(text.to_string()));
    }

    pub(crate) fn retract(&self, warning: &str) {
        self.lines
            .send_modify(|lines| lines.warnings.retain(|other| other != warning));
    }

    pub fn warnings(&self) -> Vec<String> {
        self.lines.borrow().warnings.clone()
    }

    /// Redacts the lines that come from now on, but for the device's and ours, which quote no request.
    pub(crate) fn expect_requests(&self) {
        self.lines
            .send_if_modified(|lines| !std::mem::replace(&mut lines.has_served, true));
    }

    pub(crate) fn add(&self, source: &'static str, bytes: &[u8]) {
        let mut text = printable(bytes).trim_end().replace('\n', " ");
        if self.lines.borrow().has_served && ![DEVICE, OURS].contains(&source) {
            text = redact(&text).unwrap_or_default();
        }
        if text.is_empty() || self.lines.borrow().closed {
            return;
        }
        self.lines.send_modify(|lines| {
            if lines.kept.len() == MAX_LINES {
                lines.kept.pop_front();
                lines.dropped += 1;
            }
            lines.kept.push_back(Line {
                at: Instant::now(),
                source,
                text,
            });
        });
    }

    /// Adds all that `output` holds, until it ends.
    pub(crate) fn drain(&self, source: &'static str, output: impl Read) {
        let mut output = BufReader::new(output);
        let (mut line, mut is_rest) = (Vec::new(), false);
        let (mut second, mut bytes) = (Instant::now(), 0);
        while let Ok(count @ 1..) = output
            .by_ref()
            .take(MAX_LINE_BYTES)
            .read_until(b'\n', &mut line)
        {
            if !is_rest {
                self.add(source, &line);
            }
            is_rest = !line.ends_with(b"\n");
            line.clear();
            bytes += count;
            if bytes > MAX_BYTES_A_SECOND {
                std::thread::sleep(Duration::from_secs(1).saturating_sub(second.elapsed()));
                (second, bytes) = (Instant::now(), 0);
            }
        }
    }

    pub fn close(&self) {
        self.lines.send_modify(|lines| lines.closed = true);
    }

    /// The lines from number `next` on, and the number of the one after them.
    pub fn since(&self, next: usize) -> (String, usize) {
        let lines = self.lines.borrow();
        let new = lines.kept.iter().skip(next.saturating_sub(lines.dropped));
        let text = new.map(|line| format!("{}: {}\n", line.source, line.text));
        (text.collect(), lines.dropped + lines.kept.len())
    }

    /// Waits for line number `next`. False if there will be none.
    pub async fn wait_for(&self, next: usize) -> bool {
        let has_it = |lines: &Lines| lines.dropped + lines.kept.len() > next;
        self.lines
            .subscribe()
            .wait_for(|lines| lines.closed || has_it(lines))
            .await
            .is_ok_and(|lines| has_it(&lines))
    }

    /// The likeliest reason why `source` has just ended: the first error lines of the last moments, the
    /// device's before a guest's, or else its own last line.
    pub(crate) fn exit_reason(&self, source: &str) -> String {
        const MARKS: [&str; 5] = [
            "error",
            " E ",
            "Out of memory",
            "Kernel panic",
            "GGML_ASSERT",
        ];
        let lines = self.lines.borrow();
        let is_recent = |line: &&Line| line.at.elapsed() < Duration::from_secs(3);
        let recent = || lines.kept.iter().filter(is_recent);
        let mut words: Vec<_> = recent()
            // Our own notes may quote an earlier failure.
            .filter(|line| line.source != OURS)
            .filter(|line| MARKS.iter().any(|mark| line.text.contains(mark)))
            .collect();
        words.sort_by_key(|line| line.source != DEVICE);
        words.truncate(3);
        if words.is_empty() {
            words.extend(recent().rfind(|line| line.source == source));
        }
        let texts = words.iter().map(|it| it.text.trim_start_matches("error: "));
        Vec::from_iter(texts).join("; ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_bounded_in_lines_and_in_length() {
        let log = Log::default();
        let flood = format!(
            "{}{}\n\x1b[2Jlast\n",
            "line\n".repeat(5000),
            "x".repeat(100_000)
        );
        log.drain("guest", flood.as_bytes());
        let (text, next) = log.since(0);
        assert_eq!((text.lines().count(), next), (MAX_LINES, 5002));
        assert!(text.ends_with(&format!(
            "guest: line\nguest: {}\nguest: last\n",
            "x".repeat(1024)
        )));
        assert_eq!(log.since(5001).0, "guest: last\n");
    }

    #[test]
    fn a_complaint_says_more_than_the_last_line() {
        let log = Log::default();
        log.drain("guest", &b"loading\nexiting\n"[..]);
        assert_eq!(log.exit_reason("guest"), "exiting");
        log.drain("guest", &b"error: a\nerror: b\nerror: c\n"[..]);
        log.add(DEVICE, b"error: no room");
        assert_eq!(log.exit_reason("guest"), "no room; a; b");
    }
}
