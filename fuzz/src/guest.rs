//! Plays cases against a real session.
//!
//! ggml is not instrumented, so two things stand in for a sanitizer. Each buffer's tensors lie
//! against a guard page, where a stray access faults. And after every run, each byte that is not in
//! some node's result must be as it was, since the checks on indices rest on that.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;

use control::{DeviceConfig, Kernels, Offer};
use device::{Error, Session};
use ggml_sys::{FLAG_COMPUTE, Op};
use wire::message::{
    Address, AllocSize, Allocate, CopyBytes, Define, Draw, Fill, Fixed, Free, Handle, LoadPrompt,
    MAX_LOGIT_ROWS, MapFile, OpenPrompt, Optimize, Read, ReadLogits, Request, Run, SetUsage,
    StorePrompt, SupportsOp, Tensor, Write,
};
use zerocopy::{FromBytes, IntoBytes};

use crate::case::{Action, Case, CaseStep, Entry, FILE};
use crate::{model, work};

const QUOTA: u64 = 64 << 20;
pub const MAX_WORK: u64 = 1 << 30;

const PAGE: u64 = 4096;
/// The padding that the device maps after a buffer, for vector loads.
const SLACK: u64 = 256;
/// Room after the tensors, in which a short overrun shows.
const MARGIN: u64 = 64;
const FILL_BYTE: u64 = 0x2d;

pub struct Guest {
    session: Session,
    offers: UnixStream,
    request: Request,
    file: Handle,
    /// The sizes of the present case's buffers.
    buffers: BTreeMap<u64, u64>,
}

impl Guest {
    pub fn start(kernels: Kernels) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let config = DeviceConfig {
            engine: crate::engine(),
            files: vec![model::write(dir.path(), kernels)],
            threads: 1,
            kernels,
            memory_quota: QUOTA,
            gpu: None,
        };
        let mut session = Session::new(&config, None, None).unwrap();
        let (offers, its_offers) = UnixStream::pair().unwrap();
        session.take_offers(its_offers);
        Self {
            session,
            offers,
            request: Request::default(),
            file: Handle::NONE,
            buffers: BTreeMap::new(),
        }
    }

    /// Runs a case, and returns whether its graph ran. As for a real guest, any refusal ends it.
    pub fn play(&mut self, case: &Case) -> bool {
        let affordable = case
            .topology()
            .is_some_and(|topology| work(&topology) <= MAX_WORK);
        let runs = self.session.meter().graphs_run;
        self.file = self
            .create(MapFile {
                device: 0,
                file: 0,
                offset: 0,
                size: model::size(),
            })
            .unwrap();
        let entries = self.make_buffers(case);
        for step in &case.steps {
            let skipped = matches!(step.action(), Action::Run) && !affordable;
            if !skipped && self.take(step, &entries).is_err() {
                break;
            }
        }
        for buffer in std::mem::take(&mut self.buffers)
            .into_keys()
            .chain([self.file.0])
        {
            // A step may have freed the buffer already.
            let _ = self.send(
                Free {
                    buffer: Handle(buffer),
                },
                &[],
            );
        }
        // A graph without buffers would outlive its case.
        self.send(Define { device: 0, slot: 0 }, &[]).unwrap();
        self.session.meter().graphs_run > runs
    }

    /// Makes and fills the case's buffers, and returns its entries with their real addresses.
    fn make_buffers(&mut self, case: &Case) -> Vec<Entry> {
        let mut extents = BTreeMap::new();
        for entry in &case.entries {
            let Address { buffer, offset } = entry.tensor.address;
            let end = offset.saturating_add(entry.span());
            if buffer.0 > FILE.0 && end <= QUOTA {
                let extent = extents.entry(buffer.0).or_insert(0);
                *extent = end.max(*extent);
            }
        }
        let mut bases = BTreeMap::from([(
            FILE.0,
            Address {
                buffer: self.file,
                offset: 0,
            },
        )]);
        for (name, extent) in extents {
            bases.insert(name, self.allocate_guarded(extent, case.at_start));
        }
        let mut entries = case.entries.clone();
        for entry in entries.iter_mut().rev() {
            let address = &mut entry.tensor.address;
            let base = bases.get(&address.buffer.0).unwrap_or(&Address::NONE);
            address.buffer = base.buffer;
            address.offset = base
                .offset
                .wrapping_add(address.offset)
                .wrapping_add_signed(entry.shift);
            let to = *address;
            let room = self.buffers.get(&to.buffer.0).copied().unwrap_or(0);
            if !computes(&entry.tensor)
                && to.offset.saturating_add(entry.span()) <= room
                && room > 0
            {
                self.send(Write { to }, &entry.contents()).unwrap();
            }
        }
        entries
    }

    /// Allocates a buffer, and returns the address for `extent` bytes nearest a guard page.
    fn allocate_guarded(&mut self, extent: u64, at_start: bool) -> Address {
        let extent = extent.next_multiple_of(8);
        let size = (extent + MARGIN + SLACK).next_multiple_of(PAGE) - SLACK;
        let buffer = self.create(Allocate { device: 0, size }).unwrap();
        if buffer != Handle::NONE {
            self.buffers.insert(buffer.0, size);
            self.send(
                Fill {
                    to: Address { buffer, offset: 0 },
                    size,
                    value: FILL_BYTE,
                },
                &[],
            )
            .unwrap();
        }
        Address {
            buffer,
            offset: if at_start { 0 } else { size - MARGIN - extent },
        }
    }

    /// Has the host offer a prompt file of zeros, and opens it.
    fn open_prompt(&mut self, writes: bool) -> Result<(), Error> {
        let offer = Offer {
            file: tempfile::tempfile().unwrap(),
            bytes: 64 << 10,
            writes,
        };
        offer.file.set_len(offer.bytes).unwrap();
        offer.send(&self.offers).unwrap();
        self.send(
            OpenPrompt {
                writes: writes.into(),
            },
            &[],
        )
        .map(drop)
    }

    fn take(&mut self, step: &CaseStep, entries: &[Entry]) -> Result<(), Error> {
        let tensors: Vec<_> = entries.iter().map(|entry| entry.tensor).collect();
        let [subject, other] =
            [step.tensor, step.other].map(|number| &entries[usize::from(number) % entries.len()]);
        let Address { buffer, offset } = subject.tensor.address;
        let to = Address {
            buffer,
            offset: offset.wrapping_add_signed(step.offset),
        };
        let amount = step.amount.cast_unsigned();
        let size = subject.span().wrapping_add(amount);
        let device = 0;
        match step.action() {
            Action::Define => self.send(Define { device, slot: 0 }, tensors.as_bytes()),
            Action::Run => return self.run(entries),
            Action::Write => self.send(Write { to }, (step.amount as i32).as_bytes()),
            Action::Fill => self.send(
                Fill {
                    to,
                    size,
                    value: step.other.into(),
                },
                &[],
            ),
            Action::Copy => self.send(
                CopyBytes {
                    from: other.tensor.address,
                    to,
                    size,
                },
                &[],
            ),
            Action::StorePrompt => {
                self.open_prompt(true)?;
                self.send(
                    StorePrompt {
                        from: to,
                        offset: step.other.into(),
                        size,
                    },
                    &[],
                )
            }
            Action::LoadPrompt => {
                self.open_prompt(false)?;
                self.send(
                    LoadPrompt {
                        to,
                        offset: step.other.into(),
                        size,
                    },
                    &[],
                )
            }
            Action::Read => self.send(Read { from: to, size }, &[]),
            Action::ReadLogits => {
                let draws = vec![Draw::GREEDY; usize::from(step.other) % (2 * MAX_LOGIT_ROWS)];
                self.send(ReadLogits { from: to, size }, draws.as_bytes())
            }
            Action::Free => self.send(Free { buffer }, &[]),
            Action::SetUsage => self.send(
                SetUsage {
                    buffer,
                    usage: amount,
                },
                &[],
            ),
            Action::Allocate => {
                return self.peek(
                    Allocate {
                        device,
                        size: amount,
                    },
                    amount,
                );
            }
            Action::MapFile => {
                let (file, offset) = (u64::from(step.other == 1), step.offset.cast_unsigned());
                return self.peek(
                    MapFile {
                        device,
                        file,
                        offset,
                        size,
                    },
                    size,
                );
            }
            Action::Query => {
                self.send(SupportsOp { device }, tensors.as_bytes())?;
                self.send(AllocSize { device }, tensors.as_bytes())?;
                self.send(Optimize { device }, tensors.as_bytes())
            }
        }
        .map(drop)
    }

    /// Makes a buffer of `size` bytes, reads its last byte, and frees it.
    fn peek(&mut self, command: impl Fixed, size: u64) -> Result<(), Error> {
        let buffer = self.create(command)?;
        let from = Address {
            buffer,
            offset: size.saturating_sub(1),
        };
        let read = self.send(Read { from, size: 1 }, &[]);
        self.send(Free { buffer }, &[]).and(read).map(drop)
    }

    fn run(&mut self, entries: &[Entry]) -> Result<(), Error> {
        let mut before = self.snapshot();
        let outcome = self.send(Run { slot: 0 }, &[]);
        let mut after = self.snapshot();
        for entry in entries.iter().filter(|entry| computes(&entry.tensor)) {
            let Address { buffer, offset } = entry.tensor.address;
            let result = offset as usize..offset.saturating_add(entry.span()) as usize;
            for memory in [&mut before, &mut after] {
                let bytes = memory
                    .get_mut(&buffer.0)
                    .and_then(|bytes| bytes.get_mut(result.clone()));
                bytes.unwrap_or_default().fill(0);
            }
        }
        assert!(before == after, "a kernel wrote outside its result");
        outcome.map(drop)
    }

    fn snapshot(&mut self) -> BTreeMap<u64, Vec<u8>> {
        let buffers = self.buffers.clone();
        let read = |(buffer, size)| {
            let from = Address {
                buffer: Handle(buffer),
                offset: 0,
            };
            Some((buffer, self.send(Read { from, size }, &[]).ok()?))
        };
        buffers.into_iter().filter_map(read).collect()
    }

    fn create(&mut self, command: impl Fixed) -> Result<Handle, Error> {
        Ok(Handle::read_from_bytes(&self.send(command, &[])?).unwrap())
    }

    fn send<C: Fixed>(&mut self, command: C, tail: &[u8]) -> Result<Vec<u8>, Error> {
        let mut room = self.request.replace(C::encoded_len(tail.len()));
        command.encode(tail, |piece| {
            room.split_off_mut(..piece.len())
                .unwrap()
                .copy_from_slice(piece)
        });
        let mut reply = Vec::new();
        self.session.handle(&self.request, &mut |piece| {
            reply.extend_from_slice(piece);
            Ok(())
        })?;
        Ok(reply)
    }
}

/// Whether a kernel runs for `tensor`. Computed here so that the test does not rely on the checker.
fn computes(tensor: &Tensor) -> bool {
    tensor.is_node != 0
        && tensor.flags & FLAG_COMPUTE != 0
        && Op::from_raw(tensor.op).is_some_and(|op| !op.is_empty())
}
