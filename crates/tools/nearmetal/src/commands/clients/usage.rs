//! `usage`.

use std::time::SystemTime;

use anyhow::Result;
use clap::{ArgGroup, Args};
use home::Home;
use ledger::{By, Money, Price, Prices, Query, Reader, Report, parse_time};

use super::ledger::location;
use crate::output::{self, OutputFormat};
use crate::{UsageError, usage_error};

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("price").multiple(true))]
pub struct Usage {
    /// Any of client, tag, vm, model, day, target, route, outcome and host, with commas between
    #[arg(long, value_delimiter = ',', default_value = "client")]
    by: Vec<By>,
    /// One row for everything
    #[arg(long, conflicts_with = "by")]
    total: bool,
    /// A UTC date such as 2026-03-01, a time, `today`, or how long ago, such as 7d
    #[arg(long, value_name = "DATE", value_parser = parse_time)]
    since: Option<SystemTime>,
    /// Likewise, and exclusive
    #[arg(long, value_name = "DATE", value_parser = parse_time)]
    until: Option<SystemTime>,
    /// Only this client's requests
    #[arg(long, value_name = "NAME")]
    client: Option<String>,
    /// Only those with this tag
    #[arg(long)]
    tag: Option<String>,
    /// Only those that this VM or remote answered
    #[arg(long, value_name = "NAME")]
    vm: Option<String>,
    /// Only those that this model answered
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// What the cloud charges for input, with the unit, such as 2.50/1M or 0.40/1k
    #[arg(long, value_name = "PRICE/TOKENS", group = "price")]
    input_price: Option<Price>,
    /// What it charges for output, such as 10/1M
    #[arg(long, value_name = "PRICE/TOKENS", group = "price")]
    output_price: Option<Price>,
    /// What this machine costs a month, in the currency of the prices
    #[arg(long, value_name = "AMOUNT", requires = "price")]
    local_cost: Option<Money>,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    format: OutputFormat,
}

pub fn run(home: &Home, args: Usage) -> Result<()> {
    let (query, prices) = (args.query()?, args.prices());
    let usage = Reader::new(&location(home)?).usage(&query)?;
    let report = Report::new(&query, &usage, prices);
    if args.format.json {
        return output::line(report.json()?);
    }
    if args.csv {
        return output::write(report.csv()?);
    }
    if usage.groups.is_empty() {
        tracing::info!("The ledger has no such requests");
    }
    output::write(report.table())
}

impl Usage {
    fn query(&self) -> Result<Query, UsageError> {
        if matches!((self.since, self.until), (Some(since), Some(until)) if since >= until) {
            return Err(usage_error(
                "--until must be after --since; it is exclusive, so for one day give the next",
            ));
        }
        Ok(Query {
            since: self.since,
            until: self.until,
            client: self.client.clone(),
            tag: self.tag.clone(),
            vm: self.vm.clone(),
            model: self.model.clone(),
            ..Query::by(self.by.iter().copied().filter(|_| !self.total))
        })
    }

    fn prices(&self) -> Option<Prices> {
        self.input_price.or(self.output_price)?;
        let or_free = |price: Option<Price>, side: &str| {
            price.unwrap_or_else(|| {
                tracing::warn!("there is no --{side}-price, so {side} tokens count as free");
                Price::FREE
            })
        };
        Some(Prices {
            input: or_free(self.input_price, "input"),
            output: or_free(self.output_price, "output"),
            local: self.local_cost,
        })
    }
}
