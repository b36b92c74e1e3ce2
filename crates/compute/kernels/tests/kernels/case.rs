//! A graph with its data, and the variants in which it runs.

use std::collections::HashMap;
use std::fmt::Debug;

use check::View;
use ggml_sys::{Op, Type};
use kernels::{BadIndex, Binding, Bindings, Format, Isa, Runner, Threads};
use lower::{Action, Plan};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::builder::{Builder, FILE};

#[derive(Clone, Copy, Debug)]
pub struct Variant {
    pub isa: Isa,
    pub threads: usize,
    pub is_packed: bool,
    pub is_fused: bool,
}

/// All variants. No variant may change a bit of any result.
pub fn variants() -> Vec<Variant> {
    let each = |isa| {
        [(1, true, true), (3, false, true), (2, true, false)].map(
            |(threads, is_packed, is_fused)| Variant {
                isa,
                threads,
                is_packed,
                is_fused,
            },
        )
    };
    let variants = Vec::from_iter(Isa::all().flat_map(each));
    assert!(
        !variants.is_empty(),
        "this CPU has none of the kernels' instruction sets"
    );
    variants
}

impl Threads for Variant {
    fn run(&self, work: &(dyn Fn(usize, usize) + Sync)) {
        std::thread::scope(|scope| {
            for index in 0..self.threads {
                scope.spawn(move || work(index, self.threads));
            }
        });
    }
}

pub fn size(n: u64) -> usize {
    n.try_into().unwrap()
}

/// A graph and its data. Both buffers are one arena, as each tensor has an offset of its own.
#[derive(Clone, Default)]
pub struct Case {
    pub graph: Builder,
    arena: Vec<u64>,
}

impl Case {
    pub fn leaf<T: IntoBytes + Immutable>(
        &mut self,
        r#type: Type,
        shape: &[usize],
        data: &[T],
    ) -> u16 {
        let leaf = self
            .graph
            .leaf(r#type, &Vec::from_iter(shape.iter().map(|&n| n as u64)));
        self.bytes(leaf).copy_from_slice(data.as_bytes());
        leaf
    }

    pub fn weight(&mut self, r#type: Type, shape: &[usize], data: &[u8]) -> u16 {
        let weight = self.leaf(r#type, shape, data);
        self.graph[weight].address.buffer = FILE;
        weight
    }

    pub fn node(&mut self, op: Op, src: &[u16], shape: &[usize], params: &[i32]) -> u16 {
        let node = self.graph.node(
            op,
            src,
            Type::F32,
            &Vec::from_iter(shape.iter().map(|&n| n as u64)),
        );
        self.graph.params(params);
        self.bytes(node).fill(0x55);
        node
    }

    pub fn read<T: FromBytes + Immutable + Clone>(&mut self, tensor: u16) -> Vec<T> {
        <[T]>::ref_from_bytes(self.bytes(tensor)).unwrap().to_vec()
    }

    pub fn bytes(&mut self, tensor: u16) -> &mut [u8] {
        let tensor = self.graph[tensor];
        let (start, len) = (
            size(tensor.address.offset),
            size(tensor.nb[3] * tensor.ne[3]),
        );
        self.arena
            .resize(self.arena.len().max((start + len).div_ceil(8)), 0);
        &mut self.arena.as_mut_bytes()[start..][..len]
    }

    /// Runs the case, and returns it as it is afterwards. Indices are left to the kernels to check.
    pub fn run(&self, variant: Variant) -> Result<Self, BadIndex> {
        let mut case = self.clone();
        case.graph.count_uses();
        for tensor in &mut case.graph.tensors {
            tensor.uses += u32::from(!variant.is_fused);
        }
        let graph = case.graph.check().unwrap();
        let plan = Plan::new(&graph, graph.slices(), Some(kernels::supports));
        let mut packs = HashMap::new();
        let arena = case.arena.as_mut_bytes().as_mut_ptr();
        let bind = |view: &View| Binding {
            data: arena.wrapping_add(size(view.extent.offset)),
            packed: (variant.is_packed && view.extent.buffer == FILE).then(|| {
                std::ptr::from_ref(
                    packs
                        .entry(view.tensor)
                        .or_insert(self.pack(view))
                        .as_bytes(),
                )
            }),
        };
        // SAFETY: the arena holds every tensor, and nothing writes to the packs.
        let memory = unsafe { Bindings::new(graph.views(), bind) };
        let mut runner = Runner::new(variant.isa, variant.threads);
        for section in plan.sections() {
            let mut last = None;
            while !plan.is_done(section, last.as_ref()) {
                // With the least budget, a long attention is cut into chunks.
                let budget = if variant.is_fused { u64::MAX } else { 0 };
                let segment = last.insert(plan.next_segment(section, last.as_ref(), budget));
                let kernels =
                    plan.steps()[segment.steps.clone()]
                        .iter()
                        .map(|step| match &step.action {
                            Action::Kernel(kernel) => kernel,
                            other => panic!("{other:?} is no kernel"),
                        });
                // SAFETY: the arena and the packs are alive, and nothing else uses them meanwhile.
                unsafe {
                    runner.run(
                        Vec::from_iter(kernels).into_iter(),
                        segment.chunk.clone(),
                        &memory,
                        &variant,
                    )
                }?;
            }
        }
        Ok(case)
    }

    fn pack(&self, view: &View) -> Vec<u32> {
        let [_, row, matrix, all] = view.layout.nb.map(size);
        let (format, mut buffer, mut packed) = (
            Format::of(view.layout.r#type).unwrap(),
            Vec::new(),
            Vec::new(),
        );
        for matrix in self.arena.as_bytes()[size(view.extent.offset)..][..all].chunks(matrix) {
            for rows in matrix.chunks(Format::ROWS * row) {
                format.pack(rows.chunks(row), &mut buffer);
                packed.extend(&buffer);
            }
        }
        packed
    }

    /// Asserts that each variant leaves these values in these tensors.
    #[track_caller]
    pub fn assert_yields(&self, expected: &[(u16, Vec<f32>)], label: impl Debug) {
        for variant in variants() {
            let mut after = self.run(variant).unwrap();
            for (tensor, expected) in expected {
                assert_same(&after.read(*tensor), expected, (&label, tensor, variant));
            }
        }
    }
}

/// Asserts that the bits are equal, except that any NaN equals any other.
#[track_caller]
pub fn assert_same(found: &[f32], expected: &[f32], label: impl Debug) {
    assert_eq!(found.len(), expected.len());
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        let is_same = found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan();
        assert!(
            is_same,
            "element {index} is {found:e}, not {expected:e}: {label:?}"
        );
    }
}
