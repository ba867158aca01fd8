//! Names the argument when the program passes a bad pointer to a protected library. The runtime faults as it copies
//! what that points to, which ends the program as it would have without Louver. A handler for SIGSEGV first says which
//! library, function and argument it was, since the fault would otherwise look like the runtime's own.

use std::cell::Cell;
use std::{mem, ptr};

thread_local! {
    /// The library, the function and the argument that this thread is copying.
    static COPYING: Cell<Option<[&'static str; 3]>> = const { Cell::new(None) };
}

pub fn note(names: [&'static str; 3]) {
    COPYING.set(Some(names));
}

pub fn forget() {
    COPYING.set(None);
}

/// The handler is reset on entry, so the signal that it raises again is fatal.
extern "C" fn explain(signal: i32) {
    if let Some([library, function, argument]) = COPYING.get() {
        for part in [
            "louver: ",
            library,
            ": ",
            function,
            ": `",
            argument,
            "`: it is a bad pointer\n",
        ] {
            // SAFETY: the pointer and length are those of a `&'static str`, and `write` may be called in a signal
            // handler.
            unsafe { libc::write(libc::STDERR_FILENO, part.as_ptr().cast(), part.len()) };
        }
    }
    // SAFETY: `raise` takes only a number, and may be called in a signal handler.
    unsafe { libc::raise(signal) };
}

/// Installs `explain` for SIGSEGV, unless the program has a handler of its own.
pub fn explain_faults() {
    // SAFETY: zeros are a valid `sigaction`, and each pointer is null or to that local. `explain` has the type of a
    // handler without SA_SIGINFO, and stays valid, since the runtime is never unloaded.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGSEGV, ptr::null(), &mut action);
        if action.sa_sigaction == libc::SIG_DFL {
            action.sa_sigaction = explain as *const () as usize;
            action.sa_flags = libc::SA_RESETHAND;
            libc::sigaction(libc::SIGSEGV, &action, ptr::null_mut());
        }
    }
}
