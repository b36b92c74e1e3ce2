//! Small cases that have run, by op.
//!
//! Most seeds are products, copies and attention, which come in many types. Left to libFuzzer's
//! own choice of what to mutate, the rarer ops would hardly be tried.

use std::collections::BTreeMap;

use fastrand::Rng;
use ggml_sys::Op;

use crate::case::{Case, FILE};
use crate::work;

const CASES_PER_KIND: usize = 64;
const MAX_ENTRIES: usize = 16;
/// Less work than this costs about as much as making the buffers.
const SMALL: u64 = 1 << 20;

/// Cases by the last tensor's op, and by whether they use the file, which has other kernels.
#[derive(Default)]
pub struct Pool(BTreeMap<(u32, bool), Vec<(u64, Case)>>);

impl Pool {
    pub fn add(&mut self, case: &Case, rng: &mut Rng) {
        let is_small = case.entries.len() <= MAX_ENTRIES;
        let Some(topology) = case.topology().filter(|_| is_small) else {
            return;
        };
        let Some(node) = topology.tensors().last().filter(|node| node.computes()) else {
            return;
        };
        let is_product = matches!(node.op, Op::MulMat | Op::MulMatId);
        let packed = is_product
            && case
                .entries
                .iter()
                .any(|entry| entry.tensor.address.buffer == FILE);
        let cases = self.0.entry((node.op as u32, packed)).or_default();
        let cost = work(&topology);
        if cases.len() < CASES_PER_KIND {
            return cases.push((cost, case.clone()));
        }
        // Half are never replaced, so that the kind cannot drift to shapes of all ones.
        let old = &mut cases[rng.usize(CASES_PER_KIND / 2..CASES_PER_KIND)];
        if cost <= old.0.max(SMALL) {
            *old = (cost, case.clone());
        }
    }

    /// Picks a case. Each kind is equally likely.
    pub fn pick(&self, rng: &mut Rng) -> Option<Case> {
        let cases = rng.choice(self.0.values())?;
        let two = [rng.choice(cases)?, rng.choice(cases)?];
        two.into_iter()
            .min_by_key(|(cost, _)| cost)
            .map(|(_, case)| case.clone())
    }
}
