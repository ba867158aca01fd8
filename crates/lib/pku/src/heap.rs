//! Serves `mmap`, `munmap` and `mprotect` for a *domain*, the memory of one protected library. The monitor picks the
//! addresses, so all that a library maps lies in its domain's range. Each mapping is made without access, and gets the
//! domain's key together with its access, so the program can never touch it.

use std::io::Result;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};

use libc::*;
use louver_crossing::{control, keys};
use louver_sys::memory::Memory;
use louver_sys::trace::tracee::Tracee;
use louver_sys::{PAGE, errno};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::code::Source;
use crate::installed::RootsFile;
use crate::space::Turn;
use louver_monitor::life::Stopped;
use louver_monitor::{EXECUTE, READ, WRITE, pages, vital};

/// In the upper half of the domain's books.
const SCRATCH: u64 = keys::BOOKS + PAGE / 2;
const KEPT_FLAGS: u64 = (MAP_TYPE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_SYNC) as u64;

/// A copy of one of a thread's descriptors.
pub fn descriptor(tracee: Tracee, number: u64) -> Result<OwnedFd> {
    let thread = pidfd_open(
        Pid::from_raw(tracee.0).ok_or(errno(ESRCH))?,
        PidfdFlags::from_bits_retain(PIDFD_THREAD),
    )?;
    Ok(pidfd_getfd(
        thread,
        number as i32,
        PidfdGetfdFlags::empty(),
    )?)
}

impl Turn<'_> {
    /// Adds each descriptor that the process gains to `opened`.
    fn pass_file(&mut self, domain: usize, file: &OwnedFd, opened: &mut Vec<u64>) -> Result<u64> {
        const CONTROL_SIZE: u64 = 24;
        let (tracee, scratch) = (self.stop.tracee, keys::slice(domain) + SCRATCH);
        self.stop.call(
            SYS_socketpair,
            &[
                AF_UNIX as u64,
                (SOCK_DGRAM | SOCK_CLOEXEC) as u64,
                0,
                scratch,
            ],
        )?;
        let [pair] = tracee.words(scratch)?;
        let (near, far) = (pair & 0xffff_ffff, pair >> 32);
        opened.extend([near, far]);
        control::send(descriptor(self.stop.tracee, far)?, b"", Some(file.as_fd()))?;

        // A msghdr with room for one descriptor.
        let control = scratch + 64;
        tracee.write_words(scratch, &[0, 0, 0, 0, control, CONTROL_SIZE, 0, 0, 0, 0, 0])?;
        self.stop.call(
            SYS_recvmsg,
            &[near, scratch, (MSG_DONTWAIT | MSG_CMSG_CLOEXEC) as u64],
        )?;
        match tracee.words::<3>(control)? {
            [0, ..] => Err(errno(EMFILE)),
            [_, _, number] => {
                opened.push(number & 0xffff_ffff);
                Ok(number & 0xffff_ffff)
            }
        }
    }

    /// The one moment when a library's descriptor is in the program's table. No other thread runs
    /// then, but for one in an exec, which closes it.
    fn map_file(&mut self, domain: usize, mut arguments: [u64; 6]) -> Result<Source> {
        let file = self.space.domains[domain].with_broker(|broker| broker.lend(arguments[4]))?;
        self.halt_others()?;
        let mut opened = Vec::new();
        let mapped = self
            .pass_file(domain, &file, &mut opened)
            .and_then(|number| {
                arguments[4] = number;
                self.stop.call(SYS_mmap, &arguments)
            });
        for number in opened {
            vital(
                self.stop.call(SYS_close, &[number]),
                "close a library's file",
            )?;
        }
        mapped.map(|_| Source::NewMapping(RootsFile::of(file)))
    }

    pub fn map(
        &mut self,
        domain: usize,
        [start, length, access, flags, file, offset]: [u64; 6],
    ) -> Result<u64> {
        let is_fixed = flags & MAP_FIXED as u64 != 0;
        if flags & MAP_FIXED_NOREPLACE as u64 != 0 || length == 0 {
            return Err(errno(EINVAL));
        }
        if access & EXECUTE != 0 && flags & MAP_TYPE as u64 != MAP_PRIVATE as u64 {
            return Err(errno(EACCES));
        }
        let range = match is_fixed {
            true => self.reach(domain).own_range(start, length)?,
            false => self.space.free[domain].take(pages(0, length)?.end)?,
        };
        self.space.free[domain].remove(&range);
        let arguments = [
            range.start,
            range.end - range.start,
            0,
            flags & KEPT_FLAGS | MAP_FIXED as u64,
            file,
            offset,
        ];
        let mapped = match flags & MAP_ANONYMOUS as u64 {
            0 => self.map_file(domain, arguments),
            _ => self.stop.call(SYS_mmap, &arguments).map(|_| Source::Memory),
        };
        let plain = if access & EXECUTE == 0 {
            access
        } else {
            access & WRITE | READ
        };
        match mapped.and_then(|source| {
            self.set_access(&range, plain, keys::own_key(domain))?;
            if access & EXECUTE == 0 {
                Ok(())
            } else {
                self.grant_execution(&range, access, source)
            }
        }) {
            Ok(()) => Ok(range.start),
            // A failed mmap may have left a hole.
            Err(error) if error.raw_os_error().is_some() => {
                vital(self.unmap(domain, &range), "undo a mapping").and(Err(error))
            }
            Err(error) => Err(error),
        }
    }

    pub fn unmap(&mut self, domain: usize, range: &Range<u64>) -> Result<()> {
        self.space.code.changing.remove(range);
        self.renew(range)
            .map(|()| self.space.free[domain].insert(range))
    }

    pub fn protect(&mut self, domain: usize, range: &Range<u64>, access: u64) -> Result<()> {
        self.space.code.changing.remove(range);
        match access & EXECUTE {
            0 => self.unpatch(range).and_then(|()| {
                self.set_access(range, access & (READ | WRITE), keys::own_key(domain))
            }),
            _ => self.protect_as_code(range, access),
        }
    }
}
