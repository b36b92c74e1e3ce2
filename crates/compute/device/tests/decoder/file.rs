//! A model's file, with random weights.

use std::ffi::c_void;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::ptr::null;
use std::sync::LazyLock;

use control::Kernels;
use ggml_sys::{Op, Type};
use libloading::{Library, library_filename};
use tempfile::NamedTempFile;
use wire::message::Tensor;
use zerocopy::IntoBytes;

use crate::builder::{Builder, FILE};
use crate::guest::{self, Guest};
use crate::model::{Model, Shape};

pub struct ModelFile {
    pub shape: Shape,
    file: NamedTempFile,
}

impl ModelFile {
    fn empty(shape: Shape) -> Self {
        let file = NamedTempFile::new().unwrap();
        file.as_file()
            .set_len(Model::new(shape).file_bytes())
            .unwrap();
        Self { shape, file }
    }

    /// Past `most_rows`, a matrix repeats itself.
    pub fn random(shape: Shape, most_rows: u64) -> Self {
        let (file, mut random) = (Self::empty(shape), fastrand::Rng::with_seed(1));
        for tensor in file.weights() {
            let [columns, rows, ..] = tensor.ne;
            // Gains lie about 1, and a matrix keeps the size of its input.
            let (mean, spread) = if rows == 1 {
                (1.0, 0.5)
            } else {
                (0.0, (3.0 / columns as f32).sqrt())
            };
            let values = (0..columns * rows.min(most_rows))
                .map(|_| mean + spread * (2.0 * random.f32() - 1.0));
            let (bytes, size) = (
                quantize(tensor, &Vec::from_iter(values)),
                check::to_usize(tensor.nb[2]),
            );
            file.write(tensor, &bytes.repeat(size.div_ceil(bytes.len()))[..size]);
        }
        file
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }

    pub fn weights(&self) -> Vec<Tensor> {
        let mut leaves = Model::new(self.shape).leaves.tensors;
        leaves.retain(|it| it.address.buffer == FILE);
        leaves
    }

    pub fn read(&self, tensor: Tensor) -> Vec<u8> {
        let mut bytes = vec![0; check::to_usize(tensor.nb[2])];
        self.file
            .as_file()
            .read_exact_at(&mut bytes, tensor.address.offset)
            .unwrap();
        bytes
    }

    pub fn write(&self, tensor: Tensor, bytes: &[u8]) {
        self.file
            .as_file()
            .write_all_at(bytes, tensor.address.offset)
            .unwrap();
    }

    /// The same model in F32. ggml unpacks the weights.
    pub fn in_floats(&self) -> Self {
        let floats = Self::empty(Shape {
            types: [Type::F32; 2],
            ..self.shape
        });
        let config = control::DeviceConfig {
            memory_quota: u64::MAX,
            ..guest::config(Kernels::Engine, Vec::new())
        };
        let mut unpacker = Guest::with_memory(&config, 64 << 20).unwrap();
        for (from, to) in self.weights().into_iter().zip(floats.weights()) {
            let (mut graph, shape) = (Builder::default(), &from.ne[..2]);
            let table = unpacker.input(
                &mut graph,
                Type::from_raw(from.r#type).unwrap(),
                shape,
                &self.read(from),
            );
            let all = Vec::from_iter(0..i32::try_from(shape[1]).unwrap());
            let all = unpacker.input(&mut graph, Type::I32, &shape[1..], &all);
            graph.node(Op::GetRows, &[table, all], Type::F32, shape);
            floats.write(to, unpacker.compute(&graph).unwrap().as_bytes());
        }
        floats
    }
}

/// Whole rows of `tensor`'s type, from ggml's quantiser.
fn quantize(tensor: Tensor, values: &[f32]) -> Vec<u8> {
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
