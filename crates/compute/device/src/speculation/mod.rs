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

use wire::message::Request;

use self::cost_model::CostModel;
use self::effects::GraphEffects;
use self::sampler::Hints;
use self::step::DecodeStep;
use self::undo::UndoLog;
use crate::Error;
use crate::remote::Remote;
use crate::state::{Reply, State};

#[derive(Debug)]
pub struct Speculator {
    history: Option<DecodeHistory>,
    pending: Option<Prediction>,
    /// The reply to the step that ran last, speculatively or not.
    reply: Vec<u8>,
    hints: Hints,
    undo: UndoLog,
    pub costs: CostModel,
}

/// Consecutive requests that differ only in the bytes that they write.
#[derive(Debug)]
struct DecodeHistory {
    before: Option<DecodeStep>,
    last: DecodeStep,
    /// Computed at the second step. `None` after that means the graph does not suit speculation.
    effects: Option<Rc<GraphEffects>>,
}

#[derive(Debug)]
struct Prediction {
    step: DecodeStep,
    /// A prediction that has not run still counts in the miss rate.
    has_run: bool,
}

impl Speculator {
    /// `None` if the GPU has no room for the undo log.
    pub fn new(gpu: &Remote) -> Option<Self> {
        Some(Self {
            history: None,
            pending: None,
            reply: Vec::new(),
            hints: Hints::default(),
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
        self.hints.follow(request);
        let step = DecodeStep::of(request);
        let is_ready = self.resolve(state, step.as_ref())?;
        let history = self.history.take();
        let Some(step) = step else {
            return state.execute_all(request, reply);
        };
        if !is_ready {
            self.time(state, &step)?;
        }
        reply(&self.reply)?;
        let (before, effects) = match history.filter(|it| it.last.is_like(&step)) {
            Some(it) if it.before.is_some() => (Some(it.last), it.effects),
            Some(it) => (Some(it.last), GraphEffects::of(state, &step).map(Rc::new)),
            None => (None, None),
        };
        self.history = Some(DecodeHistory {
            before,
            last: step,
            effects,
        });
        Ok(())
    }

    /// Returns whether `step` has run speculatively. Rolls back any other step that ran, unless `step`
    /// is about to overwrite it.
    fn resolve(&mut self, state: &mut State, step: Option<&DecodeStep>) -> Result<bool, Error> {
        if let Some(next) = self.pending.take() {
            let is_hit = step == Some(&next.step);
            self.costs.record(is_hit);
            let effects = self.history.as_ref().and_then(|it| it.effects.as_ref());
            let overwrites =
                |(effects, step): (&Rc<GraphEffects>, _)| effects.overwrites(step, &next.step);
            if next.has_run && (is_hit || effects.zip(step).is_some_and(overwrites)) {
                state.meter.guesses_kept += u64::from(is_hit);
                self.undo.commit();
                return Ok(is_hit);
            }
            if next.has_run {
                self.roll_back(state)?;
            }
        }
        self.undo.invalidate();
        Ok(false)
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

    fn time(&mut self, state: &mut State, step: &DecodeStep) -> Result<(), Error> {
        let start = Instant::now();
        let waited = state.turns.waited();
        step.run(state, &mut self.reply)?;
        let waited = state.turns.waited() - waited;
        self.costs
            .device_took(start.elapsed().saturating_sub(waited));
        Ok(())
    }

    /// Predicts the next request. True if the prediction is worth [running](Self::run).
    pub fn predict(&mut self) -> bool {
        if self.pending.is_some() {
            return false;
        }
        let predict = |history: &DecodeHistory| {
            let (before, effects) = (history.before.as_ref()?, history.effects.as_ref()?);
            Some(predict::next(
                effects,
                before,
                &history.last,
                &self.reply,
                &self.hints,
            ))
        };
        let Some(step) = self.history.as_ref().and_then(predict) else {
            return false;
        };
        self.pending = Some(Prediction {
            step,
            has_run: false,
        });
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
            Ok(()) => next.has_run = true,
            // A predicted index is out of range, or a mask is wrong, which is not the guest's fault.
            Err(Error::Graph(_) | Error::Inputs(_)) => {
                self.roll_back(state)?;
                self.history = None;
                return Ok(());
            }
            Err(error) => return Err(error),
        }
        state.meter.graphs_guessed += 1;
        self.pending = Some(next);
        Ok(())
    }
}
