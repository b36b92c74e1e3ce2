//! Products of weights with one input, along with the norm before them and the sum or gate after.

use check::View;
use ggml_sys::Op;

use crate::Pipeline;
use crate::nodes::{Match, Nodes};
use crate::rows::is_swiglu;

/// Bounds the quantised copy of the input.
const MAX_INPUT: u64 = 1 << 27;
/// Bounds the list of which input row goes to which matrix.
const MAX_RESULT_ROWS: u64 = 1 << 22;
/// The most products in one step: Q, K and V.
const MAX_PRODUCTS: usize = 3;
/// How many nodes are searched for further products of the input.
const LOOKAHEAD: usize = 24;

/// A step that quantises its input once, and multiplies it by one or more weights.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Projection {
    pub input: Pipeline,
    /// I32s, one for each row of a result, that name its matrix among the weights' planes, or are
    /// -1 for a row of zeros. They are data, and not yet checked. Without them there is one plane.
    pub experts: Option<View>,
    pub products: Vec<Product>,
}

/// `weights · input`, times `SiLU(gate · input)`, plus `addend`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Product {
    /// A matrix whose rows are as long as the input's.
    pub weights: View,
    /// Gate weights, in the shape of `weights`.
    pub gate: Option<View>,
    /// A bias or a residual: F32 rows like the result's, which broadcast.
    pub addend: Option<View>,
    /// Dense F32, with an element in each row for each row of a matrix.
    pub result: View,
}

/// The ways to run the start of `pending` as a [`Projection`], the longest first.
pub(crate) fn matches(nodes: &Nodes, pending: &[usize]) -> impl Iterator<Item = Match<Projection>> {
    let pipeline = Pipeline::longest(nodes, pending).filter(|it| !it.ops.is_empty());
    let pipeline = pipeline.or_else(|| Pipeline::reading(nodes, nodes.source(pending[0], 1)?));
    let limits = [(MAX_PRODUCTS, true), (1, true), (1, false)];
    (limits.into_iter()).filter_map(move |(most, may_fuse)| {
        project(nodes, pipeline.as_ref()?, pending, most, may_fuse)
    })
}

fn project(
    nodes: &Nodes,
    input: &Pipeline,
    pending: &[usize],
    most: usize,
    may_fuse: bool,
) -> Option<Match<Projection>> {
    let (chain, mut rest) = pending.split_at(input.ops.len());
    let first = *rest.first().filter(|&&it| weights(nodes, it).is_some())?;
    let source = *chain.last().unwrap_or(&input.input.tensor);
    if nodes.source(first, 1) != Some(source) || input.input.layout.elements() > MAX_INPUT {
        return None;
    }
    let (mut taken, mut passed) = (chain.to_vec(), Vec::new());
    let (mut products, mut reads) = (Vec::new(), 0);
    while let Some(&next) = rest.first()
        && products.len() < most
        && passed.len() < LOOKAHEAD
    {
        // A later product is moved up here, past the nodes between.
        let is_movable = |count: usize| {
            let commutes = |&moved| passed.iter().all(|&it| nodes.commute(moved, it));
            rest[..count].iter().all(commutes)
        };
        match product(nodes, first, rest, may_fuse).filter(|&(_, count)| is_movable(count)) {
            Some((product, count)) => {
                reads += 1 + usize::from(product.gate.is_some());
                products.push(product);
                taken.extend(rest.split_off(..count)?);
            }
            None => {
                passed.push(next);
                rest = &rest[1..];
            }
        }
    }
    (taken.contains(&first) && (chain.is_empty() || nodes.is_intermediate(source, reads))).then(
        || Match {
            kernel: Projection {
                input: input.clone(),
                experts: nodes.operand(first, 2),
                products,
            },
            nodes: taken,
        },
    )
}

/// The weights of a node, if it is a product of a kind that a [`Projection`] can hold.
fn weights(nodes: &Nodes, node: usize) -> Option<View> {
    let (tensor, weights) = (nodes.tensor(node), nodes.operand(node, 0)?);
    let suits = match tensor.op {
        // A hint that the weights are a Hadamard matrix changes nothing about the product.
        Op::MulMat => weights.layout.ne[2..] == [1, 1],
        Op::MulMatId => nodes.operand(node, 2)?.layout.has_packed_rows(),
        _ => false,
    };
    (suits && tensor.layout.rows() <= MAX_RESULT_ROWS).then_some(weights)
}

/// The product at the start of `pending` and its number of nodes, if it has the input of `first`.
fn product(
    nodes: &Nodes,
    first: usize,
    pending: &[usize],
    may_fuse: bool,
) -> Option<(Product, usize)> {
    let plain = |node: usize| {
        let shares_input = nodes.tensor(node).src[1..] == nodes.tensor(first).src[1..];
        Some(Product {
            weights: weights(nodes, node).filter(|_| shares_input)?,
            gate: None,
            addend: None,
            result: nodes.view(node)?,
        })
    };
    let (node, alone) = (pending[0], plain(pending[0])?);
    let result = |last: usize| {
        nodes
            .view(last)
            .filter(|it| it.layout == alone.result.layout)
    };

    let summed = || {
        let sum = *pending.get(1).filter(|&&it| nodes.op(it) == Op::Add)?;
        let slot = (0..2).find(|&slot| nodes.source(sum, slot) == Some(node))?;
        let product = Product {
            addend: Some(nodes.row_operand(sum, 1 - slot)?),
            result: result(sum)?,
            ..alone
        };
        Some((product, 2))
    };
    let gated = || {
        let (other, glu) = (*pending.get(1)?, *pending.get(2)?);
        let (gate, up) = (nodes.source(glu, 0)?, nodes.source(glu, 1)?);
        let is_gated = is_swiglu(nodes, glu)
            && [(node, other), (other, node)].contains(&(gate, up))
            && nodes.is_intermediate(other, 1);
        let (gate, up) = (plain(gate)?.weights, plain(up)?.weights);
        let product = Product {
            weights: up,
            gate: Some(gate),
            addend: None,
            result: result(glu)?,
        };
        (is_gated && gate.layout.ne == up.layout.ne).then_some((product, 3))
    };
    let fused = (may_fuse && nodes.is_intermediate(node, 1)).then(|| summed().or_else(gated));
    Some(fused.flatten().unwrap_or((alone, 1)))
}
