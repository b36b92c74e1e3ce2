//! Finds single requests.

use tokio_postgres::types::Type;

use super::{Connection, entry};
use crate::record::storable;
use crate::time::nanos;
use crate::{Error, Outcome, Record, Search};

/// The requests that `search` finds, oldest first.
pub fn find(db: &Connection, search: &Search) -> Result<Vec<Record>, Error> {
    let errors = [Outcome::Refused, Outcome::Failed].map(|it| it.into_str());
    let rows = db.query(
        "SELECT to_json(entries)::text FROM nearmetal.entries
         WHERE ($1 IS NULL OR id = $1) AND ($2 IS NULL OR client = $2)
         AND (NOT $3 OR outcome = ANY ($4)) AND started_ns >= $5
         ORDER BY started_ns DESC, writer DESC, number DESC LIMIT $6",
        &[
            (&search.id.as_deref().map(storable), Type::TEXT),
            (&search.client.as_deref().map(storable), Type::TEXT),
            (&search.only_errors, Type::BOOL),
            (&errors.as_slice(), Type::TEXT_ARRAY),
            (&search.since.map_or(0, nanos), Type::INT8),
            (&i64::from(search.limit), Type::INT8),
        ],
    )?;
    let entries = db.read(rows.iter().rev(), |row| row.try_get::<_, String>(0))?;
    let records: Result<_, _> = entries.iter().map(|json| entry::decode(json)).collect();
    records.map_err(|cause| db.failure(format!("a row is damaged: {cause}")))
}
