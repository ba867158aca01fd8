//! Replaces libc's `epoll_wait` with one that polls. The library's descriptors are in its *broker*, the process that
//! makes its system calls on files. A broker serves one call at a time, so a wait that blocked there would hold up the
//! library's other threads.

use std::ffi::c_int;
use std::time::{Duration, Instant};

const BETWEEN_LOOKS: Duration = Duration::from_millis(100);

/// # Safety
/// As for libc's `epoll_wait`: `events` must be writable for `room` events.
#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_wait(
    set: c_int,
    events: *mut libc::epoll_event,
    room: c_int,
    timeout: c_int,
) -> c_int {
    let deadline = u64::try_from(timeout).map(|it| Instant::now() + Duration::from_millis(it));
    loop {
        // SAFETY: the call writes at most `room` events, for which this function's contract says that `events` has
        // space.
        let ready = unsafe { libc::syscall(libc::SYS_epoll_wait, set, events, room, 0) } as c_int;
        let left = deadline.map_or(BETWEEN_LOOKS, |it| {
            it.saturating_duration_since(Instant::now())
        });
        if ready != 0 || left.is_zero() {
            return ready;
        }
        std::thread::sleep(left.min(BETWEEN_LOOKS));
    }
}
