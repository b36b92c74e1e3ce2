//! On the CPU, the executor gives the very bits that the device gives by itself.

use std::rc::Rc;

use control::Kernels;
use ggml_sys::Type;

use crate::file::ModelFile;
use crate::loaded::Loaded;
use crate::model::Shape;
use crate::{ODD, fill_cache, text};

fn assert_alike(shape: Shape, run: impl Fn(&mut Loaded) -> Vec<f32>) {
    let file = Rc::new(ModelFile::random(shape, u64::MAX));
    let both = [
        Loaded::in_device(&file, Kernels::Auto),
        Loaded::in_executor(&file, None),
    ];
    let [(expected, by_device), (found, by_executor)] = both.map(|mut loaded| {
        fill_cache(&mut loaded);
        let bits = Vec::from_iter(run(&mut loaded).into_iter().map(f32::to_bits));
        (bits, loaded.guest.session.meter())
    });
    assert!(found == expected && found[0] != found[1], "{shape:?}");
    assert!(by_device.engine_steps > 0 && by_executor.engine_steps == 0);
}

#[test]
fn for_every_type_of_weights() {
    for &r#type in Type::ALL
        .iter()
        .filter(|&&it| kernels::Format::of(it).is_some())
    {
        let shape = Shape {
            types: [r#type; 2],
            ..Shape::SMALL
        };
        assert_alike(shape, |it| {
            [it.logits(1, &text(0..70)), it.logits(1, &text(70..71))].concat()
        });
    }
}

#[test]
fn with_biases_norms_several_sequences_and_outputs_in_any_order() {
    assert_alike(Shape { cells: 512, ..ODD }, |loaded| {
        let it = loaded.prepare(0, &[&text(300..320), &text(7..27)], &[39, 2, 19, 2]);
        [
            loaded.run(&it).unwrap(),
            loaded.guest.floats(it.graph[it.normed]),
        ]
        .concat()
    });
}

#[test]
fn with_listed_cells_and_a_window() {
    for count in [3, 12] {
        assert_alike(Shape::SMALL, |loaded| {
            crate::run_with_listed_cells(loaded, count)
        });
    }
}

#[test]
fn with_more_outputs_than_one_step_holds() {
    let shape = Shape {
        layers: 1,
        words: 1 << 16,
        types: [Type::Q8_0; 2],
        width: 64,
        ..Shape::SMALL
    };
    assert_alike(shape, |loaded| {
        let it = loaded.prepare(0, &[&text(0..60)], &Vec::from_iter(0..60));
        loaded.run(&it).unwrap()
    });
}
