//! Sums the ledger up by group, in one pass over its integers. SQLite's own `GROUP BY` sorts the
//! rows first, and has no percentiles.

use std::sync::Arc;

use foldhash::HashMap;
use rusqlite::{Connection, Row};

use crate::record::storable;
use crate::time::nanos;
use crate::{By, Day, Figures, Group, Outcome, Query, Usage};

/// A row of `kinds`, reduced to what one query needs.
#[derive(Clone, Copy)]
struct KindRow {
    /// An index into the query's distinct group names, ignoring the day.
    names: usize,
    outcome: Outcome,
    remote: bool,
}

struct EntryRow {
    input: u64,
    cached: u64,
    output: u64,
    first_token_us: Option<u64>,
    device_us: Option<u64>,
    duration_us: u64,
}

#[derive(Default)]
struct Accumulator {
    figures: Figures,
    device_us: Option<u64>,
    first_tokens_us: Vec<u64>,
    /// The durations of the requests that were answered.
    durations_us: Vec<u64>,
}

/// The finished groups, and the accumulators of the unfinished ones.
struct Groups {
    names: Vec<Names>,
    /// An accumulator for each of `names`.
    sums: Vec<Accumulator>,
    /// The indices of the accumulators that are not empty.
    open: Vec<usize>,
    finished: Vec<Group>,
}

type Names = Vec<(By, Arc<str>)>;

pub fn sum(db: &Connection, query: &Query) -> rusqlite::Result<Usage> {
    let (kinds, names) = kinds(db, query)?;
    let by_day = query.by.contains(&By::Day);
    let (mut groups, mut total, mut days) = (Groups::new(names), Accumulator::default(), None);
    let mut select = db.prepare(
        "SELECT kind, started_ns, input_tokens, cached_tokens, output_tokens, first_token_us, device_us, duration_us
         FROM entries WHERE started_ns >= ? AND started_ns < ? ORDER BY started_ns",
    )?;
    let mut rows = select.query([
        query.since.map_or(0, nanos),
        query.until.map_or(i64::MAX, nanos),
    ])?;
    while let Some(row) = rows.next()? {
        let Some(&kind) = kinds.get(&row.get(0)?) else {
            continue;
        };
        let (day, entry) = (Day::at(row.get(1)?), EntryRow::read(row)?);
        let (_, last) = days.get_or_insert((day, day));
        // The rows are in order, so only one day's sums are ever open, and they stay in CPU cache.
        if by_day && day != *last {
            groups.finish(*last);
        }
        *last = day;
        groups.add(kind, &entry);
        total.add(kind, &entry);
    }
    let Some((first, last)) = days else {
        return Ok(Usage::default());
    };
    groups.finish(last);
    groups.finished.sort_by(|a, b| a.names.cmp(&b.names));
    Ok(Usage {
        groups: groups.finished,
        total: total.finish(),
        days: Some(first.start()..last.end()),
    })
}

impl Groups {
    fn new(names: Vec<Names>) -> Self {
        Self {
            sums: names.iter().map(|_| Accumulator::default()).collect(),
            names,
            open: Vec::new(),
            finished: Vec::new(),
        }
    }

    fn add(&mut self, kind: KindRow, entry: &EntryRow) {
        let sum = &mut self.sums[kind.names];
        if sum.figures.requests == 0 {
            self.open.push(kind.names);
        }
        sum.add(kind, entry);
    }

    fn finish(&mut self, day: Day) {
        let day = Arc::from(day.to_string());
        let dated =
            |(by, name): &(By, _)| (*by, Arc::clone(if *by == By::Day { &day } else { name }));
        for index in self.open.drain(..) {
            self.finished.push(Group {
                names: self.names[index].iter().map(dated).collect(),
                figures: self.sums[index].finish(),
            });
        }
    }
}

/// The kinds that pass the query's filters, by their ids, and the names that they index.
fn kinds(db: &Connection, query: &Query) -> rusqlite::Result<(HashMap<i64, KindRow>, Vec<Names>)> {
    let column = |by: &By| match by {
        By::Day | By::Host => ", ''".into(),
        by => format!(", {}", by.into_str()),
    };
    let columns: String = query.by.iter().map(column).collect();
    let mut select = db.prepare(&format!(
        "SELECT id, outcome, remote{columns} FROM kinds WHERE client = coalesce(?, client)
         AND tag = coalesce(?, tag) AND vm = coalesce(?, vm) AND model = coalesce(?, model)"
    ))?;
    let filters = [&query.client, &query.tag, &query.vm, &query.model];
    let mut rows = select.query(filters.map(|name| name.as_deref().map(storable)))?;
    let (mut kinds, mut indices, mut all) = (HashMap::default(), HashMap::default(), Vec::new());
    while let Some(row) = rows.next()? {
        let name = |(column, &by)| row.get(column).map(|name| (by, name));
        let names = (3..).zip(&query.by).map(name);
        let names: Names = names.collect::<Result<_, _>>()?;
        let outcome = row.get_ref(1)?.as_str()?;
        let kind = KindRow {
            names: *indices.entry(names).or_insert_with_key(|names| {
                all.push(names.clone());
                all.len() - 1
            }),
            outcome: Outcome::from_stored(outcome),
            remote: row.get(2)?,
        };
        kinds.insert(row.get(0)?, kind);
    }
    Ok((kinds, all))
}

impl EntryRow {
    fn read(row: &Row) -> rusqlite::Result<Self> {
        let number = |column| {
            let number = row.get::<_, Option<i64>>(column);
            number.map(|number| number.map(i64::unsigned_abs))
        };
        Ok(Self {
            input: number(2)?.unwrap_or(0),
            cached: number(3)?.unwrap_or(0),
            output: number(4)?.unwrap_or(0),
            first_token_us: number(5)?,
            device_us: number(6)?,
            duration_us: number(7)?.unwrap_or(0),
        })
    }
}

impl Accumulator {
    fn add(&mut self, kind: KindRow, entry: &EntryRow) {
        let figures = &mut self.figures;
        figures.requests += 1;
        match kind.outcome {
            Outcome::Ok => self.durations_us.push(entry.duration_us),
            Outcome::Cancelled => figures.cancelled += 1,
            Outcome::Refused => figures.refused += 1,
            Outcome::Failed => figures.failed += 1,
        }
        figures.input_tokens += entry.input;
        figures.cached_tokens += entry.cached;
        figures.output_tokens += entry.output;
        if kind.remote {
            figures.remote_input_tokens += entry.input;
            figures.remote_output_tokens += entry.output;
        }
        if let Some(time) = entry.device_us {
            self.device_us = Some(time.saturating_add(self.device_us.unwrap_or(0)));
        }
        self.first_tokens_us.extend(entry.first_token_us);
    }

    /// Returns the figures, and resets the accumulator.
    fn finish(&mut self) -> Figures {
        let [first_token_p50_ms, first_token_p95_ms] = take_percentiles(&mut self.first_tokens_us);
        let [duration_p50_ms, duration_p95_ms] = take_percentiles(&mut self.durations_us);
        let figures = Figures {
            first_token_p50_ms,
            first_token_p95_ms,
            duration_p50_ms,
            duration_p95_ms,
            device_seconds: self.device_us.take().map(|time| time as f64 / 1e6),
            ..std::mem::take(&mut self.figures)
        };
        figures.with_hit_rate()
    }
}

/// The 50th and 95th percentiles in ms, by nearest rank, so that each is a real request's time.
fn take_percentiles(times_us: &mut Vec<u64>) -> [Option<f64>; 2] {
    let percentiles = [50, 95].map(|percent| {
        let rank = (times_us.len() * percent).div_ceil(100).checked_sub(1)?;
        Some(*times_us.select_nth_unstable(rank).1 as f64 / 1e3)
    });
    times_us.clear();
    percentiles
}
