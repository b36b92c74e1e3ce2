//! Records in, sums out, through a real file and a real PostgreSQL.

mod common;

use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime};

use common::Home;
use ledger::{By, Ledger, Outcome, Prices, Query, Reader, Record, Search, Usage, parse_time};
use rusqlite::Connection;

fn record(client: &str, time: &str, output_tokens: u64) -> Record {
    Record {
        client: client.into(),
        output_tokens,
        ..Record::new(parse_time(time).unwrap())
    }
}

/// A home on each kind of database, with these records.
fn homes_with(records: impl IntoIterator<Item = Record>) -> [Home; 2] {
    let (homes, records) = (Home::both(), Vec::from_iter(records));
    homes.iter().for_each(|home| home.write(records.clone()));
    homes
}

fn connect(home: &Home) -> Connection {
    Connection::open(home.file()).unwrap()
}

fn prices(price: &str) -> Prices {
    Prices {
        input: price.parse().unwrap(),
        output: price.parse().unwrap(),
        local: Some("38".parse().unwrap()),
    }
}

#[test]
fn days_are_utc_and_until_is_exclusive() {
    let homes = homes_with([
        record("b", "2026-02-28T23:59:59.999Z", 1),
        record("b", "2026-03-01", 2),
        record("a", "2026-03-01", 4),
        record("b", "2026-03-01T23:59:59.999Z", 8),
        record("b", "2026-03-02T00:00:00Z", 16),
        record("b", "2026-03-03", 32),
    ]);
    let query = Query {
        by: vec![By::Day, By::Client],
        since: parse_time("2026-03-01").ok(),
        until: parse_time("2026-03-03").ok(),
        ..Query::default()
    };
    for home in homes {
        let rows = |query: &Query| -> Vec<_> {
            let groups = home.usage(query).groups.into_iter();
            groups
                .map(|group| {
                    let (day, client) = (&group.names[0].1, &group.names[1].1);
                    format!("{day} {client} {}", group.figures.output_tokens)
                })
                .collect()
        };
        assert_eq!(
            rows(&query),
            ["2026-03-01 a 4", "2026-03-01 b 10", "2026-03-02 b 16"]
        );
        let client = Some("a".into());
        assert_eq!(
            rows(&Query {
                client,
                ..query.clone()
            }),
            ["2026-03-01 a 4"]
        );
    }
}

#[test]
fn percentiles_leave_out_what_was_not_measured() {
    let timed = (1..=100).rev().map(|ms| Record {
        first_token: Some(Duration::from_millis(ms)),
        device: Some(Duration::from_millis(10)),
        ..record("a", "2026-03-01", 1)
    });
    let refused = (0..50).map(|_| Record {
        outcome: Outcome::Refused,
        ..record("b", "2026-03-01", 0)
    });
    let query = Query {
        by: vec![By::Client],
        ..Query::default()
    };
    for home in homes_with(timed.chain(refused)) {
        let Usage { groups, total, .. } = home.usage(&query);
        assert_eq!((total.requests, total.refused), (150, 50));
        assert_eq!(
            [total.first_token_p50_ms, total.first_token_p95_ms],
            [Some(50.0), Some(95.0)]
        );
        assert_eq!(total.device_seconds, Some(1.0));
        let never = &groups[1].figures;
        assert_eq!([never.first_token_p50_ms, never.device_seconds], [None; 2]);
    }
}

#[test]
fn a_month_of_4_2_million_tokens_against_38() {
    let homes = homes_with([
        Record {
            input_tokens: 3_000_000,
            ..record("a", "2026-03-01", 200_000)
        },
        record("b", "2026-03-31", 1_000_000),
        Record {
            remote: true,
            ..record("b", "2026-03-15", 5_000_000)
        },
    ]);
    let query = Query::default();
    for home in homes {
        let usage = home.usage(&query);
        for (price, cloud, break_even) in [("0.40/1k", 1680.0, 95_000.0), ("10/1M", 42.0, 3.8e6)] {
            let saving = prices(price).saving(&query, &usage);
            assert_eq!(saving.local_tokens, 4_200_000);
            assert_eq!(saving.cloud_cost, cloud);
            assert_eq!(saving.saving, Some(cloud - 38.0));
            assert_eq!(saving.break_even_tokens_per_month, Some(break_even));
        }
        let free = prices("0/1M").saving(&query, &usage);
        assert_eq!(free.break_even_tokens_per_month, None);
    }
}

#[test]
fn a_longer_period_pays_for_more_months() {
    let homes = homes_with([record("a", "2026-03-01", 1)]);
    let year = Query {
        since: parse_time("2026-01").ok(),
        until: parse_time("2027-01").ok(),
        ..Query::default()
    };
    for home in homes {
        let saving = prices("10/1M").saving(&year, &home.usage(&year));
        assert_eq!(format!("{:.1}", saving.months), "12.0");
        assert_eq!(saving.local_cost, Some(38.0 * saving.months));
    }
}

#[test]
fn a_lying_guest_cannot_overflow_the_sums() {
    let huge = || Record {
        tag: "é".repeat(10_000),
        ..record("a", "2026-03-01", u64::MAX)
    };
    let query = Query {
        by: vec![By::Tag],
        ..Query::default()
    };
    for home in homes_with([huge(), huge()]) {
        let usage = home.usage(&query);
        assert_eq!(usage.total.output_tokens, 2 * u64::from(u32::MAX));
        assert_eq!(usage.groups[0].names, [(By::Tag, "é".repeat(200).into())]);
    }
}

#[test]
fn a_receipt_comes_once_others_can_read_the_record() {
    for home in Home::both() {
        let ledgers = [(); 2].map(|()| home.open());
        for (count, ledger) in (1..=20).zip(ledgers.iter().cycle()) {
            net::block_on(ledger.record(Record::new(SystemTime::now())).written());
            assert_eq!(home.requests(), count);
        }
    }
}

#[test]
fn both_databases_give_the_same_answers() {
    const NAMES: [&str; 8] = ["", "a", "B", "é", "NULL", "a\0b", "'\"\\{,}%", "😀\\u0000"];
    let mut random = fastrand::Rng::with_seed(1);
    let start = parse_time("2026-03-01").unwrap();
    let records = (0..1500).map(|number| {
        let [client, tag, vm, model, target, route, id, error] =
            [(); 8].map(|()| random.choice(NAMES).unwrap().into());
        let mut time = || Some(Duration::from_micros(random.u64(..9999))).filter(|_| random.bool());
        let (first_token, device) = (time(), time());
        let outcomes = [
            Outcome::Ok,
            Outcome::Cancelled,
            Outcome::Refused,
            Outcome::Failed,
        ];
        Record {
            client,
            tag,
            vm,
            model,
            target,
            route,
            id,
            error,
            first_token,
            device,
            duration: Duration::from_micros(random.u64(..9999)),
            remote: random.bool(),
            input_tokens: random.u64(..999),
            cached_tokens: random.u64(..99),
            output_tokens: random.u64(..999),
            outcome: random.choice(outcomes).unwrap(),
            ..Record::new(start + Duration::from_secs(300) * number)
        }
    });
    let homes = homes_with(records);
    let groupings = [
        By::Client,
        By::Tag,
        By::Vm,
        By::Model,
        By::Day,
        By::Target,
        By::Route,
        By::Outcome,
    ];
    let mut found = 0;
    for _ in 0..40 {
        let mut name = || {
            random
                .choice(NAMES)
                .filter(|_| random.u8(..4) == 0)
                .map(String::from)
        };
        let [client, tag, vm, model, id] = [(); 5].map(|()| name());
        let mut hours = |hours| {
            random
                .bool()
                .then(|| start + Duration::from_secs(3600) * random.u32(hours))
        };
        let (since, until) = (hours(0..60), hours(60..130));
        let search = Search {
            id,
            client: client.clone(),
            only_errors: random.bool(),
            since,
            limit: 50,
        };
        let query = Query {
            since,
            until,
            client,
            tag,
            vm,
            model,
            ..Query::by(groupings.into_iter().filter(|_| random.u8(..5) == 0))
        };
        let [sqlite, postgres] = homes.each_ref().map(|home| {
            let mut requests = home.find(&search);
            requests.iter_mut().for_each(|it| it.host.clear());
            found += requests.len();
            format!("{:?} {requests:?}", home.usage(&query))
        });
        assert!(sqlite == postgres, "{query:?} {search:?}");
    }
    assert!(found > 1000);
}

#[test]
fn records_wait_while_they_cannot_be_written() {
    let home = Home::sqlite();
    home.write([]);
    let ledger = home.open();
    let fault = "CREATE TRIGGER fault BEFORE INSERT ON entries
                 BEGIN SELECT raise(ABORT, 'no room'); END";
    connect(&home).execute_batch(fault).unwrap();
    let now = SystemTime::now();
    for micros in 0..50_003 {
        ledger.record(Record::new(now + Duration::from_micros(micros)));
    }
    ledger.close();
    let health = ledger.health();
    assert_eq!((health.waiting, health.lost), (50_000, 3));
    assert!(health.error.unwrap().contains("no room"));

    connect(&home).execute_batch("DROP TRIGGER fault").unwrap();
    ledger.close();
    assert_eq!(ledger.health().error, None);
    assert_eq!(home.usage(&Query::default()).total.requests, 50_000);
}

#[test]
fn the_file_is_private_and_a_newer_one_is_refused() {
    let home = Home::sqlite();
    home.write([]);
    let stat = home.file().metadata().unwrap();
    assert_eq!(stat.permissions().mode() & 0o777, 0o600);
    connect(&home)
        .execute_batch("PRAGMA user_version = 3")
        .unwrap();
    for error in [
        Ledger::open(&home.location).unwrap_err(),
        Reader::new(&home.location)
            .usage(&Query::default())
            .unwrap_err(),
    ] {
        assert!(error.to_string().contains("has version 3"), "{error}");
    }
}
