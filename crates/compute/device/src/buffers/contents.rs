//! Reads and writes the bytes of buffers, wherever they lie.

use std::borrow::Cow;
use std::ops::Range;

use check::{Extent, Rule};
use weights::{Region, range};
use wire::message::{Address, Handle};

use super::{Allocation, Buffers};
use crate::Error;

impl Buffers {
    /// # Panics
    /// If the extent's buffer has been freed.
    pub fn bytes(&mut self, extent: Extent) -> Cow<'_, [u8]> {
        let all = match &self.table[&extent.buffer].allocation {
            Allocation::Host { region, .. } => region.bytes(),
            Allocation::File { weights, range, .. } => &weights.region.bytes()[range.clone()],
            Allocation::Remote(memory) => {
                let remote = self.remote.as_mut().expect("a buffer is remote");
                return remote.read(memory.span(range(extent)));
            }
        };
        all[range(extent)].into()
    }

    pub fn read(&mut self, from: Address, size: u64) -> Result<Cow<'_, [u8]>, Rule> {
        Ok(self.bytes(self.extent(from, size, false)?))
    }

    pub fn write(&mut self, to: Address, bytes: &[u8]) -> Result<(), Rule> {
        let extent = self.extent(to, bytes.len() as u64, true)?;
        match self.remote_span(extent) {
            Some((remote, span)) => remote.write(span, bytes),
            None => self.region(extent)?.bytes_mut()[range(extent)].copy_from_slice(bytes),
        }
        Ok(())
    }

    /// Has `produce` write `size` bytes: in place, or for remote memory into the staging buffer.
    ///
    /// # Panics
    /// If they are more than that holds.
    pub fn write_with<T>(
        &mut self,
        to: Address,
        size: usize,
        produce: impl FnOnce(&mut [u8]) -> T,
    ) -> Result<T, Rule> {
        let extent = self.extent(to, size as u64, true)?;
        Ok(match self.remote_span(extent) {
            Some((remote, span)) => remote.write_with(span, produce),
            None => produce(&mut self.region(extent)?.bytes_mut()[range(extent)]),
        })
    }

    /// The parts of a buffer's `range` that may hold anything but zeros.
    pub fn touched(&self, handle: Handle, range: Range<u64>) -> Vec<Range<u64>> {
        let runs = match (&self.table[&handle].allocation, &self.remote) {
            (Allocation::Host { region, .. }, _) => Some(platform::touched_pages(region.bytes())),
            (Allocation::Remote(memory), Some(remote)) => remote.touched(memory),
            _ => None,
        };
        let Some(runs) = runs else { return vec![range] };
        let clip =
            |run: Range<usize>| range.start.max(run.start as u64)..range.end.min(run.end as u64);
        runs.into_iter()
            .map(clip)
            .filter(|run| !run.is_empty())
            .collect()
    }

    pub fn fill(&mut self, to: Address, size: u64, value: u8) -> Result<(), Error> {
        let extent = self.extent(to, size, true)?;
        let clears = value == 0 && size == self.table[&to.buffer].size();
        if let Some((remote, span)) = self.remote_span(extent) {
            remote.forget_writes();
            match clears {
                true => remote.stream.clear(span),
                false => remote.stream.fill(span, value),
            }
            return Ok(());
        }
        let region = self.region(extent)?;
        if clears {
            return region.clear().map_err(Error::io("clear a buffer"));
        }
        region.bytes_mut()[range(extent)].fill(value);
        Ok(())
    }

    pub fn copy(&mut self, from: Address, to: Address, size: u64) -> Result<(), Rule> {
        let source = self.extent(from, size, false)?;
        let target = self.extent(to, size, true)?;
        let span = self.remote_span(source).map(|(_, span)| span);
        match (span, self.remote_span(target)) {
            (Some(from), Some((remote, to))) => remote.copy(from, to),
            (None, None) => {
                let [from, to] = [source, target].map(|at| self.pointer(at));
                // SAFETY: both ranges are checked, the second is writable, and `copy` allows an overlap.
                unsafe { std::ptr::copy(from, to, range(target).len()) };
            }
            _ => {
                let bytes = self.bytes(source).into_owned();
                self.write(to, &bytes)?;
            }
        }
        Ok(())
    }

    fn region(&mut self, extent: Extent) -> Result<&mut Region, Rule> {
        match self
            .table
            .get_mut(&extent.buffer)
            .map(|it| &mut it.allocation)
        {
            Some(Allocation::Host { region, .. }) => Ok(region),
            _ => Err(Rule::ReadOnly),
        }
    }
}
