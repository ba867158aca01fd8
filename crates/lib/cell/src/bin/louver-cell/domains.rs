//! Sets a domain up, and serves its system calls.

use std::io::Result;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use libc::*;
use louver_crossing::keys::{self, request};
use louver_monitor::broker::Broker;
use louver_monitor::files::{self, Answer};
use louver_monitor::gate::{self, Gate, SITES, Switch};
use louver_monitor::kernel::{ARCH_SET_FS, HARMLESS};
use louver_monitor::memory::Reach;
use louver_monitor::start::{LOADER, STACK_SIZE};
use louver_monitor::{EXECUTE, READ, WRITE, vital};
use louver_sys::memory::{Memory, exposed};
use louver_sys::{PAGE, errno};

use crate::interrupts::{RESTART, host_call};
use crate::space::{PROGRAM, Space};
use crate::thread::Thread;
use crate::{image, lock, stub};

#[derive(Default)]
pub struct Domain {
    /// Its descriptor is marked.
    pub broker: Mutex<Option<Broker>>,
    /// 0 until it is open.
    slots_used: AtomicUsize,
    pub own_threads: AtomicUsize,
    pub crashed: AtomicBool,
}

impl Domain {
    pub fn slots_used(&self) -> usize {
        self.slots_used.load(SeqCst)
    }

    pub fn is_open(&self) -> bool {
        self.slots_used() > 0
    }

    pub fn has_crashed(&self) -> bool {
        self.crashed.load(SeqCst)
    }

    pub fn hang_up(&self) {
        lock(&self.broker)
            .iter()
            .for_each(|broker| _ = broker.0.shutdown(Shutdown::Both));
    }
}

#[allow(unsafe_code)]
fn advise(start: u64, size: u64, advice: i32) -> Result<u64> {
    // SAFETY: each caller's range is a domain's.
    unsafe { host_call(SYS_madvise, [start, size, advice as u64, 0, 0, 0]) }
}

impl Thread {
    pub fn reach(&self, domain: usize) -> Reach {
        let is_callers: fn(u64, u64) -> bool =
            |start, size| start.saturating_add(size) <= PROGRAM.end;
        Reach {
            thread: self.task.id.0,
            domain,
            is_callers: self.cell.briefing.libraries[domain]
                .sees_caller
                .then_some(is_callers),
        }
    }

    #[allow(unsafe_code)]
    fn keep_broker(&self, domain: usize, broker: &Broker) -> Result<()> {
        // SAFETY: `keep` has made it for us.
        let line = unsafe { UnixStream::from_raw_fd(self.cell.descriptors.keep(&broker.0)?) };
        *lock(&self.cell.domains[domain].broker) = Some(Broker(line));
        Ok(())
    }

    /// Last, since nothing can enter without it.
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
        // Each channel would get 2 MiB. It fails where there are no huge pages.
        let _ = advise(
            reach.at(keys::CHANNELS),
            keys::CHANNELS_SIZE,
            MADV_NOHUGEPAGE,
        );

        let loader = image::map_loader(space, domain + 1, LOADER.as_ref())?;
        let top = image::map_stack(space, domain + 1, STACK_SIZE)?;
        reach.prepare_first_slot(&self.cell.briefing, top, loader.entry, loader.headers)?;
        self.place_gate(space, reach)?;
        self.cell.domains[domain].slots_used.store(1, SeqCst);
        Ok(())
    }

    /// Its loader starts when the program first resumes slot 0.
    pub fn open_domain(&self, domain: usize) -> Result<()> {
        let library = self
            .cell
            .briefing
            .libraries
            .get(domain)
            .filter(|_| !self.task.is_vforked);
        let address = &library.ok_or(errno(EINVAL))?.address;
        let _sole = self.cell.take_descriptors();
        if self.cell.domains[domain].is_open() {
            return Err(errno(EEXIST));
        }
        self.keep_broker(domain, &Broker::connect(address)?)?;
        vital(self.build_domain(domain), "set up a domain")
    }

    /// In the child of a fork.
    pub fn inherit_domain(&self, index: usize, broker: Option<Broker>) -> Result<()> {
        let (domain, reach) = (&self.cell.domains[index], self.reach(index));
        if !domain.is_open() {
            return Ok(());
        }
        let is_alive =
            !domain.has_crashed() && broker.is_some_and(|it| self.keep_broker(index, &it).is_ok());
        domain.own_threads.store(0, SeqCst);
        domain.crashed.store(!is_alive, SeqCst);
        reach.write_words(reach.at(keys::NOTICE), &[0])?;
        reach.after_fork(
            domain.slots_used(),
            is_alive,
            self.cell.briefing.counts_calls,
        )
    }

    fn with_broker<T>(
        &self,
        domain: usize,
        work: impl FnOnce(&mut Broker) -> Result<T>,
    ) -> Result<T> {
        work(
            lock(&self.cell.domains[domain].broker)
                .as_mut()
                .ok_or(errno(EIO))?,
        )
    }

    /// The one moment when a library's descriptor is in the program's table.
    fn map_file(&self, domain: usize, mut arguments: [u64; 6]) -> Result<u64> {
        let _sole = self.cell.take_descriptors();
        let file = self.with_broker(domain, |broker| broker.lend(arguments[4]))?;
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
        // SAFETY: it reads and writes only that time.
        let slept = unsafe { self.pass(SYS_clock_nanosleep, [clock, 0, place, place, 0, 0]) };
        slept.inspect_err(|error| {
            self.visit.sleep = (error.raw_os_error() == Some(RESTART)).then_some(left)
        })
    }

    fn start_slot_or_thread(&mut self, reach: Reach, arguments: [u64; 6]) -> Result<u64> {
        let Some(slot) = reach.expected_slot(self.task.frame.fs_base)? else {
            return self.clone(arguments);
        };
        self.cell.domains[reach.domain]
            .slots_used
            .fetch_max(slot + 1, SeqCst);
        reach.give_birth(slot, self.task.frame.rip, arguments)
    }

    fn on_file_call(&mut self, reach: Reach, number: i64, arguments: [u64; 6]) -> Result<()> {
        let answer = files::serve(
            reach,
            lock(&self.cell.domains[reach.domain].broker).as_mut(),
            number,
            arguments,
        );
        match answer {
            Answer::Given(Err(error)) if error.raw_os_error() == Some(ENOSYS) => {
                self.answer(crate::program::absent(number, arguments))
            }
            Answer::Given(outcome) => self.answer(outcome),
            Answer::Later => {
                std::thread::sleep(Duration::from_millis(1));
                self.answer(Err(errno(RESTART)))
            }
            Answer::Never => self.crash(reach.domain),
        }
    }

    #[allow(non_upper_case_globals)]
    pub fn on_domains_call(&mut self, domain: usize) -> Result<()> {
        let ((number, arguments), reach) = (self.task.frame.call(), self.reach(domain));
        let [first, second, third, fourth, ..] = arguments;
        let outcome = match number {
            _ if number == request::HAS_STARTED as i64 => {
                self.with_broker(domain, Broker::end_start)
            }
            SYS_mmap if fourth & MAP_ANONYMOUS as u64 != 0 => self.map(arguments),
            SYS_mmap => self.map_file(domain, arguments),
            SYS_munmap => self.unmap(first, second),
            SYS_mprotect => self.protect(first, second, third),
            SYS_madvise | SYS_msync | SYS_mlock | SYS_munlock => self.advise(number, arguments),
            SYS_arch_prctl
                if first == ARCH_SET_FS && self.cell.domains[domain].slots_used() == 1 =>
            {
                reach
                    .set_first_tls(second)
                    .and_then(|()| self.change_bases(first, second))
            }
            SYS_arch_prctl => Err(errno(EINVAL)),
            SYS_clone => self.start_slot_or_thread(reach, arguments),
            SYS_exit if self.task.is_librarys => self.exit(0),
            SYS_exit => return self.retire(domain),
            SYS_exit_group | SYS_tgkill => return self.crash(domain),
            SYS_nanosleep => self.sleep(reach, CLOCK_MONOTONIC as u64, first),
            SYS_clock_nanosleep if second as i32 == 0 => self.sleep(reach, first, third),
            _ if HARMLESS.contains(&number) || (number, second) == (SYS_kill, 0) => self
                .pass_plain(number, arguments, |address| {
                    reach.check(address, 1).map(|()| address)
                }),
            _ => match reach.humour(number, arguments) {
                Some(outcome) => outcome,
                None => return self.on_file_call(reach, number, arguments),
            },
        };
        self.answer(outcome)
    }
}
