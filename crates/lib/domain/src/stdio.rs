//! Makes the library's use of `<stdio.h>` behave as if it shared its caller's libc.
//!
//! The library has a libc of its own, whose streams the program's `fflush(NULL)`, `exec` and `freopen` do not reach.
//! So no stream keeps output past the end of a call, when a fork would double it and an `exec` lose it. And what the
//! library prints to `stdout` in a call goes to the caller with the next message, to be printed there.

use std::ffi::{c_char, c_int, c_void};
use std::io::{self, Write};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, slice};

use libc::FILE;
use louver_marshal::wire::{Put, Result};

use crate::worker::{self, WORKER, Worker};

/// Where glibc's `FILE` has what `fileno` returns. Programs were once compiled with this offset, so it cannot change.
const FILENO_OFFSET: usize = 112;
/// The same for the start and the end of the bytes that wait to be written.
const WRITTEN_OFFSET: usize = 32;

/// glibc's `cookie_io_functions_t`. Zero stands for a function that the stream lacks.
#[repr(C)]
struct CookieFunctions {
    read: usize,
    write: unsafe extern "C" fn(*mut c_void, *const c_char, usize) -> isize,
    seek: usize,
    close: usize,
}

unsafe extern "C" {
    static mut stdout: *mut FILE;
    static stderr: *mut FILE;
    safe static _IO_list_all: AtomicPtr<FILE>;
    fn fopencookie(cookie: *mut c_void, mode: *const c_char, with: CookieFunctions) -> *mut FILE;
    fn __fpending(stream: *mut FILE) -> usize;
    fn ftrylockfile(stream: *mut FILE) -> c_int;
    fn funlockfile(stream: *mut FILE);
    safe fn _IO_list_lock();
    fn _IO_list_unlock();
    safe fn _IO_iter_begin() -> *mut FILE;
    fn _IO_iter_next(stream: *mut FILE) -> *mut FILE;
}

/// The stream that stands in for `stdout`. libc lists each stream before all older ones.
static CAPTURED: AtomicPtr<FILE> = AtomicPtr::new(ptr::null_mut());

/// What a thread has printed to `stdout` since its last message.
#[derive(Default)]
pub struct Printed {
    bytes: Vec<u8>,
    /// The library has flushed it, so the caller must flush its own `stdout` too.
    is_flushed: bool,
}

impl Printed {
    pub fn send(&mut self, to: &mut Vec<u8>) {
        let Self { bytes, is_flushed } = std::mem::take(self);
        to.run(&bytes);
        to.push(is_flushed.into());
    }
}

/// Takes the bytes that leave the buffer of the library's `stdout`. Outside a call, as in a destructor or on a thread
/// of the library's own, there is no caller to give them to, and they go to the launcher's standard output.
///
/// # Safety
/// `bytes` must point to `size` readable bytes.
unsafe extern "C" fn take_printed(_: *mut c_void, bytes: *const c_char, size: usize) -> isize {
    // SAFETY: this function's contract says that the bytes are readable, and libc leaves them alone until it returns.
    let bytes = unsafe { slice::from_raw_parts(bytes.cast(), size) };
    let keep = |worker: &Worker| {
        let mut printed = worker.printed.borrow_mut();
        let is_in_call = worker::depth() > 0;
        if is_in_call {
            printed.bytes.extend_from_slice(bytes);
            printed.is_flushed = true;
            worker::note_news();
        }
        is_in_call
    };
    let print = || {
        io::stdout()
            .write_all(bytes)
            .and_then(|()| io::stdout().flush())
            .is_ok()
    };
    if WORKER.try_with(keep) == Ok(true) || print() {
        size as isize
    } else {
        0
    }
}

/// Replaces `stdout`. It must come before the library is loaded, while no other thread runs on this libc.
pub fn capture_stdout() {
    let functions = CookieFunctions {
        read: 0,
        write: take_printed,
        seek: 0,
        close: 0,
    };
    // SAFETY: the mode is a C string, and libc gives `take_printed` the bytes that it needs. A new stream is a whole
    // `FILE`, which nothing else has yet. glibc lets a program assign `stdout`, and no other thread is reading it.
    unsafe {
        let stream = fopencookie(ptr::null_mut(), c"w".as_ptr(), functions);
        if !stream.is_null() {
            // For a library that passes `fileno(stdout)` to `isatty` or `write`.
            stream.byte_add(FILENO_OFFSET).cast::<c_int>().write(1);
            stdout = stream;
            CAPTURED.store(stream, Relaxed);
        }
    }
}

/// Whether `flush` may find something that this thread has written. It takes no lock.
#[inline]
pub fn may_hold_output() -> bool {
    let captured = CAPTURED.load(Relaxed);
    // SAFETY: a stream that heads libc's list is open, and libc never frees `stderr`. A race with another thread's
    // output can only make that seem to be there.
    _IO_list_all.load(Relaxed) != captured
        || [captured, unsafe { stderr }].into_iter().any(|stream| {
            // SAFETY: as above.
            let [start, end] = unsafe {
                stream
                    .byte_add(WRITTEN_OFFSET)
                    .cast::<[usize; 2]>()
                    .read_volatile()
            };
            start != end
        })
}

/// Writes out what the library's streams hold. Unlike `fflush(NULL)`, it passes over a stream that another thread is
/// using, which may be waiting for input.
pub fn flush(worker: &Worker) -> Result<()> {
    let was_flushed = worker.printed.borrow().is_flushed;
    let mut result = Ok(());
    _IO_list_lock();
    // SAFETY: the list's lock keeps each stream in it open, and this thread holds it until the end of the block. A
    // stream is read and flushed only under its own lock.
    unsafe {
        let mut stream = _IO_iter_begin();
        while !stream.is_null() {
            if ftrylockfile(stream) == 0 {
                if __fpending(stream) > 0 && libc::fflush(stream) != 0 {
                    result = Err(io::Error::last_os_error());
                }
                funlockfile(stream);
            }
            stream = _IO_iter_next(stream);
        }
        _IO_list_unlock();
    }
    worker.printed.borrow_mut().is_flushed = was_flushed;
    result.map_err(|error| format!("a file that it has written cannot take the bytes: {error}"))
}
