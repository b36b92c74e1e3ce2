//! Single requests, from either database, and from a file of version 1.

mod common;

use std::sync::Barrier;
use std::time::{Duration, UNIX_EPOCH};

use common::{Home, released};
use ledger::{Ledger, Outcome, Query, Reader, Record, Search, Times};
use rusqlite::Connection;
use rusqlite::types::Value;

fn record(second: u64, id: &str, client: &str, outcome: Outcome) -> Record {
    Record {
        id: id.into(),
        client: client.into(),
        outcome,
        ..Record::new(UNIX_EPOCH + Duration::from_secs(4_000_000_000 + second))
    }
}

fn with_id(id: &str) -> Search {
    Search {
        id: Some(id.into()),
        ..Search::latest(100)
    }
}

/// The rows of the view `requests`, each as its columns' names and values.
fn view(home: &Home) -> Vec<Vec<(String, Value)>> {
    let db = Connection::open(home.file()).unwrap();
    let mut select = db.prepare("SELECT * FROM requests").unwrap();
    let names = Vec::from_iter(select.column_names().map(String::from));
    let rows = select.query_map([], |row| {
        let field = |name: &String| Ok((name.clone(), row.get(name.as_str())?));
        names.iter().map(field).collect()
    });
    rows.unwrap().map(Result::unwrap).collect()
}

#[test]
fn a_record_comes_back_whole_and_is_in_the_view() {
    let ms = |ms| Some(Duration::from_millis(ms));
    let whole = Record {
        tag: "tag".into(),
        target: "target".into(),
        vm: "vm".into(),
        remote: true,
        model: "model".into(),
        route: "route".into(),
        input_tokens: 3,
        cached_tokens: 2,
        output_tokens: 1,
        first_token: ms(5),
        duration: Duration::from_millis(6),
        device: ms(7),
        times: Times {
            queue: ms(1),
            start: None,
            prompt: ms(3),
            decode: ms(4),
        },
        status: 502,
        error: "vm_died".into(),
        cause: "a line".into(),
        ..record(0, "req_1", "a", Outcome::Failed)
    };
    let homes = Home::both();
    for home in &homes {
        home.write([whole.clone()]);
        let mut found = home.find(&with_id("req_1"));
        found[0].host.clear();
        assert_eq!(found, std::slice::from_ref(&whole));
    }
    let text = |text: &str| Value::Text(text.into());
    let added = [
        ("id", text("req_1")),
        ("error", text("vm_died")),
        ("cause", text("a line")),
        ("queue_ms", Value::Real(1.0)),
        ("start_ms", Value::Null),
        ("prompt_ms", Value::Real(3.0)),
        ("decode_ms", Value::Real(4.0)),
    ];
    assert_eq!(
        view(&homes[0])[0][16..],
        added.map(|(name, value)| (name.into(), value))
    );
}

#[test]
fn a_search_keeps_the_latest_that_pass_every_filter() {
    let records = [
        record(0, "v", "a", Outcome::Failed),
        record(1, "w", "b", Outcome::Refused),
        record(2, "x", "a", Outcome::Cancelled),
        // These two began in the same nanosecond.
        record(3, "w", "a", Outcome::Ok),
        record(3, "z", "b", Outcome::Ok),
    ];
    let since = Some(records[2].started);
    for home in Home::both() {
        home.write(records.clone());
        let ids = |search| String::from_iter(home.find(&search).into_iter().map(|it| it.id));
        let errors = |search| Search {
            only_errors: true,
            ..search
        };
        let of_a = |search| Search {
            client: Some("a".into()),
            ..search
        };
        let all = Search::latest(100);
        assert_eq!(ids(Search::latest(2)), "wz");
        assert_eq!(ids(with_id("w")), "ww");
        assert_eq!(ids(with_id("W")), "");
        assert_eq!(ids(of_a(with_id("w"))), "w");
        assert_eq!(ids(errors(all.clone())), "vw");
        assert_eq!(ids(errors(of_a(Search::latest(1)))), "v");
        assert_eq!(ids(Search { since, ..all }), "xwz");
    }
}

#[test]
fn texts_are_bounded() {
    let long = "é".repeat(3000);
    let record = Record {
        error: long.clone(),
        cause: long.clone(),
        ..record(0, &long, "a", Outcome::Failed)
    };
    for home in Home::both() {
        home.write([record.clone()]);
        let found = &home.find(&Search::latest(1))[0];
        let lengths = [&found.id, &found.error, &found.cause].map(|text| text.chars().count());
        assert_eq!(lengths, [200, 500, 2000]);
    }
}

#[test]
fn version_1_is_read_and_left_as_it_is() {
    let home = Home::released();
    let usage = Reader::new(&home.location).usage(&Query::default());
    let requests = home.find(&Search::latest(100));
    assert!(!requests.is_empty());
    assert_eq!(usage.unwrap().total.requests, requests.len() as u64);
    assert_eq!(home.find(&with_id("req_1")), []);
    assert!(std::fs::read(home.file()).unwrap() == std::fs::read(released()).unwrap());
}

#[test]
fn version_1_migrates_with_every_row_while_several_open_it() {
    let home = Home::released();
    let (before, early_reader) = (view(&home), Reader::new(&home.location));
    let start = Barrier::new(4);
    std::thread::scope(|scope| {
        for second in 0..4 {
            let (home, start) = (&home, &start);
            scope.spawn(move || {
                start.wait();
                home.write([record(second, "new", "a", Outcome::Ok)]);
            });
        }
    });
    let after = view(&home);
    assert_eq!(after.len(), before.len() + 4);
    for (before, after) in before.iter().zip(&after) {
        assert_eq!(before[..], after[..before.len()]);
    }
    assert_eq!(early_reader.requests(&with_id("new")).unwrap().len(), 4);
}

#[test]
fn a_migration_that_fails_changes_nothing() {
    let home = Home::released();
    let db = Connection::open(home.file()).unwrap();
    // The name that the migration's second statement needs.
    db.execute_batch("CREATE TABLE details_by_id (x)").unwrap();
    let before = view(&home);
    let error = Ledger::open(&home.location).unwrap_err().to_string();
    assert!(error.contains("details_by_id"), "{error}");
    assert_eq!(view(&home), before);

    db.execute_batch("DROP TABLE details_by_id").unwrap();
    home.write([record(0, "new", "a", Outcome::Ok)]);
    assert_eq!(view(&home).len(), before.len() + 1);
}
