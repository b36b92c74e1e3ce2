//! The part of a prompt file that holds one context's state of one slot.
//!
//! It has a [`Header`], the slot's tokens, the place of each piece of bookkeeping and those pieces; and
//! then the [state's image](StateImage), with holes for its bookkeeping.

use std::ffi::c_void;
use std::io::Read;
use std::ops::Range;

use wire::message::{CheckPrompt, LoadPrompt, ReadPrompt, StorePrompt, WritePrompt};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::driver;
use crate::link::Link;
use crate::sampler::call;
use crate::state_image::StateImage;

pub type Context = *mut c_void;

/// The most bytes in one command.
pub const CHUNK: usize = 1 << 20;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    tokens: usize,
    pieces: usize,
    piece_bytes: usize,
    image_bytes: usize,
}

#[derive(Clone, Copy)]
pub struct Section {
    start: usize,
    header: Header,
}

impl Section {
    /// The section at the start of this part of the open prompt file.
    pub fn find(Range { start, end }: Range<usize>) -> Option<Self> {
        let bytes =
            (end - start >= size_of::<Header>()).then(|| read(start, size_of::<Header>()))?;
        let header = Header::read_from_bytes(&bytes).ok()?;
        Some(Self { start, header }).filter(|section| section.end() <= end)
    }

    pub fn tokens(&self) -> usize {
        self.header.tokens
    }

    fn index_at(&self) -> usize {
        self.start + size_of::<Header>()
    }

    fn image_at(&self) -> usize {
        let Header {
            tokens,
            pieces,
            piece_bytes,
            ..
        } = self.header;
        self.index_at() + tokens * size_of::<i32>() + pieces * size_of::<[usize; 2]>() + piece_bytes
    }

    pub fn end(&self) -> usize {
        self.image_at() + self.header.image_bytes
    }

    /// Restores the slot's state and its tokens.
    ///
    /// # Safety
    /// `context` must be alive.
    pub unsafe fn restore(&self, context: Context, slot: i32, tokens: &mut [i32]) -> Option<()> {
        let (header, size) = (self.header, self.header.image_bytes);
        let index = read(self.index_at(), self.image_at() - self.index_at());
        let (mut index, mut places) = (&index[..], vec![[0usize; 2]; header.pieces]);
        index
            .read_exact(tokens.get_mut(..header.tokens)?.as_mut_bytes())
            .ok()?;
        index.read_exact(places.as_mut_bytes()).ok()?;
        let mut image = StateImage::new(size).ok()?;
        for [start, end] in places {
            index.read_exact(image.bytes().get_mut(start..end)?).ok()?;
        }
        // SAFETY: that is the function's type, the context is as the caller promises, and the image has
        // `size` bytes.
        let mut image = diverting(image, |from| unsafe {
            call!(
                c"llama_state_seq_set_data_ext" as fn(Context, *const u8, usize, i32, u32) -> usize,
                context,
                from,
                size,
                slot,
                0
            ) == size
        })?;
        let link = &mut driver().link;
        for (to, range) in image.diverted.drain(..) {
            let (offset, size) = ((self.image_at() + range.start) as u64, range.len() as u64);
            link.queue(&LoadPrompt { to, offset, size }, &[]);
        }
        link.exchange();
        Some(())
    }
}

/// Writes a section at the start of `room` in the open prompt file, and returns its end.
///
/// # Safety
/// `context` must be alive.
pub unsafe fn save(
    context: Context,
    slot: i32,
    tokens: &[i32],
    room: Range<usize>,
) -> Option<usize> {
    // SAFETY: that is the function's type, and the context is as the caller promises.
    let size = unsafe {
        call!(
            c"llama_state_seq_get_size_ext" as fn(Context, i32, u32) -> usize,
            context,
            slot,
            0
        )
    };
    let image = StateImage::new(size).ok().filter(|_| size <= room.len())?;
    // SAFETY: likewise, and the image has `size` bytes.
    let mut image = diverting(image, |to| unsafe {
        call!(
            c"llama_state_seq_get_data_ext" as fn(Context, *mut u8, usize, i32, u32) -> usize,
            context,
            to,
            size,
            slot,
            0
        ) == size
    })?;

    let pieces = image.bookkeeping();
    let header = Header {
        tokens: tokens.len(),
        pieces: pieces.len(),
        piece_bytes: pieces.iter().map(ExactSizeIterator::len).sum(),
        image_bytes: size,
    };
    let section = Section {
        start: room.start,
        header,
    };
    let places = Vec::from_iter(pieces.iter().map(|piece| [piece.start, piece.end]));
    let mut head = [header.as_bytes(), tokens.as_bytes(), places.as_bytes()].concat();
    for piece in pieces {
        head.extend_from_slice(&image.bytes()[piece]);
    }
    let link = &mut driver().link;
    // This gives the file its length, also if the image ends with a hole.
    let offset = section.end() as u64 - 1;
    link.queue(&WritePrompt { offset }, &[0]);
    for (from, range) in image.diverted.drain(..) {
        let (offset, size) = (
            (section.image_at() + range.start) as u64,
            range.len() as u64,
        );
        link.queue(&StorePrompt { from, offset, size }, &[]);
    }
    write(link, section.start, &head).then_some(section.end())
}

/// Runs `work` on the image's memory, with its copies diverted. Returns the image if `work` succeeds.
fn diverting(image: StateImage, work: impl FnOnce(*mut u8) -> bool) -> Option<StateImage> {
    let base = image.base();
    driver().image = Some(image);
    let has_succeeded = work(base);
    driver().image.take().filter(|_| has_succeeded)
}

/// Writes to the prompt file. Returns whether this write and all before it have succeeded.
pub fn write(link: &mut Link, at: usize, bytes: &[u8]) -> bool {
    for (offset, chunk) in (at as u64..).step_by(CHUNK).zip(bytes.chunks(CHUNK)) {
        link.queue(&WritePrompt { offset }, chunk);
    }
    link.ask::<u64>(&CheckPrompt {}, &[]) == 1
}

pub fn read(at: usize, length: usize) -> Vec<u8> {
    let chunk = |done: usize| {
        let (offset, size) = ((at + done) as u64, CHUNK.min(length - done) as u64);
        driver().link.ask_bytes(&ReadPrompt { offset, size }, &[])
    };
    Vec::from_iter((0..length).step_by(CHUNK).map(chunk)).concat()
}
