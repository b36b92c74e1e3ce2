//! A request that decodes a token: writes of inputs, one graph, and a read of the logits.

use wire::channel::CAPACITY;
use wire::message::{Address, Command, Read, Request, Run, Write};

use crate::Error;
use crate::state::State;

/// The limits of a decode step. A larger request is a prompt, or nothing that llama.cpp sends.
const MAX_INPUTS: usize = 32;
const MAX_INPUT_BYTES: usize = 2 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct DecodeStep {
    pub writes: Vec<(Address, Vec<u8>)>,
    pub run: Run,
    /// The logits.
    pub read: Read,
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
        match (commands.next()?, commands.next()) {
            (Ok(Command::Read(read)), None) if read.size <= CAPACITY as u64 => {
                Some(Self { writes, run, read })
            }
            _ => None,
        }
    }

    /// Whether the two steps differ only in the bytes that they write.
    pub fn is_like(&self, other: &Self) -> bool {
        let target = |(to, bytes): &(Address, Vec<u8>)| (*to, bytes.len());
        (self.run, self.read) == (other.run, other.read)
            && (self.writes.iter().map(target)).eq(other.writes.iter().map(target))
    }

    /// Runs the step like any request, with all the checks, and returns the reply.
    pub fn run(&self, state: &mut State) -> Result<Vec<u8>, Error> {
        let mut reply = Vec::new();
        let writes = self.writes.iter();
        let writes = writes.map(|(to, bytes)| Command::Write(Write { to: *to }, bytes));
        for command in writes.chain([Command::Run(self.run), Command::Read(self.read)]) {
            state.execute(command, &mut |bytes| {
                reply.extend_from_slice(bytes);
                Ok(())
            })?;
        }
        Ok(reply)
    }
}
