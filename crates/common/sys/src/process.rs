//! `fork`, `_exit` and `close_range`, for the helper processes of `louver lib` and `louver ghost`.
//!
//! Those helpers go on running our code after a fork, without an `exec`, which `std::process::Command` cannot do. The
//! functions are not marked `unsafe`, but `fork` and `close_all_but` each state a condition that the caller must meet.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::RawFd;

/// Returns whether this is the child. Only for a process whose other threads, if any, hold no lock.
pub fn fork() -> io::Result<bool> {
    // SAFETY: the child of a fork may run ordinary code only if no other thread held a lock, such as the allocator's,
    // at that moment. This function is only for a process in which none does.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(pid == 0),
    }
}

pub fn leave() -> ! {
    // SAFETY: `_exit` takes only a number, and runs no more code of this process. It is chosen over `exit` because a
    // protected library's destructors must run only in the library's own instances, not in a helper.
    unsafe { libc::_exit(0) }
}

/// Closes every descriptor above standard error that is not in `kept`, so that a reader of the program's pipes does not
/// wait for a helper that holds them too. The caller must never again use or drop an owner of a closed one.
pub fn close_all_but(kept: &[RawFd]) {
    let mut ends = [kept, &[libc::STDERR_FILENO, RawFd::MAX]].concat();
    ends.sort();
    for pair in ends.windows(2) {
        // SAFETY: `close_range` touches no memory, but nothing may use a closed descriptor afterwards. The callers are
        // newly forked helpers, which list in `kept` all that they still use. Between neighbouring numbers the range is
        // empty, and the kernel refuses it.
        unsafe { libc::close_range(pair[0] as u32 + 1, pair[1] as u32 - 1, 0) };
    }
}

/// For a helper, which ends by itself once its program has. A service manager sends these to all of a service's
/// processes at once, and the program still needs its library as it shuts down.
pub fn outlast_program() {
    for signal in [libc::SIGTERM, libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
        // SAFETY: SIG_IGN installs no handler.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}
