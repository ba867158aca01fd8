//! The worker's state for a regular file of the guest's that a ghost has open. Other processes of the guest may use the
//! file at the same time.
//!
//! The ghost's descriptor is that of a private file in the worker's root. If the file was opened only for reading, that
//! is a whole copy, which is fetched anew when the guest's has changed. So the guest does not learn which parts are
//! read. Otherwise each read and write goes to the guest at once, and the private file is filled only to be mapped.

use std::fs::File;
use std::io::Result;
use std::os::unix::fs::FileExt;

use libc::{EFBIG, EIO, O_ACCMODE, O_APPEND, O_RDONLY, O_WRONLY, c_int};
use louver_protocol::wire::{Handle, LIMITS, Position, Reply, Request, Status, Target};
use louver_sys::errno;

use super::guest::Guest;

pub struct GuestFile {
    pub handle: Handle,
    /// As it was last seen.
    pub status: Status,
    /// Its access mode, and O_APPEND.
    pub flags: c_int,
    /// The ghost's offset, in a file that may be written. For a read-only copy, the host's kernel keeps the offset.
    pub offset: u64,
    /// Its use may not read the guest's files. So it has started empty, and reads give back only the ghost's own
    /// writes.
    pub is_blind: bool,
    pub private: File,
    /// The private file is not what the guest last said that it has, since no fetch has been made or has succeeded.
    pub is_behind: bool,
    /// The private file has been mapped, so the ghost's writes must show in it at once.
    pub is_mapped: bool,
}

/// Replaces what `copy` holds, in place, since it may be mapped. It fails with EFBIG if there is no room.
pub fn fetch(guest: &Guest, handle: Handle, size: u64, copy: &File) -> Result<()> {
    let (mut offset, count) = (0, LIMITS.payload as u32);
    loop {
        let bytes = guest.read(handle, offset, count)?;
        copy.write_all_at(&bytes, offset).or(Err(errno(EFBIG)))?;
        offset += bytes.len() as u64;
        if bytes.is_empty() || offset == size {
            return copy.set_len(offset);
        }
    }
}

/// One write, which may fall short. Returns how much it has taken, and the end of an append.
pub fn put(
    guest: &Guest,
    handle: Handle,
    position: Position,
    bytes: &[u8],
) -> Result<(usize, u64)> {
    match guest.ask_with(Request::Put { handle, position }, bytes)?.0 {
        Reply::Written { count, end } if count as usize <= bytes.len() => Ok((count as usize, end)),
        _ => {
            guest.fail("the guest has lied: more bytes written than were sent".into());
            Err(errno(EIO))
        }
    }
}

impl GuestFile {
    pub fn is_written(&self) -> bool {
        self.flags & O_ACCMODE != O_RDONLY
    }

    pub fn is_read(&self) -> bool {
        self.flags & O_ACCMODE != O_WRONLY
    }

    /// The guest's device and inode.
    pub fn identity(&self) -> (u64, u64) {
        (self.status.device, self.status.inode)
    }

    /// Makes the private file hold what the guest's does now.
    pub fn refresh(&mut self, guest: &Guest) -> Result<()> {
        if self.is_blind {
            return Ok(());
        }
        if let (Reply::Status(status), _) = guest.ask_with(Request::Changed(self.handle), &[])? {
            (self.status, self.is_behind) = (status, true);
        }
        if self.is_behind {
            fetch(guest, self.handle, self.status.size, &self.private)?;
            self.is_behind = false;
        }
        Ok(())
    }

    pub fn current_status(&mut self, guest: &Guest) -> Result<Status> {
        if !self.is_written() {
            self.refresh(guest)?;
        } else {
            self.status = guest.ask_status(Request::Status(Target::Handle(self.handle)))?;
        }
        let is_private = self.is_blind || !self.is_written();
        Ok(Status {
            size: if is_private {
                self.private.metadata()?.len()
            } else {
                self.status.size
            },
            ..self.status
        })
    }

    /// Reads up to `count` bytes, which must be at most a payload's size.
    pub fn read_at(&self, guest: &Guest, offset: u64, count: usize) -> Result<Vec<u8>> {
        if !self.is_blind {
            return guest.read(self.handle, offset, count as u32);
        }
        let mut bytes = vec![0; count];
        let count = self.private.read_at(&mut bytes, offset)?;
        bytes.truncate(count);
        Ok(bytes)
    }

    /// Writes `bytes`, of at most a payload's size. Returns how much was written, and where that ends.
    pub fn write_at(&self, guest: &Guest, offset: u64, bytes: &[u8]) -> Result<(usize, u64)> {
        let is_append = self.flags & O_APPEND != 0;
        let (count, end) = put(
            guest,
            self.handle,
            if is_append {
                Position::End
            } else {
                Position::At(offset)
            },
            bytes,
        )?;
        if self.is_blind {
            let offset = if is_append {
                self.private.metadata()?.len()
            } else {
                offset
            };
            return self
                .private
                .write_all_at(&bytes[..count], offset)
                .map(|()| (count, offset + count as u64));
        }
        Ok((
            count,
            if is_append {
                end
            } else {
                offset + count as u64
            },
        ))
    }

    pub fn truncate(&self, guest: &Guest, size: u64) -> Result<()> {
        guest.ask(Request::Truncate {
            handle: self.handle,
            size,
        })?;
        if self.is_blind {
            self.private.set_len(size)
        } else {
            Ok(())
        }
    }
}
