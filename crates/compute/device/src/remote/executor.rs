//! The executor's memory. Commands are queued, and go in one message when the stream is finished.

use std::ops::Range;
use std::rc::Rc;

use executor::Client;
use executor::protocol::{self, Answer, Command, DATA_BYTES};
use wire::message::MemoryInfo;

use super::stream::{Allocation, Span, Stream};

/// The device never learns an address of the executor's. In its place is a buffer's number, above the offset.
const OFFSET_BITS: u32 = 44;

#[derive(Debug)]
struct Buffer {
    client: Rc<Client>,
    number: usize,
}

/// The mailbox's data area.
#[derive(Debug)]
struct Staging(Rc<Client>);

impl Allocation for Buffer {
    fn base(&self) -> *mut u8 {
        std::ptr::without_provenance_mut(self.number << OFFSET_BITS)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // An executor that has gone has freed it.
        drop(self.client.queue(&Command::Free {
            buffer: self.number,
        }));
    }
}

impl Allocation for Staging {
    fn base(&self) -> *mut u8 {
        self.0.data()
    }
}

impl Span {
    /// A span of the executor's memory, as its commands name it.
    pub fn for_executor(self) -> protocol::Span {
        protocol::Span {
            buffer: self.start.addr() >> OFFSET_BITS,
            offset: self.start.addr() % (1 << OFFSET_BITS),
            len: self.len,
        }
    }

    /// The parts of the span that one command can fill or copy.
    fn parts(self) -> impl Iterator<Item = protocol::Span> {
        let part = move |at: usize| self.part(at..self.len.min(at + DATA_BYTES)).for_executor();
        (0..self.len).step_by(DATA_BYTES).map(part)
    }
}

/// Ends the device on an error. After one, the executor has ended or has forgotten this VM.
fn or_exit<T>(outcome: Result<T, executor::Error>) -> T {
    outcome.unwrap_or_else(|cause| {
        eprintln!("error: {cause}");
        std::process::exit(1)
    })
}

impl Stream for Rc<Client> {
    fn memory(&self) -> Option<MemoryInfo> {
        match or_exit(self.ask(&Command::Describe)) {
            Answer::Gpu { free, total, .. } => Some(MemoryInfo { free, total }),
            _ => None,
        }
    }

    fn allocate(&self, size: usize) -> Option<Box<dyn Allocation>> {
        let Answer::Number(number) = or_exit(self.ask(&Command::Allocate { size })) else {
            return None;
        };
        let client = Rc::clone(self);
        Some(Box::new(Buffer { client, number }))
    }

    fn allocate_staging(&self) -> Option<Box<dyn Allocation>> {
        Some(Box::new(Staging(Rc::clone(self))))
    }

    unsafe fn upload(&self, to: Span, from: *const u8) {
        let (to, from) = (to.for_executor(), from.addr() - self.data().addr());
        or_exit(self.queue(&Command::Write { to, from }));
    }

    unsafe fn download(&self, to: *mut u8, from: Span) {
        let (from, to) = (from.for_executor(), to.addr() - self.data().addr());
        or_exit(self.queue(&Command::Read { from, to }));
    }

    fn copy(&self, from: Span, to: Span) -> bool {
        for (from, to) in from.parts().zip(to.parts()) {
            or_exit(self.queue(&Command::Copy { from, to }));
        }
        true
    }

    fn fill(&self, to: Span, value: u8) {
        for to in to.parts() {
            or_exit(self.queue(&Command::Fill { to, value }));
        }
    }

    fn clear(&self, whole: Span) {
        let buffer = whole.for_executor().buffer;
        or_exit(self.queue(&Command::Clear { buffer }));
    }

    fn touched(&self, whole: Span) -> Option<Vec<Range<usize>>> {
        let buffer = whole.for_executor().buffer;
        match or_exit(self.ask(&Command::Touched { buffer })) {
            Answer::Runs(runs) => Some(runs),
            _ => None,
        }
    }

    fn finish(&self) {
        or_exit(Client::finish(self));
    }
}
