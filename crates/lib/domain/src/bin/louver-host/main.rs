//! `louver-host`, the main program of a *domain*: the part of a caller's address space that holds a protected library,
//! with a loader and libc of its own. The monitor, which supervises the program, has that loader run it at the
//! process's first call. It hands over to `louver_domain::keyed::attend`, which loads the library.
//!
//! A domain is no process, so Rust's start-up would not suit it, and `main` is C's. As the executable, this program
//! comes first when the library's symbols are bound, and so replaces some of libc's functions: see `allocator`, `locks`
//! and `waiting`, in any order. `build.rs` exports them. `files` and `hatches` replace those on files.
#![no_main]
#![allow(unsafe_code)]

mod allocator;
mod files;
mod hatches;
mod locks;
mod waiting;

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;

use louver_crossing::Answer;
use louver_domain::{introductions, keyed};

/// libc's own function of that name, which this program's hides. It needs an `unsafe` block, whose author vouches that
/// libc has such a function, of this type.
macro_rules! libcs {
    ($name:ident: $($signature:tt)*) => {{
        static ADDRESS: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| {
            let name = concat!(stringify!($name), "\0");
            // SAFETY: `name` ends in a NUL, and RTLD_NEXT is a valid handle in any loaded object.
            unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()) }.expose_provenance()
        });
        std::mem::transmute::<usize, unsafe extern "C" $($signature)*>(*ADDRESS)
    }};
}
pub(crate) use libcs;

type Handler = Option<unsafe extern "C" fn()>;

/// # Safety
/// Only the monitor may start this program, in a domain that it has set up. `arguments` must be seven C strings that
/// are never freed: the program's name, the domain's number, the back end, the manifest's text, the paths of the
/// library and of the runtime, and the permits as JSON.
#[unsafe(no_mangle)]
unsafe extern "C" fn main(count: c_int, arguments: &[*const c_char; 7]) -> c_int {
    if count != 7 {
        return 2;
    }
    // SAFETY: this function's contract says that each of the seven is a C string, and is never freed.
    let [_, domain, back_end, manifest, file, runtime, permits] =
        arguments.map(|each| unsafe { CStr::from_ptr(each) });
    let Ok(domain) = domain.to_string_lossy().parse() else {
        return 2;
    };
    keyed::register_fork_handlers([None, None, Some(locks::start_era)]);
    keyed::register_fork_handlers([None, None, Some(hatches::forget_hatches)]);
    // SAFETY: this is the first thread of a new libc.
    unsafe { files::replace_libcs() };
    // SAFETY: `attend` must run once, as the first thread of the domain of that number. This function's contract says
    // that the monitor has set that domain up, and has started this program there.
    unsafe {
        keyed::attend(
            domain,
            back_end,
            manifest.to_bytes(),
            OsStr::from_bytes(file.to_bytes()).as_ref(),
            runtime,
            permits.to_bytes(),
        )
    }
}

/// Replaces the function behind `pthread_atfork`. It is the program's libc that forks, so this domain's libc would
/// never run the library's handlers. `keyed` does.
#[unsafe(no_mangle)]
extern "C" fn __register_atfork(before: Handler, in_parent: Handler, in_child: Handler) -> c_int {
    keyed::register_fork_handlers([before, in_parent, in_child]);
    0
}

/// This domain's number and, in the lower half, this thread's slot, or else -1. The copy of `louver_runtime` in this
/// domain calls it and `louver_ask` before this library calls another.
#[unsafe(no_mangle)]
extern "C" fn louver_seat() -> i64 {
    introductions::own_seat().map_or(-1, |(domain, slot)| (domain << 32 | slot) as i64)
}

/// Sends a request to this thread's caller, and passes its reply, or the problem, to `answer`.
///
/// # Safety
/// `message` must point to `size` readable bytes. `answer` must be safe to call with `context`, and with bytes that
/// last only for that call.
#[unsafe(no_mangle)]
unsafe extern "C" fn louver_ask(
    message: *const u8,
    size: usize,
    answer: Answer,
    context: &mut Result<Vec<u8>, String>,
) {
    // SAFETY: this function's contract says that `message` has `size` readable bytes. They are copied at once.
    let mut message = unsafe { std::slice::from_raw_parts(message, size) }.to_vec();
    let problem = introductions::ask_caller(&mut message).err();
    let bytes = problem.as_ref().map_or(&message[..], String::as_bytes);
    // SAFETY: this function's contract says that `answer` takes `context`, and `bytes` outlives the call.
    unsafe { answer(context, problem.is_none(), bytes.as_ptr(), bytes.len()) };
}
