//! A pass as a list of launches.

mod phases;
mod prompt;
mod scratch;
mod tiles;

use std::ops::Range;

use lower::Model;
use lower::model::{AfterAttention, Layer, OutputLayer};
use zerocopy::{Immutable, IntoBytes};

use self::prompt::PromptBuffers;
use self::scratch::{Allocator, Role, Vectors};
use crate::arguments::{
    Address, Attention, Batch, Decode, Files, MAX_DECODE_TOKENS, Phase, Product,
};
use crate::module::{Kernel, Launch};
use crate::tables::Shape;
use crate::{Context, Image};

/// The products of a layer.
const LAYER_PHASES: usize = 4;

#[derive(Debug)]
pub struct Schedule {
    pub commands: Vec<Command>,
    /// The decode kernel's phases, and where it expects them.
    pub phases: Vec<Phase>,
    pub phases_at: Address,
    /// Where the logits are left, and after them the normed vectors.
    pub outputs_at: Address,
    pub scratch_bytes: u64,
}

/// All that a schedule follows from, but for the card.
#[derive(Clone, Copy)]
pub struct Program<'a> {
    pub model: &'a Model,
    pub files: Files<'a>,
    pub shape: Shape,
    /// The addresses of the [tables](crate::tables), and of the scratch memory, which may turn out to be too small.
    pub tables: Address,
    pub scratch: Address,
}

#[derive(Debug)]
pub enum Command {
    Launch(Launch),
    /// Marks the decode kernel's vectors as unwritten.
    Reset(Range<Address>),
}

struct Builder<'a> {
    program: Program<'a>,
    context: &'a Context,
    image: Image,
    batch: Batch,
    vectors: Vectors,
    prompt: PromptBuffers,
    schedule: Schedule,
    /// How many of the phases have a launch.
    launched: usize,
}

impl Schedule {
    pub fn new(program: Program, context: &Context, image: Image) -> Self {
        let Program { model, shape, .. } = program;
        let mut scratch = Allocator(program.scratch);
        let prepare = program.prepare(&mut scratch);
        // With the head's, and room for the kernel to read ahead.
        let phases = LAYER_PHASES * model.layers.len() + 3;
        let mut builder = Builder {
            program,
            context,
            image,
            batch: prepare.batch,
            vectors: Vectors::new(model, shape, &mut scratch),
            prompt: PromptBuffers::new(model, shape, &mut scratch),
            schedule: Self {
                commands: Vec::new(),
                phases: Vec::new(),
                phases_at: scratch.take((phases * size_of::<Phase>()) as u64),
                outputs_at: scratch.take(u64::from(shape.picks) * model.output_bytes() as u64),
                scratch_bytes: scratch.0 - program.scratch,
            },
            launched: 0,
        };
        builder.launch(Kernel::Prepare, [shape.tokens, 1], 0, &prepare);
        let mut residual = prepare.embedded;
        for (index, layer) in (0..).zip(&model.layers) {
            if !builder.vectors.has_room_for_a_layer() {
                builder.launch_phases();
            }
            let attended = builder.attend(index, layer, residual);
            let (tokens, picks) = match index + 1 == model.layers.len() as u64 {
                true => (shape.picks, program.tables + shape.picks_at()),
                false => (shape.tokens, 0),
            };
            if let Some(rest) = layer.rest.as_ref().filter(|_| tokens > 0) {
                residual = builder.finish_layer(rest, [attended, residual], tokens, picks);
            }
        }
        match model.output.filter(|_| shape.picks > 0) {
            Some(output) => builder.output(&output, residual, shape.picks),
            None => builder.launch_phases(),
        }
        builder.schedule
    }
}

impl Builder<'_> {
    /// A layer up to its attention. Returns the address of the result.
    fn attend(&mut self, index: u64, layer: &Layer, residual: Address) -> Address {
        let (program, tokens) = (self.program, self.batch.count);
        let mut product = program.product(&layer.projections, Some(&layer.norm), residual, tokens);
        self.place(&mut product, Role::Wide);
        let gains = |which: usize| {
            program
                .files
                .address(layer.head_norms.map(|it| it[which].gains))
        };
        let attention = Attention {
            input: product.output,
            output: self
                .vectors
                .take(Role::Attended, tokens, layer.projections[0].weights.rows),
            partials: self.vectors.take(
                Role::Attended,
                tokens,
                scratch::partials(program.model, program.shape),
            ),
            table: 2 * index,
            query_gains: gains(0),
            key_gains: gains(1),
            epsilon: layer.head_norms.map_or(0.0, |it| it[0].epsilon),
            scale: layer.scale,
        };
        self.add(product, Some(attention));
        attention.output
    }

    /// The rest of a layer, for the tokens that `picks` names, or for all. Returns the new residual.
    fn finish_layer(
        &mut self,
        rest: &AfterAttention,
        [attended, residual]: [Address; 2],
        tokens: u32,
        picks: Address,
    ) -> Address {
        let program = self.program;
        let mut out = program.product(&[rest.out], None, attended, tokens);
        (out.addend, out.picks) = (residual, picks);
        self.place(&mut out, Role::Middle);
        let hidden = program.product(&[rest.gate, rest.up], Some(&rest.norm), out.output, tokens);
        let mut hidden = hidden.gated();
        self.place(&mut hidden, Role::Wide);
        let mut down = program.product(&[rest.down], None, hidden.output, tokens);
        down.addend = out.output;
        self.place(&mut down, Role::Residual);
        for product in [out, hidden, down] {
            self.add(product, None);
        }
        down.output
    }

    fn output(&mut self, outputs: &OutputLayer, residual: Address, tokens: u32) {
        let program = self.program;
        let mut head = program.product(&[outputs.head], Some(&outputs.norm), residual, tokens);
        head.output = self.schedule.outputs_at;
        self.add(head, None);
        self.launch_phases();
        head.output += 4 * u64::from(tokens) * program.model.logits();
        self.launch(
            Kernel::Normalize,
            [tokens, 1],
            head.row_shared_bytes(),
            &head,
        );
    }

    fn place(&mut self, product: &mut Product, role: Role) {
        product.output = self
            .vectors
            .take(role, product.tokens, product.outputs.into());
    }

    fn add(&mut self, product: Product, attention: Option<Attention>) {
        if product.tokens <= MAX_DECODE_TOKENS {
            let attention = attention.unwrap_or_default();
            self.schedule.phases.push(Phase { product, attention });
            return;
        }
        self.launch_product(product);
        attention
            .into_iter()
            .for_each(|it| self.launch_attention(it));
    }

    /// Launches the decode kernel for the phases that have none yet.
    fn launch_phases(&mut self) {
        let phases = &self.schedule.phases[self.launched..];
        let Some(tokens) = phases.iter().map(|it| it.product.tokens).max() else {
            return;
        };
        let context = self.context;
        // The memory delivers about 93% of its peak.
        let pace = 1100 * context.multiprocessors / context.bytes_per_cycle.max(1);
        let arguments = Decode {
            batch: self.batch,
            phases: self.schedule.phases_at + (self.launched * size_of::<Phase>()) as u64,
            phase_count: phases.len().try_into().expect("a graph has few nodes"),
            shared_bytes: context.shared_bytes,
            prefetch_pace: pace,
            // With twice as much, what is prefetched pushes out what was prefetched before.
            prefetch_kib: (context.l2_bytes >> 10) * 3 / 8 / context.multiprocessors,
        };
        self.launched += phases.len();
        let kernel = if tokens <= 8 {
            Kernel::Decode8
        } else {
            Kernel::Decode16
        };
        let written = self.vectors.end_launch();
        self.schedule.commands.push(Command::Reset(written));
        self.launch(
            kernel,
            [context.multiprocessors, 1],
            arguments.shared_bytes,
            &arguments,
        );
    }

    fn launch(
        &mut self,
        kernel: Kernel,
        grid: [u32; 2],
        shared_bytes: u32,
        arguments: &(impl IntoBytes + Immutable),
    ) {
        self.schedule.commands.push(Command::Launch(Launch {
            kernel,
            grid,
            shared_bytes,
            arguments: arguments.as_bytes().into(),
        }));
    }
}
