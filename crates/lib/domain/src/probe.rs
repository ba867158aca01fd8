//! Tells whether the kernel could use a buffer that the library has passed to a system call. Code that copies such a
//! buffer by itself would crash the library where the kernel gives EFAULT. It works only in a *domain* of the caller's
//! address space, whose monitor knows the instructions that may fault.

use louver_sys::PAGE;

use crate::keyed::is_in_domain;

/// Has the layout of `keys::probe`. It changes no byte.
///
/// # Safety
/// The domain's books must have its address.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn touch(address: u64, is_write: bool) -> bool {
    std::arch::naked_asm!(
        "jmp 2f",
        "xor eax, eax",
        "ret",
        "2:",
        "test sil, sil",
        "jz 3f",
        "lock or byte ptr [rdi], 0",
        "3:",
        "mov al, [rdi]",
        "mov al, 1",
        "ret",
    )
}

pub fn is_usable(start: u64, size: usize, is_written: bool) -> bool {
    let pages =
        (start / PAGE + 1..start.saturating_add(size as u64).div_ceil(PAGE)).map(|it| it * PAGE);
    // SAFETY: no address is in the domain before `attend` has named that, and put `touch` in its books.
    size == 0
        || [start]
            .into_iter()
            .chain(pages)
            .all(|it| is_in_domain(it) && unsafe { touch(it, is_written) })
}

/// The size of a string with its NUL, but at most `limit`. None if that much cannot be read.
pub fn size_of_string(start: u64, limit: usize) -> Option<usize> {
    let mut size = 0;
    while size < limit {
        let next = start + size as u64;
        let part = (limit - size).min((PAGE - next % PAGE) as usize);
        is_usable(next, part, false).then_some(())?;
        // SAFETY: the bytes must be readable, as they have just been found to be.
        match unsafe { libc::strnlen(std::ptr::with_exposed_provenance(next as usize), part) } {
            length if length < part => return Some(size + length + 1),
            _ => size += part,
        }
    }
    Some(limit)
}
