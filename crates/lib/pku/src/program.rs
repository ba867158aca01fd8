//! Decides the system calls that the program makes with its own rights, and lists those that the seccomp filter must
//! stop. The program is hostile, and much of the kernel ignores protection keys. So a call is refused if it could reach
//! or remap the *region*, in which all protected libraries lie, or make code that has not been inspected. Decisions
//! rest on registers, since other threads can change memory.

use std::io::Result;

use libc::*;
use louver_crossing::keys::request;
use louver_sys::errno;

use crate::code::{Source, areas};
use crate::heap::descriptor;
use crate::installed::RootsFile;
use crate::space::{Turn, Verdict, is_near_region};
use louver_monitor::{EXECUTE, READ, pages};

/// Linux 6.12's last. A later one might do anything.
pub const LAST_KNOWN: i64 = SYS_mseal;
const SYS_MAP_SHADOW_STACK: i64 = 453;
const SYS_IO_PGETEVENTS: i64 = 333;

/// Programs do without these where a kernel lacks them.
pub const ABSENT: [i64; 14] = [
    SYS_clone3,
    SYS_rseq,
    SYS_io_uring_setup,
    SYS_io_uring_enter,
    SYS_io_uring_register,
    SYS_io_setup,
    SYS_io_submit,
    SYS_IO_PGETEVENTS,
    SYS_pkey_alloc,
    SYS_pkey_free,
    SYS_pkey_mprotect,
    SYS_MAP_SHADOW_STACK,
    SYS_uselib,
    SYS_remap_file_pages,
];
/// They reach memory or registers past PKRU, or would change what the library's own calls do.
pub const FORBIDDEN: [i64; 14] = [
    SYS_ptrace,
    SYS_process_vm_readv,
    SYS_process_vm_writev,
    SYS_process_madvise,
    SYS_pidfd_getfd,
    SYS_vmsplice,
    SYS_userfaultfd,
    SYS_perf_event_open,
    SYS_bpf,
    SYS_seccomp,
    SYS_modify_ldt,
    SYS_set_thread_area,
    SYS_setns,
    SYS_kcmp,
];
pub const EXAMINED: [i64; 16] = [
    SYS_mremap,
    SYS_shmat,
    SYS_clone,
    SYS_fork,
    SYS_vfork,
    SYS_unshare,
    SYS_execve,
    SYS_execveat,
    SYS_exit_group,
    SYS_rt_sigreturn,
    SYS_sigaltstack,
    SYS_set_tid_address,
    SYS_set_robust_list,
    SYS_prctl,
    SYS_arch_prctl,
    SYS_personality,
];
/// Their first two arguments are a range.
pub const ON_RANGES: [i64; 4] = [SYS_munmap, SYS_madvise, SYS_mseal, SYS_mbind];
/// The types of the ioctls of userfaultfd, KVM, vhost and VFIO, which pin or map memory for later.
pub const MAPPING_DEVICES: [u8; 4] = [0xaa, 0xae, 0xaf, b';'];

const SET_AND_GET_BASES: std::ops::RangeInclusive<u32> = 0x1001..=0x1004;

/// The monitor must trace each thread, and be able to halt all that share memory or descriptors.
/// In a new user namespace, the program could come to own its /proc/self/mem.
pub fn is_plain_clone(flags: u64) -> bool {
    let has = |flag: i32| flags & flag as u64 != 0;
    !has(CLONE_UNTRACED | CLONE_NEWUSER)
        && (!has(CLONE_VM) || has(CLONE_THREAD) != has(CLONE_VFORK))
        && (!has(CLONE_FILES) || has(CLONE_THREAD))
}

impl Turn<'_> {
    fn map_code(&mut self, mut arguments: [u64; 6]) -> Result<u64> {
        let [_, length, access, flags, file, _] = arguments;
        if flags & MAP_TYPE as u64 != MAP_PRIVATE as u64 {
            return Err(errno(EACCES));
        }
        arguments[2] = access & !EXECUTE | READ;
        let source = if flags & MAP_ANONYMOUS as u64 == 0 {
            self.halt_others()?;
            Source::NewMapping(
                descriptor(self.stop.tracee, file)
                    .ok()
                    .and_then(RootsFile::of),
            )
        } else {
            Source::Memory
        };
        let start = self.stop.call(SYS_mmap, &arguments)?;
        if is_near_region(start, length) {
            return Err(errno(ENOMEM));
        }
        self.grant_execution(&pages(start, length)?, access, source)
            .map(|()| start)
    }

    /// Runs an mremap while the monitor serves nobody else, so that its pages cannot become code on the way.
    fn remap(&mut self, arguments: [u64; 6]) -> Result<u64> {
        let [start, old_length, length, flags, target, _] = arguments;
        let end = start.saturating_add(old_length.max(1));
        if is_near_region(start, old_length.max(length))
            || (flags & !(MREMAP_MAYMOVE as u64) != 0 && is_near_region(target, length))
        {
            return Err(errno(EPERM));
        }
        // Beside other code, its edges would need inspecting anew.
        let is_moved = |area: &crate::code::Area| area.range.start < end && start < area.range.end;
        if areas(self.stop.tracee)?
            .iter()
            .any(|area| is_moved(area) && area.access & EXECUTE != 0)
        {
            return Err(errno(EACCES));
        }
        self.unpatch(&(start..end))?;
        self.stop.call(SYS_mremap, &arguments)
    }

    /// The result of a call on memory, or None if the call may run as it is.
    fn on_memory(&mut self, number: i64, arguments: [u64; 6]) -> Option<Result<u64>> {
        let [start, length, access, ..] = arguments;
        #[allow(non_upper_case_globals)]
        match number {
            _ if !self.space.is_guarded => None,
            SYS_mremap => Some(self.remap(arguments)),
            // The kernel puts a mapping with no address where there is room, and the region has none.
            _ if is_near_region(start, length)
                && (number != SYS_mmap || start != 0 || arguments[3] & MAP_FIXED as u64 != 0) =>
            {
                Some(Err(errno(EPERM)))
            }
            SYS_mmap if access & EXECUTE != 0 => Some(self.map_code(arguments)),
            SYS_mprotect if access & EXECUTE != 0 => Some(
                pages(start, length)
                    .and_then(|range| self.protect_as_code(&range, access))
                    .map(|()| 0),
            ),
            _ => None,
        }
    }

    #[allow(non_upper_case_globals)]
    pub fn on_programs_call(&mut self) -> Result<Verdict> {
        let (number, arguments) = (self.stop.registers.orig_rax as i64, self.stop.arguments());
        let [first, second, third, fourth, ..] = arguments;
        let is_allowed = match number {
            _ if number == request::OPEN as i64 => {
                let opened = self.open_domain(first as usize);
                return self.answer(opened.map(|()| 0));
            }
            _ if number == request::HAS_LEFT as i64 => {
                return self.end_deferral().and_then(|()| self.answer(Ok(0)));
            }
            _ if number == request::GO_BACK as i64 => return self.go_back(),
            _ if !(0..=LAST_KNOWN).contains(&number) || ABSENT.contains(&number) => {
                return self.answer(Err(errno(ENOSYS)));
            }
            _ if [SYS_mmap, SYS_mprotect, SYS_mremap].contains(&number)
                || ON_RANGES.contains(&number) =>
            {
                return self
                    .on_memory(number, arguments)
                    .map_or(Ok(Verdict::Go), |outcome| self.answer(outcome));
            }
            SYS_rt_sigreturn | SYS_sigaltstack if self.space.is_guarded => {
                return self.on_signal_call(number);
            }
            SYS_exit_group | SYS_execve | SYS_execveat => {
                return Ok(if self.may_end()? {
                    Verdict::FollowToEnd
                } else {
                    Verdict::Wait
                });
            }
            SYS_clone | SYS_fork | SYS_vfork => {
                let flags = [
                    (SYS_clone, first),
                    (SYS_vfork, (CLONE_VM | CLONE_VFORK) as u64),
                ];
                self.thread.clone_flags = flags
                    .iter()
                    .find(|(each, _)| *each == number)
                    .map_or(0, |it| it.1);
                let clears_tid = self.thread.clone_flags & CLONE_CHILD_CLEARTID as u64 != 0;
                is_plain_clone(self.thread.clone_flags)
                    && !(clears_tid && is_near_region(fourth, 4))
            }
            // The kernel writes through these when the thread ends, with whatever rights it has then.
            SYS_set_tid_address => !is_near_region(first, 4),
            // The program can change a list at any time, so the kernel must not have one.
            SYS_set_robust_list if self.space.is_guarded => return self.answer(Ok(0)),
            SYS_unshare => first & CLONE_NEWUSER as u64 == 0,
            SYS_shmat => third & (SHM_EXEC | SHM_REMAP) as u64 == 0,
            SYS_personality => first as u32 == u32::MAX || first & READ_IMPLIES_EXEC as u64 == 0,
            // Servers ask for it as they start, and take a failure badly.
            SYS_prctl if first as i32 == PR_SET_DUMPABLE && self.space.is_guarded => {
                return self.answer(Ok(0));
            }
            SYS_prctl => {
                louver_monitor::kernel::HARMLESS_PRCTLS.contains(&(first as i32))
                    || first as i32 == PR_SET_DUMPABLE
            }
            SYS_arch_prctl => SET_AND_GET_BASES.contains(&(first as u32)),
            SYS_ioctl => !MAPPING_DEVICES.contains(&((second >> 8) as u8)),
            SYS_setsockopt => (second as i32, third as i32) != (SOL_SOCKET, SO_ZEROCOPY),
            _ => !FORBIDDEN.contains(&number),
        };
        if is_allowed {
            Ok(Verdict::Go)
        } else {
            self.answer(Err(errno(EPERM)))
        }
    }
}
