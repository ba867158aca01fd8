//! What a domain's own loader runs. It is no process, so Rust's start-up would not suit it.
#![no_main]
#![allow(unsafe_code)]

mod allocator;
mod locks;
mod waiting;

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;

use louver_crossing::Answer;
use louver_domain::keyed;

/// libc's own function of that name, which has this type.
macro_rules! libcs {
    ($name:ident: $($signature:tt)*) => {{
        static ADDRESS: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| {
            let name = concat!(stringify!($name), "\0");
            // SAFETY: it is a C string.
            unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()) }.expose_provenance()
        });
        std::mem::transmute::<usize, unsafe extern "C" $($signature)*>(*ADDRESS)
    }};
}
pub(crate) use libcs;

type Handler = Option<unsafe extern "C" fn()>;

/// # Safety
/// Only the monitor may start it, with the domain's number and back end, its manifest, its library, the runtime
/// and its permits.
#[unsafe(no_mangle)]
unsafe extern "C" fn main(count: c_int, arguments: &[*const c_char; 7]) -> c_int {
    if count != 7 {
        return 2;
    }
    // SAFETY: there are seven strings, which stay.
    let [_, domain, back_end, manifest, file, runtime, permits] =
        arguments.map(|each| unsafe { CStr::from_ptr(each) });
    let Ok(domain) = domain.to_string_lossy().parse() else {
        return 2;
    };
    keyed::register_fork_handlers([None, None, Some(locks::start_era)]);
    // SAFETY: by our caller.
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

/// It stands in for libc's, since it is the program's libc that forks.
#[unsafe(no_mangle)]
extern "C" fn __register_atfork(before: Handler, in_parent: Handler, in_child: Handler) -> c_int {
    keyed::register_fork_handlers([before, in_parent, in_child]);
    0
}

/// # Safety
/// The message must have that size, and `answer` must take `context`.
#[unsafe(no_mangle)]
unsafe extern "C" fn louver_relay(
    domain: u8,
    message: *const u8,
    size: usize,
    answer: Answer,
    context: &mut Result<Vec<u8>, String>,
) {
    // SAFETY: by our caller.
    let mut message = unsafe { std::slice::from_raw_parts(message, size) }.to_vec();
    let problem = keyed::relay(domain, &mut message).err();
    let bytes = problem.as_ref().map_or(&message[..], String::as_bytes);
    // SAFETY: as above.
    unsafe { answer(context, problem.is_none(), bytes.as_ptr(), bytes.len()) };
}
