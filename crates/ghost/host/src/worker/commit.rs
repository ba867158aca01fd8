//! Commits a ghost's memory as soon as it is mapped, and charges it to the VM's quota.
//!
//! With demand paging, the time and the quota that a program takes would show which pages it touches. So at `exec`,
//! `fork`, `mmap`, `mremap`, `brk` and `mprotect`, the worker first reserves the pages (`reserve`), and then has the
//! ghost's own thread populate them, so that no later access faults. Executable memory that no enrolled file backs, and
//! shared mappings that can be written, are refused.

use std::cell::Cell;
use std::collections::HashSet;
use std::io::Result;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::time::Duration;

use libc::*;
use louver_sys::errno;
use louver_sys::maps::{self, Mapping};
use louver_sys::trace::events::{Event, Events};
use louver_sys::trace::stop::{Gadget, Stop};
use louver_sys::trace::tracee::Tracee;

use super::calls::{Call, Verdict};
use super::jail::Jail;
use super::launch::Launch;
use super::stand_ins::inode;
use crate::PAGE;
use crate::orders::Grant;

const PAGES_IN_TABLE: u64 = 512;
const EXHAUSTED: &str = "this VM's quota of ghost memory is exhausted; the host's operator can raise it with `louver ghost enroll --quota`";

/// An address space.
#[derive(Clone, Default)]
pub struct Space {
    /// A `syscall` instruction, known from its image's first call on.
    pub gadget: Cell<Option<u64>>,
    is_committed: Cell<bool>,
    /// Those of one party share a class of the cache.
    pub party: u64,
    pages: Cell<u64>,
    program_break: Cell<u64>,
}

pub struct Area {
    pub range: Range<u64>,
    pub is_writable: bool,
}

impl Space {
    pub fn forked(&self, party: u64) -> Self {
        Self {
            party,
            ..self.clone()
        }
    }

    pub fn is_new(&self) -> bool {
        !self.is_committed.get()
    }

    /// What may be written, or if that is less, what has been; and the tables that all of it could need.
    fn measure(&self, jail: &Jail, tracee: Tracee) -> Result<()> {
        let counts = Vec::from_iter(
            jail.read(tracee, "statm")?
                .split(' ')
                .filter_map(|it| it.trim().parse::<u64>().ok()),
        );
        if let [size, resident, shared, _, _, data, _] = counts[..] {
            self.pages
                .set(data.max(resident.saturating_sub(shared)) + size / PAGES_IN_TABLE);
        }
        Ok(())
    }
}

impl Jail {
    /// Those parts of a tracee's readable mappings that have pages. What lies past a file's end has none.
    pub fn resident(&self, tracee: Tracee) -> Result<Vec<Area>> {
        const IS_PRESENT: u64 = 1 << 63;
        const AT_ONCE: u64 = 8192;
        let (map, mut runs) = (self.open(tracee, "pagemap")?, Vec::<Area>::new());
        for Area { range, is_writable } in self.areas(tracee)?.0 {
            for first in (range.start / PAGE..range.end / PAGE).step_by(AT_ONCE as usize) {
                let mut entries = vec![[0; 8]; AT_ONCE.min(range.end / PAGE - first) as usize];
                map.read_exact_at(entries.as_flattened_mut(), first * 8)?;
                for (page, _) in (first..)
                    .zip(entries)
                    .filter(|(_, it)| u64::from_le_bytes(*it) & IS_PRESENT != 0)
                {
                    match runs
                        .last_mut()
                        .filter(|it| it.range.end == page * PAGE && it.is_writable == is_writable)
                    {
                        Some(run) => run.range.end += PAGE,
                        None => runs.push(Area {
                            range: page * PAGE..(page + 1) * PAGE,
                            is_writable,
                        }),
                    }
                }
            }
        }
        Ok(runs)
    }

    /// A tracee's readable mappings, with like neighbours joined, and where its stack ends.
    pub fn areas(&self, tracee: Tracee) -> Result<(Vec<Area>, u64)> {
        let (mut areas, mut stack_end) = (Vec::<Area>::new(), 0);
        for Mapping {
            range, flags, name, ..
        } in maps::parse(&self.read(tracee, "maps")?)?
        {
            let is_writable = flags.contains('w');
            if name == "[stack]" {
                stack_end = range.end;
            }
            match areas.last_mut() {
                _ if !flags.starts_with('r')
                    || name.starts_with("[vvar")
                    || name == "[vsyscall]" => {}
                Some(last) if last.range.end == range.start && last.is_writable == is_writable => {
                    last.range.end = range.end
                }
                _ => areas.push(Area { range, is_writable }),
            }
        }
        Ok((areas, stack_end))
    }
}

impl Launch<'_> {
    pub fn pages(&self) -> u64 {
        let mut seen = HashSet::new();
        self.threads
            .values()
            .filter(|it| seen.insert(Rc::as_ptr(&it.space)))
            .map(|it| it.space.pages.get())
            .sum()
    }

    /// Has the ghost's thread fault an area in. That fails for what lies past a file's end, which no access reaches
    /// either.
    fn populate(&self, stop: &mut Stop, Area { range, is_writable }: Area) {
        let advice = if is_writable {
            MADV_POPULATE_WRITE
        } else {
            MADV_POPULATE_READ
        };
        if !self.worker.manifest.demand_paging && !range.is_empty() {
            let _ = stop.call(
                SYS_madvise,
                &[range.start, range.end - range.start, advice as u64],
            );
        }
    }

    /// Both processes get pages of their own now, and not at their first write.
    pub fn commit_after_fork(
        &mut self,
        events: &mut Events,
        tracee: Tracee,
        event: Event,
    ) -> Result<()> {
        let mut stop = Stop::new(tracee, event, Gadget::Plain(0), events)?;
        stop.gadget = Gadget::Plain(stop.registers.rip - 2);
        let is_child = stop.registers.rax == 0;
        for area in self
            .worker
            .jail
            .areas(tracee)?
            .0
            .into_iter()
            .filter(|it| is_child || it.is_writable)
        {
            self.populate(&mut stop, area);
        }
        stop.resume(self.until(tracee), 0)
    }
}

impl Call<'_, '_> {
    /// Does `work` if so many more bytes fit, and lets the call wait if they may later.
    fn afford(
        &mut self,
        bytes: u64,
        work: impl FnOnce(&mut Self) -> Result<Verdict>,
    ) -> Result<Verdict> {
        let needed = self.launch.pages() + bytes.div_ceil(PAGE);
        match self.launch.reserve.cover(needed) {
            Grant::Granted => work(self),
            Grant::Wait => {
                std::thread::sleep(Duration::from_millis(10));
                Ok(Verdict::Again)
            }
            Grant::Never => Err(self.launch.deny(EXHAUSTED.into(), ENOMEM)),
        }
    }

    fn settle(&mut self, result: Result<u64>) -> Result<Verdict> {
        self.space
            .measure(&self.launch.worker.jail, self.tracee())?;
        self.launch.reserve.trim(self.launch.pages());
        result.map(Verdict::Answer)
    }

    fn populate(&mut self, range: Range<u64>) {
        self.launch.populate(
            &mut self.stop,
            Area {
                range,
                is_writable: true,
            },
        );
    }

    /// Commits all of a new program image's memory. This runs at its first stopped call, before which only its loader
    /// has run.
    pub fn commit_image(&mut self) -> Result<Verdict> {
        let (worker, tracee) = (self.launch.worker, self.tracee());
        let stack = worker.manifest.stack_kib.0 << 10;
        self.space.gadget.set(Some(self.stop.registers.rip - 2));
        self.space.measure(&worker.jail, tracee)?;
        let verdict = self.afford(stack, |call| {
            let (mut areas, stack_end) = worker.jail.areas(tracee)?;
            // A write makes the stack grow.
            let bottom = stack_end - stack / PAGE * PAGE;
            call.stop.call(SYS_time, &[bottom])?;
            areas
                .iter_mut()
                .filter(|it| it.range.end == stack_end)
                .for_each(|it| it.range.start = bottom);
            areas
                .into_iter()
                .for_each(|area| call.launch.populate(&mut call.stop, area));
            call.space.is_committed.set(true);
            call.settle(Ok(0)).map(|_| Verdict::Again)
        });
        verdict.inspect_err(|error| match error.raw_os_error() {
            Some(ESRCH) => {}
            Some(ENOMEM) => self.launch.abort("the program has no room to start".into()),
            _ => self
                .launch
                .abort(format!("cannot commit the program's memory: {error}")),
        })
    }

    pub fn map(&mut self, mut arguments: [u64; 6]) -> Result<Verdict> {
        let [_, length, access, flags, file, _] = arguments;
        let is_of_file = flags & MAP_ANONYMOUS as u64 == 0;
        let is_written = is_of_file && self.guests_file(file)?.is_some_and(|it| it.is_written());
        let (is_writable, has) = (access as c_int & PROT_WRITE != 0, |bits| {
            flags as c_int & bits != 0
        });
        let problem = match () {
            _ if access as c_int & PROT_EXEC != 0 && (is_writable || has(MAP_ANONYMOUS)) => {
                "run code that was not enrolled"
            }
            _ if has(MAP_SHARED) && (is_writable || is_written || has(MAP_ANONYMOUS)) => {
                "have a shared mapping that can be written"
            }
            _ if has(MAP_HUGETLB | MAP_GROWSDOWN) => "have a mapping that grows, or of huge pages",
            _ => "",
        };
        if !problem.is_empty() {
            return Err(self
                .launch
                .deny(format!("refused: a ghost cannot {problem}"), EPERM));
        }
        if is_of_file && self.guests_file(file)?.is_some() {
            self.refresh(file)?;
            let own = inode(&self.examine(file)?);
            self.launch.stand_ins.note_mapping(own, has(MAP_SHARED));
        }
        arguments[3] &= !(MAP_NONBLOCK | MAP_LOCKED) as u64;
        arguments[3] |= if self.launch.worker.manifest.demand_paging {
            0
        } else {
            MAP_POPULATE as u64
        };
        let charge = if is_writable { length } else { 0 }.saturating_add(length / PAGES_IN_TABLE);
        self.afford(charge, |call| {
            let mapped = call.stop.call(SYS_mmap, &arguments);
            if charge >= PAGE {
                call.settle(mapped)
            } else {
                mapped.map(Verdict::Answer)
            }
        })
    }

    pub fn unmap(&mut self) -> Result<Verdict> {
        let unmapped = self.complete();
        if self.launch.stand_ins.awaits_unmapping {
            self.launch.settle_files();
        }

        self.settle(unmapped)
    }

    /// Handles a call that makes pages writable or discards them, and commits those pages again.
    pub fn refill(&mut self, start: u64, length: u64) -> Result<Verdict> {
        let grows = self.stop.registers.orig_rax == SYS_mprotect as u64;
        self.afford(if grows { length } else { 0 }, |call| {
            let done = call.complete()?;
            call.populate(start..start + length.next_multiple_of(PAGE));
            call.settle(Ok(done))
        })
    }

    pub fn remap(&mut self, old: u64, new: u64, flags: u64) -> Result<Verdict> {
        if flags as c_int & MREMAP_DONTUNMAP != 0 {
            return Err(errno(EINVAL));
        }
        self.afford(new.saturating_sub(old), |call| {
            let start = call.complete()?;
            call.populate(start + old.min(new) / PAGE * PAGE..start + new);
            call.settle(Ok(start))
        })
    }

    pub fn move_break(&mut self, wanted: u64) -> Result<Verdict> {
        if self.space.program_break.get() == 0 {
            self.space.program_break.set(self.stop.call(SYS_brk, &[0])?);
        }
        let old = self.space.program_break.get();
        if wanted == 0 {
            return Ok(Verdict::Answer(old));
        }
        let moved = self.afford(wanted.saturating_sub(old), |call| {
            let new = call.complete()?;
            call.space.program_break.set(new);
            call.populate(old.next_multiple_of(PAGE)..new.next_multiple_of(PAGE));
            call.settle(Ok(new))
        });
        // It fails by giving the old one.
        moved.or_else(|error| {
            if error.raw_os_error() == Some(ENOMEM) {
                Ok(Verdict::Answer(old))
            } else {
                Err(error)
            }
        })
    }

    pub fn fork(&mut self) -> Result<Verdict> {
        self.afford(self.space.pages.get() * PAGE, |_| Ok(Verdict::Run))
    }
}
