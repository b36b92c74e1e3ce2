//! Follows a graph backwards through the parts that a decoder is made of, and notes the nodes passed.

use check::View;
use ggml_sys::{Op, Type};

use super::Locate;
use crate::Rope;
use crate::model::{Heads, Linear, Mismatch, Norm, Weight, need};
use crate::nodes::Nodes;

/// More views than llama.cpp stacks.
const MAX_VIEWS: usize = 4;

pub struct Trace<'a> {
    pub nodes: Nodes<'a>,
    /// By tensor number.
    pub passed: Vec<bool>,
    pub locate: Locate<'a>,
}

/// A view as a matrix in a file.
pub fn weight(view: View, locate: Locate) -> Result<Weight, Mismatch> {
    let [columns, rows, planes @ ..] = view.layout.ne;
    need(
        planes == [1, 1] && view.layout.is_contiguous(),
        "weights that are no plain matrix",
    )?;
    let (file, offset) = locate(&view).ok_or(Mismatch("weights that are in no file"))?;
    Ok(Weight {
        file,
        offset,
        r#type: view.layout.r#type as u32,
        columns,
        rows,
    })
}

pub fn heads(
    rope: &Rope,
    [width, count, kv_count]: [u64; 3],
    locate: Locate,
) -> Result<Heads, Mismatch> {
    Ok(Heads {
        count,
        kv_count,
        width,
        rotation: rope.rotation,
        divisors: rope.divisors.map(|it| weight(it, locate)).transpose()?,
    })
}

impl Trace<'_> {
    /// The tensor that an operand is, or that it is a view of all of.
    pub fn behind_views(&mut self, node: usize, slot: usize) -> Result<usize, Mismatch> {
        let missing = Mismatch("an operand that is missing or empty");
        let mut tensor = self.nodes.source(node, slot).ok_or(missing)?;
        let outer = self.nodes.view(tensor).ok_or(missing)?;
        for _ in 0..MAX_VIEWS {
            if matches!(self.nodes.op(tensor), Op::View | Op::Reshape | Op::Permute) {
                self.passed[tensor] = true;
                tensor = self.nodes.source(tensor, 0).ok_or(missing)?;
            }
        }
        let is_whole = |inner: View| {
            (inner.extent, inner.layout.r#type) == (outer.extent, outer.layout.r#type)
                && inner.layout.is_contiguous()
        };
        let is_whole = self.nodes.view(tensor).is_some_and(is_whole);
        need(is_whole, "a view of part of a result")?;
        Ok(tensor)
    }

    /// Like [`Self::behind_views`], for an operand that has the elements in their order.
    pub fn operand(&mut self, node: usize, slot: usize) -> Result<usize, Mismatch> {
        let view = self.nodes.operand(node, slot);
        let is_in_order = view.is_some_and(|it| it.layout.is_contiguous());
        need(is_in_order, "a rearranged operand")?;
        self.behind_views(node, slot)
    }

    /// Passes `node`, which must be that op with a contiguous result of F32.
    pub fn pass(&mut self, node: usize, op: Op) -> Result<View, Mismatch> {
        let is_plain = |it: &View| self.nodes.op(node) == op && it.layout.is_contiguous();
        let view = self.nodes.floats(node).filter(is_plain);
        self.passed[node] = true;
        view.ok_or(Mismatch("an op that these decoders lack in that place"))
    }

    /// An operand that the graph is given, and does not compute.
    pub fn given(&self, node: usize, slot: usize) -> Result<View, Mismatch> {
        let is_given = |it: &View| !self.nodes.tensor(it.tensor).is_node;
        let view = self.nodes.operand(node, slot);
        view.filter(|it| is_given(it) && it.layout.is_contiguous())
            .ok_or(Mismatch("weights or indices that it computes itself"))
    }

    /// A given operand that is one row of that type.
    pub fn row(&self, node: usize, slot: usize, r#type: Type) -> Result<View, Mismatch> {
        let view = self.given(node, slot)?;
        let is_row = view.layout.r#type == r#type && view.layout.rows() == 1;
        need(is_row, "gains, biases or indices of an unusual shape")?;
        Ok(view)
    }

    /// A given row of F32 that is as long as the rows of `result`.
    fn factors(&self, node: usize, result: View) -> Result<Weight, Mismatch> {
        let view = self.row(node, 1, Type::F32)?;
        let fits = view.layout.ne[0] == result.layout.ne[0];
        need(fits, "gains or biases that repeat")?;
        weight(view, self.locate)
    }

    /// The norm that ends in `node`, and its input.
    pub fn norm(&mut self, node: usize) -> Result<(Norm, usize), Mismatch> {
        let result = self.pass(node, Op::Mul)?;
        let (gains, inner) = (self.factors(node, result)?, self.operand(node, 0)?);
        let is_alike = self.pass(inner, Op::RmsNorm)?.layout.ne == result.layout.ne;
        need(is_alike, "gains across the rows of a norm")?;
        let epsilon = self.nodes.float_param(inner, 0);
        Ok((Norm { gains, epsilon }, self.operand(inner, 0)?))
    }

    /// The product that ends in `node`, and its input.
    pub fn linear(&mut self, mut node: usize) -> Result<(Linear, usize), Mismatch> {
        let mut bias = None;
        if self.nodes.op(node) == Op::Add {
            let sum = self.pass(node, Op::Add)?;
            bias = Some(self.factors(node, sum)?);
            node = self.operand(node, 0)?;
        }
        self.pass(node, Op::MulMat)?;
        let weights = weight(self.given(node, 0)?, self.locate)?;
        Ok((Linear { weights, bias }, self.operand(node, 1)?))
    }

    /// The rotation that is `node`, and its input.
    pub fn rope(&mut self, node: usize) -> Result<(Rope, usize), Mismatch> {
        let [width, .., cubes] = self.pass(node, Op::Rope)?.layout.ne;
        let is_whole =
            |it: &Rope| it.start == 0 && 2 * it.rotation.pairs as u64 == width && cubes == 1;
        let rope = Rope::of(&self.nodes, node).filter(is_whole);
        let rope = rope.ok_or(Mismatch("a RoPE on part of a head, or with several axes"))?;
        self.given(node, 1)?;
        rope.divisors.map(|_| self.given(node, 2)).transpose()?;
        Ok((rope, self.operand(node, 0)?))
    }

    /// The two terms of the sum that is `node`, which have its shape.
    pub fn sum(&mut self, node: usize) -> Result<[usize; 2], Mismatch> {
        let result = self.pass(node, Op::Add)?;
        let second = self.nodes.operand(node, 1);
        let is_alike = second.is_some_and(|it| it.layout.ne == result.layout.ne);
        need(is_alike, "a residual that repeats")?;
        Ok([self.operand(node, 0)?, self.operand(node, 1)?])
    }

    /// The indices and the table of the rows that `node` gathers.
    pub fn gather(&mut self, node: usize) -> Result<(View, usize), Mismatch> {
        self.pass(node, Op::GetRows)?;
        Ok((self.row(node, 1, Type::I32)?, self.operand(node, 0)?))
    }
}
