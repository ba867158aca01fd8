//! How a thread or a process in a cell ends, or becomes another program. An exit, an exec or a fatal signal first waits
//! a while for calls into protected libraries to return, so that none is cut short. `abandon` is for the monitor's own
//! failures, and waits for nothing.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::io::{self, Result};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use libc::*;
use louver_cell::handover::{Handover, Program};

use louver_crossing::say;
use louver_monitor::PATIENCE_TO_END;
use louver_monitor::life::Stopped;
use louver_sys::errno;
use louver_sys::trace::stop::bit;

use crate::interrupts::{KICK, host_call, set_host_action, set_host_mask};
use crate::lock;
use crate::program::OWN_EXECUTABLE;
use crate::thread::Thread;

/// Linux's limit of one argument, and its usual one of them all.
const MAX_TEXT: usize = 128 << 10;
const MAX_TEXTS: usize = 2 << 20;

fn raise(signal: i32) -> ! {
    set_host_action(signal, Some((SIG_DFL as u64, 0)));
    set_host_mask(!bit(signal));
    // SAFETY: these calls take only numbers, and no handler runs, since the action is now the default. `_exit` is
    // reached only in the first process of a PID namespace, which ignores the signal.
    unsafe {
        syscall(SYS_tkill, gettid(), signal);
        _exit(128 + signal)
    }
}

/// A process that the monitor has failed with must not go on.
pub fn abandon(error: io::Error) -> ! {
    say(format_args!(
        "process {} is ended, since {error}",
        std::process::id()
    ));
    raise(SIGKILL)
}

/// Without the heap, whose lock may be held for good.
pub fn abandon_at_once(message: &str) -> ! {
    let _ = rustix::io::write(rustix::stdio::stderr(), message.as_bytes());
    raise(SIGKILL)
}

impl Thread {
    /// Before something that ends all threads: waits until no call would be cut short, or it is too late.
    fn finish_calls(&self) -> Result<()> {
        self.admit_calls(false)?;
        let deadline = Instant::now() + PATIENCE_TO_END;
        while !self.visit.has_suspended_call() && Instant::now() < deadline && self.has_calls()? {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.report_calls()
    }

    pub fn die_of(&self, signal: i32) -> Result<()> {
        self.finish_calls()?;
        self.control.is_leaving.store(true, SeqCst);
        raise(signal)
    }

    pub fn exit_all(&self, status: u64) -> Result<u64> {
        self.finish_calls()?;
        self.control.is_leaving.store(true, SeqCst);
        // SAFETY: `_exit` takes a number and ends the process, without running any more of the monitor's code.
        unsafe { _exit(status as i32) }
    }

    /// KVM has a thread of its own in the process, so the host would not know the last.
    pub fn exit(&mut self, status: u64) -> Result<u64> {
        if !self.task.is_vforked {
            self.control.set_mask(u64::MAX)?;
            self.leave_threads();
        }
        if self.task.is_vforked || lock(&self.cell.threads).is_empty() {
            return self.exit_all(status);
        }
        Ok(0)
    }

    pub fn leave_threads(&mut self) {
        lock(&self.cell.threads).retain(|each| !std::sync::Arc::ptr_eq(each, &self.control));
        if let Some(domain) = self.domain().filter(|_| self.task.is_librarys) {
            self.cell.domains[domain].own_threads.fetch_sub(1, SeqCst);
        }
        self.has_exited = true;
    }

    pub fn depart(self) {
        let address = Some(self.task.tid_address).filter(|it| *it != 0);
        if self.put_id(address, 0) {
            let arguments = [self.task.tid_address, FUTEX_WAKE as u64, 1, 0, 0, 0];
            // SAFETY: `host_call` must leave the monitor's memory intact. FUTEX_WAKE uses the address only as a key.
            let _ = unsafe { host_call(SYS_futex, arguments) };
        }
        lock(&self.cell.space).machine.idle.push(self.vcpu);
    }

    fn texts(&self, list: u64, room: &mut usize) -> Result<Vec<OsString>> {
        let mut texts = Vec::new();
        while let [address @ 1..=u64::MAX] = if list == 0 {
            [0]
        } else {
            self.task.words(list + 8 * texts.len() as u64)?
        } {
            let text =
                self.task
                    .text(address, MAX_TEXT)
                    .map_err(|error| match error.raw_os_error() {
                        Some(ENAMETOOLONG) => errno(E2BIG),
                        _ => error,
                    })?;
            *room = room.checked_sub(text.len() + 9).ok_or(errno(E2BIG))?;
            texts.push(OsString::from_vec(text));
        }
        Ok(texts)
    }

    fn path(&self, directory: u64, path: u64, flags: u64) -> Result<OsString> {
        // AT_EXECVE_CHECK, for one, asks that the file is not run.
        if flags as i32 & !(AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW) != 0 {
            return Err(errno(EINVAL));
        }
        let path = self.task.text(path, PATH_MAX as usize)?;
        let within = format!("/proc/self/fd/{}", directory as i32).into_bytes();
        let refuses_link = flags as i32 & AT_SYMLINK_NOFOLLOW != 0 && !path.is_empty();
        let path = OsString::from_vec(match &path[..] {
            OWN_EXECUTABLE => return Ok(self.cell.executable.clone().into()),
            _ if path.starts_with(b"/") || directory as i32 == AT_FDCWD => path,
            [] if flags & AT_EMPTY_PATH as u64 != 0 => within,
            _ => [within, path].join(&b'/'),
        });
        if refuses_link && self.with_descriptors(|| Path::new(&path).is_symlink()) {
            return Err(errno(ELOOP));
        }
        Ok(path)
    }

    /// The host runs a new monitor, which maps the program.
    pub fn execute(
        &mut self,
        [directory, path, arguments, environment, flags]: [u64; 5],
    ) -> Result<u64> {
        let (cell, path, mut room) = (self.cell, self.path(directory, path, flags)?, MAX_TEXTS);
        let (arguments, environment) = (
            self.texts(arguments, &mut room)?,
            self.texts(environment, &mut room)?,
        );
        // A search of PATH fails here, before any call is waited for.
        self.with_descriptors(|| Program::open(&path, Vec::new()).map(drop))?;
        self.finish_calls()?;

        // A child of a vfork must leave no lock held, and has its descriptors to itself anyway.
        let _sole = (!self.task.is_vforked).then(|| cell.take_descriptors());
        let failure = Program::open(&path, arguments).and_then(|program| {
            let (departure, _files) =
                Handover::prepare(&cell.briefing, cell.kvm, program, environment, false)?;
            let departure = self.departure.insert(departure);
            // A kick would be fatal until the new monitor has a handler.
            self.control.set_mask(self.task.mask | bit(KICK))?;
            Err(departure.go(|call| {
                self.control.is_leaving.store(true, SeqCst);
                // SAFETY: `execve` needs a C string and two lists that end in null. `go` passes those of `departure`,
                // which outlives the call. If the call fails, it has changed no memory or descriptor.
                let failure = unsafe { self.control.call(SYS_execve, call) };
                self.control.is_leaving.store(false, SeqCst);
                failure
            }))
        });
        // With a signal caught, all stay blocked until that is delivered.
        set_host_mask(u64::MAX);
        let caught = self.control.caught_signal();
        set_host_mask(caught.map_or(self.task.host_mask(), |_| !bit(KICK)));
        self.admit_calls(true).and(failure)
    }
}
