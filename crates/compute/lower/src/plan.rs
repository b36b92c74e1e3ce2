//! A graph as a list of steps, and the segments into which a turn's budget cuts that list.

use std::ops::Range;

use check::{Graph, Indices, Slice, Tensor};
use ggml_sys::Op;

use crate::nodes::{Match, Nodes};
use crate::{Kernel, attention, project, rows, traffic};

/// A CPU multiplies about this many pairs in the time that it takes to read a byte.
pub(crate) const PRODUCTS_PER_BYTE: u64 = 4;

/// The fewest queries in a chunk. With fewer, ggml would use a kernel that rounds differently.
const MIN_CHUNK: u64 = 64;

/// All that is needed to run a graph again and again.
#[derive(Debug)]
pub struct Plan {
    steps: Vec<Step>,
    sections: Vec<Section>,
    tokens: u64,
    bytes: u64,
    kernels: usize,
}

/// The steps of one slice. They may run once `indices` have passed their check.
#[derive(Debug)]
#[non_exhaustive]
pub struct Section {
    pub indices: Vec<Indices>,
    pub steps: Range<usize>,
}

#[derive(Debug)]
pub struct Step {
    pub action: Action,
    /// The bytes of weights, KV cache and inputs that the step reads.
    bytes: u64,
    /// The step's time, as the bytes that could be read in that time.
    cost: u64,
    /// Only products and attention end in a preemption point, so none falls inside a ggml fusion.
    is_preemptible: bool,
    /// The query count of an attention that can run in chunks.
    queries: Option<u64>,
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "most steps are kernels")]
pub enum Action {
    Kernel(Kernel),
    /// One node for ggml, with the views before it, as indices into the graph's nodes.
    Engine(Range<usize>),
    /// The whole graph, which the executor runs.
    Whole,
}

/// The work between two preemption points.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Segment {
    pub steps: Range<usize>,
    /// The queries, if this is only part of one attention. No query's result depends on another.
    pub chunk: Option<Range<u64>>,
    pub bytes: u64,
}

impl Plan {
    /// Lowers `graph`, given its `slices`. `supports` tells whether there is a kernel.
    pub fn new(graph: &Graph, slices: &[Slice], supports: Option<fn(&Kernel) -> bool>) -> Self {
        let (nodes, tensors) = (Nodes::new(graph), graph.topology().tensors());
        let order = Vec::from_iter((0..tensors.len()).filter(|&it| tensors[it].is_node));
        let (mut steps, mut sections) = (Vec::new(), Vec::new());
        for slice in slices {
            let (first_step, numbers) = (steps.len(), &order[slice.nodes.clone()]);
            let computes = |number: &usize| tensors[*number].computes();
            let mut queue = Vec::from_iter(numbers.iter().copied().filter(computes));
            let mut pending = &mut queue[..];
            while let Some(&node) = pending.first() {
                let (action, taken) = match supports.and_then(|it| fuse(&nodes, pending, it)) {
                    Some(found) => (Action::Kernel(found.kernel), found.nodes),
                    None => {
                        let index = numbers.partition_point(|&it| it < node);
                        let views = numbers[..index].iter().rev().take_while(|it| !computes(it));
                        let end = slice.nodes.start + index + 1;
                        (Action::Engine(end - 1 - views.count()..end), vec![node])
                    }
                };
                steps.push(Step::new(action, &taken, tensors));
                pending = without(pending, &taken);
            }
            sections.push(Section {
                indices: slice.indices.clone(),
                steps: first_step..steps.len(),
            });
        }
        Self::of(steps, sections, tensors)
    }

    /// `graph` as one step, for the executor, before which all its indices are checked.
    pub fn whole(graph: &Graph) -> Self {
        let tensors = graph.topology().tensors();
        let nodes = Vec::from_iter((0..tensors.len()).filter(|&it| tensors[it].computes()));
        let indices = graph.slices().iter().flat_map(|it| it.indices.clone());
        let section = Section {
            indices: indices.collect(),
            steps: 0..1,
        };
        let step = Step::new(Action::Whole, &nodes, tensors);
        Self::of(vec![step], vec![section], tensors)
    }

    fn of(steps: Vec<Step>, sections: Vec<Section>, tensors: &[Tensor]) -> Self {
        let first_product = tensors.iter().find(|it| it.op == Op::MulMat);
        let is_ours = |step: &&Step| !matches!(step.action, Action::Engine(_));
        Self {
            bytes: (steps.iter().map(|step| step.bytes)).fold(0, u64::saturating_add),
            kernels: steps.iter().filter(is_ours).count(),
            steps,
            sections,
            tokens: first_product.map_or(0, |node| node.layout.ne[1]),
        }
    }

    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    pub fn sections(&self) -> &[Section] {
        &self.sections
    }

    /// The bytes of weights, KV cache and inputs that one run reads.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn kernels(&self) -> usize {
        self.kernels
    }

    /// The number of columns in the first product: about the tokens in the batch.
    pub fn tokens(&self) -> u64 {
        self.tokens
    }

    /// The segment of `section` after `last`. It ends at the first preemption point past `budget`.
    ///
    /// Attention's cost grows with the context, so one step of a long prompt could keep other
    /// devices waiting for seconds. An attention over the budget by itself is cut into chunks.
    pub fn next_segment(&self, section: &Section, last: Option<&Segment>, budget: u64) -> Segment {
        if let Some(last) = last
            && let Some(done) = self.unfinished(last)
        {
            return self.chunk(last.steps.start, done);
        }
        let start = last.map_or(section.steps.start, |last| last.steps.end);
        let (mut end, mut bytes, mut cost) = (start, 0u64, 0u64);
        for step in &self.steps[start..section.steps.end] {
            if step.queries.is_some() && step.cost > budget {
                if end == start {
                    return self.chunk(start, 0);
                }
                break;
            }
            end += 1;
            bytes = bytes.saturating_add(step.bytes);
            cost = cost.saturating_add(step.cost);
            if step.is_preemptible && cost > budget {
                break;
            }
        }
        Segment {
            steps: start..end,
            chunk: None,
            bytes,
        }
    }

    /// Whether nothing of `section` follows `last`.
    pub fn is_done(&self, section: &Section, last: Option<&Segment>) -> bool {
        last.map_or(section.steps.is_empty(), |last| {
            last.steps.end == section.steps.end && self.unfinished(last).is_none()
        })
    }

    /// The first query that is left after a chunk, if any is.
    fn unfinished(&self, segment: &Segment) -> Option<u64> {
        let done = segment.chunk.as_ref()?.end;
        (Some(done) < self.steps[segment.steps.start].queries).then_some(done)
    }

    /// The chunk from query `start`. The last takes the remainder, and counts the step's bytes.
    fn chunk(&self, index: usize, start: u64) -> Segment {
        let step = &self.steps[index];
        let queries = step.queries.expect("only attention has chunks");
        let is_last = queries - start < 2 * MIN_CHUNK;
        Segment {
            steps: index..index + 1,
            chunk: Some(start..if is_last { queries } else { start + MIN_CHUNK }),
            bytes: if is_last { step.bytes } else { 0 },
        }
    }
}

impl Step {
    pub fn kernel(&self) -> Option<&Kernel> {
        match &self.action {
            Action::Kernel(kernel) => Some(kernel),
            Action::Engine(_) | Action::Whole => None,
        }
    }

    fn new(action: Action, nodes: &[usize], tensors: &[Tensor]) -> Self {
        let (mut bytes, mut cost, mut is_preemptible) = (0u64, 0u64, false);
        for node in nodes.iter().map(|&number| &tensors[number]) {
            let read = traffic::bytes_read(node, tensors);
            let products = traffic::products(node, tensors);
            bytes = bytes.saturating_add(read);
            cost = cost.saturating_add(read.max(products.unwrap_or(0) / PRODUCTS_PER_BYTE));
            is_preemptible |= products.is_some();
        }
        let first = &tensors[nodes[0]];
        let [.., queries, sequences] = first.layout.ne;
        // In ggml's chunk, a second sequence's results would not follow the first's.
        let has_chunks = first.op == Op::FlashAttnExt
            && queries >= 2 * MIN_CHUNK
            && (sequences == 1 || matches!(action, Action::Kernel(_)));
        Self {
            action,
            bytes,
            cost,
            is_preemptible,
            queries: has_chunks.then_some(queries),
        }
    }
}

/// The best kernel for the first of `pending`, with the later nodes that it fuses.
fn fuse(nodes: &Nodes, pending: &[usize], supports: fn(&Kernel) -> bool) -> Option<Match<Kernel>> {
    (attention::matches(nodes, pending[0]).into_iter())
        .map(|it| it.map(Kernel::Attention))
        .chain(project::matches(nodes, pending).map(|it| it.map(Kernel::Projection)))
        .chain(rows::matches(nodes, pending).map(|it| it.map(Kernel::Rows)))
        .find(|found| supports(&found.kernel) && found.kernel.is_sound())
}

/// `pending` without `taken`, in order. `taken` is in order too, and lies near the start.
fn without<'a>(pending: &'a mut [usize], taken: &[usize]) -> &'a mut [usize] {
    let reach = pending.partition_point(|node| Some(node) <= taken.last());
    pending[..reach].sort_by_key(|node| !taken.contains(node));
    &mut pending[taken.len()..]
}
