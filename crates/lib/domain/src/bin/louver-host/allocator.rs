//! Replaces `malloc`, `realloc` and `free` for all code in the domain, so that a library can allocate *exposed* blocks,
//! which its caller may use in place.
//!
//! `malloc` gives one only while `louver_domain::exposed` says that this thread wants it. `realloc` and `free` tell
//! such a block by its address. Everything else goes on to libc's own allocator.

use std::ffi::c_void;
use std::ptr;

use louver_domain::exposed;

unsafe extern "C" {
    safe fn __libc_malloc(size: usize) -> *mut c_void;
    fn __libc_realloc(block: *mut c_void, size: usize) -> *mut c_void;
    fn __libc_free(block: *mut c_void);
}

fn new_exposed(size: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(exposed::allocate(size as u64).unwrap_or(0) as usize)
}

#[unsafe(no_mangle)]
extern "C" fn malloc(size: usize) -> *mut c_void {
    if exposed::is_wanted() {
        new_exposed(size)
    } else {
        __libc_malloc(size)
    }
}

/// # Safety
/// `block` must be null, or a live block from this domain's allocator, and must not be used afterwards.
#[unsafe(no_mangle)]
unsafe extern "C" fn free(block: *mut c_void) {
    if exposed::contains(block as u64) {
        return exposed::free(block as u64);
    }
    // SAFETY: this function's contract says that `block` is null or live. It is not an exposed one, so it is libc's.
    unsafe { __libc_free(block) }
}

/// # Safety
/// `block` must be null, or a live block from this domain's allocator. If another is returned, it must not be used
/// again.
#[unsafe(no_mangle)]
unsafe extern "C" fn realloc(block: *mut c_void, size: usize) -> *mut c_void {
    if block.is_null() {
        return malloc(size);
    }
    if !exposed::contains(block as u64) {
        // SAFETY: this function's contract says that `block` is live. It is not an exposed one, so it is libc's.
        return unsafe { __libc_realloc(block, size) };
    }
    let room = exposed::size_of(block as u64) as usize;
    let new = if size <= room {
        block
    } else {
        new_exposed(size)
    };
    if new != block && !new.is_null() {
        // SAFETY: both blocks must have `room` bytes, and not overlap. That is the old one's size. The new one is
        // larger, and was allocated while the old one was still in use.
        unsafe { ptr::copy_nonoverlapping(block.cast::<u8>(), new.cast(), room) };
        exposed::free(block as u64);
    }
    new
}
