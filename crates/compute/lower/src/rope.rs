//! Rotary position embeddings, with YaRN's scaling.

use std::f32::consts::TAU;

use check::View;
use serde::{Deserialize, Serialize};

use crate::nodes::Nodes;

const NORMAL: i32 = 0;
const NEOX: i32 = 2;

/// A rotation of pairs of a row's elements, by angles that follow from the row's position.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rope {
    /// One I32 for each plane of rows.
    pub positions: View,
    /// F32 divisors of the frequencies, at least one for each pair.
    pub divisors: Option<View>,
    /// The first element that is rotated. All pairs lie inside the row.
    pub start: usize,
    pub rotation: Rotation,
}

/// The pairs of a [`Rope`], and their angles.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rotation {
    pub pairs: usize,
    /// Whether a pair is two neighbours, and not one element from each half.
    pub is_interleaved: bool,
    /// A pair's frequency, over that of the pair before it.
    pub ratio: f32,
    /// The factor on angles that stretches the context.
    pub stretch: f32,
    /// The share of its unstretched angle that a pair below `ramp` keeps. Pairs above keep none.
    pub extrapolation: f32,
    pub ramp: [f32; 2],
    /// The factor on the rotated elements.
    pub magnitude: f32,
}

impl Rope {
    /// Reads a node's parameters. `None` for the modes that have several positions for a token.
    pub(crate) fn of(nodes: &Nodes, node: usize) -> Option<Self> {
        let params = nodes.tensor(node).params;
        let [base, stretch, extrapolation, mut magnitude, fast, slow] =
            [5, 6, 7, 8, 9, 10].map(|number| nodes.float_param(node, number));
        let (rotated, trained) = (params[1] as f32, params[4] as f32);
        // The pair that makes `turns` turns over the context that the model was trained on.
        let pair = |turns: f32| rotated * (trained / (turns * TAU)).ln() / (2.0 * base.ln());
        let [low, high] = match params[3] {
            0 => [pair(fast).floor(), pair(slow).ceil()],
            _ => [pair(fast), pair(slow)],
        };
        if extrapolation != 0.0 {
            magnitude *= 1.0 + 0.1 * stretch.recip().ln();
        }
        Some(Self {
            positions: nodes.operand(node, 1)?,
            divisors: nodes.operand(node, 2),
            start: params[15].try_into().ok()?,
            rotation: Rotation {
                pairs: (params[1] / 2).try_into().ok()?,
                is_interleaved: match params[2] {
                    NORMAL => true,
                    NEOX => false,
                    _ => return None,
                },
                ratio: base.powf(-2.0 / rotated),
                stretch,
                extrapolation,
                ramp: [low.max(0.0), high.min(rotated - 1.0)],
                magnitude,
            },
        })
    }
}
