//! Runs the next token on a card while the guest is still choosing it.
//!
//! Decoding is the same request again and again, with inputs that move on in plain ways and a token
//! that follows from the logits. So the device can guess the next request and run it. If the
//! real one is the same, byte for byte, its reply is ready. If not, the work is undone first.

mod guess;
mod odds;
mod sampler;
mod shape;
mod step;
mod undo;

use std::rc::Rc;
use std::time::Instant;

use wire::message::{self, Command, Request};

use self::odds::Odds;
use self::sampler::Sampler;
use self::shape::Shape;
use self::step::Step;
use self::undo::Undo;
use crate::Error;
use crate::card::Card;
use crate::state::{Reply, State};

#[derive(Debug)]
pub struct Ahead {
    streak: Option<Streak>,
    guess: Option<Guess>,
    sampler: Sampler,
    undo: Undo,
    pub odds: Odds,
}

/// Requests in a row that differ only in the bytes that they write.
#[derive(Debug)]
struct Streak {
    before: Option<Step>,
    last: Step,
    reply: Vec<u8>,
    /// Worked out at the second step. `None` then means that the graph does not lend itself.
    shape: Option<Rc<Shape>>,
}

#[derive(Debug)]
struct Guess {
    step: Step,
    /// `None` unless it has run. One that was not worth running still teaches us the odds.
    reply: Option<Vec<u8>>,
}

impl Ahead {
    /// `None` if the card has no room for the undo.
    pub fn new(card: &Card) -> Option<Self> {
        Some(Self {
            streak: None,
            guess: None,
            sampler: Sampler::new(message::Sampler::GREEDY),
            undo: Undo::new(card)?,
            odds: Odds::default(),
        })
    }

    pub fn handle(
        &mut self,
        state: &mut State,
        request: &Request,
        reply: Reply<'_>,
    ) -> Result<(), Error> {
        self.follow_sampler(request);
        let step = Step::of(request);
        let ready = self.settle(state, step.as_ref())?;
        let streak = self.streak.take();
        let Some(step) = step else {
            return state.obey_all(request, reply);
        };
        let answer = match ready {
            Some(answer) => answer,
            None => self.time(state, &step)?,
        };
        reply(&answer)?;
        let (before, shape) = match streak.filter(|streak| streak.last.is_like(&step)) {
            Some(streak) if streak.before.is_some() => (Some(streak.last), streak.shape),
            Some(streak) => (Some(streak.last), Shape::of(state, &step).map(Rc::new)),
            None => (None, None),
        };
        self.streak = Some(Streak {
            before,
            last: step,
            reply: answer,
            shape,
        });
        Ok(())
    }

    /// The guest draws once for each graph whose output it reads.
    fn follow_sampler(&mut self, request: &Request) {
        let mut has_run = false;
        for command in request.commands().map_while(Result::ok) {
            match command {
                Command::Sampler(hint) => self.sampler = Sampler::new(hint),
                Command::Run(_) => has_run = true,
                Command::Read(_) if std::mem::take(&mut has_run) => self.sampler.advance(),
                _ => {}
            }
        }
    }

    /// Returns the reply to `step` if that is what has run, and otherwise undoes what has.
    fn settle(&mut self, state: &mut State, step: Option<&Step>) -> Result<Option<Vec<u8>>, Error> {
        if let Some(guess) = self.guess.take() {
            let right = step == Some(&guess.step);
            self.odds.learn(right);
            if guess.reply.is_some() && right {
                state.meter.guesses_kept += 1;
                self.undo.keep();
                return Ok(guess.reply);
            }
            if guess.reply.is_some() {
                self.revert(state)?;
            }
        }
        self.undo.forget();
        Ok(None)
    }

    /// Leaves the state as the guest knows it.
    pub fn withdraw(&mut self, state: &mut State) -> Result<(), Error> {
        self.settle(state, None)?;
        self.streak = None;
        Ok(())
    }

    fn revert(&mut self, state: &mut State) -> Result<(), Error> {
        let streak = self.streak.as_ref().expect("a guess continues a streak");
        for (to, bytes) in &streak.last.writes {
            state.buffers.write(*to, bytes)?;
        }
        self.undo.restore(&mut state.buffers);
        Ok(())
    }

    fn time(&mut self, state: &mut State, step: &Step) -> Result<Vec<u8>, Error> {
        let start = Instant::now();
        let waited = state.turns.waited();
        let reply = step.run(state)?;
        let waited = state.turns.waited() - waited;
        self.odds
            .device_took(start.elapsed().saturating_sub(waited));
        Ok(reply)
    }

    /// Guesses the next request. True if the guess is worth [running](Self::run).
    pub fn guess(&mut self) -> bool {
        let guess = |streak: &Streak| {
            let (before, shape) = (streak.before.as_ref()?, streak.shape.as_ref()?);
            Some(guess::next(
                shape,
                before,
                &streak.last,
                &streak.reply,
                &self.sampler,
            ))
        };
        let Some(step) = self.streak.as_ref().and_then(guess) else {
            return false;
        };
        self.guess = Some(Guess { step, reply: None });
        self.odds.favour()
    }

    pub fn run(&mut self, state: &mut State) -> Result<(), Error> {
        let shape = self.streak.as_ref().and_then(|streak| streak.shape.clone());
        let (Some(shape), Some(mut guess)) = (shape, self.guess.take()) else {
            return Ok(());
        };
        if !self.undo.save(&mut state.buffers, &shape, &guess.step) {
            return Ok(());
        }
        match self.time(state, &guess.step) {
            Ok(reply) => guess.reply = Some(reply),
            // An index that we made up is out of range. That is not the guest's fault.
            Err(Error::Graph(_)) => return self.revert(state),
            Err(error) => return Err(error),
        }
        state.meter.graphs_guessed += 1;
        self.guess = Some(guess);
        Ok(())
    }
}
