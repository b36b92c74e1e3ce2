//! A model with random weights in a session, and the passes that llama.cpp would send it.

use std::ffi::c_void;
use std::path::PathBuf;
use std::ptr::null;
use std::sync::LazyLock;

use control::{DeviceConfig, GpuConfig, GpuLibrary, Kernels};
use device::{Error, Session};
use ggml_sys::{Op, Type};
use half::f16;
use libloading::{Library, library_filename};
use wire::message::{CopyBytes, Tensor};

use crate::builder::{Builder, MEMORY};
use crate::guest::{self, Guest};
use crate::model::{Model, Pass, PassGraph, Shape};

/// The GPUs that `NEARMETAL_TEST_CUDA` lists: drivers, each perhaps with `,portable` for the sm_80 path.
pub fn cards() -> Vec<GpuLibrary> {
    let list = std::env::var("NEARMETAL_TEST_CUDA").expect("`make test` sets NEARMETAL_TEST_CUDA");
    list.split(':').map(guest::gpu_library).collect()
}

pub struct Loaded {
    pub guest: Guest,
    pub model: Model,
}

/// One token of a pass. It attends to the cells of its stream up to its position.
#[derive(Clone, Copy, Debug)]
pub struct Token {
    pub word: i32,
    pub position: u64,
}

impl Loaded {
    /// A model of zeros, on a GPU or on the engine's CPU kernels. `spare` bytes follow it, for its graphs.
    pub fn empty(shape: Shape, card: Option<&GpuLibrary>, spare: u64) -> Self {
        let (model, memory_quota) = (Model::new(shape), u64::MAX);
        let config = DeviceConfig {
            memory_quota,
            gpu: card.cloned().map(|library| GpuConfig {
                library,
                memory_quota,
            }),
            ..guest::config(Kernels::Engine, Vec::new())
        };
        let session = Session::new(&config, None).unwrap();
        let (mut guest, last) = (Guest { session }, model.leaves[model.leaves.last()]);
        assert_eq!(
            guest.allocate(last.address.offset + last.nb[3] + spare),
            MEMORY
        );
        Self { guest, model }
    }

    /// Gives each weight random values. Past `most_rows`, a matrix repeats itself.
    pub fn randomize(&mut self, most_rows: u64) {
        let mut random = fastrand::Rng::with_seed(1);
        for tensor in self.weights() {
            let [columns, rows, ..] = tensor.ne;
            // Gains lie about 1, and a matrix keeps the size of its input.
            let (mean, spread) = if rows == 1 {
                (1.0, 0.5)
            } else {
                (0.0, (3.0 / columns as f32).sqrt())
            };
            let values = (0..columns * rows.min(most_rows))
                .map(|_| mean + spread * (2.0 * random.f32() - 1.0));
            let bytes = quantize(tensor, &Vec::from_iter(values));
            self.guest.write(tensor.address, &bytes).unwrap();
            let mut done = bytes.len() as u64;
            while let size @ 1.. = done.min(tensor.nb[2] - done) {
                let (from, to) = (
                    tensor.address,
                    guest::at(MEMORY, tensor.address.offset + done),
                );
                self.guest.send(CopyBytes { from, to, size }).unwrap();
                done += size;
            }
        }
    }

    pub fn weights(&self) -> Vec<Tensor> {
        let all = (0..).zip(&self.model.leaves.tensors);
        all.filter(|it| !self.model.cache.contains(&it.0))
            .map(|it| *it.1)
            .collect()
    }

    /// The same model in F32 on the CPU, where no input is rounded. ggml unpacks the weights.
    pub fn reference(&mut self, spare: u64) -> Self {
        let shape = Shape {
            types: [Type::F32; 2],
            ..self.model.shape
        };
        let mut reference = Self::empty(shape, None, spare);
        let mut unpacker = Self::empty(Shape::SMALL, None, 64 << 20).guest;
        for (from, to) in self.weights().into_iter().zip(reference.weights()) {
            let (bytes, shape) = (
                self.guest.read(from.address, from.nb[2]).unwrap(),
                &from.ne[..2],
            );
            let mut graph = Builder::default();
            let table = unpacker.input(
                &mut graph,
                Type::from_raw(from.r#type).unwrap(),
                shape,
                &bytes,
            );
            let all = Vec::from_iter(0..i32::try_from(shape[1]).unwrap());
            let all = unpacker.input(&mut graph, Type::I32, &shape[1..], &all);
            graph.node(Op::GetRows, &[table, all], Type::F32, shape);
            reference
                .guest
                .write(to.address, &unpacker.compute(&graph).unwrap())
                .unwrap();
        }
        reference
    }

    /// Defines a pass of these sequences in slot 0, from `stream` on, and writes its inputs.
    pub fn prepare(&mut self, stream: u64, sequences: &[&[Token]], picks: &[i32]) -> PassGraph {
        let (tokens, cells) = (sequences.concat(), self.model.shape.cells);
        let pass = Pass {
            sequences: sequences.len() as u64,
            per_sequence: sequences[0].len() as u64,
            keys: tokens
                .iter()
                .map(|it| (it.position + 1).next_multiple_of(256))
                .max()
                .unwrap(),
            outputs: picks.len() as u64,
            stream: Some(stream),
        };
        let row =
            |(index, it): (u64, &Token)| (stream + index / pass.per_sequence) * cells + it.position;
        let rows = Vec::from_iter((0..).zip(&tokens).map(row));
        self.prepare_with(pass, &tokens, &rows, picks, |token, key| {
            if key <= token.position {
                0.0
            } else {
                f32::NEG_INFINITY
            }
        })
    }

    pub fn prepare_with(
        &mut self,
        pass: Pass,
        tokens: &[Token],
        rows: &[u64],
        picks: &[i32],
        mask: impl Fn(Token, u64) -> f32,
    ) -> PassGraph {
        let (it, guest, mask) = (self.model.graph(pass), &mut self.guest, &mask);
        let words = Vec::from_iter(tokens.iter().map(|it| it.word));
        let positions = Vec::from_iter(tokens.iter().map(|it| i32::try_from(it.position).unwrap()));
        let masks = tokens
            .iter()
            .flat_map(|&token| (0..pass.keys).map(move |key| mask(token, key)));
        let masks = Vec::from_iter(masks.map(|it| f16::from_f32(it).to_bits()));
        guest.write(it.graph[it.words].address, &words).unwrap();
        guest
            .write(it.graph[it.positions].address, &positions)
            .unwrap();
        guest.write(it.graph[it.rows].address, rows).unwrap();
        guest.write(it.graph[it.mask].address, &masks).unwrap();
        guest.write(it.graph[it.picks].address, picks).unwrap();
        guest.define(0, &it.graph).unwrap();
        it
    }

    /// Runs the pass in slot 0, and returns its logits.
    pub fn run(&mut self, it: &PassGraph) -> Result<Vec<f32>, Error> {
        self.guest.run(0)?;
        assert_eq!(self.guest.session.meter().graphs_moved, 0);
        Ok(self.guest.floats(it.graph[it.logits]))
    }

    /// The logits of every token of one sequence.
    pub fn logits(&mut self, stream: u64, tokens: &[Token]) -> Vec<f32> {
        let all = Vec::from_iter(0..i32::try_from(tokens.len()).unwrap());
        let it = self.prepare(stream, &[tokens], &all);
        self.run(&it).unwrap()
    }
}

/// Whole rows of `tensor`'s type, from ggml's quantiser.
pub fn quantize(tensor: Tensor, values: &[f32]) -> Vec<u8> {
    type Quantize = extern "C" fn(u32, *const f32, *mut u8, u64, u64, u64, *const c_void) -> usize;
    static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
        let path = PathBuf::from_iter([guest::engine(), library_filename("ggml-base").into()]);
        // SAFETY: the sessions load it too.
        unsafe { Library::new(path) }.unwrap()
    });
    // SAFETY: that is the function's type.
    let quantize = unsafe { LIBRARY.get::<Quantize>(b"ggml_quantize_chunk") }.unwrap();
    let (columns, rows) = (tensor.ne[0], values.len() as u64 / tensor.ne[0]);
    let mut bytes = vec![0; check::to_usize(rows * tensor.nb[1])];
    let written = quantize(
        tensor.r#type,
        values.as_ptr(),
        bytes.as_mut_ptr(),
        0,
        rows,
        columns,
        null(),
    );
    assert_eq!(written, bytes.len());
    bytes
}
