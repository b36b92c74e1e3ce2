//! Changes a case a little. A refused graph reaches no kernel, so most changes are tried until one
//! passes: those are the graphs in which a missing rule would show.

use fastrand::Rng;
use ggml_sys::{FLAG_COMPUTE, Op, Type};
use wire::message::{Handle, Tensor};

use crate::case::{Action, Case, CaseStep, Entry, FILE};
use crate::{model, work};

const TRIES: usize = 24;
const MAX_STEPS: usize = 12;
const MAX_ENTRIES: usize = 512;
/// The preferred limit on a graph's cost, as more cheap graphs run in a second.
const CHEAP: u64 = 1 << 24;
const CHEAP_BYTES: u64 = 2 << 20;

/// Sizes on and around the widths of vectors, blocks and tiles.
const SIZES: &[i64] = &[
    0, 1, 1, 1, 2, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 63, 64, 65, 96, 128, 129, 256,
    512, 520, 1024,
];
const FLOATS: &[f32] = &[
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    1e-30,
    1e30,
    f32::INFINITY,
    f32::NEG_INFINITY,
    f32::NAN,
];
const COMMON_TYPES: &[Type] = &[Type::F32, Type::F16, Type::BF16, Type::I32, Type::I64];

pub fn mutate(case: &Case, rng: &mut Rng) -> Case {
    let tries = if rng.u8(..8) == 0 { 1 } else { TRIES };
    let mut mutant = case.clone();
    for _ in 0..tries {
        mutant.clone_from(case);
        // Each try changes the graph, or a try that left it alone would always win.
        for _ in 0..rng.usize(1..=3) {
            Mutator::new(&mut mutant, rng).graph();
        }
        if mutant.entries.len() > 16 && rng.u8(..16) != 0 {
            let end = rng.usize(1..=mutant.entries.len());
            mutant = mutant.crop(end.saturating_sub(rng.usize(1..12))..end);
        }
        if is_promising(&mutant) {
            break;
        }
    }
    while rng.bool() {
        Mutator::new(&mut mutant, rng).setting();
    }
    mutant
}

fn is_promising(case: &Case) -> bool {
    case.topology().is_some_and(|topology| {
        let tensors = topology.tensors();
        let bytes: u64 = tensors.iter().map(|tensor| tensor.layout.span()).sum();
        let whole_model = tensors.len() > 64;
        whole_model || (1..=CHEAP).contains(&work(&topology)) && bytes <= CHEAP_BYTES
    })
}

/// Makes a product multiply one of the file's weights, so that the repacked kernels run.
pub fn use_packed_weight(case: &mut Case, node: usize, rng: &mut Rng) -> Option<()> {
    let Tensor { op, src, .. } = case.entries[node].tensor;
    let [weight, x] = [src[0], src[1]].map(usize::from);
    let stacked = match Op::from_raw(op)? {
        Op::MulMat => false,
        Op::MulMatId => true,
        _ => return None,
    };
    let fitting = model::WEIGHTS
        .iter()
        .filter(|weight| (weight.tensor.ne[2] > 1) == stacked);
    let packed = rng.choice(fitting.collect::<Vec<_>>())?.tensor;
    case.entries.get(x)?;
    case.entries.get_mut(weight)?.tensor = Tensor {
        view_src: Tensor::ABSENT,
        ..packed
    };
    for (number, length) in [(x, packed.ne[0]), (node, packed.ne[1])] {
        case.entries[number].tensor.ne[0] = length;
        case.entries[number].pack();
        case.detach(number);
    }
    Some(())
}

struct Mutator<'a> {
    case: &'a mut Case,
    rng: &'a mut Rng,
    /// Any tensor, one of the last nodes, and a dimension.
    target: usize,
    node: usize,
    axis: usize,
}

impl<'a> Mutator<'a> {
    fn new(case: &'a mut Case, rng: &'a mut Rng) -> Self {
        let count = case.entries.len();
        let target = rng.usize(..count);
        let is_node = case.entries[target].tensor.is_node != 0;
        let node = if is_node { target } else { count - 1 };
        Self {
            target,
            node,
            axis: rng.usize(..4),
            case,
            rng,
        }
    }

    /// Changes something that the checker sees in the topology.
    fn graph(&mut self) {
        let (target, node, axis) = (self.target, self.node, self.axis);
        match self.rng.u8(..20) {
            0..5 => self.resize_alike(),
            5..7 => {
                self.tensor(target).ne[axis] = self.number().cast_unsigned();
                self.repack(target);
            }
            7..10 => self.restride(),
            10..12 => self.retype(),
            12..16 => {
                let count = self.pick(&[2, 4, 8, 16]);
                let (number, value) = (self.rng.usize(..count), self.word());
                self.tensor(node).params[number] = value;
            }
            16 => {
                let (slot, other) = (self.rng.usize(..7), self.rng.u16(..=node as u16));
                self.tensor(node).src[slot] = self.pick(&[other, other, Tensor::ABSENT]);
            }
            17 => self.tensor(node).op = self.pick(Op::ALL) as u32,
            18 => use_packed_weight(self.case, node, self.rng).unwrap_or(()),
            _ => self.append(),
        }
        self.case.fix_copy_targets();
    }

    /// Changes where tensors are, what they hold, or what is done with them.
    fn setting(&mut self) {
        let target = self.target;
        let other = self.rng.usize(..self.case.entries.len());
        match self.rng.u8(..16) {
            0..2 => self.case.at_start ^= true,
            2..4 => self.case.entries[target].values = std::array::from_fn(|_| self.word()),
            4..7 => self.set_indices(),
            7..9 => {
                let shift = self.pick(&[0, 0, 2, 4, 16, 64]);
                let mut address = self.tensor(other).address;
                address.offset = address.offset.wrapping_add(shift);
                self.tensor(target).address = address;
            }
            9 => self.case.entries[target].shift = self.number(),
            10 => self.tensor(target).address.buffer = self.pick(&[Handle::NONE, FILE, FILE]),
            11 => self.tensor(target).view_src = self.pick(&[other as u16, Tensor::ABSENT]),
            12 => {
                let (flags, uses) = (self.rng.u32(..32), self.rng.u32(..3));
                let tensor = self.tensor(target);
                (tensor.flags, tensor.uses) = (flags, uses);
            }
            _ => self.add_step(other),
        }
    }

    /// Changes a length wherever it occurs, as operands must agree on theirs.
    fn resize_alike(&mut self) {
        let axis = self.axis;
        let old = self.tensor(self.target).ne[axis];
        let new = self.number().cast_unsigned();
        let any_axis = old != 1 && self.rng.bool();
        // A state or a merged dimension is a product of lengths.
        let multiples = old > 1 && self.rng.u8(..4) == 0;
        for number in 0..self.case.entries.len() {
            let before = self.tensor(number).ne;
            for (d, length) in self.case.entries[number].tensor.ne.iter_mut().enumerate() {
                if *length == old && (any_axis || d == axis) && self.rng.u8(..8) != 0 {
                    *length = new;
                } else if multiples && *length / old > 2 && length.is_multiple_of(old) {
                    *length = (*length / old).wrapping_mul(new);
                }
            }
            if self.tensor(number).ne != before {
                self.repack(number);
            }
        }
    }

    fn restride(&mut self) {
        let (target, axis, other) = (self.target, self.axis, self.rng.usize(..4));
        let (choice, step) = (self.rng.u8(..7), self.number().wrapping_mul(4));
        let nb = &mut self.tensor(target).nb;
        match choice {
            0 => nb[axis] = 0,
            1 => nb[axis] /= 2,
            2 => nb[axis] = step.cast_unsigned(),
            3 => nb[axis] = nb[axis].wrapping_add_signed(step),
            4 => nb[axis..]
                .iter_mut()
                .for_each(|stride| *stride = stride.wrapping_mul(2)),
            5 => nb.swap(axis, other),
            _ => {
                // The same shape, laid out in another order.
                self.tensor(target).ne.swap(axis, other);
                self.case.entries[target].pack();
                self.tensor(target).ne.swap(axis, other);
                self.tensor(target).nb.swap(axis, other);
            }
        }
        self.case.detach(target);
    }

    fn retype(&mut self) {
        let old = self.tensor(self.target).r#type;
        let types = self.pick(&[COMMON_TYPES, Type::ALL]);
        let (new, everywhere) = (self.pick(types) as u32, self.rng.bool());
        for number in 0..self.case.entries.len() {
            if number == self.target || everywhere && self.tensor(number).r#type == old {
                self.tensor(number).r#type = new;
                self.repack(number);
            }
        }
    }

    /// Adds a node that reads an earlier one, and may write over any tensor.
    fn append(&mut self) {
        let count = self.case.entries.len();
        if count >= MAX_ENTRIES {
            return;
        }
        let mut entry = self.case.entries[self.node];
        (entry.tensor.is_node, entry.tensor.flags) = (1, FLAG_COMPUTE);
        if self.rng.bool() {
            entry.tensor.op = self.pick(&[Op::Mul, Op::Mul, Op::Add]) as u32;
            entry.tensor.src.fill(Tensor::ABSENT);
            entry.tensor.src[..2].copy_from_slice(&[self.node as u16, self.target as u16]);
            self.tensor(self.node).uses = 1;
        }
        self.case.entries.push(entry);
        self.case.detach(count);
        if self.rng.bool() {
            self.tensor(count).address = self.tensor(self.target).address;
        }
    }

    /// Fills a tensor of integers with indices on and around some tensor's bounds.
    fn set_indices(&mut self) {
        let is_index =
            |entry: &Entry| [Type::I32 as u32, Type::I64 as u32].contains(&entry.tensor.r#type);
        let entries = &mut self.case.entries;
        let limit = entries[self.target].tensor.ne[self.axis].min(1 << 30) as i32;
        let indices: Vec<_> = entries.iter_mut().filter(|entry| is_index(entry)).collect();
        if let Some(entry) = self.rng.choice(indices) {
            entry.values = std::array::from_fn(|_| self.rng.i32(0..limit.max(1)));
            entry.values[self.rng.usize(..8)] = [-2, -1, limit - 1, limit][self.rng.usize(..4)];
        }
    }

    /// Adds a command, and another run to show its effect.
    fn add_step(&mut self, other: usize) {
        let (near, far) = (self.number(), self.number());
        let step = CaseStep {
            action: self.rng.u32(..),
            tensor: self.target as u16,
            other: other as u16,
            offset: self.pick(&[0, 0, near]),
            amount: self.pick(&[0, far]),
        };
        let steps = &mut self.case.steps;
        steps.truncate(self.rng.usize(3..MAX_STEPS));
        steps.extend([step, CaseStep::new(Action::Run)]);
    }

    fn repack(&mut self, number: usize) {
        self.case.entries[number].pack();
        self.case.detach(number);
    }

    fn tensor(&mut self, number: usize) -> &mut Tensor {
        &mut self.case.entries[number].tensor
    }

    fn number(&mut self) -> i64 {
        let off = self.rng.i64(-1..=1);
        match self.rng.u8(..16) {
            0..8 => self.pick(SIZES),
            8..12 => {
                let other = self.rng.usize(..self.case.entries.len());
                let ne = self.tensor(other).ne;
                self.pick(&ne).cast_signed().wrapping_add(off)
            }
            12 => self.rng.i64(0..48),
            13 => -self.pick(SIZES),
            _ => {
                let power = self.rng.u32(..64);
                (1i64 << self.pick(&[power, 15, 16, 30, 31])).wrapping_add(off)
            }
        }
    }

    /// An integer or a float, as a parameter or an element may be either.
    fn word(&mut self) -> i32 {
        match self.rng.u8(..4) {
            0 => self.pick(FLOATS).to_bits().cast_signed(),
            _ => self.number() as i32,
        }
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }
}
