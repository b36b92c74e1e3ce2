//! The `device` target's input.

use std::ops::Range;

use check::{Layout, Topology};
use ggml_sys::{Op, Type};
use wire::message::{Address, Handle, Tensor};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The handle of a case's attached file. Each higher handle is a buffer that is sized to fit.
pub const FILE: Handle = Handle(1);

/// Bytes that are small and finite as every kind of float, at every alignment.
pub const NOISE: &[u8] = b"\x3c\x31\xad\x38\x2a\xb9\x35\x2e\xb3\x3a\xa9\x37\x30";

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Entry {
    pub tensor: Tensor,
    /// An offset added after the buffer has been sized, which may move the tensor out of it.
    pub shift: i64,
    /// The pattern that fills the tensor. For floats, all zero stands for [`NOISE`].
    pub values: [i32; 8],
}

/// A command about up to two tensors. Numbers wrap around, so that any bytes are a step.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CaseStep {
    pub action: u32,
    pub tensor: u16,
    pub other: u16,
    pub offset: i64,
    pub amount: i64,
}

#[derive(Clone, Copy, Debug)]
pub enum Action {
    Define,
    Run,
    Write,
    Fill,
    Copy,
    Read,
    Free,
    SetUsage,
    Allocate,
    MapFile,
    Query,
    StorePrompt,
    LoadPrompt,
    ReadLogits,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    steps: u8,
    at_start: u8,
}

#[derive(Clone, Debug)]
pub struct Case {
    pub entries: Vec<Entry>,
    pub steps: Vec<CaseStep>,
    /// Whether tensors lie against the guard page before their buffer, or the page after it.
    pub at_start: bool,
}

impl CaseStep {
    pub fn new(action: Action) -> Self {
        Self {
            action: action as u32,
            ..Self::new_zeroed()
        }
    }

    pub fn action(&self) -> Action {
        use Action::*;
        let all = [
            Define,
            Run,
            Write,
            Fill,
            Copy,
            Read,
            Free,
            SetUsage,
            Allocate,
            MapFile,
            Query,
            StorePrompt,
            LoadPrompt,
            ReadLogits,
        ];
        all[self.action as usize % all.len()]
    }
}

impl Entry {
    pub fn layout(&self) -> Option<Layout> {
        Layout::check(self.tensor.r#type, self.tensor.ne, self.tensor.nb).ok()
    }

    pub fn span(&self) -> u64 {
        self.layout().map_or(0, |layout| layout.span())
    }

    /// Gives the tensor dense strides.
    pub fn pack(&mut self) {
        let Tensor { r#type, ne, nb, .. } = &mut self.tensor;
        let r#type = Type::from_raw(*r#type).unwrap_or(Type::F32);
        nb[0] = r#type.block_bytes();
        nb[1] = nb[0].wrapping_mul(ne[0] / r#type.block_elements());
        nb[2] = nb[1].wrapping_mul(ne[1]);
        nb[3] = nb[2].wrapping_mul(ne[2]);
    }

    pub fn contents(&self) -> Vec<u8> {
        let wide = self.values.map(i64::from);
        let pattern = match Type::from_raw(self.tensor.r#type) {
            Some(Type::I64) => wide.as_bytes(),
            Some(Type::I32) => self.values.as_bytes(),
            _ if self.values == [0; 8] => NOISE,
            _ => self.values.as_bytes(),
        };
        repeat(pattern, self.span() as usize)
    }
}

pub fn repeat(pattern: &[u8], length: usize) -> Vec<u8> {
    let mut bytes = pattern.repeat(length.div_ceil(pattern.len()));
    bytes.truncate(length);
    bytes
}

impl Case {
    /// A case that runs a graph or a query as a guest sent it, but with a buffer for each tensor.
    pub fn new(tensors: &[Tensor]) -> Self {
        let entry = |&tensor| Entry {
            tensor,
            ..Entry::new_zeroed()
        };
        let mut case = Self {
            entries: tensors.iter().map(entry).collect(),
            steps: [Action::Query, Action::Define, Action::Run]
                .map(CaseStep::new)
                .into(),
            at_start: false,
        };
        for (number, tensor) in tensors.iter().enumerate() {
            let root = usize::from(tensor.view_src);
            match tensors.get(root) {
                Some(old) if old.address.buffer != Handle::NONE => {
                    let offset = tensor.address.offset.saturating_sub(old.address.offset);
                    case.entries[number].tensor.address =
                        case.entries[root].tensor.address.plus(offset as usize);
                }
                _ => case.detach(number),
            }
        }
        case.fix_copy_targets();
        case
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        fn list<T: FromBytes>(bytes: &[u8]) -> Vec<T> {
            let items = bytes.chunks_exact(size_of::<T>());
            items
                .filter_map(|item| T::read_from_bytes(item).ok())
                .collect()
        }
        let (header, rest) = Header::read_from_prefix(bytes).ok()?;
        let (steps, entries) =
            rest.split_at_checked(usize::from(header.steps) * size_of::<CaseStep>())?;
        let case = Self {
            entries: list(entries),
            steps: list(steps),
            at_start: header.at_start != 0,
        };
        (!case.entries.is_empty()).then_some(case)
    }

    pub fn encode(&self) -> Vec<u8> {
        let steps = self.steps.len().try_into().expect("a case has few steps");
        let header = Header {
            steps,
            at_start: self.at_start.into(),
        };
        [
            header.as_bytes(),
            self.steps.as_bytes(),
            self.entries.as_bytes(),
        ]
        .concat()
    }

    pub fn tensors(&self) -> Vec<Tensor> {
        self.entries.iter().map(|entry| entry.tensor).collect()
    }

    pub fn topology(&self) -> Option<Topology> {
        Topology::check(&self.tensors()).ok()
    }

    pub fn detach(&mut self, number: usize) {
        let tensor = &mut self.entries[number].tensor;
        tensor.address = Address {
            buffer: Handle(FILE.0 + 1 + number as u64),
            offset: 0,
        };
        tensor.view_src = Tensor::ABSENT;
    }

    /// Puts the result of each copy where its second operand is, as the checker demands.
    pub fn fix_copy_targets(&mut self) {
        for number in 0..self.entries.len() {
            let node = self.entries[number].tensor;
            if node.op == Op::Cpy as u32
                && let Some(&target) = self.entries.get(usize::from(node.src[1]))
            {
                self.entries[number].tensor.address = target.tensor.address;
            }
        }
    }

    /// Keeps the tensors in `range`, and as leaves the tensors that they refer to.
    pub fn crop(&self, range: Range<usize>) -> Self {
        let mut entries = self.entries[..range.end].to_vec();
        let mut kept = vec![false; range.end];
        kept[range.clone()].fill(true);
        for number in (0..range.end).rev() {
            let tensor = &mut entries[number].tensor;
            if number < range.start {
                (tensor.is_node, tensor.op) = (0, Op::None as u32);
                tensor.src.fill(Tensor::ABSENT);
            }
            for &other in tensor.src.iter().chain([&tensor.view_src]) {
                if kept[number] && usize::from(other) < number {
                    kept[usize::from(other)] = true;
                }
            }
        }
        let old: Vec<usize> = (0..range.end).filter(|&number| kept[number]).collect();
        let renumber = |number: u16| {
            old.binary_search(&number.into())
                .map_or(Tensor::ABSENT, |new| new as u16)
        };
        let entries = old.iter().map(|&number| {
            let mut entry = entries[number];
            entry.tensor.src = entry.tensor.src.map(renumber);
            entry.tensor.view_src = renumber(entry.tensor.view_src);
            // Past the buffers that `detach` names, which follow the new numbers.
            let buffer = &mut entry.tensor.address.buffer;
            if buffer.0 > FILE.0 {
                buffer.0 = buffer.0.wrapping_add(old.len() as u64);
            }
            entry
        });
        Self {
            entries: entries.collect(),
            steps: self.steps.clone(),
            at_start: self.at_start,
        }
    }
}
