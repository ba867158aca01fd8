//! Starts the worker threads of an instance, with `pthread_create` and not `std::thread`.
//!
//! A worker may start or end while another thread forks. std's threads take a lock of the whole process at both
//! moments, which the child could inherit in its locked state, and then never get.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::{io, ptr};

pub const STACK_SIZE: usize = 8 << 20;

/// A panic ends the process, since it cannot leave this function.
extern "C" fn run<Work: FnOnce()>(work: *mut c_void) -> *mut c_void {
    // SAFETY: `work` must come from `Box::into_raw`, and have no other owner. `spawn` has made it so, of this very
    // type, and leaves it to this thread.
    let work = unsafe { Box::from_raw(work.cast::<Work>()) };
    // The box is freed only afterwards. In the caller's address space, a new thread must first check whether the
    // process has forked, since the heap's lock may then be held for good.
    (*work)();
    ptr::null_mut()
}

pub(super) fn spawn<Work: FnOnce() + Send + 'static>(work: Work) -> io::Result<()> {
    let work = Box::into_raw(Box::new(work));
    let (mut thread, mut attributes) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let attributes = attributes.as_mut_ptr();
    // SAFETY: `attributes` is initialised before its other uses, and destroyed after them. `run::<Work>` takes a box of
    // this type, which is `Send` and `'static`. The new thread owns the box if there is one. Otherwise the box is still
    // ours, and is freed here once.
    unsafe {
        libc::pthread_attr_init(attributes);
        libc::pthread_attr_setstacksize(attributes, STACK_SIZE);
        libc::pthread_attr_setdetachstate(attributes, libc::PTHREAD_CREATE_DETACHED);
        let error = libc::pthread_create(thread.as_mut_ptr(), attributes, run::<Work>, work.cast());
        libc::pthread_attr_destroy(attributes);
        if error != 0 {
            drop(Box::from_raw(work));
            return Err(io::Error::from_raw_os_error(error));
        }
    }
    Ok(())
}
