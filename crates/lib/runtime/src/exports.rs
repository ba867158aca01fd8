//! What the loader and the stubs call in this library.

/// From the start, since one thread may fork while another's first call holds a lock.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = crate::fork::follow_forks;

/// The loader runs it after the destructors of every stub's users, since each stub needs this library.
#[used]
#[unsafe(link_section = ".fini_array")]
static ON_EXIT: extern "C" fn() = crate::keyed::end_domains;

/// # Safety
/// Only a stub's gate may jump here.
#[unsafe(naked)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn louver_cross() {
    std::arch::naked_asm!("endbr64", "jmp {}", sym crate::enter)
}
