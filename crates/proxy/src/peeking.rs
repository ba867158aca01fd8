//! Reads a pipe or a socket that others may read after the ghost, such as a script's standard input. Bytes leave it
//! only once the ghost has read them.

use std::fs::File;
use std::io::{self, Read, Result};
use std::os::unix::fs::FileTypeExt;

use rustix::net::{RecvFlags, recv};
use rustix::pipe::{SpliceFlags, tee};

/// How much of the stream has been taken out, and how much has been sent.
#[derive(Default)]
pub struct Progress {
    taken: u64,
    pub sent: u64,
}

/// Copies what the stream holds now, and leaves it there.
pub fn peek(file: &File, buffer: &mut [u8]) -> Result<usize> {
    if file.metadata()?.file_type().is_socket() {
        return Ok(recv(file, buffer, RecvFlags::PEEK | RecvFlags::DONTWAIT)?.0);
    }
    let (mut copy, entry) = io::pipe()?;
    let count = tee(file, &entry, buffer.len(), SpliceFlags::NONBLOCK)?;
    copy.read_exact(&mut buffer[..count]).map(|()| count)
}

impl Progress {
    /// Takes the stream's first `total` bytes out, as far as they have been sent.
    pub fn take_up_to(&mut self, file: &File, total: u64) -> Result<()> {
        let due = total.min(self.sent).saturating_sub(self.taken);
        self.taken += due;
        // Another reader may have been faster, and then this must not wait for more.
        let count = due.min(rustix::io::ioctl_fionread(file)?);
        file.take(count)
            .read_to_end(&mut Vec::with_capacity(count as usize))
            .map(drop)
    }
}
