//! Sends libc's usual functions on files through `hatches`. libc calls them itself for its streams and directories,
//! where no symbol of ours could take their place. So each one's first instruction becomes a jump, in the domain's own
//! copy of libc.

use std::ffi::CStr;

use louver_sys::PAGE;
use rustix::mm::{MprotectFlags, mprotect};

use crate::hatches;

const JMP: u8 = 0xe9;
const HERE: u64 = libc::AT_FDCWD as u64;

/// Pairs libc's names for a function with one that makes the same system call. That passes its arguments on as words,
/// which the kernel reads as their true types.
macro_rules! replacements {
    ($($($name:literal)+: ($($argument:ident),*) => ($number:ident $(, $word:expr)*);)*) => {
        [$({
            /// # Safety
            /// As for libc's function.
            unsafe extern "C" fn replacement($($argument: u64),*) -> i64 {
                let words = [$($word),*];
                // SAFETY: libc's function makes this very call, and has the same contract.
                unsafe { hatches::call(libc::$number, &words) }
            }
            (&[$($name),+] as &[&CStr], replacement as *const ())
        }),*]
    };
}

/// Each function of libc's that is replaced, with the jump to put at its start.
fn jumps() -> Vec<(*mut u8, [u8; 5])> {
    let all = replacements! {
        c"open64" c"__open64_nocancel": (path, flags, mode) => (SYS_openat, HERE, path, flags, mode);
        c"openat64": (directory, path, flags, mode) => (SYS_openat, directory, path, flags, mode);
        c"close" c"__close_nocancel": (file) => (SYS_close, file);
        c"read" c"__read_nocancel": (file, bytes, size) => (SYS_read, file, bytes, size);
        c"write" c"__write_nocancel": (file, bytes, size) => (SYS_write, file, bytes, size);
        c"pread64": (file, bytes, size, offset) => (SYS_pread64, file, bytes, size, offset);
        c"pwrite64": (file, bytes, size, offset) => (SYS_pwrite64, file, bytes, size, offset);
        c"lseek64": (file, offset, whence) => (SYS_lseek, file, offset, whence);
        c"fcntl64": (file, command, argument) => (SYS_fcntl, file, command, argument);
        c"flock": (file, how) => (SYS_flock, file, how);
        c"fsync": (file) => (SYS_fsync, file);
        c"fdatasync": (file) => (SYS_fdatasync, file);
        c"ftruncate64": (file, size) => (SYS_ftruncate, file, size);
        c"fchmod": (file, mode) => (SYS_fchmod, file, mode);
        c"fchown": (file, user, group) => (SYS_fchown, file, user, group);
        c"stat64": (path, about) => (SYS_stat, path, about);
        c"lstat64": (path, about) => (SYS_lstat, path, about);
        c"fstat64": (file, about) => (SYS_fstat, file, about);
        c"fstatat64": (directory, path, about, flags) => (SYS_newfstatat, directory, path, about, flags);
        c"getdents64": (directory, entries, size) => (SYS_getdents64, directory, entries, size);
        c"access": (path, mode) => (SYS_access, path, mode);
        c"unlink": (path) => (SYS_unlink, path);
        c"rename": (from, to) => (SYS_rename, from, to);
    };
    let jump = |name: &CStr, replacement: *const ()| {
        // SAFETY: both names are C strings, and libc is loaded for good. A preloaded function of that name is left
        // alone.
        let function = unsafe {
            libc::dlsym(
                libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD),
                name.as_ptr(),
            )
        };
        let [a, b, c, d] = i32::try_from(
            replacement
                .addr()
                .wrapping_sub(function.addr() + 5)
                .cast_signed(),
        )
        .ok()?
        .to_le_bytes();
        Some((function.cast(), [JMP, a, b, c, d]))
    };
    let all = all
        .into_iter()
        .chain([(&[c"writev"][..], hatches::writev as *const ())]);
    all.flat_map(|(names, replacement)| names.iter().flat_map(move |name| jump(name, replacement)))
        .collect()
}

/// # Safety
/// No other thread may be running on this libc.
pub unsafe fn replace_libcs() {
    let page_of = |function: *mut u8| function.map_addr(|it| it & !(PAGE as usize - 1));
    let mut all = jumps();
    all.sort();
    for on_page in all.chunk_by(|one, other| page_of(one.0) == page_of(other.0)) {
        let page = page_of(on_page[0].0).cast();
        // SAFETY: nothing runs on the page while it is writable, since neither rustix nor these stores use libc. A
        // function starts on a multiple of 16, so its jump lies in the page, and no other jumps into its middle.
        unsafe {
            if mprotect(
                page,
                PAGE as usize,
                MprotectFlags::READ | MprotectFlags::WRITE,
            )
            .is_ok()
            {
                on_page
                    .iter()
                    .for_each(|(function, jump)| function.cast::<[u8; 5]>().write_volatile(*jump));
                mprotect(
                    page,
                    PAGE as usize,
                    MprotectFlags::READ | MprotectFlags::EXEC,
                )
                .expect("libc's code");
            }
        }
    }
}
