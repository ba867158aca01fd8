//! What a domain may ask of the kernel.

use std::io::Result;

use libc::*;
use louver_crossing::keys;
use louver_sys::errno;

use crate::program::is_plain_clone;
use crate::space::{Turn, Verdict};
use louver_monitor::files::{self, Answer};
use louver_monitor::kernel::ARCH_SET_FS;

impl Turn<'_> {
    fn on_clone(&mut self, domain: usize, arguments: [u64; 6]) -> Result<Verdict> {
        let (reach, flags) = (self.reach(domain), arguments[0]);
        if flags & CLONE_THREAD as u64 == 0 || !is_plain_clone(flags) {
            return self.answer(Err(errno(ENOSYS)));
        }
        if let Some(slot) = reach.expected_slot(self.stop.registers.fs_base)? {
            let record = self.domain(domain);
            record.slots_used = record.slots_used.max(slot + 1);
            return self.answer(reach.give_birth(slot, self.stop.registers.rip, arguments));
        }
        self.thread.clone_flags = flags;
        Ok(Verdict::Go)
    }

    fn on_file_call(&mut self, domain: usize, number: i64, arguments: [u64; 6]) -> Result<Verdict> {
        let reach = self.reach(domain);
        match files::serve(reach, self.broker(domain).ok(), number, arguments) {
            Answer::Given(outcome) => self.answer(outcome),
            Answer::Later => Ok(Verdict::Retry),
            Answer::Never => self.crash(domain),
        }
    }

    #[allow(non_upper_case_globals)]
    pub fn on_domains_call(&mut self, domain: usize) -> Result<Verdict> {
        let (number, arguments) = (self.stop.registers.orig_rax as i64, self.stop.arguments());
        let ([first, second, third, ..], reach) = (arguments, self.reach(domain));
        let range = || reach.own_range(first, second);
        let outcome = match number {
            _ if number == keys::request::HAS_STARTED as i64 => {
                self.broker(domain).and_then(|broker| broker.end_start())
            }
            SYS_mmap => self.map(domain, arguments),
            SYS_munmap => range()
                .and_then(|range| self.unmap(domain, &range))
                .map(|()| 0),
            SYS_mprotect => range()
                .and_then(|range| self.protect(domain, &range, third))
                .map(|()| 0),
            SYS_madvise | SYS_msync | SYS_mlock | SYS_munlock
                if reach.check(first, second).is_ok() =>
            {
                return Ok(Verdict::Go);
            }
            SYS_arch_prctl if first == ARCH_SET_FS && self.domain(domain).slots_used == 1 => {
                return reach.set_first_tls(second).map(|()| Verdict::Go);
            }
            SYS_clone => return self.on_clone(domain, arguments),
            SYS_exit if self.thread.is_librarys => return Ok(Verdict::Go),
            SYS_exit => return self.retire(domain),
            SYS_kill if second == 0 => return Ok(Verdict::Go),
            SYS_exit_group | SYS_tgkill => return self.crash(domain),
            _ => match reach.humour(number, arguments) {
                Some(outcome) => outcome,
                None => return self.on_file_call(domain, number, arguments),
            },
        };
        self.answer(outcome)
    }
}
