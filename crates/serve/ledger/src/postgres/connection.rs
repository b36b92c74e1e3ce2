//! A connection to PostgreSQL. Its calls block, and each has a time limit.
//!
//! Every statement is a transaction of its own, so a host that vanishes leaves no lock behind.

use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::AbortHandle;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{FromSqlOwned, ToSql, Type};
use tokio_postgres::{Client, Row};

use super::Address;
use crate::Error;

/// The version of `schema.sql`.
pub const VERSION: i32 = 1;
/// The first PostgreSQL that has `xid8`, as `server_version_num` gives it.
const OLDEST_SERVER: i32 = 130_000;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The limit on a statement that reads or writes a batch of rows.
pub const BATCH_TIMEOUT: Duration = Duration::from_secs(10);
/// The limit on a statement that may read the whole ledger.
pub const SCAN_TIMEOUT: Duration = Duration::from_secs(600);

pub type Parameters<'a> = [(&'a (dyn ToSql + Sync), Type)];

#[derive(Debug)]
pub struct Connection {
    address: Arc<Address>,
    client: Client,
    /// The task that owns the socket.
    task: AbortHandle,
    timeout: Duration,
}

impl Connection {
    /// Connects, unless nothing has been recorded yet.
    pub fn open(address: &Arc<Address>) -> Result<Option<Self>, Error> {
        let connection = Self::connect(address)?;
        Ok(connection.has_tables()?.then_some(connection))
    }

    pub fn open_or_create(address: &Arc<Address>) -> Result<Self, Error> {
        let connection = Self::connect(address)?;
        if !connection.has_tables()? {
            connection.run(include_str!("schema.sql"))?;
            // A newer release may have been first.
            connection.has_tables()?;
        }
        Ok(connection)
    }

    fn connect(address: &Arc<Address>) -> Result<Self, Error> {
        let tls = (address.tls.connector()).map_err(|cause| failure(address, cause))?;
        let (client, task) = wait(address, CONNECT_TIMEOUT, async {
            let (client, socket) = address.config.connect(tls).await?;
            Ok((client, tokio::spawn(socket).abort_handle()))
        })?;
        let mut connection = Self {
            address: Arc::clone(address),
            client,
            task,
            timeout: CONNECT_TIMEOUT,
        };
        // Whatever the server's defaults are. Compiling a poll would take longer than running it.
        connection.run("SET jit = off; SET default_transaction_isolation = 'read committed'")?;
        connection.set_timeout(BATCH_TIMEOUT)?;
        Ok(connection)
    }

    /// Whether the database has our tables. It is an error if this release cannot use it.
    fn has_tables(&self) -> Result<bool, Error> {
        let rows = self.query(
            "SELECT current_setting('server_version_num')::int, current_setting('server_encoding'),
             EXISTS (SELECT FROM pg_tables WHERE (schemaname, tablename) = ('nearmetal', 'format'))",
            &[],
        )?;
        let facts = |row: &Row| Ok((row.try_get(0)?, row.try_get(1)?, row.try_get(2)?));
        let (server, encoding, exists): (i32, String, bool) = self.first(&rows, facts)?;
        if server < OLDEST_SERVER {
            return Err(self.failure("it must be PostgreSQL 13 or later"));
        }
        if encoding != "UTF8" {
            let remedy = "use a database that was created with ENCODING 'UTF8'";
            return Err(self.failure(format!("its encoding is {encoding}; {remedy}")));
        }
        if exists {
            self.check_version(self.value("SELECT version FROM nearmetal.format", &[])?)?;
        }
        Ok(exists)
    }

    pub fn check_version(&self, version: i32) -> Result<(), Error> {
        if version > VERSION {
            let url = self.address.to_string();
            return Err(Error::Newer { url, version });
        }
        Ok(())
    }

    /// Limits the statements that follow. The server is told too, or abandoned ones would pile up there.
    pub fn set_timeout(&mut self, timeout: Duration) -> Result<(), Error> {
        if timeout != self.timeout {
            self.run(&format!("SET statement_timeout = {}", timeout.as_millis()))?;
            self.timeout = timeout;
        }
        Ok(())
    }

    /// Whether the server has hung up, as it does when it restarts.
    pub fn is_closed(&self) -> bool {
        self.client.is_closed()
    }

    fn run(&self, sql: &str) -> Result<(), Error> {
        wait(&self.address, self.timeout, self.client.batch_execute(sql))
    }

    pub fn query(&self, sql: &str, parameters: &Parameters) -> Result<Vec<Row>, Error> {
        let query = self.client.query_typed(sql, parameters);
        wait(&self.address, self.timeout, query)
    }

    /// The first column of a statement's first row.
    pub fn value<T: FromSqlOwned>(&self, sql: &str, parameters: &Parameters) -> Result<T, Error> {
        self.first(&self.query(sql, parameters)?, |row| row.try_get(0))
    }

    pub fn first<T>(&self, rows: &[Row], read: impl Fn(&Row) -> Read<T>) -> Result<T, Error> {
        let first = self.read(rows.first(), read)?.pop();
        first.ok_or_else(|| self.failure("a row is missing; restore it from a backup"))
    }

    pub fn read<'a, T>(
        &self,
        rows: impl IntoIterator<Item = &'a Row>,
        read: impl Fn(&Row) -> Read<T>,
    ) -> Result<Vec<T>, Error> {
        let all: Read<Vec<T>> = rows.into_iter().map(read).collect();
        all.map_err(|cause| self.failure(describe(&cause)))
    }

    pub fn failure(&self, cause: impl ToString) -> Error {
        failure(&self.address, cause)
    }
}

/// The result of a call to the client library.
pub type Read<T> = Result<T, tokio_postgres::Error>;

impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

fn wait<T>(
    address: &Address,
    timeout: Duration,
    call: impl Future<Output = Read<T>>,
) -> Result<T, Error> {
    let late = format!("it did not answer in {} s", timeout.as_secs());
    let result = net::block_on(async { tokio::time::timeout(timeout, call).await });
    let result = result.map_err(|_| failure(address, late))?;
    result.map_err(|cause| Error::Postgres {
        url: address.to_string(),
        // The classes of bad data and of broken constraints.
        is_about_data: (cause.code())
            .is_some_and(|code| matches!(code.code().get(..2), Some("22" | "23"))),
        cause: describe(&cause),
    })
}

fn failure(address: &Address, cause: impl ToString) -> Error {
    Error::Postgres {
        url: address.to_string(),
        cause: cause.to_string(),
        is_about_data: false,
    }
}

/// An error in one line. A server's details are left out, as they quote whole rows.
pub fn describe(error: &tokio_postgres::Error) -> String {
    let Some(refusal) = error.as_db_error() else {
        let source = error.source().map(|source| format!(": {source}"));
        return format!("{error}{}", source.unwrap_or_default());
    };
    let hint = match *refusal.code() {
        SqlState::INVALID_PASSWORD => "; give the right one in PGPASSWORD or in the URL",
        SqlState::INVALID_CATALOG_NAME => "; create it with `createdb`",
        SqlState::INSUFFICIENT_PRIVILEGE => "; connect as the database's owner",
        SqlState::TOO_MANY_CONNECTIONS => "; raise its max_connections",
        _ => "",
    };
    format!("{}{hint}", refusal.message())
}
