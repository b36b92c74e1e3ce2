//! The rows a second that one PostgreSQL takes from many hosts, and how late the hosts learn of them.
//!
//!     cargo bench --bench postgres [-- URL]
//!
//! Each host is a real ledger with a spool of its own, in this process. Without a URL it starts a
//! PostgreSQL here, with the default settings but for `max_connections`. With one, it fills that database.

#[path = "../tests/common/mod.rs"]
mod common;

use std::sync::Barrier;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use common::{Home, Server, Session};
use ledger::{By, Feed, Followed, Ledger, Query, Record};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const DURATION: Duration = Duration::from_secs(15);
const TICK: Duration = Duration::from_millis(20);
/// As in a gateway.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const CLIENTS: usize = 20;
/// The records that all hosts together may have waiting. Past that they offer no more.
const BACKLOG: usize = 40_000;

struct Case {
    hosts: usize,
    /// The rows a second that all hosts offer together. `None` is as many as are taken.
    offered: Option<usize>,
    has_limits: bool,
}

/// One poll's time, and the age of the oldest usage that it brought.
type Poll = (Duration, Option<Duration>);

fn main() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let current = Some(maximum.unwrap_or(u64::MAX).min(8192));
    setrlimit(Resource::Nofile, Rlimit { current, maximum }).unwrap();
    let given = std::env::args().find(|word| word.contains("://"));
    let server = (given.is_none()).then(|| Server::start(&["-c max_connections=250"]));

    println!(
        "| hosts | keys with limits | rows a second offered | taken | a poll, median | usage is known after, 99% |"
    );
    println!("| --: | --: | --: | --: | --: | --: |");
    let mut largest = (0, String::new());
    for (hosts, offered, has_limits) in [
        (1, None, false),
        (100, None, false),
        (100, Some(500), true),
        (100, Some(2000), true),
        (100, Some(5000), true),
        (100, Some(10_000), true),
    ] {
        let made = || server.as_ref().map(|server| server.database(""));
        let url = given.clone().or_else(made).unwrap();
        let case = Case {
            hosts,
            offered,
            has_limits,
        };
        largest = largest.max((case.run(&url), url));
    }
    let (reader, began) = (Home::sqlite().on(&largest.1), Instant::now());
    let rows = reader.usage(&Query::by([By::Client])).total.requests;
    println!("\n`usage` of {rows} rows took {:.2?}", began.elapsed());
    if server.is_some() {
        let size = format!("SELECT pg_total_relation_size('nearmetal.entries') / {rows}");
        let bytes = Session::new(&largest.1).run(&size).concat();
        println!("A row takes {bytes} bytes, with its indexes");
    }
}

impl Case {
    /// Prints the case's row, and returns the number of rows that it added.
    fn run(&self, url: &str) -> u64 {
        let reader = Home::sqlite().on(url);
        let before = reader.requests();
        let homes = Vec::from_iter((0..self.hosts).map(|_| Home::sqlite().on(url)));
        let ledgers = Vec::from_iter(homes.iter().map(Home::open));
        ledgers.iter().for_each(|it| it.first_attempt().unwrap());
        let (start, began) = (Barrier::new(self.hosts), Instant::now());
        let (recorded, polls): (u64, Vec<Poll>) = std::thread::scope(|scope| {
            let feeds = (ledgers.iter().filter_map(Ledger::feed)).filter(|_| self.has_limits);
            let pollers = Vec::from_iter(feeds.map(|feed| scope.spawn(|| follow(feed))));
            let writers = (ledgers.iter()).map(|it| scope.spawn(|| self.offer(it, &start)));
            let writers = Vec::from_iter(writers).into_iter();
            (
                writers.map(|it| it.join().unwrap()).sum(),
                (pollers.into_iter().flat_map(|it| it.join().unwrap())).collect(),
            )
        });
        let taken = recorded as f64 / began.elapsed().as_secs_f64();
        assert_eq!(
            reader.requests() - before,
            recorded,
            "each row is there once"
        );

        let (times, ages): (Vec<_>, Vec<_>) = polls.into_iter().unzip();
        println!(
            "| {} | {} | {} | {taken:.0} | {} | {} |",
            self.hosts,
            if self.has_limits { CLIENTS } else { 0 },
            (self.offered).map_or("all it takes".into(), |rate| rate.to_string()),
            percentile(times, 50),
            percentile(ages.into_iter().flatten().collect(), 99),
        );
        recorded
    }

    /// Records one host's requests, and returns their number once PostgreSQL has them all.
    fn offer(&self, ledger: &Ledger, start: &Barrier) -> u64 {
        start.wait();
        let (began, mut recorded) = (Instant::now(), 0);
        let rate = (self.offered).map_or(f64::INFINITY, |all| all as f64 / self.hosts as f64);
        while began.elapsed() < DURATION {
            let due = rate * began.elapsed().as_secs_f64();
            // A host pauses after a batch that is not full, so each needs more than one in hand.
            let room = (BACKLOG / self.hosts).max(2000);
            for _ in ledger.health().waiting..room {
                if recorded as f64 >= due {
                    break;
                }
                ledger.record(request());
                recorded += 1;
            }
            sleep(TICK);
        }
        while ledger.health().waiting > 0 {
            sleep(TICK);
        }
        recorded
    }
}

fn client(number: usize) -> String {
    format!("client-{number}")
}

/// A request that has just ended.
fn request() -> Record {
    Record {
        id: format!("req_{:024x}", fastrand::u128(..1 << 96)),
        client: client(fastrand::usize(..CLIENTS)),
        tag: "nightly".into(),
        target: "prod".into(),
        vm: "prod".into(),
        model: "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M".into(),
        route: "/v1/chat/completions".into(),
        input_tokens: fastrand::u64(500..4000),
        output_tokens: fastrand::u64(1..1000),
        first_token: Some(Duration::from_micros(fastrand::u64(..2_000_000))),
        ..Record::new(SystemTime::now())
    }
}

/// Polls as a gateway does.
fn follow(mut feed: Feed) -> Vec<Poll> {
    let (names, since) = (Vec::from_iter((0..CLIENTS).map(client)), SystemTime::now());
    let clients = Vec::from_iter(names.iter().map(|client| Followed { client, since }));
    let (began, mut polls) = (Instant::now(), Vec::new());
    // Hosts do not start in step.
    sleep(POLL_INTERVAL.mul_f64(fastrand::f64()));
    feed.poll(&[]).unwrap();
    while began.elapsed() + POLL_INTERVAL < DURATION {
        sleep(POLL_INTERVAL);
        let asked = Instant::now();
        // An overloaded database may pass a poll's time limit. The next one has longer.
        let spent = feed.poll(&clients).or_else(|_| feed.poll(&clients));
        let oldest = spent.unwrap().iter().map(|it| it.at).min();
        polls.push((asked.elapsed(), oldest.and_then(|at| at.elapsed().ok())));
    }
    polls
}

fn percentile(mut times: Vec<Duration>, percent: usize) -> String {
    times.sort();
    let time = times.get(times.len() * percent / 100);
    time.map_or_else(String::new, |time| format!("{} ms", time.as_millis()))
}
