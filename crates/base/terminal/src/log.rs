//! The log on stderr. `RUST_LOG` sets its levels, and the default is `info`.

use std::fmt;
use std::io::{self, Write};

use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata};
use tracing_subscriber::Registry;
use tracing_subscriber::filter::{Targets, filter_fn};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;

use crate::progress::SCREEN;

pub fn init_log() {
    let asked = std::env::var("RUST_LOG").unwrap_or_default();
    let levels = format!("info,{asked}")
        .trim_end_matches(',')
        .parse::<Targets>();
    let fault = levels.as_ref().err().map(ToString::to_string);
    let levels = levels.unwrap_or_else(|_| Targets::new().with_default(LevelFilter::INFO));
    // Libraries log whole requests, prompts included, so only this workspace's events pass.
    let is_ours =
        |event: &Metadata<'_>| event.file().is_some_and(|file| file.starts_with("crates/"));
    let lines = tracing_subscriber::fmt::layer()
        .event_format(LineFormat)
        .with_writer(|| LogWriter);
    let lines = lines.with_filter(levels).with_filter(filter_fn(is_ours));
    Registry::default().with(lines).init();
    if let Some(fault) = fault {
        tracing::warn!("RUST_LOG is ignored: {fault}");
    }
}

/// Formats an event for a person. Only debugging lines name their module.
struct LineFormat;

impl<N: for<'a> FormatFields<'a> + 'static> FormatEvent<Registry, N> for LineFormat {
    fn format_event(
        &self,
        context: &FmtContext<'_, Registry, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        match *event.metadata().level() {
            Level::ERROR => write!(out, "error: ")?,
            Level::WARN => write!(out, "Warning: ")?,
            Level::INFO => {}
            level => write!(out, "{level} {}: ", event.metadata().target())?,
        }
        context.format_fields(out.by_ref(), event)?;
        writeln!(out)
    }
}

struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // A closed stderr is no reason to stop working.
        SCREEN.suspend(|| drop(io::stderr().write_all(line)));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
