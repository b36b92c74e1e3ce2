//! One VM's connection: its request is copied out once, and each command is checked before it is done.

use std::ops::Range;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use control::Member;
use control::turn::Demand;
use lower::model::{Heads, need};
use lower::step::Step;
use lower::{CheckedModel, CheckedStep, Mismatch, Model};

use crate::Error;
use crate::batcher::Work;
use crate::hardware::{Hardware, Pass};
use crate::link::{Link, Side};
use crate::memory::Memory;
use crate::protocol::{Answer, Charge, Command, DATA_BYTES, MAX_PLANS, Reply, Span};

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
    // Dropped before the mailbox that it pins.
    _pinned: Option<cuda::Pinned>,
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
    charge: Charge,
}

#[derive(Debug)]
struct PendingStep {
    model: Rc<CheckedModel>,
    step: CheckedStep,
    /// The numbers of the tokens that have not been computed.
    left: Range<usize>,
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
    pub fn new(member: Member, hardware: &dyn Hardware) -> Result<Self, Error> {
        let link = Link::new(member.link, Side::Executor)?;
        let data = link.data(0, DATA_BYTES).expect("that is all of it");
        Ok(Self {
            // SAFETY: the link keeps the mailbox mapped, and is dropped later.
            _pinned: unsafe { hardware.pin(data, DATA_BYTES) },
            link,
            demand: member.terms.demand,
            request: None,
            memory: Memory::new(member.terms.memory_quota),
            plans: Vec::new(),
        })
    }

    pub fn has_request(&self) -> bool {
        self.request.is_some()
    }

    pub fn has_step(&self) -> bool {
        self.request.as_ref().is_some_and(|it| it.step.is_some())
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
        let mut queued = 0;
        while request.step.is_none()
            && request.read < request.commands.len()
            && start.elapsed() < SLICE
        {
            let parsed = postcard::take_from_bytes(&request.commands[request.read..]);
            let (command, rest) = parsed.or(Err(Mismatch("a malformed command")))?;
            request.read = request.commands.len() - rest.len();
            queued += queued_bytes(&command).min(DATA_BYTES);
            request.answer = self.execute(command, shared, &mut request.step)?;
            // Otherwise a GPU could be given seconds of work within the slice.
            if queued >= DATA_BYTES {
                shared.hardware.finish()?;
                queued = 0;
            }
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
        request.charge.time += time;
        match progress {
            Progress::Answered => self.reply(Ok(request.answer), request.charge),
            _ => self.request = Some(request),
        }
        Ok((progress, time))
    }

    /// Tells the device why the executor is about to forget it.
    pub fn refuse(mut self, error: &Error) {
        self.reply(Err(error.to_string()), Charge::default());
    }

    fn reply(&mut self, outcome: Result<Answer, String>, charge: Charge) {
        let reply = Reply { outcome, charge };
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
        let (left, outputs) = (0..step.tokens().count(), step.outputs());
        let step = step
            .check(model, self.memory.addresses(buffer)?)
            .map_err(Error::Step)?;
        let fits = outputs * model.output_bytes() <= DATA_BYTES;
        need(fits, "more outputs than the mailbox holds").map_err(Error::Step)?;
        Ok(PendingStep {
            model: Rc::clone(model),
            step,
            left,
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

    fn pending(&self) -> &PendingStep {
        let pending = self.request.as_ref().and_then(|it| it.step.as_ref());
        pending.expect("only a VM with a step is in a pass")
    }

    /// A pass for the model of the VM's step, with no tokens yet.
    pub fn new_pass(&self) -> Pass<'_> {
        Pass {
            model: &self.pending().model,
            pieces: Vec::new(),
            outputs: Vec::new(),
            demand: Demand::default(),
        }
    }

    /// Adds the next `count` tokens of the VM's step to a pass of its model.
    pub fn add_to<'a>(&'a self, pass: &mut Pass<'a>, count: usize) {
        let PendingStep { model, step, left } = self.pending();
        assert!(Rc::ptr_eq(model, pass.model));
        let (numbers, len) = (left.start..left.start + count, model.output_bytes());
        let with_output = (0..numbers.end)
            .zip(step.step().tokens())
            .filter(|it| it.1.has_output);
        let own = with_output
            .enumerate()
            .filter(|(_, it)| numbers.contains(&it.0));
        let room = |(index, _)| self.link.data(index * len, len).expect("the outputs fit");
        pass.outputs.extend(own.map(room));
        pass.pieces.extend(step.pieces(numbers));
    }

    /// Notes that the next `count` tokens of the VM's step have been computed, in a pass that had `all` tokens
    /// and took `time`. Returns the VM's charge, which is in proportion to its tokens.
    pub fn complete(&mut self, count: usize, all: usize, time: Duration) -> Charge {
        let pending = self.pending();
        let weights = pending.model.bytes() * count as u64 / all as u64;
        let charge = Charge {
            time: time.mul_f64(count as f64 / all as f64),
            bytes_read: weights + pending.cache_bytes(count),
            has_shared: count < all,
        };
        let request = self.request.as_mut().expect("it was in a pass");
        request.charge += charge;
        request.step.take_if(|step| {
            step.left.start += count;
            step.left.is_empty()
        });
        charge
    }
}

/// The most bytes that the hardware may still have to write when a command returns.
fn queued_bytes(command: &Command) -> usize {
    match command {
        Command::Write { to, .. } | Command::Fill { to, .. } | Command::Copy { to, .. } => to.len,
        Command::Read { from, .. } | Command::Shift { keys: from, .. } => from.len,
        Command::Allocate { size } => *size,
        Command::Clear { .. } => usize::MAX,
        _ => 0,
    }
}

impl PendingStep {
    fn work(&self) -> Work {
        let keys = self.step.step().tokens().map(|it| u64::from(it.keys));
        let keys = keys.max().expect("a checked step has a token");
        Work {
            keys,
            multiply_adds: self.model.attention_multiply_adds(keys),
            plan: Rc::as_ptr(&self.model).addr(),
            tokens: self.left.len(),
            bytes: self.model.bytes() + self.cache_bytes(self.left.len()),
        }
    }

    /// The bytes of KV cache that the next `count` tokens read.
    fn cache_bytes(&self, count: usize) -> u64 {
        let pieces = self.step.pieces(self.left.start..self.left.start + count);
        let layer: u64 = pieces.map(|it| it.layer_bytes(&self.model)).sum();
        layer * self.model.layers.len() as u64
    }
}
