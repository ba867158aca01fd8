//! The runtime's entry points: the two functions that the loader runs as it loads it and at exit, and `louver_cross`,
//! the one symbol that a stub (the shared object that stands in for a protected library) imports.

/// Registers the fork handlers at once, since one thread may fork while another's first call holds a lock.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = crate::fork::follow_forks;

/// The loader runs it after the destructors of every stub's users, since each stub needs this library.
#[used]
#[unsafe(link_section = ".fini_array")]
static ON_EXIT: extern "C" fn() = crate::keyed::end_domains;

/// # Safety
/// Only a stub's gate may jump here, with the stub's header in RAX, the gate's number in R11, and the caller's
/// arguments and return address untouched.
#[unsafe(naked)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn louver_cross() {
    std::arch::naked_asm!("endbr64", "jmp {}", sym crate::dispatch::enter)
}
