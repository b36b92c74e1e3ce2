//! Attached files, and their repacked copies.

use std::fs::{self, File};
use std::path::PathBuf;

use control::TensorLocation;
use control::{Attachment, Kernels};
use device::Error;
use device::pack;
use ggml_sys::Op;
use ggml_sys::Type::{F32, I32, Q4_0};
use ggml_sys::backend::USAGE_COMPUTE;
use strum::VariantArray;
use tempfile::TempDir;
use wire::message::{CopyBytes, Fill, Load, SetUsage};

use crate::builder::{Builder, FILE, MEMORY};
use crate::guest::{Guest, assert_refused, at, engine};

const COLUMNS: u64 = 64;
const ROWS: u64 = 8;
const EXPERTS: u64 = 4;
/// The file is a header, a matrix, and a stack of experts.
const MATRIX: u64 = 96;
const MATRIX_BYTES: u64 = ROWS * COLUMNS / 32 * 18;
const STACK: u64 = MATRIX + MATRIX_BYTES;
const LENGTH: u64 = STACK + EXPERTS * MATRIX_BYTES;

/// Small whole numbers, which Q4_0 holds exactly. Rows are counted through the whole file.
#[derive(Clone, Copy)]
struct Values(u64);

impl Values {
    fn code(self, row: u64, column: u64) -> u8 {
        ((row * column + row / 3 + column * self.0 + self.0) % 16)
            .try_into()
            .unwrap()
    }

    fn row(self, row: u64) -> impl Iterator<Item = f32> {
        (0..COLUMNS).map(move |column| f32::from(self.code(row, column)) - 8.)
    }

    fn file(self) -> Vec<u8> {
        const HALF_ONE: u16 = 0x3c00;
        let mut bytes = vec![b'#'; MATRIX.try_into().unwrap()];
        for row in 0..(1 + EXPERTS) * ROWS {
            for block in (0..COLUMNS).step_by(32) {
                bytes.extend(HALF_ONE.to_ne_bytes());
                bytes.extend(
                    (block..block + 16).map(|at| self.code(row, at) | self.code(row, at + 16) << 4),
                );
            }
        }
        bytes
    }

    /// The product of the file's matrix number `matrix` with a token.
    fn times(self, matrix: u64, number: u8) -> impl Iterator<Item = f32> {
        let dot = move |row| self.row(row).zip(token(number)).map(|(w, x)| w * x).sum();
        (matrix * ROWS..(matrix + 1) * ROWS).map(dot)
    }
}

/// A token's input. Each block peaks at 127, so that it too is quantised exactly.
fn token(number: u8) -> impl Iterator<Item = f32> {
    let element = move |column: u8| {
        if column.is_multiple_of(32) {
            127
        } else {
            (column + number) % 11
        }
    };
    (0..COLUMNS.try_into().unwrap()).map(element).map(f32::from)
}

const VALUES: Values = Values(1);
const OTHERS: Values = Values(2);

struct Model(TempDir, Kernels);

impl Model {
    /// A file of [`VALUES`], with a pack of `packed`. If they differ, results show which was read.
    fn new(packed: Values, kernels: Kernels) -> Self {
        let model = Self(tempfile::tempdir().unwrap(), kernels);
        fs::write(model.path(), packed.file()).unwrap();
        let weights = [
            (STACK, vec![COLUMNS, ROWS, EXPERTS]),
            (MATRIX, vec![COLUMNS, ROWS]),
        ]
        .map(|(offset, dims)| TensorLocation {
            offset,
            r#type: Q4_0 as u32,
            dims,
        });
        pack::write(
            &engine(),
            &model.path(),
            weights.into(),
            kernels,
            File::create(model.pack()).unwrap(),
        )
        .unwrap();
        fs::write(model.path(), VALUES.file()).unwrap();
        model
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("model")
    }

    fn pack(&self) -> PathBuf {
        self.0.path().join("pack")
    }

    /// A guest that has mapped the file, less its header, as [`FILE`].
    fn guest(&self, pack: Option<PathBuf>) -> Result<Guest, Error> {
        let mut guest = Guest::with(
            self.1,
            vec![Attachment {
                path: self.path(),
                pack,
            }],
        )?;
        assert_eq!(guest.map(0, MATRIX, LENGTH - MATRIX)?, FILE);
        Ok(guest)
    }

    fn packed_guest(&self) -> Guest {
        self.guest(Some(self.pack())).unwrap()
    }
}

/// Multiplies the matrix, which is tensor 0, by some tokens.
fn product(guest: &mut Guest, tokens: u8) -> Builder {
    let mut graph = Builder::default();
    let matrix = graph.weight(Q4_0, &[COLUMNS, ROWS]);
    let values: Vec<_> = (0..tokens).flat_map(token).collect();
    let x = guest.input(&mut graph, F32, &[COLUMNS, tokens.into()], &values);
    graph.node(Op::MulMat, &[matrix, x], F32, &[ROWS, tokens.into()]);
    graph
}

#[track_caller]
fn assert_multiplies(guest: &mut Guest, values: Values) {
    // One token, and more than four, take different kernels.
    for tokens in [1, 5] {
        let graph = product(guest, tokens);
        let expected: Vec<_> = (0..tokens)
            .flat_map(|token| values.times(0, token))
            .collect();
        assert_eq!(guest.compute(&graph).unwrap(), expected);
    }
}

#[test]
fn a_range_lies_in_an_attached_file() {
    let mut guest = Model::new(VALUES, Kernels::Auto).guest(None).unwrap();
    let range = guest.map(0, MATRIX - 2, 4).unwrap();
    assert_eq!(guest.read(at(range, 0), 4).unwrap(), b"##\x00\x3c");
    assert_refused(guest.read(at(range, 1), 4), "rule on extent:");
    for (offset, size) in [(0, LENGTH + 1), (LENGTH, 1), (u64::MAX, 2), (2, u64::MAX)] {
        assert_refused(guest.map(0, offset, size), "rule on extent:");
    }
    assert_refused(guest.map(1, 0, 1), "no file 1 is attached");
}

#[test]
fn a_load_lies_in_its_file_and_in_a_writable_buffer() {
    let mut guest = Model::new(VALUES, Kernels::Auto).packed_guest();
    let small = guest.allocate(4);
    let mut load = |buffer, file, offset, size| {
        let to = at(buffer, 0);
        guest.send(Load {
            to,
            file,
            offset,
            size,
        })
    };
    load(small, 0, MATRIX - 2, 4).unwrap();
    for (offset, size) in [(0, 5), (LENGTH - 1, 2), (u64::MAX, 2)] {
        assert_refused(load(small, 0, offset, size), "rule on extent:");
    }
    assert_refused(load(small, 1, 0, 1), "no file 1 is attached");
    assert_refused(load(FILE, 0, 0, 1), "rule on read-only:");
    assert_eq!(guest.read(at(small, 0), 4).unwrap(), b"##\x00\x3c");
}

#[test]
fn a_file_is_never_written() {
    let model = Model::new(VALUES, Kernels::Auto);
    let mut guest = model.packed_guest();
    let (to, from, size) = (at(FILE, 0), at(MEMORY, 0), LENGTH - MATRIX);
    guest
        .send(CopyBytes {
            from: to,
            to: from,
            size,
        })
        .unwrap();
    // A usage is a hint, and grants nothing.
    guest
        .send(SetUsage {
            buffer: FILE,
            usage: USAGE_COMPUTE.into(),
        })
        .unwrap();
    let words = "rule on read-only:";
    assert_refused(guest.write(to, b"evil"), words);
    assert_refused(guest.send(Fill { to, size, value: 0 }), words);
    assert_refused(guest.send(CopyBytes { from, to, size }), words);

    let mut graph = product(&mut guest, 1);
    graph[2].address = to;
    assert_refused(guest.define(0, &graph), words);
    graph.tensors.pop();
    let ids = graph.leaf(I32, &[1]);
    graph.in_place(Op::SetRows, &[1, ids, 0], 0);
    assert_refused(guest.define(0, &graph), words);

    assert_multiplies(&mut guest, VALUES);
    assert_eq!(fs::read(model.path()).unwrap(), VALUES.file());
}

#[test]
fn a_repacked_product_agrees_with_the_plain_one() {
    for &kernels in Kernels::VARIANTS {
        let model = Model::new(VALUES, kernels);
        assert_multiplies(&mut model.guest(None).unwrap(), VALUES);
        assert_multiplies(&mut model.packed_guest(), VALUES);
    }
}

#[test]
fn one_weight_is_multiplied_from_the_pack_and_gathered_from_the_file() {
    for &kernels in Kernels::VARIANTS {
        let mut guest = Model::new(OTHERS, kernels).packed_guest();
        let mut graph = product(&mut guest, 1);
        let ids = guest.input(&mut graph, I32, &[1], &[5]);
        graph.node(Op::GetRows, &[0, ids], F32, &[COLUMNS]);
        assert_eq!(
            guest.compute(&graph).unwrap(),
            Vec::from_iter(VALUES.row(5))
        );
        assert_eq!(guest.floats(graph[2]), Vec::from_iter(OTHERS.times(0, 0)));
    }
}

#[test]
fn a_weight_in_another_shape_comes_from_the_file() {
    for &kernels in Kernels::VARIANTS {
        let mut guest = Model::new(OTHERS, kernels).packed_guest();
        let mut graph = Builder::default();
        let taller = graph.weight(Q4_0, &[COLUMNS, 2 * ROWS]);
        let x = guest.input(&mut graph, F32, &[COLUMNS], &Vec::from_iter(token(0)));
        graph.node(Op::MulMat, &[taller, x], F32, &[2 * ROWS]);
        let expected = Vec::from_iter(VALUES.times(0, 0).chain(VALUES.times(1, 0)));
        assert_eq!(guest.compute(&graph).unwrap(), expected);
    }
}

#[test]
fn the_top_rows_of_a_weight_come_from_our_pack() {
    let mut guest = Model::new(OTHERS, Kernels::Auto).packed_guest();
    for (first, values) in [(0, OTHERS), (1, VALUES)] {
        let mut graph = Builder::default();
        let rows = graph.weight(Q4_0, &[COLUMNS, 3]);
        graph[rows].address.offset = first * MATRIX_BYTES / ROWS;
        let x = guest.input(&mut graph, F32, &[COLUMNS], &Vec::from_iter(token(0)));
        graph.node(Op::MulMat, &[rows, x], F32, &[3]);
        let expected = values.times(0, 0).skip(first.try_into().unwrap()).take(3);
        assert_eq!(guest.compute(&graph).unwrap(), Vec::from_iter(expected));
    }
}

#[test]
fn repacked_experts_are_in_range_and_named_once() {
    for &kernels in Kernels::VARIANTS {
        let mut guest = Model::new(OTHERS, kernels).packed_guest();
        let mut graph = Builder::default();
        let stack = graph.weight(Q4_0, &[COLUMNS, ROWS, EXPERTS]);
        graph[stack].address.offset = STACK - MATRIX;
        let x = guest.input(&mut graph, F32, &[COLUMNS], &Vec::from_iter(token(0)));
        let scores = guest.input(&mut graph, F32, &[EXPERTS], &[2f32, 3., 4., 1.]);
        let ranking = graph.node(Op::Argsort, &[scores], I32, &[EXPERTS]);
        let ids = graph.head(ranking, 2);
        let mut faked = graph.clone();
        graph.node(Op::MulMatId, &[stack, x, ids], F32, &[ROWS, 2]);
        let chosen =
            |a: u64, b: u64| Vec::from_iter(OTHERS.times(1 + a, 0).chain(OTHERS.times(1 + b, 0)));
        assert_eq!(guest.compute(&graph).unwrap(), chosen(3, 0));

        let forged = guest.input(&mut faked, I32, &[2], &[1, 2]);
        let copy = faked.node(Op::Dup, &[forged], I32, &[2]);
        faked[copy].address = faked[ids].address;
        faked.node(Op::MulMatId, &[stack, x, ids], F32, &[ROWS, 2]);
        assert_eq!(guest.compute(&faked).unwrap(), chosen(1, 2));
        for (values, words) in [
            ([1, 1], "names expert 1 twice"),
            ([1, 4], "4 is outside 0..4"),
        ] {
            guest.write(faked[forged].address, &values).unwrap();
            assert_refused(guest.run(0), words);
        }
    }
}

#[test]
fn a_damaged_pack_is_named() {
    let model = Model::new(VALUES, Kernels::Auto);
    let whole = fs::read(model.pack()).unwrap();
    let (body, magic) = (&whole[..whole.len() - 16], &control::PACK_MAGIC);
    let counting = |entries: u64| [body, &entries.to_ne_bytes(), magic].concat();
    for damaged in [
        whole[..whole.len() - 8].into(),
        magic.into(),
        counting(1000),
        counting(u64::MAX),
    ] {
        fs::write(model.pack(), damaged).unwrap();
        let error = model.guest(Some(model.pack())).err();
        assert!(
            matches!(&error, Some(Error::Weights(::weights::Error::Pack(path))) if *path == model.pack()),
            "{error:?}"
        );
    }
}

#[test]
fn a_damaged_entry_leaves_its_weight_to_the_file() {
    for &kernels in Kernels::VARIANTS {
        const ENTRY: usize = 56;
        let model = Model::new(OTHERS, kernels);
        assert_multiplies(&mut model.packed_guest(), OTHERS);
        let whole = fs::read(model.pack()).unwrap();
        let entry = whole.len() - 16 - 2 * ENTRY;
        // The matrix's rows, type and layout; then its start: misaligned, past the end, and far past it.
        for (field, byte) in [(16, 4), (40, 99), (44, 99), (48, 1), (49, 16), (55, 0xff)] {
            let mut damaged = whole.clone();
            damaged[entry + field] = byte;
            fs::write(model.pack(), damaged).unwrap();
            assert_multiplies(&mut model.packed_guest(), VALUES);
        }
    }
}
