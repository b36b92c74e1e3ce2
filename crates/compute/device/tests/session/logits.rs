//! Reads of logits, with their rankings.

use device::Error;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use wire::message::{Address, Candidate, Draw, Handle, MAX_LOGIT_ROWS, Ranking, ReadLogits};
use zerocopy::{FromBytes, IntoBytes};

use crate::builder::MEMORY;
use crate::guest::{Guest, SIZE, assert_refused, at, encode};

fn read(guest: &mut Guest, from: Address, size: u64, rows: usize) -> Result<Vec<u8>, Error> {
    let draws = vec![Draw::GREEDY; rows];
    guest.request(&encode(ReadLogits { from, size }, draws.as_bytes()))
}

fn rankings(logits: &[f32], rows: usize) -> Vec<Ranking> {
    let (mut guest, from, size) = (Guest::new(), at(MEMORY, 1), size_of_val(logits));
    guest.write(from, logits).unwrap();
    let reply = read(&mut guest, from, size as u64, rows).unwrap();
    assert_eq!(reply.len(), size + rows * size_of::<Ranking>());
    assert_eq!(&reply[..size], logits.as_bytes());
    let rankings = reply[size..].chunks(size_of::<Ranking>());
    rankings.flat_map(Ranking::read_from_bytes).collect()
}

#[test]
fn a_nan_leaves_only_its_own_row_unranked() {
    let mut logits = Vec::from_iter((0..300u16).map(f32::from));
    (logits[3], logits[199]) = (f32::NAN, -f32::NAN);
    let rankings = rankings(&logits, 3);
    assert!(
        rankings[..2]
            .as_flattened()
            .iter()
            .all(|&it| it == Candidate::NONE)
    );
    assert_eq!((rankings[2][0].token, rankings[2][0].logit()), (99, 299.0));
}

#[test]
fn logits_are_whole_rows_within_their_buffer_and_one_reply() {
    let (mut guest, start) = (Guest::new(), at(MEMORY, 0));
    let too_many = MAX_LOGIT_ROWS + 1;
    for (size, rows) in [
        (0, 0),
        (0, 1),
        (8, 0),
        (6, 1),
        (12, 2),
        (4 * too_many as u64, too_many),
        (u64::MAX - 3, 1),
    ] {
        assert_refused(read(&mut guest, start, size, rows), "rows of logits");
    }
    let large = at(guest.allocate(8 << 20), 0);
    assert_refused(read(&mut guest, large, 8 << 20, 1), "rows of logits");
    assert_refused(
        read(&mut guest, at(MEMORY, SIZE - 3), 4, 1),
        "rule on extent:",
    );
    assert_refused(
        read(&mut guest, at(MEMORY, u64::MAX - 1), 4, 1),
        "rule on extent:",
    );
    assert_refused(read(&mut guest, at(Handle(99), 0), 4, 1), "rule on handle:");
    read(&mut guest, start, SIZE, MAX_LOGIT_ROWS).unwrap();
}

fn logit() -> impl Strategy<Value = f32> {
    prop_oneof![
        200 => -20f32..20.0,
        10 => (18..22i8).prop_map(f32::from),
        1 => prop::sample::select(&[0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY][..]),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(48) })]

    #[test]
    fn a_ranking_is_the_start_of_the_sorted_row(
        row in prop_oneof![1..130usize, 4000..20_000usize].prop_flat_map(|n| prop::collection::vec(logit(), n)),
    ) {
        let mut sorted = Vec::from_iter((0..).zip(&row).map(|(token, it)| Candidate { token, logit: it.to_bits() }));
        sorted.sort_by(|a, b| b.logit().total_cmp(&a.logit()));
        let ranking = rankings(&row, 1)[0];
        sorted.resize(ranking.len(), Candidate::NONE);
        prop_assert_eq!(&ranking[..], sorted);
    }
}
