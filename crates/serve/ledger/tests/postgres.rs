//! What only a ledger that hosts share does.

mod common;

use std::fs;
use std::sync::Barrier;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use common::{Home, Server, Session, database, released, wait_until};
use ledger::{By, Feed, Followed, Ledger, Outcome, Query, Reader, Record, Search, Spent};

const N8N: [Followed; 1] = [Followed {
    client: "n8n",
    since: UNIX_EPOCH,
}];

fn record(output_tokens: u64) -> Record {
    Record {
        client: "n8n".into(),
        output_tokens,
        ..Record::new(SystemTime::now())
    }
}

/// A database that has its tables, a home on it, and a session in it.
fn cluster() -> (String, Home, Session) {
    let url = database("");
    let home = Home::sqlite().on(&url);
    home.open().first_attempt().unwrap();
    let session = Session::new(&url);
    (url, home, session)
}

/// The requests and the tokens.
fn sum(spent: Vec<Spent>) -> (u64, u64) {
    let add = |(requests, tokens), it: Spent| (requests + it.requests, tokens + it.tokens);
    spent.into_iter().fold((0, 0), add)
}

fn poll(feed: &mut Feed) -> (u64, u64) {
    sum(feed.poll(&N8N).unwrap())
}

fn history(feed: &mut Feed) -> (u64, u64) {
    sum(feed.history(&N8N, Duration::from_secs(1)).unwrap())
}

/// The statement that adds another writer's copy of the row with one token.
fn copy_row(tokens: u64, added_by: &str) -> String {
    format!(
        "INSERT INTO nearmetal.entries SELECT (json_populate_record(entries, json_build_object(
             'writer', {tokens}, 'output_tokens', {tokens}, 'added_by', {added_by}::text))).*
         FROM nearmetal.entries WHERE output_tokens = 1"
    )
}

#[test]
fn hosts_that_start_at_once_make_one_ledger_and_keep_equal_requests_apart() {
    let (url, same, start) = (database(""), record(1), Barrier::new(12));
    std::thread::scope(|scope| {
        for _ in 0..12 {
            scope.spawn(|| {
                let home = Home::sqlite().on(&url);
                start.wait();
                let ledger = home.open();
                ledger.first_attempt().unwrap();
                assert_eq!(ledger.health().error, None);
                ledger.record(same.clone());
                ledger.record(same.clone());
                ledger.close();
            });
        }
    });
    let groups = Home::sqlite().on(&url).usage(&Query::by([By::Host])).groups;
    let host = rustix::system::uname();
    assert_eq!(*groups[0].names[0].1, *host.nodename().to_string_lossy());
    assert_eq!(groups[0].figures.requests, 24);
}

#[test]
fn a_copy_of_a_home_ships_its_spool_once_and_its_own_requests_too() {
    let (url, home, session) = cluster();
    // A constraint that nothing passes keeps the requests in the spool.
    session.run("ALTER TABLE nearmetal.entries ADD CONSTRAINT closed CHECK (false)");
    home.write([record(1), record(2)]);
    let copy = Home::sqlite().on(&url);
    for file in fs::read_dir(home.path()).unwrap().map(Result::unwrap) {
        // The log is gone if its last user has closed it meanwhile.
        drop(fs::copy(file.path(), copy.path().join(file.file_name())));
    }
    session.run("ALTER TABLE nearmetal.entries DROP CONSTRAINT closed");

    let same = record(4);
    copy.write([same.clone()]);
    assert_eq!(copy.requests(), 3);
    home.write([same]);
    let total = home.usage(&Query::default()).total;
    assert_eq!((total.requests, total.output_tokens), (4, 11));
}

#[test]
fn a_refused_request_holds_up_no_other_and_is_kept() {
    let (_, home, session) = cluster();
    session.run("ALTER TABLE nearmetal.entries ADD CONSTRAINT odd CHECK (output_tokens <> 13)");
    let ledger = home.open();
    for tokens in 0..2500 {
        ledger.record(record(tokens));
    }
    wait_until(|| ledger.health().waiting == 0);
    let health = ledger.health();
    assert_eq!((health.lost, health.error), (1, None));
    assert_eq!(home.requests(), 2499);
    session.run("ALTER TABLE nearmetal.entries DROP CONSTRAINT odd");
    assert_eq!(home.requests(), 2500);
}

#[test]
fn requests_wait_in_the_spool_while_the_database_is_out_of_disk_or_of_transaction_ids() {
    for fault in ["disk_full", "program_limit_exceeded"] {
        let (_, home, session) = cluster();
        session.run(&format!(
            "CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE {fault}; END';
             CREATE TRIGGER fault BEFORE INSERT ON nearmetal.entries
             FOR EACH ROW EXECUTE FUNCTION fail()"
        ));
        let ledger = home.open();
        ledger.record(record(1));
        wait_until(|| ledger.health().error.is_some() && ledger.health().waiting == 1);
        assert!(ledger.health().error.unwrap().contains(fault));
        session.run("DROP TRIGGER fault ON nearmetal.entries");
        wait_until(|| ledger.health() == Default::default());
        assert_eq!(
            session.run("SELECT count(*) FROM nearmetal.requests"),
            ["1"]
        );
    }
}

#[test]
fn of_several_servers_the_one_that_takes_writes_is_chosen() {
    let (url, _, session) = cluster();
    let (base, primary) = url.split_once('?').unwrap();
    let standby = Server::start(&["-c fsync=off"]);
    let standby_url = standby.database("");
    let name = base.rsplit('/').next().unwrap();
    Session::new(&standby_url).run(&format!("CREATE DATABASE {name}"));
    Session::new(&standby_url).run(&format!(
        "ALTER DATABASE {name} SET default_transaction_read_only = on"
    ));
    let (_, first) = standby_url.split_once('?').unwrap();
    let home = Home::sqlite().on(&format!("{base}?{first}&{primary}"));
    home.write([record(1)]);
    assert_eq!(session.run("SELECT count(*) FROM nearmetal.entries"), ["1"]);
}

#[test]
fn newer_tables_are_refused_by_name_and_get_no_row() {
    let (_, home, session) = cluster();
    let running = home.open();
    running.first_attempt().unwrap();
    session.run("UPDATE nearmetal.format SET version = 77");
    running.record(record(1));
    wait_until(|| running.health().error.is_some());
    let read = Reader::new(&home.location).usage(&Query::default());
    for error in [
        running.health().error.unwrap(),
        home.open().first_attempt().unwrap_err().to_string(),
        read.unwrap_err().to_string(),
    ] {
        assert!(error.contains("postgres://postgres@/"), "{error}");
        assert!(error.contains("has version 77, which is newer"), "{error}");
    }
    assert_eq!(session.run("SELECT count(*) FROM nearmetal.entries"), ["0"]);
}

#[test]
fn a_reader_creates_nothing_and_another_encoding_is_refused() {
    let url = database("");
    assert_eq!(Home::sqlite().on(&url).requests(), 0);
    let schemas = Session::new(&url).run("SELECT to_regnamespace('nearmetal') IS NULL");
    assert_eq!(schemas, ["t"]);

    let home = Home::sqlite().on(&database("ENCODING 'LATIN1' TEMPLATE template0"));
    let error = Reader::new(&home.location).usage(&Query::default());
    assert!(error.unwrap_err().to_string().contains("is LATIN1"));
}

#[test]
fn the_view_has_the_columns_of_a_row() {
    let (_, home, session) = cluster();
    home.write([Record {
        duration: Duration::from_micros(1500),
        ..Record::new(UNIX_EPOCH + Duration::from_millis(1_772_323_200_123))
    }]);
    let view = session.run("SET timezone = UTC; SELECT to_json(requests) FROM nearmetal.requests");
    let view: serde_json::Value = serde_json::from_str(&view[0]).unwrap();
    let row = ledger::Row::from(home.find(&Search::latest(1)).remove(0));
    let mut row = serde_json::to_value(row).unwrap();
    row["started"] = row["started"]
        .as_str()
        .unwrap()
        .replace('Z', "+00:00")
        .into();
    assert_eq!(view, row);
}

#[test]
fn the_feed_has_the_requests_of_other_processes_once() {
    let (_, home, _) = cluster();
    let refused = Record {
        outcome: Outcome::Refused,
        ..record(0)
    };
    home.write([record(1), refused, Record::new(SystemTime::now())]);
    let own = home.open();
    let mut feed = own.feed().unwrap();
    assert_eq!(feed.poll(&[]).unwrap(), []);

    own.record(record(10));
    own.close();
    let slow = Record {
        duration: Duration::from_secs(7),
        input_tokens: 60,
        ..record(40)
    };
    home.write([slow.clone()]);
    assert_eq!(history(&mut feed), (1, 1));
    let spent = feed.poll(&N8N).unwrap().into_iter();
    assert_eq!(
        Vec::from_iter(spent.map(|it| (it.at, it.requests, it.tokens))),
        [(slow.started, 1, 0), (slow.started + slow.duration, 0, 100)]
    );
    assert_eq!([poll(&mut feed), history(&mut feed)], [(0, 0), (2, 101)]);
}

#[test]
fn the_feed_misses_no_row_that_is_committed_late() {
    let (_, home, slow) = cluster();
    home.write([record(1)]);
    let mut feed = home.open().feed().unwrap();
    feed.poll(&[]).unwrap();

    slow.run(&format!("BEGIN; {}", copy_row(10, "pg_current_xact_id()")));
    home.write([record(100)]);
    assert_eq!([poll(&mut feed), poll(&mut feed)], [(1, 100), (0, 0)]);
    slow.run("COMMIT");
    assert_eq!(history(&mut feed), (2, 101));
    assert_eq!([poll(&mut feed), poll(&mut feed)], [(1, 10), (0, 0)]);
}

#[test]
fn a_row_from_another_servers_dump_is_history_and_is_never_new() {
    let (_, home, session) = cluster();
    home.write([record(1)]);
    session.run(&copy_row(10, "(pg_current_xact_id()::text::bigint + 200)"));
    let mut feed = home.open().feed().unwrap();
    feed.poll(&[]).unwrap();
    assert_eq!(history(&mut feed), (2, 11));
    for _ in 0..201 {
        session.run("SELECT pg_current_xact_id()");
    }
    assert_eq!(poll(&mut feed), (0, 0));
}

#[test]
fn a_file_is_moved_in_once_at_either_version() {
    let (_, home, _) = cluster();
    let import = |old: &Home| {
        let imported = ledger::import(&home.location, Some(&old.file()), Some("old")).unwrap();
        (imported.read, imported.added)
    };
    let old = Home::released();
    assert_eq!([import(&old), import(&old)], [(1, 1), (1, 0)]);
    assert!(fs::read(old.file()).unwrap() == fs::read(released()).unwrap());
    assert_eq!(fs::read_dir(old.path()).unwrap().count(), 1);

    old.write((0..2500).map(record));
    assert_eq!([import(&old), import(&old)], [(2501, 2500), (2501, 0)]);
    let mut expected = old.find(&Search::latest(9999));
    expected.iter_mut().for_each(|it| it.host = "old".into());
    assert!(home.find(&Search::latest(9999)) == expected);

    // Another host's request of the same nanosecond.
    let other = Home::sqlite();
    other.write([Record::new(expected[0].started)]);
    assert_eq!(import(&other), (1, 1));
}

#[test]
fn a_home_that_turns_to_postgres_takes_its_requests_along_once() {
    let (url, _, session) = cluster();
    let home = Home::released().on(&url);
    let start = || {
        let ledger = Ledger::open(&home.location).unwrap();
        ledger.first_attempt().unwrap();
        wait_until(|| session.run("SELECT count(*) FROM nearmetal.imports") == ["1"]);
    };
    start();
    assert_eq!(home.requests(), 1);
    // What an administrator has trimmed does not come back.
    session.run("DELETE FROM nearmetal.entries");
    start();
    assert_eq!(home.requests(), 0);
}
