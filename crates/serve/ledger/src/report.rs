//! Usage as rows of JSON, as CSV and as a table.

use std::borrow::Cow;
use std::iter::repeat_n;
use std::sync::Arc;

use csv::{IntoInnerError, WriterBuilder};
use serde::Serialize;
use serde_json::json;
use terminal::{align, one_line, printable_json};

use crate::{By, Figures, Group, Money, Price, Prices, Query, Saving, Usage, thousands};

const FIGURES: [&str; 10] = [
    "REQUESTS",
    "ERRORS",
    "INPUT",
    "CACHED",
    "OUTPUT",
    "HIT RATE",
    "DEVICE",
    "FIRST P50",
    "FIRST P95",
    "WHOLE P50",
];

const MONTHS: &str =
    "january february march april may june july august september october november december";

type Line<'a> = Vec<Cow<'a, str>>;

#[derive(Debug)]
pub struct Report<'a> {
    rows: Vec<Row<'a>>,
    by: &'a [By],
    total: &'a Figures,
    pricing: Option<(Prices, Saving)>,
}

#[derive(Debug, Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    group: &'a Group,
    #[serde(flatten)]
    saving: Option<Saving>,
}

impl<'a> Report<'a> {
    pub fn new(query: &'a Query, usage: &'a Usage, prices: Option<Prices>) -> Self {
        let pricing = prices.map(|prices| (prices, prices.saving(query, usage)));
        let row = |group: &'a Group| Row {
            group,
            saving: (pricing.as_ref()).map(|(prices, whole)| prices.part(whole, &group.figures)),
        };
        Self {
            rows: usage.groups.iter().map(row).collect(),
            by: &query.by,
            total: &usage.total,
            pricing,
        }
    }

    pub fn json(&self) -> serde_json::Result<String> {
        serde_json::to_string_pretty(&self.rows).map(printable_json)
    }

    /// The report as CSV, with the same fields as the JSON.
    pub fn csv(&self) -> csv::Result<Vec<u8>> {
        let mut csv = WriterBuilder::new()
            .has_headers(false)
            .from_writer(Vec::new());
        let samples = [json!(self.total), json!(self.saving())];
        let fields = samples.iter().filter_map(|sample| sample.as_object());
        let fields = fields.flat_map(|sample| sample.keys().map(String::as_str));
        csv.write_record(self.by.iter().map(|by| by.into_str()).chain(fields))?;
        for Row { group, saving } in &self.rows {
            let names: Vec<_> = group.names.iter().map(as_text).collect();
            csv.serialize((names, &group.figures, saving.as_slice()))?;
        }
        Ok(csv.into_inner().map_err(IntoInnerError::into_error)?)
    }

    pub fn table(&self) -> String {
        let names = self.by.iter().map(|by| by.into_str().to_uppercase().into());
        let priced = self.saving().map(|_| "CLOUD COST");
        let figures = FIGURES.into_iter().chain(priced).map(Cow::from);
        let mut lines = vec![names.chain(figures).collect()];
        for Row { group, saving } in &self.rows {
            let names = group.names.iter().map(|(_, name)| match &**name {
                "" => "-".into(),
                name => one_line(name),
            });
            lines.push(cells(names, &group.figures, saving.as_ref()));
        }
        if self.rows.len() > 1 {
            let names = ["TOTAL"].into_iter().chain(repeat_n("", self.by.len() - 1));
            lines.push(cells(names.map(Cow::from), self.total, self.saving()));
        }
        let summary = self.pricing.as_ref().map(summary);
        align(&lines, self.by.len()) + &summary.unwrap_or_default()
    }

    fn saving(&self) -> Option<&Saving> {
        self.pricing.as_ref().map(|(_, saving)| saving)
    }
}

fn cells<'a>(
    names: impl Iterator<Item = Cow<'a, str>>,
    of: &Figures,
    saving: Option<&Saving>,
) -> Line<'a> {
    let counts = [
        of.requests,
        of.refused + of.failed,
        of.input_tokens,
        of.cached_tokens,
        of.output_tokens,
    ];
    let measured = [
        of.hit_rate.map(|share| format!("{:.0}%", share * 100.0)),
        of.device_seconds.map(|time| format!("{time:.1} s")),
        of.first_token_p50_ms.map(|time| format!("{time:.0} ms")),
        of.first_token_p95_ms.map(|time| format!("{time:.0} ms")),
        of.duration_p50_ms.map(|time| format!("{time:.0} ms")),
    ];
    names
        .chain(counts.map(|count| thousands(count).into()))
        .chain(measured.map(|figure| figure.map_or("-".into(), Cow::from)))
        .chain(saving.map(|saving| Money(saving.cloud_cost).to_string().into()))
        .collect()
}

fn summary((prices, whole): &(Prices, Saving)) -> String {
    let price = |price: Price| (price.per_million() * 1e6).round() / 1e6;
    let mut text = format!(
        "\nCloud cost  {} for the {} tokens answered here, at {}/1M input and {}/1M output\n",
        Money(whole.cloud_cost),
        thousands(whole.local_tokens),
        price(prices.input),
        price(prices.output),
    );
    if let Some((local, saving)) = whole.local_cost.zip(whole.saving) {
        let months = match whole.months {
            ..=1.0 => "1 month".into(),
            months => format!("{months:.2} months"),
        };
        let break_even = match whole.break_even_tokens_per_month {
            Some(tokens) => format!("{} tokens a month", thousands(tokens)),
            None => "none at these prices and this use".into(),
        };
        let (local, saving) = (Money(local), Money(saving));
        text += &format!(
            "Local cost  {local} for {months}\nSaving      {saving}\nBreak-even  {break_even}\n"
        );
    }
    text
}

/// A name as a CSV cell. An apostrophe keeps a spreadsheet from running a name as a formula, or reading
/// it as a number, a date, a time, a truth value or an error.
fn as_text((by, name): &(By, Arc<str>)) -> Cow<'_, str> {
    let name = one_line(name);
    let bare = name.trim();
    let is_formula = bare.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    // These letters leave digits a number, a date or a time: 1e5, 2026-03-01T14:00Z, 9 pm, MAR1.
    let is_notation = |word: &str| {
        ["", "e", "t", "z", "a", "p", "am", "pm"].contains(&word)
            || (word.len() >= 3 && MONTHS.split(' ').any(|month| month.starts_with(word)))
    };
    let lower = bare.to_lowercase();
    let is_value = bare.contains(char::is_numeric)
        && lower.split(|c: char| !c.is_alphabetic()).all(is_notation);
    let is_truth = lower == "true" || lower == "false";
    let is_error = bare.starts_with('#') && (bare.ends_with(['!', '?']) || lower == "#n/a");
    if *by != By::Day && (is_formula || is_value || is_truth || is_error) {
        return format!("'{name}").into();
    }
    name
}
