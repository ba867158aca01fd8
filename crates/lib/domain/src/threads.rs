//! Threads that may start and end while another forks. std's take a lock of the whole process at both
//! moments, which a child could inherit and never get.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::{io, ptr};

const STACK_SIZE: usize = 8 << 20;

/// A panic ends the process, since it cannot leave this function.
extern "C" fn run<Work: FnOnce()>(work: *mut c_void) -> *mut c_void {
    // SAFETY: `spawn` has given this box up to this thread.
    let work = unsafe { Box::from_raw(work.cast::<Work>()) };
    // The box is freed afterwards: a slot must look for a fork before it takes a lock of the heap's.
    (*work)();
    ptr::null_mut()
}

pub(super) fn spawn<Work: FnOnce() + Send + 'static>(work: Work) -> io::Result<()> {
    let work = Box::into_raw(Box::new(work));
    let (mut thread, mut attributes) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let attributes = attributes.as_mut_ptr();
    // SAFETY: glibc's attributes accept these values, and are initialised first. The box goes to the
    // thread if there is one, and is otherwise still ours.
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
