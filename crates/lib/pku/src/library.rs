//! Decides the system calls that a thread makes with the rights of a *domain*, that is, of a protected library. Calls
//! on memory are kept within the domain's heap. Most others go to `louver_monitor::life`, which the cells share.

use std::io::Result;

use libc::*;
use louver_monitor::kernel::HARMLESS;
use louver_monitor::life::{Served, Stopped};
use louver_sys::errno;

use crate::program::is_plain_clone;
use crate::space::{Turn, Verdict};

impl Turn<'_> {
    #[allow(non_upper_case_globals)]
    pub fn on_domains_call(&mut self, domain: usize) -> Result<Verdict> {
        let (number, arguments) = (self.stop.registers.orig_rax as i64, self.stop.arguments());
        let ([first, second, third, ..], reach) = (arguments, self.reach(domain));
        let range = || reach.own_range(first, second);
        let outcome = match number {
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
            SYS_clone if first & CLONE_THREAD as u64 == 0 || !is_plain_clone(first) => {
                Err(errno(ENOSYS))
            }
            _ if HARMLESS.contains(&number) || (number, second) == (SYS_kill, 0) => {
                return Ok(Verdict::Go);
            }
            _ => match self.serve_domain(domain, number, arguments)? {
                Served::Answer(outcome) => outcome,
                Served::Later => return Ok(Verdict::Retry),
                Served::Crashed => return self.crash(domain).map(|()| Verdict::Go),
                Served::Passed if number == SYS_clone => {
                    self.thread.clone_flags = first;
                    return Ok(Verdict::Go);
                }
                Served::Passed | Served::Left => return Ok(Verdict::Go),
            },
        };
        self.answer(outcome)
    }
}
