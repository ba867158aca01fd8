//! Compiles each signature of a manifest into x86-64 code, so that a call of a protected library walks no types,
//! allocates nothing, and takes no lock but that of its handle. `louver_runtime` compiles the *caller's* half in the
//! program, and `louver_domain` the *callee's* half beside the library, each from its own copy of the manifest.
//!
//! `louver_marshal`'s `Copier`, the *general path*, defines what a type means. Compiled code writes and reads the same
//! call message, but in place in the channel, and handles only what is usual. Whenever a check fails it *declines*,
//! before the library has run, and the call starts anew by the general path, which words the refusal. Once the library
//! has run, it leaves any reply that is unusual to the general path too.
//!
//! The callee's half is as much a trust boundary as the general path. The caller can change the channel at any time, so
//! that half reads each byte once, and checks only its own copy.
//!
//! Read `survey`, which decides what can be compiled, and `emitter`. `caller` then uses `send` and `take_reply`, and
//! `callee` uses `receive`, `claims` and `give_reply`. `registers` has both halves of a call of plain numbers.
#![allow(unsafe_code)]
#![expect(
    clippy::useless_conversion,
    reason = "dynasm converts the number of each register"
)]

/// Appends instructions, in Intel's syntax.
macro_rules! emit {
    ($emitter:expr; $($instructions:tt)*) => {{
        #[allow(unused_imports)]
        use dynasmrt::{DynasmApi, DynasmLabelApi};
        dynasmrt::dynasm!($emitter.code; .arch x64; $($instructions)*)
    }};
}

pub mod callee;
pub mod caller;
mod claims;
mod emitter;
mod give_reply;
mod receive;
mod registers;
mod send;
pub mod survey;
mod take_reply;

/// The distance from a thread's FS base to its copy of a variable. It is the same on all threads, if the variable is in
/// the static TLS of the program or of its libc.
pub fn thread_offset<T>(variable: *const T) -> i32 {
    let base: usize;
    // SAFETY: the ABI says that the word at the FS base holds that base. It is only read.
    unsafe { std::arch::asm!("mov {}, fs:0", out(reg) base, options(nostack, readonly)) };
    variable.addr().wrapping_sub(base) as i32
}

fn errno_offset() -> i32 {
    // SAFETY: `__errno_location` has no precondition, and its result is not followed.
    thread_offset(unsafe { libc::__errno_location() })
}
