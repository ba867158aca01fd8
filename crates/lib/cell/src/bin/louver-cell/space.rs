//! What is mapped in the cell, and which *view* may reach it. A view is a page table: 0 is the program's, and each
//! *domain*, which holds one protected library, has its own. The host has each mapping at the same address. Page tables
//! are filled at faults, by `mend`, with no more than `rights` allows, so that function is what isolates a library.

use std::collections::BTreeMap;
use std::io::{self, Result};
use std::ops::Range;

use kvm_ioctls::Kvm;
use libc::*;
use louver_crossing::keys::{self, MAX_DOMAINS};
use louver_monitor::memory::heap;
use louver_monitor::ranges::Ranges;
use louver_monitor::start::randomised;
use louver_monitor::{ANONYMOUS, Briefing, EXECUTE, READ, WRITE};
use louver_sys::memory::exposed;
use louver_sys::{PAGE, errno};

use crate::descriptors::Descriptors;
use crate::interrupts::host_call;
use crate::machine::{Machine, VDSO_PLACE};
use crate::stub;
use crate::tables::{BLOCK, Tables};
use crate::vcpu::Vcpu;
use crate::vdso::Vdso;

/// Far more than any one system call can touch lies between this and the first domain.
pub const PROGRAM: Range<u64> = 1 << 16..1 << 44;
/// Below this are only fixed programs, and what is asked to be there.
const USUAL_START: u64 = 1 << 40;
const ALL: u64 = READ | WRITE | EXECUTE;

pub struct Space {
    pub machine: Machine,
    pub tables: Tables,
    /// Each start has its end and its access.
    areas: BTreeMap<u64, (u64, u64)>,
    free: Ranges,
    /// By view: where its mappings go, and whether it sees the program.
    views: Vec<(Range<u64>, bool)>,
    /// From its start to the break.
    pub program_break: Range<u64>,
}

fn domain_at(address: u64) -> Option<usize> {
    (0..MAX_DOMAINS).find(|each| (keys::slice(*each)..keys::slice(each + 1)).contains(&address))
}

/// Whether a system call of the program's may start there.
pub fn is_programs(address: u64) -> bool {
    address < PROGRAM.end
        || domain_at(address).is_some_and(|it| keys::EXPOSED.contains(&(address - keys::slice(it))))
}

/// The kernel places each of the monitor's later mappings near those that it has.
fn check_monitor_is_apart(mapping: u64) -> Result<()> {
    const ROOM_TO_GROW: u64 = 1 << 40;
    let lowest = mapping.min(exposed(check_monitor_is_apart as *const ()));
    (lowest >= keys::slice(MAX_DOMAINS) + ROOM_TO_GROW)
        .then_some(())
        .ok_or_else(|| io::Error::other("this process has the legacy layout of addresses"))
}

impl Space {
    pub fn new(kvm: Kvm, briefing: &Briefing, descriptors: &Descriptors) -> Result<Self> {
        let mut views = vec![(randomised(USUAL_START..PROGRAM.end)?, true)];
        for (domain, library) in briefing.libraries.iter().enumerate() {
            views.push((randomised(heap(domain))?, library.sees_caller));
        }
        let (tables, mut free) = (Tables::new(views.len())?, Ranges::default());
        check_monitor_is_apart(tables.pool.host_address(0))?;
        stub::install(tables.pool);
        free.insert(&(PROGRAM.start..keys::slice(MAX_DOMAINS)));
        Ok(Self {
            machine: Machine::new(kvm, briefing.backend, tables.pool, views.len(), descriptors)?,
            tables,
            areas: BTreeMap::new(),
            free,
            views,
            program_break: 0..0,
        })
    }

    /// Only in the program's view. Returns the address of its code.
    pub fn map_vdso(&mut self) -> Result<Option<u64>> {
        let Some(Vdso { range, code }) = self.machine.vdso.clone() else {
            return Ok(None);
        };
        for page in range.clone().step_by(PAGE as usize) {
            let access = if page < code { READ } else { READ | EXECUTE };
            self.tables.fill(
                0,
                page..page + PAGE,
                VDSO_PLACE + page - range.start,
                access,
            )?;
        }
        Ok(Some(code))
    }

    /// The caller must have the descriptors to itself.
    pub fn new_vcpu(&mut self, descriptors: &Descriptors) -> Result<Vcpu> {
        if self.machine.idle.is_empty() {
            self.machine.add_vcpus(descriptors)?;
        }
        self.machine.idle.pop().ok_or(errno(EAGAIN))
    }

    /// This is the isolation. Only a gate is executable in two views, and no area crosses a line that is drawn here.
    fn rights(&self, view: usize, address: u64) -> u64 {
        let Some(domain) = domain_at(address) else {
            return match view {
                0 => ALL,
                _ if self.views[view].1 => READ | WRITE,
                _ => 0,
            };
        };
        let offset = address - keys::slice(domain);
        let is_shared = offset / PAGE * PAGE == keys::NOTICE
            || (keys::CHANNELS..keys::EXPOSED.end).contains(&offset);
        match view {
            _ if offset < keys::GATE + PAGE => READ | EXECUTE,
            _ if view != 0 && view != domain + 1 => 0,
            _ if is_shared => READ | WRITE,
            0 => 0,
            _ => ALL,
        }
    }

    pub fn area_at(&self, address: u64) -> Option<(Range<u64>, u64)> {
        let (start, (end, access)) = self.areas.range(..=address).next_back()?;
        (address < *end).then_some((*start..*end, *access))
    }

    /// Returns a signal's code if the view may not have that access.
    pub fn mend(&mut self, view: usize, address: u64, needed: u64) -> Result<Option<i32>> {
        const SEGV_MAPERR: i32 = 1;
        const SEGV_ACCERR: i32 = 2;
        let rights = self.rights(view, address);
        let Some((area, access)) = self.area_at(address).filter(|_| rights != 0) else {
            return Ok(Some(SEGV_MAPERR));
        };
        if access & rights & needed == 0 {
            return Ok(Some(SEGV_ACCERR));
        }
        let block = address / BLOCK * BLOCK;
        let range = area.start.max(block)..area.end.min(block + BLOCK);
        let target = self.machine.place_of(range.start)?;
        self.tables
            .fill(view, range, target, access & rights)
            .map(|()| None)
    }

    fn record(&mut self, range: &Range<u64>, access: Option<u64>) {
        for edge in [range.start, range.end] {
            if let Some((area, old)) = self.area_at(edge).filter(|(area, _)| area.start < edge) {
                self.areas
                    .extend([(area.start, (edge, old)), (edge, (area.end, old))]);
            }
        }
        while let Some((&start, _)) = self.areas.range(range.clone()).next() {
            self.areas.remove(&start);
        }
        match access {
            Some(access) => {
                self.areas.insert(range.start, (range.end, access));
                self.free.remove(range);
            }
            None => self.free.insert(range),
        }
    }

    pub fn is_free(&self, range: &Range<u64>) -> bool {
        self.free.find(range, range.end - range.start).is_some()
    }

    pub fn find_within(&self, within: &Range<u64>, size: u64) -> Result<Range<u64>> {
        // So it can have huge pages.
        let alignment = if size.is_multiple_of(BLOCK) {
            BLOCK
        } else {
            PAGE
        };
        let start = self
            .free
            .find(within, size.saturating_add(alignment - PAGE));
        let start = start.ok_or(errno(ENOMEM))?.next_multiple_of(alignment);
        Ok(start..start + size)
    }

    pub fn find(&self, view: usize, size: u64) -> Result<Range<u64>> {
        self.find_within(&self.views[view].0, size)
    }

    /// Keeps huge pages from a range of which little is used, since a first touch could otherwise cost 2 MiB.
    #[allow(unsafe_code)]
    pub fn keep_small_pages(&self, range: &Range<u64>) {
        let arguments = [
            range.start,
            range.end - range.start,
            MADV_NOHUGEPAGE as u64,
            0,
            0,
            0,
        ];
        // SAFETY: `host_call` must leave the monitor's memory intact. This advice changes neither contents nor access.
        // It fails where there are no huge pages.
        let _ = unsafe { host_call(SYS_madvise, arguments) };
    }

    /// Makes a call of the host's on the range, whose new access is then this.
    #[allow(unsafe_code)]
    fn change(
        &mut self,
        range: &Range<u64>,
        access: Option<u64>,
        number: i64,
        rest: [u64; 4],
    ) -> Result<()> {
        assert!(range.start < range.end && range.end <= keys::slice(MAX_DOMAINS));
        self.tables.clear(range);
        let [a, b, c, d] = rest;
        // SAFETY: `host_call` must leave the monitor's memory intact. The assertion keeps the range below the end of
        // the last domain, and `check_monitor_is_apart` has found the monitor far above that. The target of an mremap,
        // which is in `rest`, is a range of the program's.
        unsafe { host_call(number, [range.start, range.end - range.start, a, b, c, d]) }?;
        self.record(range, access);
        Ok(())
    }

    pub fn map(
        &mut self,
        range: &Range<u64>,
        access: u64,
        flags: u64,
        file: u64,
        offset: u64,
    ) -> Result<()> {
        let flags = flags & !((MAP_GROWSDOWN | MAP_FIXED_NOREPLACE) as u64) | MAP_FIXED as u64;
        let access = implied(access & ALL)?;
        self.change(range, Some(access), SYS_mmap, [access, flags, file, offset])
    }

    pub fn map_zeroes(&mut self, range: &Range<u64>, access: u64) -> Result<()> {
        self.map(range, access, ANONYMOUS, u64::MAX, 0)
    }

    pub fn unmap(&mut self, range: &Range<u64>) -> Result<()> {
        self.change(range, None, SYS_munmap, [0; 4])
    }

    pub fn protect(&mut self, range: &Range<u64>, access: u64) -> Result<()> {
        let (access, mut next) = (implied(access)?, range.start);
        while next < range.end {
            next = self.area_at(next).ok_or(errno(ENOMEM))?.0.end;
        }
        self.change(range, Some(access), SYS_mprotect, [access, 0, 0, 0])
    }

    /// Both ranges are the program's. The new one is not the shorter if it stays.
    pub fn remap(&mut self, old: &Range<u64>, new: &Range<u64>) -> Result<()> {
        let (first, access) = self.area_at(old.start).ok_or(errno(EFAULT))?;
        // Linux 6.17 can move several mappings and their holes, which one record cannot describe.
        let mut next = first.end;
        while next < old.end {
            let like = self.area_at(next).filter(|(_, its)| *its == access);
            next = like.ok_or(errno(EFAULT))?.0.end;
        }
        let flags = if old.start == new.start {
            0
        } else {
            MREMAP_MAYMOVE | MREMAP_FIXED
        };
        self.tables.clear(new);
        self.change(
            old,
            None,
            SYS_mremap,
            [new.end - new.start, flags as u64, new.start, 0],
        )?;
        self.record(new, Some(access));
        Ok(())
    }
}

/// A page table cannot give any access without reading.
fn implied(access: u64) -> Result<u64> {
    match access {
        0 => Ok(0),
        _ if access & !ALL != 0 => Err(errno(EINVAL)),
        _ => Ok(access | READ),
    }
}
