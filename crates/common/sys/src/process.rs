//! Forks and exits, without the standard library's help.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::RawFd;

/// Returns whether this is the child. Only for a process that has one thread.
pub fn fork() -> io::Result<bool> {
    // SAFETY: no other thread can hold a lock.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(pid == 0),
    }
}

pub fn leave() -> ! {
    // SAFETY: it does not return. A library's destructors are for its instances to run.
    unsafe { libc::_exit(0) }
}

/// A reader of the program's pipes must not wait for a helper that holds them too.
pub fn close_all_but(kept: &[RawFd]) {
    let mut ends = [kept, &[libc::STDERR_FILENO, RawFd::MAX]].concat();
    ends.sort();
    for pair in ends.windows(2) {
        // SAFETY: nothing here knows of the others. An empty range is refused.
        unsafe { libc::close_range(pair[0] as u32 + 1, pair[1] as u32 - 1, 0) };
    }
}
