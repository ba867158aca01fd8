//! Sets up a *domain*, the part of a cell that holds one protected library with a libc of its own, and serves the
//! system calls that are made in it. Calls on memory, sleeps and harmless calls are served here. The rest go to
//! `louver_monitor::life`, which pku shares.

use std::io::Result;

use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use libc::*;
use louver_crossing::keys;
use louver_monitor::broker::Broker;

use louver_monitor::gate::{self, Gate, SITES, Switch};
use louver_monitor::kernel::HARMLESS;
use louver_monitor::life::{Served, Stopped};
use louver_monitor::memory::Reach;
use louver_monitor::start::{LOADER, STACK_SIZE};
use louver_monitor::{EXECUTE, READ, WRITE, vital};
use louver_sys::memory::{Memory, exposed};
use louver_sys::{PAGE, errno};

use crate::interrupts::{RESTART, host_call};
use crate::space::Space;
use crate::thread::Thread;
use crate::{image, lock, stub};

#[allow(unsafe_code)]
fn advise(start: u64, size: u64, advice: i32) -> Result<u64> {
    // SAFETY: `host_call` must leave the monitor's memory intact. The caller names pages of a domain that it has
    // just mapped, with advice that discards nothing in this process.
    unsafe { host_call(SYS_madvise, [start, size, advice as u64, 0, 0, 0]) }
}

impl Thread {
    /// The same line, on a descriptor that the program's own calls cannot touch.
    #[allow(unsafe_code)]
    fn kept(&self, broker: &Broker) -> Result<Broker> {
        // SAFETY: the descriptor must be open and have no other owner. `keep` has just made it, and only marks its
        // number.
        Ok(Broker(unsafe {
            UnixStream::from_raw_fd(self.cell.descriptors.keep(&broker.0)?)
        }))
    }

    /// Maps the code by which threads enter the domain. This comes last, since nothing can enter without it.
    fn place_gate(&self, space: &mut Space, reach: Reach) -> Result<()> {
        let (abilities, domain, start) =
            (space.machine.abilities, reach.domain, reach.at(keys::GATE));
        let switch = if abilities.has_vmfunc {
            Switch::View
        } else {
            Switch::PageTable
        };
        let Gate { code, sites } = gate::generate(domain, switch, abilities.register_sets > 7);
        for (site, (origin, is_inward)) in sites.into_iter().enumerate() {
            let cr3 = abilities.cr3(if is_inward { domain + 1 } else { 0 });
            stub::register_switch(space.tables.pool, domain * SITES + site, origin, cr3);
        }
        space.map_zeroes(&(start..start + PAGE), READ | WRITE)?;
        reach.write(start, &code)?;
        space.protect(&(start..start + PAGE), READ | EXECUTE)
    }

    fn build_domain(&self, domain: usize) -> Result<()> {
        let (reach, space) = (self.reach(domain), &mut *lock(&self.cell.space));
        let parts = [
            keys::NOTICE..keys::DOOR,
            keys::DOOR..keys::CHANNELS,
            keys::CHANNELS..keys::CHANNELS + keys::CHANNELS_SIZE,
        ];
        for part in parts
            .into_iter()
            .chain(reach.is_callers.map(|_| keys::EXPOSED))
        {
            space.map_zeroes(&(reach.at(part.start)..reach.at(part.end)), READ | WRITE)?;
        }
        advise(reach.at(keys::DOOR), PAGE, MADV_WIPEONFORK)?;
        space.keep_small_pages(
            &(reach.at(keys::CHANNELS)..reach.at(keys::CHANNELS + keys::CHANNELS_SIZE)),
        );

        let loader = image::map_loader(space, domain + 1, LOADER.as_ref())?;
        let top = image::map_stack(space, domain + 1, STACK_SIZE)?;
        reach.prepare_first_slot(&self.cell.briefing, top, loader.entry, loader.headers)?;
        self.acquaint(domain)?;
        self.place_gate(space, reach)?;
        self.cell.domains[domain].mark_open();
        Ok(())
    }

    /// Sets a domain up. Its loader starts when the program first resumes slot 0.
    pub fn open_domain(&self, domain: usize) -> Result<()> {
        if self.task.is_vforked {
            return Err(errno(EINVAL));
        }
        let _sole = self.cell.take_descriptors();
        let broker = self.kept(&self.connect(domain)?)?;
        *self.cell.domains[domain].broker() = Some(broker);
        vital(self.build_domain(domain), "set up a domain")
    }

    /// In the child of a fork.
    pub fn inherit_domain(&self, index: usize, broker: Option<Broker>) -> Result<()> {
        let (domain, reach) = (&self.cell.domains[index], self.reach(index));
        if !domain.is_open() {
            return Ok(());
        }
        let broker = (broker.filter(|_| !domain.has_crashed())).and_then(|it| self.kept(&it).ok());
        reach.write_words(reach.at(keys::NOTICE), &[0])?;
        domain.inherit(domain, broker, reach, &self.cell.briefing)
    }

    /// The one moment when a library's descriptor is in the program's table.
    fn map_file(&self, domain: usize, mut arguments: [u64; 6]) -> Result<u64> {
        let _sole = self.cell.take_descriptors();
        let file = self.cell.domains[domain].with_broker(|broker| broker.lend(arguments[4]))?;
        arguments[4] = file.as_raw_fd() as u64;
        self.map(arguments)
    }

    /// A library has no signals, so a sleep that one has interrupted goes on for what is left.
    #[allow(unsafe_code)]
    fn sleep(&mut self, reach: Reach, clock: u64, time: u64) -> Result<u64> {
        reach.check(time, 16)?;
        let mut left = self
            .visit
            .sleep
            .take()
            .map_or_else(|| reach.words(time), Ok)?;
        let place = exposed(&raw mut left);
        // SAFETY: `pass` needs pointers that are fit for the call. Both point to `left`, a local with the layout of a
        // timespec, which the kernel reads and may overwrite.
        let slept = unsafe { self.pass(SYS_clock_nanosleep, [clock, 0, place, place, 0, 0]) };
        slept.inspect_err(|error| {
            self.visit.sleep = (error.raw_os_error() == Some(RESTART)).then_some(left)
        })
    }

    #[allow(non_upper_case_globals)]
    pub fn on_domains_call(&mut self, domain: usize) -> Result<()> {
        let ((number, arguments), reach) = (self.task.frame.call(), self.reach(domain));
        let [first, second, third, fourth, ..] = arguments;
        let outcome = match number {
            SYS_mmap if fourth & MAP_ANONYMOUS as u64 != 0 => self.map(arguments),
            SYS_mmap => self.map_file(domain, arguments),
            SYS_munmap => self.unmap(first, second),
            SYS_mprotect => self.protect(first, second, third),
            SYS_madvise | SYS_msync | SYS_mlock | SYS_munlock => self.advise(number, arguments),
            SYS_nanosleep => self.sleep(reach, CLOCK_MONOTONIC as u64, first),
            SYS_clock_nanosleep if second as i32 == 0 => self.sleep(reach, first, third),
            _ if HARMLESS.contains(&number) || (number, second) == (SYS_kill, 0) => self
                .pass_plain(number, arguments, |address| {
                    reach.check(address, 1).map(|()| address)
                }),
            _ => match self.serve_domain(domain, number, arguments)? {
                Served::Answer(Err(error)) if error.raw_os_error() == Some(ENOSYS) => {
                    crate::program::absent(number, arguments)
                }
                Served::Answer(outcome) => outcome,
                Served::Later => {
                    std::thread::sleep(Duration::from_millis(1));
                    Err(errno(RESTART))
                }
                Served::Passed if number == SYS_clone => self.clone(arguments),
                Served::Passed if number == SYS_exit => self.exit(0),
                Served::Passed => self.change_bases(first, second),
                Served::Crashed => return self.crash(domain),
                Served::Left => return Ok(()),
            },
        };
        self.answer(outcome)
    }
}
