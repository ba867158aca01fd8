//! Handles the SIGSEGVs that the monitor has caused by withholding an access, so that the program does not see them. A
//! *changing* page was asked to be both writable and executable: it is one at a time, and is inspected whenever it
//! becomes code. A *vetted* page has bytes that could change PKRU: unless `patches` can rewrite it, it runs a step
//! at a time, with the other threads halted and PKRU checked after each instruction.

use std::io::{self, Result};

use louver_crossing::keys::MONITOR_KEY;
use louver_crossing::say;
use louver_sys::PAGE;
use louver_sys::trace::events::Event;
use louver_sys::trace::stop::NO_SYSCALL;
use louver_sys::trace::tracee::{SignalInfo, Until};

use crate::code::{Source, areas};
use crate::space::{Turn, key_at};
use louver_monitor::{EXECUTE, READ, WRITE, vital};

const SEGV_ACCERR: i32 = 2;
const SEGV_PKUERR: i32 = 4;
const LONGEST_INSTRUCTION: u64 = 15;
/// Then the other threads get their turn.
const MAX_STEPS: usize = 4096;

pub enum Fault {
    Mended,
    /// This signal came while stepping, and its own stop is past.
    Met(i32),
    Foreign,
}

fn page_of(address: u64) -> u64 {
    address / PAGE * PAGE
}

impl Turn<'_> {
    fn step_through(&mut self, open: &mut Vec<u64>, is_once: bool) -> Result<Fault> {
        let tracee = self.stop.tracee;
        let rights = tracee.extended()?.rights();
        self.stop.block_signals()?;
        for _ in 0..MAX_STEPS {
            tracee.set_registers(&self.stop.registers)?;
            tracee.resume(Until::Step, 0)?;
            let event = self.stop.events.next_of(tracee)?;
            self.stop.registers = tracee.registers()?;
            if tracee.extended()?.rights() != rights {
                return Err(io::Error::other("it has tried to change its own rights"));
            }
            match (event, tracee.signal_info()?) {
                (Event::Syscall, _) => {
                    return Err(io::Error::other(
                        "it has made a system call from a page with stray bytes",
                    ));
                }
                (Event::Signal(signal), info) if info.code <= 0 || signal == libc::SIGSTOP => {
                    self.stop.swallow(signal)
                }
                (Event::Signal(libc::SIGSEGV), info) if self.is_unopened(&info, open) => {
                    self.open_page(page_of(info.address), open)?
                }
                (Event::Signal(libc::SIGSEGV), info) => match self.mend(&info)? {
                    Fault::Mended => {}
                    _ => return Ok(Fault::Met(libc::SIGSEGV)),
                },
                (Event::Signal(signal), _) if signal != libc::SIGTRAP => {
                    return Ok(Fault::Met(signal));
                }
                _ if is_once || !open.contains(&page_of(self.stop.registers.rip)) => {
                    return Ok(Fault::Mended);
                }
                _ => {}
            }
        }
        if !std::mem::replace(&mut self.space.code.is_known_to_be_slow, true) {
            say(format_args!(
                "the code at {:#x} runs a step at a time, for its stray bytes; see `louver lib scan`",
                open[0]
            ));
        }
        Ok(Fault::Mended)
    }

    fn is_fetch(&self, info: &SignalInfo) -> bool {
        info.code == SEGV_ACCERR
            && info.address.wrapping_sub(self.stop.registers.rip) < LONGEST_INSTRUCTION
    }

    fn is_unopened(&self, info: &SignalInfo, open: &[u64]) -> bool {
        let page = page_of(info.address);
        self.is_fetch(info) && self.space.code.vetted.contains(&page) && !open.contains(&page)
    }

    fn open_page(&mut self, page: u64, open: &mut Vec<u64>) -> Result<()> {
        open.push(page);
        self.stop.registers.orig_rax = NO_SYSCALL;
        self.set_access(&(page..page + PAGE), READ | EXECUTE, key_at(page))
    }

    /// Runs one instruction of a page, or all until the thread leaves it. The other threads must be halted.
    pub fn vet(&mut self, page: u64, is_once: bool) -> Result<Fault> {
        let mut open = Vec::new();
        let outcome = self
            .open_page(page, &mut open)
            .and_then(|()| self.step_through(&mut open, is_once))?;
        open.iter()
            .try_for_each(|page| self.set_access(&(*page..page + PAGE), READ, key_at(*page)))?;
        Ok(outcome)
    }

    fn run_stray_page(&mut self, page: u64) -> Result<Fault> {
        self.halt_others()?;
        if self.patch(page)? {
            Ok(Fault::Mended)
        } else {
            self.vet(page, false)
        }
    }

    pub fn mend(&mut self, info: &SignalInfo) -> Result<Fault> {
        let (page, is_fetch) = (page_of(info.address), self.is_fetch(info));
        if info.code == SEGV_PKUERR && info.key == MONITOR_KEY {
            return self.reveal(page);
        }
        let (is_vetted, is_changing) = (
            self.space.code.vetted.contains(&page),
            self.space.code.changing.contains(page),
        );
        if info.code != SEGV_ACCERR || !(is_vetted || is_changing) {
            return Ok(Fault::Foreign);
        }
        // Those notes may be stale, since the monitor hears of no ordinary munmap.
        let area = areas(self.stop.tracee)?
            .into_iter()
            .find(|area| area.range.contains(&page));
        let Some(access) = area
            .filter(|area| area.access & READ != 0 && !area.is_shared)
            .map(|area| area.access)
        else {
            return Ok(Fault::Foreign);
        };
        let range = page..page + PAGE;
        let mended = match is_fetch {
            true if access & EXECUTE != 0 => Ok(()),
            true if is_vetted && access & WRITE == 0 => {
                return vital(self.run_stray_page(page), "run code that has stray bytes");
            }
            true if is_changing => (self.set_access(&range, READ, key_at(page)))
                .and_then(|()| self.make_executable(&range, Source::Memory)),
            // Code that wrote to its own page would never get on.
            false if is_changing && page_of(self.stop.registers.rip) != page => self
                .unpatch(&range)
                .and_then(|()| self.set_access(&range, READ | WRITE, key_at(page))),
            _ => return Ok(Fault::Foreign),
        };
        mended.map(|()| Fault::Mended)
    }
}
