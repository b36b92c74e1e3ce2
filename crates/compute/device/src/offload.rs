//! Hands a decoder's graph to the executor, as a plan and then as steps. A GPU's executor also shifts the cache.

use std::rc::Rc;

use check::{Graph, View, to_usize};
use control::turn::Resource;
use executor::Client;
use executor::protocol::{Answer, Command, DATA_BYTES};
use lower::decoder::InputBytes;
use lower::{Decoder, Model, Shift};
use zerocopy::IntoBytes;

use crate::Error;
use crate::buffers::Buffers;

/// The device's executor.
#[derive(Debug)]
pub struct Offloader {
    pub client: Rc<Client>,
    pub resource: Resource,
    /// The plans that the executor has taken, each with its number.
    plans: Vec<(Model, usize)>,
}

/// A graph that the executor runs.
#[derive(Debug)]
pub struct Offloaded {
    client: Rc<Client>,
    work: Work,
}

#[derive(Debug)]
enum Work {
    Decoder { decoder: Box<Decoder>, plan: usize },
    Shift(Vec<Shift>),
}

/// Who runs a graph.
#[derive(Debug)]
pub enum Choice {
    Executor(Offloaded),
    /// With the reason, unless that is as it should be. The text completes the words "it has".
    Device(Option<String>),
}

impl Offloader {
    pub fn new(client: Rc<Client>, resource: Resource) -> Self {
        Self {
            client,
            resource,
            plans: Vec::new(),
        }
    }

    pub fn choose(&mut self, graph: &Graph, buffers: &Buffers) -> Result<Choice, Error> {
        let locate = |view: &View| buffers.in_file(view.extent);
        let work = match (Shift::all_of(graph, &locate), self.resource) {
            (Some(_), Resource::Cpu) => return Ok(Choice::Device(None)),
            (Some(layers), Resource::Gpu) => {
                let fits = layers
                    .iter()
                    .try_for_each(|it| cuda::check_heads(&it.heads));
                fits.map(|()| Work::Shift(layers)).map_err(|it| it.0.into())
            }
            (None, _) => match Decoder::of(graph, &locate) {
                Ok(decoder) => self.plan(&decoder.model)?.map(|plan| Work::Decoder {
                    decoder: decoder.into(),
                    plan,
                }),
                Err(reason) => Err(reason.0.into()),
            },
        };
        let client = Rc::clone(&self.client);
        Ok(match work {
            Ok(work) => Choice::Executor(Offloaded { client, work }),
            Err(reason) => Choice::Device(Some(reason)),
        })
    }

    /// The number of a plan that covers `model`, or why the executor declines it. A graph that only fills the
    /// cache gets the whole model's plan, so that it can share a pass with steps that have outputs.
    fn plan(&mut self, model: &Model) -> Result<Result<usize, String>, Error> {
        if let Some(&(_, number)) = self.plans.iter().rfind(|it| it.0.covers(model)) {
            return Ok(Ok(number));
        }
        Ok(
            match self.client.ask(&Command::Plan(model.clone().into()))? {
                Answer::Number(number) => {
                    self.plans.push((model.clone(), number));
                    Ok(number)
                }
                Answer::Declined(reason) => Err(reason),
                other => unreachable!("a plan is not answered with {other:?}"),
            },
        )
    }
}

impl Offloaded {
    /// Runs the graph, whose indices have passed their check.
    pub fn run(&self, buffers: &mut Buffers) -> Result<(), Error> {
        match &self.work {
            Work::Decoder { decoder, plan } => self.decode(decoder, *plan, buffers),
            Work::Shift(layers) => layers.iter().try_for_each(|it| self.shift(it, buffers)),
        }
    }

    fn decode(&self, decoder: &Decoder, plan: usize, buffers: &mut Buffers) -> Result<(), Error> {
        let (batch, outputs) = (&decoder.batch, decoder.outputs.as_ref());
        let small = [
            Some(decoder.words),
            Some(batch.positions),
            Some(batch.rows),
            batch.cells,
            outputs.map(|it| it.picks),
        ];
        let copy =
            |view: Option<View>| view.map_or(Vec::new(), |it| buffers.bytes(it.extent).into());
        let [words, positions, rows, cells, picks] = &small.map(copy);
        let mask = &buffers.bytes(batch.mask.extent);
        let inputs = InputBytes {
            words,
            positions,
            rows,
            mask,
            cells,
            picks,
        };
        let output_bytes = decoder.model.output_bytes();
        let steps = decoder.steps(inputs, (DATA_BYTES / output_bytes).max(1));
        let (steps, picks) = (
            steps.map_err(Error::Inputs)?,
            Vec::from_iter(inputs.picks()),
        );

        let results = outputs.iter().flat_map(|it| it.results);
        results
            .clone()
            .try_for_each(|it| buffers.move_to_device(it.extent.buffer))?;
        let buffer = buffers.move_to_executor(decoder.cache.0)?.buffer;
        let mut first = 0;
        for step in steps {
            let numbered = (first..).zip(step.tokens());
            let with_output = Vec::from_iter(numbered.filter(|it| it.1.has_output).map(|it| it.0));
            first += step.tokens().count();
            self.client.ask(&Command::Step { plan, buffer, step })?;
            for (row, token) in picks.iter().enumerate() {
                let Ok(index) = with_output.binary_search(token) else {
                    continue;
                };
                // SAFETY: the executor has checked that the outputs fit in the data area. Nothing writes there
                // before the next command, and results in the device's own memory need none.
                let mut output = unsafe {
                    std::slice::from_raw_parts(
                        self.client.data().add(index * output_bytes),
                        output_bytes,
                    )
                };
                for (result, length) in results.clone().zip(decoder.model.output_parts()) {
                    let part = output
                        .split_off(..length)
                        .expect("an output has both parts");
                    buffers.write(result.extent.address().plus(row * length), part)?;
                }
            }
        }
        buffers.finish();
        Ok(())
    }

    fn shift(&self, layer: &Shift, buffers: &mut Buffers) -> Result<(), Error> {
        let mut positions = vec![0; to_usize(layer.positions.layout.elements())];
        (positions.as_mut_bytes()).copy_from_slice(&buffers.bytes(layer.positions.extent));
        let mut keys = buffers.move_to_executor(layer.keys.extent.buffer)?;
        (keys.offset, keys.len) = (
            to_usize(layer.keys.extent.offset),
            to_usize(layer.keys.extent.size),
        );
        let heads = layer.heads.into();
        self.client.ask(&Command::Shift {
            keys,
            heads,
            positions,
        })?;
        buffers.finish();
        Ok(())
    }
}
