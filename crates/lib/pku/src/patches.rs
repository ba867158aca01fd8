//! Lets a page with stray bytes run at full speed, from the first time that it is run, as `strays` has rewritten it.
//!
//! The page may hold data too, such as a cipher's table, which must not be seen changed. So it gets the monitor's key,
//! under which it can be run but not read. The first read or write, also by a system call (see `readers`), puts the
//! original back for good, to be run a step at a time.

use std::io::Result;
use std::ops::Range;
use std::rc::Rc;

use libc::*;
use louver_crossing::keys::{MONITOR_KEY, REGION};
use louver_monitor::{ANONYMOUS, EXECUTE, READ, WRITE};
use louver_sys::PAGE;
use louver_sys::memory::Memory;

use crate::code::areas;
use crate::faults::Fault;
use crate::space::{Turn, Whose, domain_at, is_near_region, key_at};
use crate::strays::{AFTER, BEFORE, Rewrite, TRAP};

/// A page of code and one of constants, which are never freed.
const DETOUR_SIZE: u64 = 2 * PAGE;
const MAX_DETOURS: usize = 1024;
const REACH: u64 = 1 << 30;
const LOWEST_ADDRESS: u64 = 1 << 16;

/// It may be stale, since the monitor hears of no ordinary munmap.
pub struct Patch {
    original: Vec<u8>,
    rewritten: Vec<u8>,
}

impl Turn<'_> {
    /// Finds addresses for a page's detours. The program's lie below it, since its heap grows upwards.
    fn room_for_detours(&self, page: u64) -> Result<Option<u64>> {
        let near = page.saturating_sub(REACH).max(LOWEST_ADDRESS)..page + REACH;
        if self.space.code.detours == MAX_DETOURS {
            return Ok(None);
        }
        if let Some(domain) = domain_at(page) {
            return Ok(self.space.free[domain].find(&near, DETOUR_SIZE));
        }
        let mut top = page;
        for area in areas(self.stop.tracee)?
            .iter()
            .rev()
            .filter(|it| it.range.start <= page)
        {
            if area.range.end + DETOUR_SIZE <= top {
                break;
            }
            top = area.range.start;
        }
        Ok(top
            .checked_sub(DETOUR_SIZE)
            .filter(|it| near.contains(it) && !is_near_region(*it, DETOUR_SIZE)))
    }

    fn place_detours(&mut self, start: u64, rewrite: &Rewrite) -> Result<()> {
        match domain_at(start) {
            Some(domain) => self.space.free[domain].remove(&(start..start + DETOUR_SIZE)),
            None => {
                _ = self.stop.call(
                    SYS_mmap,
                    &[
                        start,
                        DETOUR_SIZE,
                        0,
                        ANONYMOUS | MAP_FIXED_NOREPLACE as u64,
                        u64::MAX,
                    ],
                )?
            }
        }
        self.space.code.detours += 1;
        let whole =
            |bytes: &[u8]| [bytes, &[TRAP; PAGE as usize]].concat()[..PAGE as usize].to_vec();
        self.place(
            start + PAGE,
            &whole(&rewrite.constants),
            READ,
            key_at(start),
        )?;
        self.place(
            start,
            &whole(&rewrite.detours),
            READ | EXECUTE,
            key_at(start),
        )
    }

    /// Whether this thread has a say over the page. The program can jump into the middle of a library's instruction,
    /// and must not choose how that is rewritten.
    pub fn owns(&self, page: u64) -> Result<bool> {
        Ok(match domain_at(page) {
            Some(domain) => self.whose()? == Whose::Domain(domain),
            None => !REGION.contains(&page),
        })
    }

    /// Rewrites the page that the thread is about to run, if it can. The other threads must be halted.
    pub fn patch(&mut self, page: u64) -> Result<bool> {
        let (tracee, size) = (self.stop.tracee, PAGE as usize);
        let parts = [
            (page.wrapping_sub(BEFORE as u64), BEFORE),
            (page, size),
            (page + PAGE, AFTER),
        ];
        let window = parts
            .map(|(address, count)| tracee.read_padded(address, count))
            .concat();
        let original = window[BEFORE..][..size].to_vec();
        if !self.owns(page)?
            || self
                .space
                .code
                .patches
                .get(&page)
                .is_some_and(|it| it.original == original)
        {
            return Ok(false);
        }
        let room = self.room_for_detours(page)?;
        let mut rewrite = Rewrite::of(window, page, self.stop.registers.rip, room);
        if rewrite.is_some() && !self.watch_readers(page)? {
            rewrite = None;
        }
        if let Some((rewrite, start)) = rewrite.as_ref().filter(|it| it.has_detours()).zip(room) {
            self.place_detours(start, rewrite)?;
        }
        if let Some(rewrite) = &rewrite {
            self.place(page, rewrite.page(), READ | EXECUTE, MONITOR_KEY)?;
        }
        let rewritten = rewrite
            .as_ref()
            .map_or(&original[..], Rewrite::page)
            .to_vec();
        self.space.code.patches.insert(
            page,
            Rc::new(Patch {
                original,
                rewritten,
            }),
        );
        Ok(rewrite.is_some())
    }

    /// The page's patch, if the page has its bytes now.
    pub fn patch_in_force(&self, page: u64) -> Option<Rc<Patch>> {
        let patch = self
            .space
            .code
            .patches
            .get(&page)
            .filter(|it| it.original != it.rewritten)?;
        (self.stop.tracee.read_some(page, PAGE as usize) == patch.rewritten).then(|| patch.clone())
    }

    /// Puts the original back in each page of the range that is rewritten, before it is looked at or moved.
    pub fn unpatch(&mut self, range: &Range<u64>) -> Result<()> {
        for page in Vec::from_iter(
            self.space
                .code
                .patches
                .range(range.clone())
                .map(|(page, _)| *page),
        ) {
            let Some(patch) = self.patch_in_force(page) else {
                continue;
            };
            if let Some(area) = areas(self.stop.tracee)?
                .iter()
                .find(|it| it.range.contains(&page))
            {
                self.place(
                    page,
                    &patch.original,
                    area.access & (READ | WRITE),
                    key_at(page),
                )?;
            }
        }
        Ok(())
    }

    /// For a fault under the monitor's key. Another thread's may have been mended already.
    pub fn reveal(&mut self, page: u64) -> Result<Fault> {
        if !self.owns(page)? || !self.space.code.patches.contains_key(&page) {
            return Ok(Fault::Foreign);
        }
        let range = page..page + PAGE;
        if self.patch_in_force(page).is_some() {
            return self.unpatch(&range).map(|()| Fault::Mended);
        }
        // The page has nothing to hide: it has been discarded, or needed no change. It may still have the key.
        match areas(self.stop.tracee)?
            .iter()
            .find(|it| it.range.contains(&page) && it.access & READ != 0)
        {
            Some(area) => self
                .set_access(&range, area.access, key_at(page))
                .map(|()| Fault::Mended),
            None => Ok(Fault::Foreign),
        }
    }

    /// Runs the instruction for which a patch has a trap, if that is where the thread has stopped.
    pub fn on_trap(&mut self) -> Result<Fault> {
        let address = self.stop.registers.rip.wrapping_sub(1);
        let (page, offset) = (address / PAGE * PAGE, (address % PAGE) as usize);
        let is_ours =
            |patch: &&Rc<Patch>| patch.rewritten[offset] == TRAP && patch.original[offset] != TRAP;
        let Some(patch) = self.space.code.patches.get(&page).filter(is_ours).cloned() else {
            return Ok(Fault::Foreign);
        };
        self.halt_others()?;
        let now = self.stop.tracee.read_some(page, PAGE as usize);
        let access = areas(self.stop.tracee)?
            .iter()
            .find(|it| it.range.contains(&page))
            .map_or(0, |it| it.access);
        if now != patch.rewritten && now != patch.original {
            return Ok(Fault::Foreign);
        }
        self.stop.registers.rip = address;
        if now == patch.original || access & EXECUTE == 0 {
            return Ok(Fault::Mended);
        }
        self.place(page, &patch.original, READ, key_at(page))?;
        let outcome = self.vet(page, true)?;
        // The instruction may have made a page beside this one executable, which was then inspected against the
        // original.
        if self.sequences_at_edges(page, &patch.rewritten) == [false; 2] {
            self.place(page, &patch.rewritten, READ | EXECUTE, MONITOR_KEY)?;
        }
        Ok(outcome)
    }
}
