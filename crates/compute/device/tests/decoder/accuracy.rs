//! The kernels against the same graph in F32 on the CPU.

use ggml_sys::Type;

use crate::loaded::{Loaded, Token, cards, quantize};
use crate::model::{Pass, Shape};
use crate::{ODD, SPARE, assert_close, fill_cache, random_model, text};

/// A prompt, and then a step of decoding.
fn compare(ours: &mut Loaded, reference: &mut Loaded, start: u64) {
    for tokens in [text(start..start + 18), text(start + 18..start + 20)] {
        let [found, expected] = [&mut *ours, reference].map(|it| it.logits(1, &tokens));
        assert_close(&found, &expected, (tokens.len(), ours.model.shape));
    }
}

fn check(shape: Shape, start: u64) {
    for card in cards() {
        let mut ours = random_model(shape, &card);
        let mut reference = ours.reference(SPARE);
        fill_cache(&mut ours);
        fill_cache(&mut reference);
        compare(&mut ours, &mut reference, start);
    }
}

#[test]
fn every_type_of_weights_is_read_as_ggml_reads_it() {
    let types = Vec::from_iter(Type::ALL.iter().copied().filter(|&it| cuda::has_format(it)));
    assert_eq!(types.len(), 16);
    for r#type in types {
        // Rows of 320 weights start at every alignment that their type allows.
        let is_small = r#type.block_elements() < 256;
        let shape = Shape {
            layers: 1,
            width: if is_small { 320 } else { 256 },
            heads: if is_small { 1 } else { 4 },
            kv_heads: 1,
            types: [r#type; 2],
            ..Shape::SMALL
        };
        check(shape, 0);
    }
}

#[test]
fn a_llama_and_a_qwen_are_right_early_and_late_in_the_context() {
    check(Shape::SMALL, 0);
    check(Shape { cells: 768, ..ODD }, 500);
}

#[test]
fn many_heads_share_their_keys_over_ranges_that_grow() {
    let shape = Shape {
        layers: 1,
        heads: 9,
        head_width: 64,
        streams: 2,
        cells: 5120,
        ..ODD
    };
    check(shape, 4700);
}

#[test]
fn rows_of_several_chunks_and_stages_add_up() {
    for r#type in [Type::Q6_K, Type::F16] {
        let shape = Shape {
            layers: 1,
            width: 512,
            hidden: 4096 + 512,
            types: [r#type; 2],
            ..Shape::SMALL
        };
        check(shape, 0);
    }
}

#[test]
fn the_normed_output_is_stored_too() {
    for card in cards() {
        let mut ours = random_model(Shape::SMALL, &card);
        let [expected, found] = [&mut ours.reference(SPARE), &mut ours].map(|loaded| {
            let it = loaded.prepare(0, &[&text(0..4)], &[3, 1]);
            loaded.run(&it).unwrap();
            loaded.guest.floats(it.graph[it.normed])
        });
        assert_close(&found, &expected, card);
    }
}

#[test]
fn listed_cells_and_any_mask_are_followed() {
    // Two sequences have every third cell each, backwards, with gaps in their lists.
    let cell = |sequence: u64, key: u64| 3 * (80 - key) + sequence;
    let listed = |sequence, key| {
        if key % 7 == 3 || key > 80 {
            -1
        } else {
            i32::try_from(cell(sequence, key)).unwrap()
        }
    };
    let lists = Vec::from_iter((0..2).flat_map(|it| (0..256).map(move |key| listed(it, key))));
    // A window, with a slope.
    let mask = |token: Token, key: u64| match token.position.checked_sub(key) {
        Some(distance @ ..50) => -0.125 * distance as f32,
        _ => f32::NEG_INFINITY,
    };
    for (card, count) in cards().iter().flat_map(|it| [(it, 3), (it, 12)]) {
        let pass = Pass {
            sequences: 2,
            per_sequence: count,
            keys: 256,
            outputs: 3,
            stream: None,
        };
        let tokens = [text(60..60 + count), text(5..5 + count)].concat();
        let rows = Vec::from_iter(
            (0..)
                .zip(&tokens)
                .map(|(index, it)| cell(index / count, it.position)),
        );
        let mut ours = random_model(Shape::SMALL, card);
        let [expected, found] = [&mut ours.reference(SPARE), &mut ours].map(|loaded| {
            fill_cache(loaded);
            let it = loaded.prepare_with(pass, &tokens, &rows, &[5, 0, 2], mask);
            loaded
                .guest
                .write(it.graph[it.cells.unwrap()].address, &lists)
                .unwrap();
            loaded.run(&it).unwrap()
        });
        assert_close(&found, &expected, (card, count));
    }
}

#[test]
fn outliers_far_past_f16_give_no_infinity() {
    for card in cards() {
        let mut ours = random_model(ODD, &card);
        // In each bias as long as the hidden vector, one value makes a product of 10⁸ for `down` to read.
        // From there it reaches the residual, and each later norm.
        for bias in ours
            .weights()
            .into_iter()
            .filter(|it| it.ne[..2] == [ODD.hidden, 1])
        {
            let mut values = ours.guest.floats(bias);
            values[7] = 1e4;
            ours.guest
                .write(bias.address, &quantize(bias, &values))
                .unwrap();
        }
        let mut reference = ours.reference(SPARE);
        let it = reference.prepare(0, &[&text(0..1)], &[0]);
        reference.run(&it).unwrap();
        let residual = reference.guest.floats(it.graph[it.normed - 2]);
        assert!(residual.iter().any(|it| it.abs() > 1e6));
        compare(&mut ours, &mut reference, 0);
    }
}
