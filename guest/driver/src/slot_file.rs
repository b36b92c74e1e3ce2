//! Saves and restores llama-server's slots in the host's prompt cache, by standing in for the file
//! that the server thinks it uses. The KV cache goes between the device and the host, and never
//! through the guest.
//!
//! A prompt file has the model's [`Section`], then the draft model's if there is one, and then the appendix.
//! That is what the server adds by itself: the checkpoints of a recurrent or sliding-window model.

use std::ffi::{CStr, c_char, c_int};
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
use wire::message::OpenPrompt;

use crate::sampler::call;
use crate::slot_section::{self, CHUNK, Context, Section, read, write};
use crate::{draft, driver};

/// Where the appendix starts in the file that the server reads. It takes an offset of 0 for a failure.
const APPENDIX_AT: usize = 1;

/// The prompt file that the server is working on. Only the server's main thread uses it.
#[derive(Default)]
struct Open {
    section: Option<Section>,
    /// The end of the file, or of what has been written so far.
    end: usize,
    /// The appendix, in a file of the guest's own.
    appendix: Option<File>,
}

fn open() -> MutexGuard<'static, Open> {
    static OPEN: Mutex<Open> = Mutex::new(Open {
        section: None,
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
    // SAFETY: as the caller promises.
    let mut end = unsafe { slot_section::save(context, slot, tokens, 0..room) }?;
    if let Some(context) = draft::context() {
        // SAFETY: that context is alive.
        end = unsafe { slot_section::save(context, slot, &[], end..room) }?;
    }
    open().end = end;
    Some(end)
}

/// Opens the prompt file to read it, and returns the number of its tokens.
fn begin_restore() -> Option<usize> {
    *open() = Open::default();
    let end: usize = driver().link.ask(&OpenPrompt { writes: 0 }, &[]);
    let section = Section::find(0..end)?;
    *open() = Open {
        section: Some(section),
        end,
        appendix: None,
    };
    Some(section.tokens())
}

/// Restores the slot from the open prompt file, and returns the number of its tokens.
///
/// # Safety
/// `context` must be the server's.
unsafe fn restore(context: Context, slot: i32, tokens: &mut [i32]) -> Option<usize> {
    let Open { section, end, .. } = std::mem::take(&mut *open());
    let (section, mut appendix_at) = (section?, section?.end());
    if draft::context().is_some() {
        let section = Section::find(appendix_at..end)?;
        appendix_at = section.end();
        draft::expect_restore(section);
    }
    if end > appendix_at {
        let appendix = guest_file()?;
        for done in (0..end - appendix_at).step_by(CHUNK) {
            let bytes = read(appendix_at + done, CHUNK.min(end - appendix_at - done));
            appendix
                .write_all_at(&bytes, (APPENDIX_AT + done) as u64)
                .ok()?;
        }
        open().appendix = Some(appendix);
    }
    // SAFETY: as the caller promises.
    unsafe { section.restore(context, slot, tokens) }.map(|()| section.tokens())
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
