//! Saves and restores llama-server's slots in the host's prompt cache, by standing in for the file
//! that the server thinks it uses. The KV cache goes between the device and the host, and never
//! through the guest.
//!
//! A prompt file has a [`Header`], the slot's tokens, the place of each piece of bookkeeping and those
//! pieces; then the [state's image](StateImage), with holes for its bookkeeping; and then the appendix.
//! That is what the server adds by itself: the checkpoints of a recurrent or sliding-window model.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::IntoRawFd;
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use libc::FILE;
use rustix::fs::{MemfdFlags, memfd_create};
use wire::boot::{SLOT_FILE, SLOT_FOLDER};
use wire::message::{CheckPrompt, LoadPrompt, OpenPrompt, ReadPrompt, StorePrompt, WritePrompt};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::driver;
use crate::link::Link;
use crate::sampler::call;
use crate::state_image::StateImage;

type Context = *mut c_void;

/// The most bytes in one command.
const CHUNK: usize = 1 << 20;

/// Where the appendix starts in the file that the server reads. It takes an offset of 0 for a failure.
const APPENDIX_AT: usize = 1;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    tokens: usize,
    pieces: usize,
    piece_bytes: usize,
    image_bytes: usize,
}

impl Header {
    fn image_at(&self) -> usize {
        let index = self.tokens * size_of::<i32>() + self.pieces * size_of::<[usize; 2]>();
        size_of::<Self>() + index + self.piece_bytes
    }

    fn end(&self) -> usize {
        self.image_at() + self.image_bytes
    }
}

/// The prompt file that the server is working on. Only the server's main thread uses it.
#[derive(Default)]
struct Open {
    header: Option<Header>,
    /// The end of the file, or of what has been written so far.
    end: usize,
    /// The appendix, in a file of the guest's own.
    appendix: Option<File>,
}

fn open() -> MutexGuard<'static, Open> {
    static OPEN: Mutex<Open> = Mutex::new(Open {
        header: None,
        end: 0,
        appendix: None,
    });
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The stream to which the server is writing an appendix.
static APPENDING: AtomicPtr<FILE> = AtomicPtr::new(null_mut());

/// # Safety
/// `path` must be a C string.
unsafe fn is_slot_file(path: *const c_char) -> bool {
    // SAFETY: as the caller promises.
    let path = unsafe { CStr::from_ptr(path) }.to_bytes();
    path.strip_prefix(SLOT_FOLDER.as_bytes()) == Some(SLOT_FILE.as_bytes())
}

/// # Safety
/// As for llama.cpp's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_seq_save_file(
    context: Context,
    path: *const c_char,
    slot: i32,
    tokens: *const i32,
    count: usize,
) -> usize {
    // SAFETY: that is the function's type, and the arguments are as the caller promises.
    unsafe {
        if is_slot_file(path) {
            return save(context, slot, std::slice::from_raw_parts(tokens, count)).unwrap_or(0);
        }
        call!(
            c"llama_state_seq_save_file"
                as fn(Context, *const c_char, i32, *const i32, usize) -> usize,
            context,
            path,
            slot,
            tokens,
            count
        )
    }
}

/// The server calls this twice: without `tokens` to learn their number, and then with room for them.
///
/// # Safety
/// As for llama.cpp's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_seq_load_file(
    context: Context,
    path: *const c_char,
    slot: i32,
    tokens: *mut i32,
    room: usize,
    count: *mut usize,
) -> usize {
    // SAFETY: that is the function's type, and the arguments are as the caller promises.
    unsafe {
        if !is_slot_file(path) {
            return call!(
                c"llama_state_seq_load_file"
                    as fn(Context, *const c_char, i32, *mut i32, usize, *mut usize) -> usize,
                context,
                path,
                slot,
                tokens,
                room,
                count
            );
        }
        let loaded = match tokens.is_null() {
            true => begin_restore(),
            false => restore(context, slot, std::slice::from_raw_parts_mut(tokens, room)),
        };
        *count = loaded.unwrap_or(0);
        loaded.map_or(0, |_| APPENDIX_AT)
    }
}

/// Writes the prompt file up to its appendix, and returns that length.
///
/// # Safety
/// `context` must be the server's.
unsafe fn save(context: Context, slot: i32, tokens: &[i32]) -> Option<usize> {
    *open() = Open::default();
    let room: usize = driver().link.ask(&OpenPrompt { writes: 1 }, &[]);
    // SAFETY: that is the function's type, and the context is as the caller promises.
    let size = unsafe {
        call!(
            c"llama_state_seq_get_size_ext" as fn(Context, i32, u32) -> usize,
            context,
            slot,
            0
        )
    };
    let image = StateImage::new(size).ok().filter(|_| size <= room)?;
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
    let places = Vec::from_iter(pieces.iter().map(|piece| [piece.start, piece.end]));
    let mut head = [header.as_bytes(), tokens.as_bytes(), places.as_bytes()].concat();
    for piece in pieces {
        head.extend_from_slice(&image.bytes()[piece]);
    }
    let link = &mut driver().link;
    // This gives the file its length, also if the image ends with a hole.
    let offset = header.end() as u64 - 1;
    link.queue(&WritePrompt { offset }, &[0]);
    for (from, range) in image.diverted.drain(..) {
        let (offset, size) = ((header.image_at() + range.start) as u64, range.len() as u64);
        link.queue(&StorePrompt { from, offset, size }, &[]);
    }
    open().end = header.end();
    write(link, 0, &head).then_some(header.end())
}

/// Opens the prompt file to read it, and returns the number of its tokens.
fn begin_restore() -> Option<usize> {
    *open() = Open::default();
    let end: usize = driver().link.ask(&OpenPrompt { writes: 0 }, &[]);
    let header = (end >= size_of::<Header>()).then(|| read(0, size_of::<Header>()))?;
    let header = Header::read_from_bytes(&header)
        .ok()
        .filter(|header| header.end() <= end)?;
    *open() = Open {
        header: Some(header),
        end,
        appendix: None,
    };
    Some(header.tokens)
}

/// Restores the slot from the open prompt file, and returns the number of its tokens.
///
/// # Safety
/// `context` must be the server's.
unsafe fn restore(context: Context, slot: i32, tokens: &mut [i32]) -> Option<usize> {
    let Open { header, end, .. } = std::mem::take(&mut *open());
    let (header, size) = (header?, header?.image_bytes);
    let head = read(size_of::<Header>(), header.image_at() - size_of::<Header>());
    let (mut head, mut places) = (&head[..], vec![[0usize; 2]; header.pieces]);
    head.read_exact(tokens.get_mut(..header.tokens)?.as_mut_bytes())
        .ok()?;
    head.read_exact(places.as_mut_bytes()).ok()?;
    let mut image = StateImage::new(size).ok()?;
    for [start, end] in places {
        head.read_exact(image.bytes().get_mut(start..end)?).ok()?;
    }
    if end > header.end() {
        let appendix = guest_file()?;
        for done in (0..end - header.end()).step_by(CHUNK) {
            let bytes = read(header.end() + done, CHUNK.min(end - header.end() - done));
            appendix
                .write_all_at(&bytes, (APPENDIX_AT + done) as u64)
                .ok()?;
        }
        open().appendix = Some(appendix);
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
        let (offset, size) = ((header.image_at() + range.start) as u64, range.len() as u64);
        link.queue(&LoadPrompt { to, offset, size }, &[]);
    }
    link.exchange();
    Some(header.tokens)
}

/// Runs `work` on the image's memory, with its copies diverted. Returns the image if `work` succeeds.
fn diverting(image: StateImage, work: impl FnOnce(*mut u8) -> bool) -> Option<StateImage> {
    let base = image.base();
    driver().image = Some(image);
    let has_succeeded = work(base);
    driver().image.take().filter(|_| has_succeeded)
}

/// Writes to the prompt file. Returns whether this write and all before it have succeeded.
fn write(link: &mut Link, at: usize, bytes: &[u8]) -> bool {
    for (offset, chunk) in (at as u64..).step_by(CHUNK).zip(bytes.chunks(CHUNK)) {
        link.queue(&WritePrompt { offset }, chunk);
    }
    link.ask::<u64>(&CheckPrompt {}, &[]) == 1
}

fn read(at: usize, length: usize) -> Vec<u8> {
    let chunk = |done: usize| {
        let (offset, size) = ((at + done) as u64, CHUNK.min(length - done) as u64);
        driver().link.ask_bytes(&ReadPrompt { offset, size }, &[])
    };
    Vec::from_iter((0..length).step_by(CHUNK).map(chunk)).concat()
}

fn guest_file() -> Option<File> {
    memfd_create("appendix", MemfdFlags::CLOEXEC)
        .ok()
        .map(File::from)
}

/// Opens the appendix in place of the slot file. C++'s file streams open and close through these two.
///
/// # Safety
/// As for the C library's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fopen64(path: *const c_char, mode: *const c_char) -> *mut FILE {
    // SAFETY: that is the function's type, and both arguments are C strings. The stream takes over a
    // descriptor of its own.
    unsafe {
        if !is_slot_file(path) {
            return call!(
                c"fopen64" as fn(*const c_char, *const c_char) -> *mut FILE,
                path,
                mode
            );
        }
        let (appendix, appends) = (&mut open().appendix, *mode.cast::<u8>() == b'a');
        if appends {
            *appendix = guest_file();
        }
        let Some(Ok(file)) = appendix.as_ref().map(File::try_clone) else {
            return null_mut();
        };
        let stream = libc::fdopen(file.into_raw_fd(), mode);
        if appends {
            APPENDING.store(stream, Ordering::Relaxed);
        }
        stream
    }
}

/// Adds what the server has appended to the prompt file. If that fails, the server finds the appendix
/// cut short when it restores the slot, and does without it.
///
/// # Safety
/// As for the C library's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fclose(stream: *mut FILE) -> c_int {
    let is_appendix = APPENDING
        .compare_exchange(stream, null_mut(), Ordering::Relaxed, Ordering::Relaxed)
        .is_ok();
    // SAFETY: that is the function's type, and the stream is as the caller promises.
    let status = unsafe { call!(c"fclose" as fn(*mut FILE) -> c_int, stream) };
    if is_appendix
        && let Open { end, appendix, .. } = &mut *open()
        && let Some(mut appendix) = appendix.take()
        && appendix.rewind().is_ok()
    {
        let mut chunk = vec![0; CHUNK];
        while let Ok(count @ 1..) = appendix.read(&mut chunk)
            && write(&mut driver().link, *end, &chunk[..count])
        {
            *end += count;
        }
    }
    status
}
