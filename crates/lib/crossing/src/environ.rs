//! This process's environment, read and replaced without libc's `setenv`, which frees the array that another thread may
//! be reading. The runtime reads the caller's variables for each call, and the library's side replaces its own to take
//! on the caller's time zone and locale.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicPtr, Ordering};

unsafe extern "C" {
    /// libc's own variable, which is a plain pointer.
    safe static environ: AtomicPtr<*const c_char>;
}

/// Variables that send libc to other files for zones and locales.
pub const SEARCH_PATHS: [&str; 2] = ["TZDIR", "LOCPATH"];

#[inline]
pub fn array() -> *const *const c_char {
    environ.load(Ordering::Acquire)
}

/// Each `NAME=VALUE` whose first byte passes the test, which saves measuring the others.
pub fn entries(is_wanted: impl Fn(u8) -> bool) -> impl Iterator<Item = &'static CStr> {
    let array = array();
    // SAFETY: `environ` is null, or an array of C strings that ends in a null pointer, and the iterator stops at either
    // null. The array and strings must also stay while they are in use. As for `getenv`, it is up to whoever changes
    // the environment not to do so under another thread.
    unsafe {
        (0..)
            .take_while(move |_| !array.is_null())
            .map(move |index| array.add(index).read())
            .take_while(|entry| !entry.is_null())
            .filter(move |entry| is_wanted(entry.read() as u8))
            .map(|entry| CStr::from_ptr(entry))
    }
}

/// An entry's name and value.
pub fn split(entry: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = entry.splitn(2, |byte| *byte == b'=');
    (
        parts.next().unwrap_or_default(),
        parts.next().unwrap_or_default(),
    )
}

/// Makes `array` the environment, and leaves the old one for any thread that is still reading it.
///
/// # Safety
/// The array must hold the addresses of C strings that are never freed, and then a null pointer.
pub unsafe fn replace(array: &'static [AtomicPtr<c_char>]) {
    environ.store(array.as_ptr().cast_mut().cast(), Ordering::Release);
}
