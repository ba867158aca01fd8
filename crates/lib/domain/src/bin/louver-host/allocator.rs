//! Stands before libc's allocator, for the blocks that a library exposes to its caller.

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
/// As for libc's.
#[unsafe(no_mangle)]
unsafe extern "C" fn free(block: *mut c_void) {
    if exposed::contains(block as u64) {
        return exposed::free(block as u64);
    }
    // SAFETY: by our caller.
    unsafe { __libc_free(block) }
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
unsafe extern "C" fn realloc(block: *mut c_void, size: usize) -> *mut c_void {
    if block.is_null() {
        return malloc(size);
    }
    if !exposed::contains(block as u64) {
        // SAFETY: by our caller.
        return unsafe { __libc_realloc(block, size) };
    }
    let room = exposed::size_of(block as u64) as usize;
    let new = if size <= room {
        block
    } else {
        new_exposed(size)
    };
    if new != block && !new.is_null() {
        // SAFETY: the old block has that size, and the new one more.
        unsafe { ptr::copy_nonoverlapping(block.cast::<u8>(), new.cast(), room) };
        exposed::free(block as u64);
    }
    new
}
