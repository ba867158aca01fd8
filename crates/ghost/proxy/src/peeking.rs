//! Lets the proxy send a pipe's or a socket's bytes to the host without taking them out of it.
//!
//! Another program may read the stream after the ghost, as with a script's standard input, and must find all that the
//! ghost has left. So the proxy copies bytes by `tee` or `MSG_PEEK`, and takes them out only once the ghost has read
//! them.

use std::fs::File;
use std::io::{self, Read, Result};
use std::os::unix::fs::FileTypeExt;

use rustix::net::{RecvFlags, recv};
use rustix::pipe::{SpliceFlags, tee};

#[derive(Default)]
pub struct Peeked {
    /// How much of the stream has been taken out.
    taken: u64,
    /// What the host has got beyond that.
    sent: Vec<u8>,
}

/// Copies what the stream holds now, and leaves it there.
fn peek(file: &File, buffer: &mut [u8]) -> Result<usize> {
    if file.metadata()?.file_type().is_socket() {
        return Ok(recv(file, buffer, RecvFlags::PEEK | RecvFlags::DONTWAIT)?.0);
    }
    let (mut copy, entry) = io::pipe()?;
    let count = tee(file, &entry, buffer.len(), SpliceFlags::NONBLOCK)?;
    copy.read_exact(&mut buffer[..count]).map(|()| count)
}

impl Peeked {
    /// All that was sent before must have been taken.
    pub fn next(&mut self, file: &File, buffer: &mut [u8]) -> Result<usize> {
        peek(file, buffer).inspect(|count| self.sent = buffer[..*count].into())
    }

    /// Takes the stream's first `total` bytes out, as far as they have been sent. It fails if another reader has had
    /// some of them too.
    pub fn take_up_to(&mut self, mut file: &File, total: u64) -> Result<()> {
        let count = total.saturating_sub(self.taken).min(self.sent.len() as u64);
        let (due, mut found) = (
            Vec::from_iter(self.sent.drain(..count as usize)),
            vec![0; count as usize],
        );
        self.taken += count;
        let mut is_due = |read: &mut dyn FnMut(&mut [u8]) -> Result<usize>| {
            read(&mut found).is_ok_and(|count| found[..count] == due)
        };
        // The look comes first, so that this neither waits for bytes nor takes the other reader's.
        if count == 0 || (is_due(&mut |to| peek(file, to)) && is_due(&mut |to| file.read(to))) {
            return Ok(());
        }
        Err(io::Error::other(
            "another process has read the same bytes of standard input, which a ghost cannot share",
        ))
    }
}
