//! Names the argument when the program passes a bad pointer to a protected library. The runtime faults as it copies
//! what that points to, which ends the program as it would have without Louver. A handler for SIGSEGV first says which
//! library, function and argument it was, since the fault would otherwise look like the runtime's own. It also says so when
//! the program seems to have followed a handle.

use std::cell::Cell;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{mem, ptr};

use louver_crossing::keys::MAX_DOMAINS;
use louver_marshal::board::mark_of;

use crate::Stub;

/// Each library's stub, once it has compiled code.
static COMPILED: [AtomicPtr<Stub>; MAX_DOMAINS] =
    [const { AtomicPtr::new(ptr::null_mut()) }; MAX_DOMAINS];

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

pub(super) fn watch(stub: &'static Stub) {
    COMPILED[stub.link.index].store(ptr::from_ref(stub).cast_mut(), Ordering::Release);
}

/// Compiled code notes nothing as it goes, since the faulting instruction tells the argument. If that is in `memcpy` or
/// `strlen`, which have no frame, its return address does.
fn blamed_by_code(context: &libc::ucontext_t) -> Option<[&'static str; 3]> {
    let register = |index: i32| context.uc_mcontext.gregs[index as usize].cast_unsigned();
    // SAFETY: the stack has had room for this handler, so its top is readable. Each pointer is null, or to a leaked
    // stub.
    let (top, stubs) = unsafe {
        let top =
            ptr::with_exposed_provenance::<u64>(register(libc::REG_RSP) as usize).read_unaligned();
        (
            top,
            COMPILED
                .iter()
                .flat_map(|it| it.load(Ordering::Acquire).cast_const().as_ref::<'static>()),
        )
    };
    { stubs }.find_map(|stub| {
        let callers = stub.callers.get()?.as_ref()?;
        let (function, argument) = callers
            .blame(register(libc::REG_RIP))
            .or(callers.blame(top.wrapping_sub(1)))?;
        Some([
            &stub.manifest.name[..],
            &stub.manifest.functions[function].name,
            &argument.name,
        ])
    })
}

/// A token is no canonical address, so the kernel gives no address for such a fault.
fn may_have_followed_token(info: &libc::siginfo_t, context: &libc::ucontext_t) -> bool {
    let registers = &context.uc_mcontext.gregs[..=libc::REG_RCX as usize];
    info.si_code == libc::SI_KERNEL
        && registers
            .iter()
            .any(|it| it >> 56 == i64::from(mark_of(0) >> 8))
}

fn write_all(parts: &[&'static str]) {
    for part in parts {
        // SAFETY: the pointer and length are those of a `&'static str`, and `write` may be called in a signal handler.
        unsafe { libc::write(libc::STDERR_FILENO, part.as_ptr().cast(), part.len()) };
    }
}

/// The handler is reset on entry, so the signal that it raises again is fatal.
extern "C" fn explain(signal: i32, info: &libc::siginfo_t, context: &libc::ucontext_t) {
    if let Some([library, function, argument]) = COPYING.get().or_else(|| blamed_by_code(context)) {
        write_all(&[
            "louver: ",
            library,
            ": ",
            function,
            ": `",
            argument,
            "`: it is a bad pointer\n",
        ]);
    } else if may_have_followed_token(info, context) {
        write_all(&[
            "louver: the program seems to have looked inside a library's handle, which is only a token\n",
        ]);
    }
    // SAFETY: `raise` takes only a number, and may be called in a signal handler.
    unsafe { libc::raise(signal) };
}

/// Installs `explain` for SIGSEGV, unless the program has a handler of its own.
pub fn explain_faults() {
    // SAFETY: zeros are a valid `sigaction`, and each pointer is null or to that local. `explain` has the type of a
    // handler with SA_SIGINFO, and stays valid, since the runtime is never unloaded.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGSEGV, ptr::null(), &mut action);
        if action.sa_sigaction == libc::SIG_DFL {
            action.sa_sigaction = explain as *const () as usize;
            action.sa_flags = libc::SA_RESETHAND | libc::SA_SIGINFO;
            libc::sigaction(libc::SIGSEGV, &action, ptr::null_mut());
        }
    }
}
