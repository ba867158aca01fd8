//! The worker's handlers for `flock` and for the locks of `fcntl`.
//!
//! A lock on one of the guest's files is taken in the guest, by the proxy, so that the guest's other processes see it.
//! The proxy never waits for a lock, so the worker restarts a blocking call until the lock is free.

use std::io::Result;

use libc::*;
use louver_protocol::wire::{Handle, RangeLock, Reply, Request};
use louver_sys::errno;
use louver_sys::memory::Memory;

use super::calls::{Call, DONE, Verdict};
use super::stand_ins::{StandIn, inode};

/// The commands of `fcntl` that concern locks.
pub const COMMANDS: [c_int; 6] = [
    F_GETLK,
    F_SETLK,
    F_SETLKW,
    F_OFD_GETLK,
    F_OFD_SETLK,
    F_OFD_SETLKW,
];

fn or_wait(outcome: Result<Verdict>, would_block: bool) -> Result<Verdict> {
    match outcome {
        Err(error) if would_block && matches!(error.raw_os_error(), Some(EAGAIN | EACCES)) => {
            Ok(Verdict::Wait)
        }
        other => other,
    }
}

impl Call<'_, '_> {
    /// None for a file of the ghost's own, which the host's kernel locks.
    fn lockable(&mut self, descriptor: u64) -> Result<Option<Handle>> {
        let is_stand_in = match self.stand_in(descriptor)? {
            Some(StandIn::File(file)) => return Ok(Some(file.handle)),
            other => other.is_some(),
        };
        let what = if is_stand_in {
            // What it has read ahead, or has yet to write, would not be under the lock.
            "a file that it has as a stream or a snapshot"
        } else if self.is_twin(descriptor)? {
            "a directory of the guest's"
        } else {
            return Ok(None);
        };
        Err(self
            .launch
            .deny(format!("refused: a ghost cannot lock {what}"), ENOLCK))
    }

    pub fn lock_file(&mut self, descriptor: u64, operation: c_int) -> Result<Verdict> {
        let Some(handle) = self.lockable(descriptor)? else {
            return Ok(Verdict::Run);
        };
        let locked = self
            .launch
            .guest
            .ask(Request::LockFile { handle, operation });
        or_wait(
            locked.and_then(|_| self.refresh_mapped(descriptor)),
            operation & LOCK_NB == 0,
        )
    }

    /// A program that has mapped a file looks at it anew once it has the lock, with no further call.
    fn refresh_mapped(&mut self, descriptor: u64) -> Result<Verdict> {
        if self.guests_file(descriptor)?.is_some_and(|it| it.is_mapped) {
            self.refresh(descriptor)?;
        }
        Ok(DONE)
    }

    fn wanted_lock(&mut self, descriptor: u64, address: u64, is_test: bool) -> Result<RangeLock> {
        let [head, start, length, _] = self.tracee().words(address)?;
        let mut lock = RangeLock {
            kind: head as i16,
            whence: (head >> 16) as i16,
            start: start as i64,
            length: length as i64,
        };
        let file = self.guests_file(descriptor)?.ok_or(errno(EBADF))?;
        match lock.kind.into() {
            F_RDLCK if !is_test && !file.is_read() => return Err(errno(EBADF)),
            F_WRLCK if !is_test && !file.is_written() => return Err(errno(EBADF)),
            _ => {}
        }
        if i32::from(lock.whence) == SEEK_CUR {
            let known = file.is_written().then_some(file.offset);
            let offset = known.map_or_else(
                || self.stop.call(SYS_lseek, &[descriptor, 0, SEEK_CUR as u64]),
                Ok,
            )?;
            (lock.whence, lock.start) = (
                SEEK_SET as i16,
                lock.start
                    .checked_add_unsigned(offset)
                    .ok_or(errno(EOVERFLOW))?,
            );
        }
        Ok(lock)
    }

    pub fn lock_range(&mut self, descriptor: u64, command: c_int, address: u64) -> Result<Verdict> {
        let Some(handle) = self.lockable(descriptor)? else {
            return Ok(Verdict::Run);
        };
        let is_test = matches!(command, F_GETLK | F_OFD_GETLK);
        let lock = self.wanted_lock(descriptor, address, is_test)?;
        // The proxy asks by F_OFD_GETLK, for which later kernels take this too.
        if command == F_GETLK && i32::from(lock.kind) == F_UNLCK {
            return Err(errno(EINVAL));
        }
        let owner = matches!(command, F_GETLK | F_SETLK | F_SETLKW)
            .then(|| self.process())
            .transpose()?;
        if let Some(owner) = owner {
            let about = self.examine(descriptor)?;
            self.launch.stand_ins.note_owner(owner, inode(&about));
        }
        let answer = self.launch.guest.ask_with(
            Request::LockRange {
                handle,
                owner,
                is_test,
                lock,
            },
            &[],
        );
        let outcome = answer.and_then(|(reply, _)| match reply {
            Reply::Locked(found, holder) => {
                let head = u64::from(found.kind as u16);
                self.tracee()
                    .write_words(
                        address,
                        &[
                            head,
                            found.start as u64,
                            found.length as u64,
                            u64::from(holder as u32),
                        ],
                    )
                    .map(|()| DONE)
            }
            _ if is_test => self
                .tracee()
                .write(address, &(F_UNLCK as i16).to_ne_bytes())
                .map(|()| DONE),
            _ => self.refresh_mapped(descriptor),
        });
        or_wait(outcome, matches!(command, F_SETLKW | F_OFD_SETLKW))
    }
}
