//! Sees which of a call's arguments the library frees, by standing in for `free`. The watcher is preloaded, so its
//! `free` comes first, and passes each block on to the program's own.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::OnceLock;

type Free = unsafe extern "C" fn(*mut c_void);

static NEXT: OnceLock<Free> = OnceLock::new();

thread_local! {
    /// The words of the call at hand, and a bit for each that has been freed.
    static WORDS: Cell<*const [u64]> = const { Cell::new(&[]) };
    static FREED: Cell<u64> = const { Cell::new(0) };
}

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = find_next;

extern "C" fn find_next() {
    // SAFETY: libc has a `free` of that type, so there is a next one.
    NEXT.get_or_init(|| unsafe {
        std::mem::transmute::<*mut c_void, Free>(libc::dlsym(libc::RTLD_NEXT, c"free".as_ptr()))
    });
}

/// A block that is freed before the watcher's constructor has run is left as it is.
///
/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn free(block: *mut c_void) {
    // SAFETY: `among` keeps the words alive for as long as they are there.
    for (index, word) in unsafe { &*WORDS.get() }.iter().enumerate() {
        FREED.set(FREED.get() | u64::from(*word != 0 && *word == block.addr() as u64) << index);
    }
    // SAFETY: by this function's contract.
    NEXT.get().inspect(|next| unsafe { next(block) });
}

/// Returns the call's result, and a bit for each of at most 64 words that it has freed.
pub fn among(words: &[u64], call: impl FnOnce() -> u64) -> (u64, u64) {
    WORDS.set(words);
    let result = call();
    WORDS.set(&[]);
    (result, FREED.take())
}
