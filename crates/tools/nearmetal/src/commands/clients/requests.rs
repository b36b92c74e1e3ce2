//! `requests`.

use std::num::NonZeroU32;
use std::time::SystemTime;

use anyhow::{Result, bail};
use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use home::Home;
use ledger::{Reader, Row, Search, parse_time, thousands};
use terminal::{align, one_line};

use super::ledger::location;
use crate::output::{self, OutputFormat, or_dash, yes_no};

const DEFAULT_LIMIT: u32 = 20;

const HEADER: [&str; 11] = [
    "STARTED", "ID", "CLIENT", "TARGET", "OUTCOME", "QUEUE", "START", "PROMPT", "DECODE", "WHOLE",
    "ERROR",
];

#[derive(Debug, Args)]
pub struct Requests {
    /// An X-Request-Id: show every field of each request that has it
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    id: Option<String>,
    /// Only those that were refused or failed
    #[arg(long)]
    failed: bool,
    /// Only this client's
    #[arg(long, value_name = "NAME")]
    client: Option<String>,
    /// A UTC date such as 2026-03-01, a time, `today`, or how long ago, such as 7d
    #[arg(long, value_name = "DATE", value_parser = parse_time)]
    since: Option<SystemTime>,
    #[arg(long, value_name = "COUNT", help = format!(
        "How many of the latest to show [default: {DEFAULT_LIMIT}, or all that have the ID]"
    ))]
    limit: Option<NonZeroU32>,
    #[command(flatten)]
    format: OutputFormat,
}

pub fn run(home: &Home, args: Requests) -> Result<()> {
    let rows = args.find(home)?;
    if args.format.json {
        return output::json(&rows);
    }
    if args.id.is_some() {
        return output::write(Vec::from_iter(rows.into_iter().map(fields)).join("\n"));
    }
    if rows.is_empty() {
        tracing::info!("The ledger has no such requests");
    }
    output::table(HEADER, rows.into_iter().map(cells))
}

impl Requests {
    /// The requests to show, oldest first. An ID that none has is an error.
    fn find(&self, home: &Home) -> Result<Vec<Row>> {
        let default = self.id.as_ref().map_or(DEFAULT_LIMIT, |_| u32::MAX);
        let limit = self.limit.map_or(default, NonZeroU32::get);
        let mut records = Reader::new(&location(home)?).requests(&Search {
            id: self.id.as_deref().map(|id| id.trim().into()),
            client: self.client.clone(),
            only_errors: self.failed,
            since: self.since,
            // The extra one shows whether there are more.
            limit: limit.saturating_add(1),
        })?;
        if records.len() > limit as usize {
            records.remove(0);
            tracing::info!("These are the latest {limit}; --limit shows more");
        }
        if let Some(id) = self.id.as_ref().filter(|_| records.is_empty()) {
            if self.failed || self.client.is_some() || self.since.is_some() {
                bail!("no request with the id {id:?} passes these filters; try it without them");
            }
            bail!(
                "the ledger has no request with the id {id:?}; a request is recorded when it \
                 ends, and `nearmetal requests` lists the latest"
            );
        }
        Ok(records.into_iter().map(Row::from).collect())
    }
}

/// A request as a row under [`HEADER`].
fn cells(row: Row) -> [String; HEADER.len()] {
    [
        row.started,
        text(row.id),
        text(row.client),
        text(row.target),
        format!("{} {}", row.status, row.outcome),
        time(row.queue_ms),
        time(row.start_ms),
        time(row.prompt_ms),
        time(row.decode_ms),
        time(Some(row.duration_ms)),
        text(row.error),
    ]
}

/// All of a request's fields, one on each line.
fn fields(row: Row) -> String {
    let fields = [
        ("id", row.id),
        ("started", row.started),
        ("client", row.client),
        ("tag", row.tag),
        ("route", row.route),
        ("target", row.target),
        ("vm", row.vm),
        ("remote", yes_no(row.remote)),
        ("model", row.model),
        ("status", row.status.to_string()),
        ("outcome", row.outcome.into()),
        ("error", row.error),
        ("cause", row.cause),
        ("input tokens", thousands(row.input_tokens)),
        ("cached tokens", thousands(row.cached_tokens)),
        ("output tokens", thousands(row.output_tokens)),
        ("queue", time(row.queue_ms)),
        ("start", time(row.start_ms)),
        ("prompt", time(row.prompt_ms)),
        ("decode", time(row.decode_ms)),
        ("first token", time(row.first_token_ms)),
        ("whole", time(Some(row.duration_ms))),
        ("device", time(row.device_seconds.map(|time| time * 1e3))),
    ];
    let host = Some(("host", row.host)).filter(|(_, host)| !host.is_empty());
    let line = |(name, value): (&str, String)| [name.into(), text(one_line(&value).into())];
    align(&Vec::from_iter(fields.into_iter().chain(host).map(line)), 2)
}

fn text(text: String) -> String {
    or_dash(Some(text).filter(|text| !text.is_empty()))
}

fn time(ms: Option<f64>) -> String {
    or_dash(ms.map(|ms| match ms {
        ..999.5 => format!("{ms:.0} ms"),
        _ => format!("{:.2} s", ms / 1e3),
    }))
}
