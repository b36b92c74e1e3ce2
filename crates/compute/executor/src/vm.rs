//! One VM's connection: its request is copied out once, and each command is checked before it is done.

use std::ops::Range;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use control::Member;
use control::turn::Demand;
use lower::model::{Heads, need};
use lower::step::Step;
use lower::{CheckedModel, CheckedStep, Mismatch, Model, Piece};

use crate::Error;
use crate::batcher::Work;
use crate::hardware::Hardware;
use crate::link::{Link, Side};
use crate::memory::Memory;
use crate::protocol::{Answer, Command, DATA_BYTES, MAX_PLANS, Reply, Span};

/// How long one VM's commands may keep the executor from the others, up to the end of a command.
const SLICE: Duration = Duration::from_millis(2);
/// The most runs in the answer to `Touched`.
const MAX_RUNS: usize = 1 << 16;

/// What all VMs have in common.
#[derive(Debug)]
pub struct Shared {
    pub hardware: Box<dyn Hardware>,
    /// The sizes of the model's files.
    pub files: Vec<u64>,
    /// Equal plans are one, which lets their steps share a pass. A plan that lies is equal to no honest one.
    pub plans: Vec<Weak<CheckedModel>>,
}

#[derive(Debug)]
pub struct Vm {
    pub link: Link,
    pub demand: Demand,
    request: Option<Request>,
    memory: Memory,
    plans: Vec<Rc<CheckedModel>>,
}

#[derive(Debug, Default)]
struct Request {
    commands: Vec<u8>,
    /// The bytes of the commands that have been read.
    read: usize,
    /// While there is a step, no other command is done. So its buffer stays.
    step: Option<PendingStep>,
    answer: Answer,
    charged: Duration,
    has_shared: bool,
}

#[derive(Debug)]
struct PendingStep {
    model: Rc<CheckedModel>,
    step: CheckedStep,
    /// The numbers of the tokens that have not been computed.
    left: Range<usize>,
    /// The bytes of outputs so far.
    written: usize,
}

/// How far a VM's request has come.
#[derive(Debug)]
pub enum Progress {
    /// More commands are left for the next slice.
    Unfinished,
    Step(Work),
    Answered,
}

impl Vm {
    pub fn new(member: Member) -> Result<Self, Error> {
        Ok(Self {
            link: Link::new(member.link, Side::Executor)?,
            demand: member.terms.demand,
            request: None,
            memory: Memory::new(member.terms.memory_quota),
            plans: Vec::new(),
        })
    }

    pub fn has_request(&self) -> bool {
        self.request.is_some()
    }

    pub fn has_commands(&self) -> bool {
        (self.request.as_ref()).map_or_else(|| self.link.has_message(), |it| it.step.is_none())
    }

    /// Does commands for one slice of time, and returns how long that was.
    pub fn advance(&mut self, shared: &mut Shared) -> Result<(Progress, Duration), Error> {
        let start = Instant::now();
        let mut request = self.request.take().unwrap_or_else(|| Request {
            commands: self.link.take().unwrap_or_default(),
            ..Request::default()
        });
        while request.step.is_none()
            && request.read < request.commands.len()
            && start.elapsed() < SLICE
        {
            let parsed = postcard::take_from_bytes(&request.commands[request.read..]);
            let (command, rest) = parsed.or(Err(Mismatch("a malformed command")))?;
            request.read = request.commands.len() - rest.len();
            request.answer = self.execute(command, shared, &mut request.step)?;
        }
        let progress = match &request.step {
            Some(step) => Progress::Step(step.work()),
            None => {
                shared.hardware.finish()?;
                match request.read < request.commands.len() {
                    true => Progress::Unfinished,
                    false => Progress::Answered,
                }
            }
        };
        let time = start.elapsed();
        request.charged += time;
        match progress {
            Progress::Answered => {
                self.reply(Ok(request.answer), request.charged, request.has_shared)
            }
            _ => self.request = Some(request),
        }
        Ok((progress, time))
    }

    /// Tells the device why the executor is about to forget it.
    pub fn refuse(mut self, error: &Error) {
        self.reply(Err(error.to_string()), Duration::ZERO, false);
    }

    fn reply(&mut self, outcome: Result<Answer, String>, charged: Duration, has_shared: bool) {
        let reply = Reply {
            outcome,
            charged_ns: charged.as_nanos().try_into().unwrap_or(u64::MAX),
            has_shared,
        };
        self.link
            .post(&postcard::to_stdvec(&reply).expect("a vector has room"));
    }

    fn execute(
        &mut self,
        command: Command,
        shared: &mut Shared,
        pending: &mut Option<PendingStep>,
    ) -> Result<Answer, Error> {
        let (hardware, memory) = (&*shared.hardware, &mut self.memory);
        let data = |at, span: Span| {
            self.link
                .data(at, span.len)
                .ok_or(Mismatch("a range outside the mailbox"))
        };
        let is_short = |span: Span| {
            need(
                span.len <= DATA_BYTES,
                "a span that is too long for one command",
            )
        };
        match command {
            Command::Describe => return hardware.describe(),
            Command::Allocate { size } => {
                return Ok(memory
                    .allocate(hardware, size)?
                    .map_or(Answer::Nothing, Answer::Number));
            }
            Command::Free { buffer } => memory.free(buffer)?,
            Command::Write { to, from } => {
                let (target, source) = (memory.locate(to)?, data(from, to)?);
                // SAFETY: both ranges are checked, and one is the mailbox. Only the device's own bytes can race.
                unsafe { hardware.copy(target, source, to.len) }?;
            }
            Command::Read { from, to } => {
                let (target, source) = (data(to, from)?, memory.locate(from)?);
                // SAFETY: as for a write.
                unsafe { hardware.copy(target, source, from.len) }?;
            }
            Command::Fill { to, value } => {
                is_short(to)?;
                // SAFETY: the span is checked.
                unsafe { hardware.fill(memory.locate(to)?, value, to.len) }?;
            }
            Command::Clear { buffer } => memory.buffer(buffer)?.clear()?,
            Command::Copy { from, to } => {
                is_short(to)?;
                let (source, target) = (memory.locate(from)?, memory.locate(to)?);
                let are_apart =
                    from.len == to.len && source.addr().abs_diff(target.addr()) >= to.len;
                need(
                    are_apart,
                    "a copy between spans that differ in length, or overlap",
                )?;
                // SAFETY: both spans are checked, and apart.
                unsafe { hardware.copy(target, source, to.len) }?;
            }
            Command::Touched { buffer } => {
                let buffer = memory.buffer(buffer)?;
                let (runs, whole) = (buffer.touched(), 0..buffer.size());
                return Ok(Answer::Runs(if runs.len() > MAX_RUNS {
                    vec![whole]
                } else {
                    runs
                }));
            }
            Command::Plan(model) => {
                let declined = |reason: Mismatch| Answer::Declined(reason.0.into());
                return Ok(self
                    .add_plan(*model, shared)
                    .map_or_else(declined, Answer::Number));
            }
            Command::Step { plan, buffer, step } => {
                *pending = Some(self.check_step(plan, buffer, step)?)
            }
            Command::Shift {
                keys,
                heads,
                positions,
            } => self.shift(keys, &heads, &positions, shared)?,
        }
        Ok(Answer::Nothing)
    }

    fn add_plan(&mut self, model: Model, shared: &mut Shared) -> Result<usize, Mismatch> {
        need(
            self.plans.len() < MAX_PLANS,
            "more kinds of decoder than one VM may have",
        )?;
        let model = model.check(&shared.files)?;
        shared.hardware.check(&model)?;
        shared.plans.retain(|it| it.strong_count() > 0);
        let known = shared
            .plans
            .iter()
            .filter_map(Weak::upgrade)
            .find(|it| **it == model);
        self.plans.push(known.unwrap_or_else(|| {
            let model = Rc::new(model);
            shared.plans.push(Rc::downgrade(&model));
            model
        }));
        Ok(self.plans.len() - 1)
    }

    fn check_step(&mut self, plan: usize, buffer: usize, step: Step) -> Result<PendingStep, Error> {
        let model = self
            .plans
            .get(plan)
            .ok_or(Mismatch("a plan that the VM does not have"))?;
        let (left, outputs) = (0..step.tokens().count(), step.outputs() as u64);
        let step = step
            .check(model, self.memory.addresses(buffer)?)
            .map_err(Error::Step)?;
        let fits = outputs * model.output_bytes() <= DATA_BYTES as u64;
        need(fits, "more outputs than the mailbox holds").map_err(Error::Step)?;
        Ok(PendingStep {
            model: Rc::clone(model),
            step,
            left,
            written: 0,
        })
    }

    fn shift(
        &mut self,
        keys: Span,
        heads: &Heads,
        positions: &[i32],
        shared: &mut Shared,
    ) -> Result<(), Error> {
        heads.check(&shared.files)?;
        let (table, size) = (
            self.memory.locate(keys)?,
            2 * heads.kv_width() * positions.len() as u64,
        );
        let fits = size > 0 && size == keys.len as u64 && table.addr().is_multiple_of(2);
        need(fits, "a shift that does not fit its table")?;
        // SAFETY: the heads are checked, and the span is a table with a cell for each position.
        unsafe { shared.hardware.shift(heads, table, positions) }
    }

    /// The model of the VM's step, and the pieces that have its next `count` tokens.
    pub fn pieces(&self, count: usize) -> (&Rc<CheckedModel>, impl Iterator<Item = Piece<'_>>) {
        let pending = self.request.as_ref().and_then(|it| it.step.as_ref());
        let PendingStep {
            model, step, left, ..
        } = pending.expect("only a VM with a step is in a pass");
        (model, step.pieces(left.start..left.start + count))
    }

    /// Takes the results of its next `count` tokens from the front of a pass's logits and normed vectors.
    pub fn complete(
        &mut self,
        count: usize,
        outputs: &mut [&[u8]; 2],
        charge: Duration,
        has_shared: bool,
    ) {
        let request = self
            .request
            .as_mut()
            .expect("only a VM with a step is in a pass");
        request.charged += charge;
        request.has_shared |= has_shared;
        let PendingStep {
            model,
            step,
            left,
            written,
        } = request.step.as_mut().expect("it was in a pass");
        let lengths = [model.logits(), model.width()].map(|it| 4 * check::to_usize(it));
        let tokens = step.step().tokens().skip(left.start).take(count);
        for _ in tokens.filter(|it| it.has_output) {
            for (all, length) in outputs.iter_mut().zip(lengths) {
                let own = all.split_off(..length).expect("the pass has each output");
                self.link.write_data(*written, own);
                *written += length;
            }
        }
        left.start += count;
        request.step.take_if(|it| it.left.is_empty());
    }
}

impl PendingStep {
    fn work(&self) -> Work {
        let (model, pieces) = (&self.model, self.step.pieces(self.left.clone()));
        let layer_bytes: u64 = pieces.map(|it| it.layer_bytes(model)).sum();
        Work {
            plan: Rc::as_ptr(model).addr(),
            tokens: self.left.len(),
            bytes: model.bytes() + layer_bytes * model.layers.len() as u64,
        }
    }
}
