//! Our CUDA kernels against the same graph in F32 on the CPU.

use ggml_sys::Type;
use zerocopy::IntoBytes;

use crate::file::ModelFile;
use crate::guest::floats;
use crate::loaded::Loaded;
use crate::model::Shape;
use crate::running::cards;
use crate::{ODD, assert_close, fill_cache, random_model, run_with_listed_cells, text};

/// A prompt, and then a step of decoding.
fn compare(ours: &mut Loaded, reference: &mut Loaded, start: u64) {
    for tokens in [text(start..start + 18), text(start + 18..start + 20)] {
        let [found, expected] = [&mut *ours, reference].map(|it| it.logits(1, &tokens));
        assert_close(&found, &expected, (tokens.len(), ours.model.shape));
    }
}

fn check(shape: Shape, start: u64) {
    for card in cards() {
        let mut ours = random_model(shape, Some(&card));
        let mut reference = ours.reference();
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
        let mut ours = random_model(Shape::SMALL, Some(&card));
        let [expected, found] = [&mut ours.reference(), &mut ours].map(|loaded| {
            let it = loaded.prepare(0, &[&text(0..4)], &[3, 1]);
            loaded.run(&it).unwrap();
            loaded.guest.floats(it.graph[it.normed])
        });
        assert_close(&found, &expected, card);
    }
}

#[test]
fn listed_cells_and_a_window_are_followed() {
    for (card, count) in cards().iter().flat_map(|it| [(it, 3), (it, 12)]) {
        let mut ours = random_model(Shape::SMALL, Some(card));
        let [expected, found] = [&mut ours.reference(), &mut ours].map(|loaded| {
            fill_cache(loaded);
            run_with_listed_cells(loaded, count)
        });
        assert_close(&found, &expected, (card, count));
    }
}

#[test]
fn outliers_far_past_f16_give_no_infinity() {
    for card in cards() {
        let file = ModelFile::random(ODD, u64::MAX);
        // In each bias as long as the hidden vector, one value makes a product of 10⁸ for `down` to read.
        // From there it reaches the residual, and each later norm.
        for bias in file
            .weights()
            .into_iter()
            .filter(|it| it.ne[..2] == [ODD.hidden, 1])
        {
            let mut values = floats(&file.read(bias));
            values[7] = 1e4;
            file.write(bias, values.as_bytes());
        }
        let mut ours = Loaded::in_executor(&file.into(), Some(&card));
        let mut reference = ours.reference();
        let it = reference.prepare(0, &[&text(0..1)], &[0]);
        reference.run(&it).unwrap();
        let residual = reference.guest.floats(it.graph[it.normed - 2]);
        assert!(residual.iter().any(|it| it.abs() > 1e6));
        compare(&mut ours, &mut reference, 0);
    }
}
