//! A request that decodes a token: writes of inputs, one graph, and a read of the logits.

use wire::channel::CAPACITY;
use wire::message::{
    Address, Command, Draw, MAX_LOGIT_ROWS, Ranking, Read, ReadLogits, Request, Run, Write,
};
use zerocopy::FromBytes;

use crate::state::State;
use crate::{Error, logits};

/// The limits of a decode step. A larger request is a prompt, or nothing that llama.cpp sends.
const MAX_INPUTS: usize = 32;
const MAX_INPUT_BYTES: usize = 2 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct DecodeStep {
    pub writes: Vec<(Address, Vec<u8>)>,
    pub run: Run,
    /// The logits.
    pub read: Read,
    /// The rows of a `ReadLogits`, whose draws change no reply. 0 for a plain `Read`.
    ranked_rows: usize,
}

impl DecodeStep {
    pub fn of(request: &Request) -> Option<Self> {
        let (mut writes, mut size) = (Vec::new(), 0);
        let mut commands = request.commands();
        let run = loop {
            match commands.next()?.ok()? {
                Command::Write(write, bytes)
                    if writes.len() < MAX_INPUTS && size + bytes.len() <= MAX_INPUT_BYTES =>
                {
                    size += bytes.len();
                    writes.push((write.to, bytes.to_vec()));
                }
                Command::Run(run) => break run,
                _ => return None,
            }
        };
        let (read, ranked_rows) = match commands.next()?.ok()? {
            Command::Read(read) if read.size <= CAPACITY as u64 => (read, 0),
            Command::ReadLogits(read @ ReadLogits { from, size }, draws) => {
                read.answer_len(draws.len())?;
                (Read { from, size }, draws.len())
            }
            _ => return None,
        };
        commands.next().is_none().then_some(Self {
            writes,
            run,
            read,
            ranked_rows,
        })
    }

    /// Whether the two steps differ only in the bytes that they write.
    pub fn is_like(&self, other: &Self) -> bool {
        let target = |(to, bytes): &(Address, Vec<u8>)| (*to, bytes.len());
        (self.run, self.read, self.ranked_rows) == (other.run, other.read, other.ranked_rows)
            && (self.writes.iter().map(target)).eq(other.writes.iter().map(target))
    }

    /// Runs the step like any request, with all the checks, and replaces `reply`.
    pub fn run(&self, state: &mut State, reply: &mut Vec<u8>) -> Result<(), Error> {
        let Read { from, size } = self.read;
        let read = match &[Draw::GREEDY; MAX_LOGIT_ROWS][..self.ranked_rows] {
            [] => Command::Read(self.read),
            draws => Command::ReadLogits(ReadLogits { from, size }, draws),
        };
        reply.clear();
        let writes = self.writes.iter();
        let writes = writes.map(|(to, bytes)| Command::Write(Write { to: *to }, bytes));
        for command in writes.chain([Command::Run(self.run), read]) {
            state.execute(command, &mut |bytes| {
                reply.extend_from_slice(bytes);
                Ok(())
            })?;
        }
        Ok(())
    }

    /// The rankings of the logits in this step's `reply`, which has that many rows.
    pub fn rankings(&self, reply: &[u8], rows: usize) -> Vec<Ranking> {
        let (logits, rankings) =
            reply.split_at(reply.len() - self.ranked_rows * size_of::<Ranking>());
        if self.ranked_rows == rows {
            let rankings = rankings.chunks_exact(size_of::<Ranking>());
            return rankings.flat_map(Ranking::read_from_bytes).collect();
        }
        let logits = logits.as_chunks().0;
        let rows = logits.chunks_exact((logits.len() / rows).max(1)).take(rows);
        rows.map(logits::rank).collect()
    }
}
