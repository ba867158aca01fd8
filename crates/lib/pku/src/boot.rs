//! Prepares each new image, and each *domain*: the memory of one protected library, with a loader and libc of its own.
//! After an exec, before the first instruction, the monitor reserves the region in which all domains lie, allocates the
//! keys, and inspects the image's code. A domain is mapped later, when the program asks for it. The monitor does both
//! by making the stopped thread run system calls.

use std::io::{self, Result};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use libc::*;
use louver_crossing::keys::{self, MONITOR_KEY, PROGRAM_RIGHTS, REGION};
use louver_crossing::say;
use louver_elf::{Executable, Flaw};
use louver_monitor::life::Stopped;
use louver_monitor::memory::heap;

use louver_monitor::start::{LOADER, STACK_SIZE, randomised};
use louver_monitor::{ANONYMOUS, EXECUTE, READ, WRITE, gate, pages, vital};
use louver_sys::memory::Memory;
use louver_sys::trace::stop::{Gadget, SYSCALL_INSTRUCTION};
use louver_sys::{PAGE, errno};

use crate::GADGET;
use crate::code::{Area, Source, areas};
use crate::signals::SCRATCH;
use crate::space::Turn;

const PKEY_DISABLE_ACCESS: u64 = 1;
const LONG_MODE: u64 = 0x33;

impl Turn<'_> {
    fn reserve(&mut self) -> Result<()> {
        self.stop.call(SYS_prctl, &[PR_SET_DUMPABLE as u64, 0])?;
        let flags = ANONYMOUS | MAP_FIXED_NOREPLACE as u64;
        self.stop.call(
            SYS_mmap,
            &[REGION.start, REGION.end - REGION.start, 0, flags, u64::MAX],
        )?;
        self.stop
            .call(SYS_mprotect, &[GADGET, PAGE, READ | EXECUTE])?;
        self.stop.tracee.poke(GADGET, SYSCALL_INSTRUCTION)
    }

    /// Finds a `syscall` instruction in the vDSO. The image's own pages could be changed through their files.
    fn kernels_gadget(&self) -> Result<u64> {
        let tracee = self.stop.tracee;
        let found = areas(tracee)?
            .into_iter()
            .filter(|area| area.is_kernels)
            .find_map(|Area { range, .. }| {
                let code = tracee.read_some(range.start, (range.end - range.start) as usize);
                Some(
                    range.start
                        + memchr::memmem::find(&code, &SYSCALL_INSTRUCTION.to_le_bytes()[..2])?
                            as u64,
                )
            });
        found.ok_or_else(|| io::Error::other("it has no vDSO"))
    }

    fn guard(&mut self) -> Result<()> {
        self.stop.gadget = Gadget::Plain(self.kernels_gadget()?);
        self.reserve()?;
        self.stop.gadget = Gadget::Trapped(GADGET);

        for key in MONITOR_KEY..=keys::shared_key(self.setup.rights.len() - 1) {
            if self.stop.call(SYS_pkey_alloc, &[0, PKEY_DISABLE_ACCESS])? != u64::from(key) {
                return Err(errno(ENOSPC));
            }
        }
        self.set_access(&(SCRATCH..SCRATCH + PAGE), READ | WRITE, MONITOR_KEY)?;
        self.inspect_image()?;
        self.space.is_guarded = true;
        self.set_rights(PROGRAM_RIGHTS)
    }

    /// Before the first instruction of a new image.
    pub fn on_exec(&mut self) -> Result<()> {
        self.stop.complete()?;
        if self.stop.registers.cs != LONG_MODE {
            return Err(io::Error::other("a 32-bit program cannot run under pku"));
        }
        // An image that was dumpable for a moment may have had its memory opened by another process.
        // One that came through the unreadable loader never was, and root owns its files.
        self.space.was_dumpable |=
            std::fs::metadata(format!("/proc/{}/mem", self.stop.tracee.0))?.uid() != 0;
        match self.space.was_dumpable {
            false => vital(self.guard(), "prepare it for domains"),
            true => Ok(()),
        }
    }

    fn allocate(&mut self, domain: usize, size: u64) -> Result<Range<u64>> {
        let range = self.space.free[domain].take(pages(0, size)?.end)?;
        self.protect(domain, &range, READ | WRITE).map(|()| range)
    }

    /// Copies the loader into the domain. Returns its entry, and the address and number of its program headers.
    fn map_loader(&mut self, domain: usize) -> Result<(u64, (u64, u64))> {
        let bytes = std::fs::read(LOADER)?;
        let image = Executable::parse(&bytes).map_err(io::Error::other)?;
        let size = image.loads.iter().map(|each| each.range.end).max();
        let base = self.allocate(domain, size.unwrap_or(0))?.start;
        for segment in &image.loads {
            let rest = bytes.get(segment.offset as usize..);
            let part = rest.and_then(|rest| rest.get(..segment.file_size as usize));
            let part = part.ok_or_else(|| io::Error::other(Flaw::Truncated))?;
            self.stop.tracee.write(base + segment.range.start, part)?;
        }
        for segment in image.loads.iter().filter(|it| it.access & EXECUTE != 0) {
            let start = base + segment.range.start / PAGE * PAGE;
            self.make_executable(
                &pages(start, base + segment.range.end - start)?,
                Source::Loader(None),
            )?;
        }
        Ok((
            base + image.entry,
            (base + image.headers.0, image.headers.1),
        ))
    }

    fn build_domain(&mut self, domain: usize) -> Result<()> {
        let (own, shared) = (keys::own_key(domain), keys::shared_key(domain));
        let part = |start, end| keys::slice(domain) + start..keys::slice(domain) + end;
        self.set_access(&part(keys::NOTICE, keys::DOOR), READ | WRITE, shared)?;
        self.set_access(&part(keys::DOOR, keys::CHANNELS), READ | WRITE, own)?;
        self.set_access(
            &part(keys::CHANNELS, keys::CHANNELS + keys::CHANNELS_SIZE),
            READ | WRITE,
            shared,
        )?;
        self.stop.call(
            SYS_madvise,
            &[
                keys::slice(domain) + keys::DOOR,
                PAGE,
                MADV_WIPEONFORK as u64,
            ],
        )?;
        if self.reach(domain).is_callers.is_some() {
            self.set_access(
                &part(keys::EXPOSED.start, keys::EXPOSED.end),
                READ | WRITE,
                0,
            )?;
        }
        // Each channel would get 2 MiB. It fails where there are no huge pages.
        let _ = self.stop.call(
            SYS_madvise,
            &[keys::slice(domain), keys::HEAP, MADV_NOHUGEPAGE as u64],
        );

        let (entry, headers) = self.map_loader(domain)?;
        let _ = self.space.free[domain].take(PAGE);
        let top = self.allocate(domain, STACK_SIZE)?.end;
        (self.reach(domain)).prepare_first_slot(&self.setup.briefing, top, entry, headers)?;
        self.acquaint(domain)?;
        let switch = gate::Switch::Keys(self.setup.rights[domain]);
        self.place(
            keys::slice(domain) + keys::GATE,
            &gate::generate(domain, switch, is_x86_feature_detected!("avx512f")).code,
            READ | EXECUTE,
            shared,
        )
    }

    /// Sets a domain up. Its loader starts when the program first resumes slot 0.
    pub fn open_domain(&mut self, domain: usize) -> Result<()> {
        let library = self
            .setup
            .briefing
            .libraries
            .get(domain)
            .ok_or(errno(EINVAL))?;
        if !self.space.is_guarded {
            say(format_args!(
                "{}: under pku, start a program that calls it through {LOADER}, and each before it too",
                library.name
            ));
            return Err(errno(EPERM));
        }
        let broker = self.connect(domain)?;
        self.space.free[domain].insert(&randomised(heap(domain))?);
        *self.space.domains[domain].broker() = Some(broker);
        // Before it is built, so that one which is left half built cannot be opened again.
        self.space.domains[domain].mark_open();
        vital(self.build_domain(domain), "set up a domain")
    }
}
