//! A token's logits follow from the tokens before it, bit for bit.

use wire::message::Fill;

use crate::loaded::{Loaded, Token};
use crate::model::Shape;
use crate::running::all_hardware;
use crate::{ODD, fill_cache, random_model, text};

fn bits(logits: Vec<f32>) -> Vec<u32> {
    assert!(logits.iter().all(|it| it.is_finite()) && logits[0] != logits[1]);
    logits.into_iter().map(f32::to_bits).collect()
}

fn in_pieces(loaded: &mut Loaded, mut tokens: &[Token], lengths: &[usize]) -> Vec<u32> {
    fill_cache(loaded);
    let piece = |&length: &usize| bits(loaded.logits(0, tokens.split_off(..length).unwrap()));
    lengths.iter().flat_map(piece).collect()
}

#[test]
fn it_does_not_matter_how_a_prompt_is_cut_or_whether_it_is_decoded() {
    for (shape, card) in [Shape::SMALL, ODD]
        .into_iter()
        .flat_map(|it| all_hardware().into_iter().map(move |card| (it, card)))
    {
        let mut loaded = random_model(
            Shape {
                cells: 768,
                ..shape
            },
            card.as_ref(),
        );
        // They cross the end of a range of keys, and are enough for each size of tile.
        let tokens = text(440..440 + 130);
        let whole = in_pieces(&mut loaded, &tokens, &[130]);
        let cut = in_pieces(&mut loaded, &tokens, &[1, 50, 17, 3, 1, 9, 16, 33]);
        assert!(whole == cut, "{card:?}, {shape:?}");
    }
}

#[test]
fn a_prompt_without_outputs_fills_the_cache_alike() {
    for card in all_hardware() {
        let mut loaded = random_model(Shape::SMALL, card.as_ref());
        let tokens = text(0..24);
        let last = loaded.prepare(0, &[&tokens], &[23]);
        let whole = bits(loaded.run(&last).unwrap());
        for piece in [&tokens[..20], &tokens[20..23]] {
            let it = loaded.prepare(1, &[piece], &[]);
            loaded.guest.run(0).unwrap();
            assert_eq!(it.graph[it.logits].ne[1], 0);
        }
        assert_eq!(bits(loaded.logits(1, &tokens[23..])), whole);
    }
}

#[test]
fn neighbours_in_a_batch_change_nothing_even_if_they_are_nan() {
    for card in all_hardware() {
        let shape = Shape {
            streams: 18,
            cells: 512,
            ..Shape::SMALL
        };
        let mut loaded = random_model(shape, card.as_ref());
        fill_cache(&mut loaded);
        for &table in &loaded.model.cache {
            let table = loaded.model.leaves[table];
            let (to, size) = (table.address, table.nb[1] * shape.cells);
            loaded
                .guest
                .send(Fill {
                    to,
                    size,
                    value: 0xff,
                })
                .unwrap();
        }
        let sequences = Vec::from_iter((0..18).map(|it| text(40 + 25 * it..41 + 25 * it)));
        let sequences = Vec::from_iter(sequences.iter().map(Vec::as_slice));
        let alone = bits(loaded.logits(1, sequences[1]));
        for count in [2, 8, 16, 18] {
            let it = loaded.prepare(0, &sequences[..count], &[1, 0]);
            let mut ours = loaded.run(&it).unwrap();
            assert!(ours.split_off(alone.len()).iter().all(|it| it.is_nan()));
            assert!(bits(ours) == alone, "{card:?}, in a batch of {count}");
        }
    }
}
