//! Speculation: runs the next token on a GPU while the guest is still sampling it.
//!
//! Decoding repeats one request, with inputs that change predictably and a token that follows from
//! the logits. So the device can predict the next request and run it. If the real request is the
//! same, byte for byte, its reply is ready. If not, the work is rolled back first.

mod cost_model;
mod effects;
mod predict;
mod sampler;
mod step;
mod undo;

use std::rc::Rc;
use std::time::Instant;

use wire::message::{self, Command, Request};

use self::cost_model::CostModel;
use self::effects::GraphEffects;
use self::sampler::SamplerReplica;
use self::step::DecodeStep;
use self::undo::UndoLog;
use crate::Error;
use crate::gpu::Gpu;
use crate::state::{Reply, State};

#[derive(Debug)]
pub struct Speculator {
    history: Option<DecodeHistory>,
    pending: Option<Prediction>,
    sampler: SamplerReplica,
    undo: UndoLog,
    pub costs: CostModel,
}

/// Consecutive requests that differ only in the bytes that they write.
#[derive(Debug)]
struct DecodeHistory {
    before: Option<DecodeStep>,
    last: DecodeStep,
    reply: Vec<u8>,
    /// Computed at the second step. `None` after that means the graph does not suit speculation.
    effects: Option<Rc<GraphEffects>>,
}

#[derive(Debug)]
struct Prediction {
    step: DecodeStep,
    /// `None` unless the prediction has run. If it was not run, it still counts in the miss rate.
    reply: Option<Vec<u8>>,
}

impl Speculator {
    /// `None` if the GPU has no room for the undo log.
    pub fn new(gpu: &Gpu) -> Option<Self> {
        Some(Self {
            history: None,
            pending: None,
            sampler: SamplerReplica::new(message::Sampler::GREEDY),
            undo: UndoLog::new(gpu)?,
            costs: CostModel::default(),
        })
    }

    pub fn handle(
        &mut self,
        state: &mut State,
        request: &Request,
        reply: Reply<'_>,
    ) -> Result<(), Error> {
        self.follow_sampler(request);
        let step = DecodeStep::of(request);
        let ready = self.resolve(state, step.as_ref())?;
        let history = self.history.take();
        let Some(step) = step else {
            return state.execute_all(request, reply);
        };
        let answer = match ready {
            Some(answer) => answer,
            None => self.time(state, &step)?,
        };
        reply(&answer)?;
        let (before, effects) = match history.filter(|it| it.last.is_like(&step)) {
            Some(it) if it.before.is_some() => (Some(it.last), it.effects),
            Some(it) => (Some(it.last), GraphEffects::of(state, &step).map(Rc::new)),
            None => (None, None),
        };
        self.history = Some(DecodeHistory {
            before,
            last: step,
            reply: answer,
            effects,
        });
        Ok(())
    }

    /// Keeps our sampler in step. The guest draws once for each graph whose output it reads.
    fn follow_sampler(&mut self, request: &Request) {
        let mut has_run = false;
        for command in request.commands().map_while(Result::ok) {
            match command {
                Command::Sampler(hint) => self.sampler = SamplerReplica::new(hint),
                Command::Run(_) => has_run = true,
                Command::Read(_) if std::mem::take(&mut has_run) => self.sampler.advance(),
                _ => {}
            }
        }
    }

    /// Returns the reply to `step` if `step` ran speculatively. Rolls back any other step that ran.
    fn resolve(
        &mut self,
        state: &mut State,
        step: Option<&DecodeStep>,
    ) -> Result<Option<Vec<u8>>, Error> {
        if let Some(next) = self.pending.take() {
            let is_hit = step == Some(&next.step);
            self.costs.record(is_hit);
            if next.reply.is_some() && is_hit {
                state.meter.guesses_kept += 1;
                self.undo.commit();
                return Ok(next.reply);
            }
            if next.reply.is_some() {
                self.roll_back(state)?;
            }
        }
        self.undo.invalidate();
        Ok(None)
    }

    /// Rolls back any speculation, which leaves the state as the guest knows it.
    pub fn cancel(&mut self, state: &mut State) -> Result<(), Error> {
        self.resolve(state, None)?;
        self.history = None;
        Ok(())
    }

    fn roll_back(&mut self, state: &mut State) -> Result<(), Error> {
        let history = self.history.as_ref().expect("a prediction has a history");
        for (to, bytes) in &history.last.writes {
            state.buffers.write(*to, bytes)?;
        }
        self.undo.restore(&mut state.buffers);
        Ok(())
    }

    fn time(&mut self, state: &mut State, step: &DecodeStep) -> Result<Vec<u8>, Error> {
        let start = Instant::now();
        let waited = state.turns.waited();
        let reply = step.run(state)?;
        let waited = state.turns.waited() - waited;
        self.costs
            .device_took(start.elapsed().saturating_sub(waited));
        Ok(reply)
    }

    /// Predicts the next request. True if the prediction is worth [running](Self::run).
    pub fn predict(&mut self) -> bool {
        let predict = |history: &DecodeHistory| {
            let (before, effects) = (history.before.as_ref()?, history.effects.as_ref()?);
            Some(predict::next(
                effects,
                before,
                &history.last,
                &history.reply,
                &self.sampler,
            ))
        };
        let Some(step) = self.history.as_ref().and_then(predict) else {
            return false;
        };
        self.pending = Some(Prediction { step, reply: None });
        self.costs.is_profitable()
    }

    pub fn run(&mut self, state: &mut State) -> Result<(), Error> {
        let effects = self.history.as_ref().and_then(|it| it.effects.clone());
        let (Some(effects), Some(mut next)) = (effects, self.pending.take()) else {
            return Ok(());
        };
        if !self.undo.save(&mut state.buffers, &effects, &next.step) {
            return Ok(());
        }
        match self.time(state, &next.step) {
            Ok(reply) => next.reply = Some(reply),
            // A predicted index is out of range, which is not the guest's fault.
            Err(Error::Graph(_)) => return self.roll_back(state),
            Err(error) => return Err(error),
        }
        state.meter.graphs_guessed += 1;
        self.pending = Some(next);
        Ok(())
    }
}
