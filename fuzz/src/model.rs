//! The attached file: a few weights of every type that we or some CPU of ggml's repack.

use std::fs::{self, File};
use std::path::Path;
use std::sync::LazyLock;

use control::TensorLocation;
use control::{Attachment, Kernels};
use device::pack;
use ggml_sys::Type::{self, *};
use wire::message::Address;
use zerocopy::FromZeros;

use crate::case::{Entry, FILE, NOISE, repeat};

const TYPES: [Type; 16] = [
    F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS,
    MXFP4,
];
const SHAPES: [[u64; 4]; 4] = [
    [256, 16, 1, 1],
    [768, 40, 1, 1],
    [256, 8, 8, 1],
    [512, 24, 4, 1],
];

/// The file's weights, in order.
pub static WEIGHTS: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    let mut next = Address {
        buffer: FILE,
        offset: 0,
    };
    let kinds = TYPES
        .into_iter()
        .flat_map(|r#type| SHAPES.map(|ne| (r#type, ne)));
    kinds
        .map(|(r#type, ne)| {
            let mut weight = Entry::new_zeroed();
            (
                weight.tensor.r#type,
                weight.tensor.ne,
                weight.tensor.address,
            ) = (r#type as u32, ne, next);
            weight.pack();
            next = next.plus(weight.span().next_multiple_of(32) as usize);
            weight
        })
        .collect()
});

pub fn size() -> u64 {
    WEIGHTS
        .last()
        .map_or(0, |last| last.tensor.address.offset + last.span())
}

pub fn write(dir: &Path, kernels: Kernels) -> Attachment {
    let (path, packed) = (dir.join("model"), dir.join("pack"));
    fs::write(&path, repeat(NOISE, size() as usize)).unwrap();
    let weights = WEIGHTS.iter().map(|Entry { tensor, .. }| TensorLocation {
        offset: tensor.address.offset,
        r#type: tensor.r#type,
        dims: tensor.ne[..3].into(),
    });
    pack::write(
        &crate::engine(),
        &path,
        weights.collect(),
        kernels,
        File::create(&packed).unwrap(),
    )
    .unwrap();
    Attachment {
        path,
        pack: Some(packed),
    }
}
