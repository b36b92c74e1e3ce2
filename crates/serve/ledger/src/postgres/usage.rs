//! Sums the ledger up by group. PostgreSQL does that, so that only the groups cross the network.

use std::sync::Arc;

use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::Connection;
use super::connection::Read;
use crate::record::storable;
use crate::time::{NANOS_PER_DAY, nanos};
use crate::{By, Day, Error, Figures, Group, Query, Usage};

pub fn sum(db: &Connection, query: &Query) -> Result<Usage, Error> {
    let column = |by: &By| match by {
        By::Day => format!("(started_ns / {NANOS_PER_DAY})::text"),
        by => by.into_str().into(),
    };
    let names = Vec::from_iter(query.by.iter().map(column)).join(", ");
    // `percentile_disc` is the nearest rank. The row without names is the total, and comes first.
    let sql = format!(
        "SELECT names, min(started_ns) AS first_ns, max(started_ns) AS last_ns, count(*) AS requests,
             count(*) FILTER (WHERE outcome = 'cancelled') AS cancelled,
             count(*) FILTER (WHERE outcome = 'refused') AS refused,
             count(*) FILTER (WHERE outcome NOT IN ('ok', 'cancelled', 'refused')) AS failed,
             sum(input_tokens)::bigint AS input, sum(cached_tokens)::bigint AS cached,
             sum(output_tokens)::bigint AS output,
             (sum(input_tokens) FILTER (WHERE remote))::bigint AS remote_input,
             (sum(output_tokens) FILTER (WHERE remote))::bigint AS remote_output,
             sum(device_us)::float8 AS device_us,
             percentile_disc(ARRAY[0.5, 0.95]) WITHIN GROUP (ORDER BY first_token_us) AS first_token_us,
             percentile_disc(ARRAY[0.5, 0.95]) WITHIN GROUP (ORDER BY duration_us)
                 FILTER (WHERE outcome = 'ok') AS duration_us
         FROM (SELECT ARRAY[{names}]::text[] COLLATE \"C\" AS names, * FROM nearmetal.entries) AS entries
         WHERE started_ns >= $1 AND started_ns < $2
         AND ($3 IS NULL OR client = $3) AND ($4 IS NULL OR tag = $4)
         AND ($5 IS NULL OR vm = $5) AND ($6 IS NULL OR model = $6)
         GROUP BY ROLLUP (names) HAVING count(*) > 0 ORDER BY names IS NOT NULL"
    );
    let rows = db.query(
        &sql,
        &[
            (&query.since.map_or(0, nanos), Type::INT8),
            (&query.until.map_or(i64::MAX, nanos), Type::INT8),
            (&query.client.as_deref().map(storable), Type::TEXT),
            (&query.tag.as_deref().map(storable), Type::TEXT),
            (&query.vm.as_deref().map(storable), Type::TEXT),
            (&query.model.as_deref().map(storable), Type::TEXT),
        ],
    )?;
    if rows.is_empty() {
        return Ok(Usage::default());
    }
    let mut groups = db.read(&rows[1..], |row| group(row, &query.by))?;
    groups.sort_by(|a, b| a.names.cmp(&b.names));
    let days = |row: &Row| Ok(day(row, "first_ns")?.start()..day(row, "last_ns")?.end());
    Ok(Usage {
        groups,
        total: db.first(&rows, figures)?,
        days: Some(db.first(&rows, days)?),
    })
}

fn day(row: &Row, column: &str) -> Read<Day> {
    row.try_get(column).map(Day::at)
}

fn group(row: &Row, by: &[By]) -> Read<Group> {
    let (names, day): (Vec<&str>, _) = (row.try_get("names")?, day(row, "first_ns")?);
    let name = |(&by, name): (&By, &str)| match by {
        By::Day => (by, day.to_string().into()),
        _ => (by, Arc::from(name)),
    };
    Ok(Group {
        names: by.iter().zip(names).map(name).collect(),
        figures: figures(row)?,
    })
}

fn figures(row: &Row) -> Read<Figures> {
    let count = |column| {
        let count = row.try_get::<_, Option<i64>>(column);
        count.map(|count| count.map_or(0, i64::unsigned_abs))
    };
    let ms = |column, index: usize| {
        let percentiles = row.try_get::<_, Option<Vec<i64>>>(column);
        percentiles.map(|micros| Some(*micros?.get(index)? as f64 / 1e3))
    };
    let device_us: Option<f64> = row.try_get("device_us")?;
    let figures = Figures {
        requests: count("requests")?,
        cancelled: count("cancelled")?,
        refused: count("refused")?,
        failed: count("failed")?,
        input_tokens: count("input")?,
        cached_tokens: count("cached")?,
        output_tokens: count("output")?,
        remote_input_tokens: count("remote_input")?,
        remote_output_tokens: count("remote_output")?,
        device_seconds: device_us.map(|time| time / 1e6),
        first_token_p50_ms: ms("first_token_us", 0)?,
        first_token_p95_ms: ms("first_token_us", 1)?,
        duration_p50_ms: ms("duration_us", 0)?,
        duration_p95_ms: ms("duration_us", 1)?,
        hit_rate: None,
    };
    Ok(figures.with_hit_rate())
}
