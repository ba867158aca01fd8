//! Answers the system calls with which a protected library's own libc would change the whole process. That libc takes
//! itself for the only one, but the process is the program's, so the monitor pretends that such calls have worked. A
//! `clone` may make a *slot* in place of a thread: a stack and TLS that run only while a thread of the program is lent
//! to them.

use std::io::Result;
use std::mem::offset_of;

use libc::*;
use louver_crossing::keys::{self, Books, Slot};
use louver_sys::errno;
use louver_sys::memory::Memory;

use crate::memory::Reach;

/// The host's kernel makes these as they are. pku lets any code in a domain's pages make them, whatever its rights.
pub const HARMLESS: [i64; 23] = [
    SYS_futex,
    SYS_clock_gettime,
    SYS_clock_getres,
    SYS_gettimeofday,
    SYS_time,
    SYS_nanosleep,
    SYS_clock_nanosleep,
    SYS_restart_syscall,
    SYS_sched_yield,
    SYS_sched_getaffinity,
    SYS_getcpu,
    SYS_getrandom,
    SYS_getpid,
    SYS_getppid,
    SYS_gettid,
    SYS_getuid,
    SYS_geteuid,
    SYS_getgid,
    SYS_getegid,
    SYS_uname,
    SYS_sysinfo,
    SYS_getrusage,
    SYS_prlimit64,
];
/// The `prctl` options that a program may use.
pub const HARMLESS_PRCTLS: [i32; 14] = [
    PR_SET_PDEATHSIG,
    PR_GET_PDEATHSIG,
    PR_GET_DUMPABLE,
    PR_GET_KEEPCAPS,
    PR_SET_NAME,
    PR_GET_NAME,
    PR_GET_SECCOMP,
    PR_CAPBSET_READ,
    PR_SET_TIMERSLACK,
    PR_GET_TIMERSLACK,
    PR_SET_CHILD_SUBREAPER,
    PR_GET_CHILD_SUBREAPER,
    PR_SET_NO_NEW_PRIVS,
    PR_GET_NO_NEW_PRIVS,
];
pub const ARCH_SET_FS: u64 = 0x1002;
const SIGACTION_SIZE: usize = 32;

impl Reach {
    /// Makes up a thread id for a slot, by which locks know their owner. With the id of the calling thread, the program
    /// could pass for a lock's owner on another slot.
    pub(super) fn new_thread_id(self) -> Result<u32> {
        const ABOVE_ALL_PIDS: u64 = 1 << 22;
        let place = self.at(keys::BOOKS + offset_of!(Books, last_id) as u64);
        let number = self.words::<1>(place)?[0].wrapping_add(1);
        self.write_words(place, &[number])?;
        Ok((ABOVE_ALL_PIDS + number % (u64::from(FUTEX_TID_MASK) - ABOVE_ALL_PIDS)) as u32)
    }

    /// Starts the ids at a random number, since other processes may share the library's locks. Two domains with n slots
    /// in all have an id in common n times in a billion.
    pub(super) fn seed_thread_ids(self) -> Result<()> {
        let seed = louver_sys::random()?;
        self.write(
            self.at(keys::BOOKS + offset_of!(Books, last_id) as u64),
            &seed[..8],
        )
    }

    /// Answers a call that must have no effect, since the process is the program's.
    #[allow(non_upper_case_globals)]
    pub fn humour(self, number: i64, [first, _, old, ..]: [u64; 6]) -> Option<Result<u64>> {
        Some(match number {
            // libc then makes do with mmap.
            SYS_mremap => Err(errno(ENOMEM)),
            SYS_brk | SYS_set_robust_list | SYS_sigaltstack => Ok(0),
            SYS_set_tid_address => (self
                .write_words(self.slot_field(0, offset_of!(Slot, tid_address)), &[first]))
            .and_then(|()| self.new_thread_id().map(u64::from)),
            SYS_sched_setaffinity => Ok(0),
            SYS_rt_sigaction | SYS_rt_sigprocmask if old == 0 => Ok(0),
            SYS_rt_sigaction => self.checked_write(old, &[0; SIGACTION_SIZE]).map(|()| 0),
            SYS_rt_sigprocmask => self.checked_write(old, &[0; 8]).map(|()| 0),
            _ => return None,
        })
    }

    /// Records slot 0's TLS, once the domain's loader has set one up.
    pub fn set_first_tls(self, tls: u64) -> Result<()> {
        self.write_words(self.slot_field(0, offset_of!(Slot, tls)), &[tls])
    }

    /// The slot that a clone by the thread with this TLS is to make, unless it is to make a real thread.
    pub fn expected_slot(self, tls: u64) -> Result<Option<usize>> {
        let [birth] = self.words(self.at(keys::BOOKS + offset_of!(Books, birth) as u64))?;
        let [first_tls] = self.words(self.slot_field(0, offset_of!(Slot, tls)))?;
        let is_expected = (1..keys::MAX_SLOTS as u64).contains(&birth) && first_tls == tls;
        Ok(is_expected.then_some(birth as usize))
    }

    /// The slot starts at `rip`, where the clone returns.
    pub fn give_birth(self, slot: usize, rip: u64, clone: [u64; 6]) -> Result<u64> {
        let ([_, stack, parent_tid, child_tid, tls, _], id) = (clone, self.new_thread_id()?);
        let stack = stack.wrapping_sub(8);
        self.checked_write(stack, &rip.to_le_bytes())?;
        self.checked_write(parent_tid, &id.to_le_bytes())?;
        self.fill_slot(slot, [stack, tls, child_tid])?;
        Ok(id.into())
    }
}
