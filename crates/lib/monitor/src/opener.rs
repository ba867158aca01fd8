//! The *opener*, a process that keeps the launcher's privileges, and opens existing files for a library that is
//! starting. The library's *broker*, which makes its calls on files as its own user, asks after EACCES, and gives up
//! its `Opener` once the library has started. Only absolute paths are opened, and nothing is created or truncated.

use std::io::{Read, Result, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use louver_crossing::control;
use louver_sys::errno;
use louver_sys::process::{close_all_but, fork, leave};
use rustix::fs::{Mode, OFlags, open};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

/// All of a library's brokers share it, so each request brings a socket of its own.
pub struct Opener(OwnedFd);

fn open_for(mut broker: &UnixStream) -> Result<OwnedFd> {
    let (mut flags, mut path) = ([0; 4], Vec::new());
    broker.read_exact(&mut flags)?;
    broker.take(libc::PATH_MAX as u64).read_to_end(&mut path)?;
    let flags = OFlags::from_bits_retain(u32::from_le_bytes(flags));
    if !path.starts_with(b"/") || flags.intersects(OFlags::CREATE | OFlags::TRUNC) {
        return Err(errno(libc::EACCES));
    }
    Ok(open(path, flags | OFlags::NOCTTY, Mode::empty())?)
}

impl Opener {
    /// Forks the opener, which ends when the last copy of the returned socket is closed.
    pub fn start() -> Result<Self> {
        let (ours, theirs) = control::pair()?;
        if !fork()? {
            return Ok(Self(crate::broker::moved_away(ours)));
        }
        close_all_but(&[theirs.as_raw_fd()]);
        if set_dumpable_behavior(DumpableBehavior::NotDumpable).is_ok() {
            while let Ok(broker) = control::take_answer(&theirs).map(UnixStream::from) {
                let _ = control::answer(&broker, open_for(&broker));
            }
        }
        leave()
    }

    pub fn open(&self, path: &[u8], flags: u32) -> Result<OwnedFd> {
        let (mut ours, theirs) = UnixStream::pair()?;
        ours.write_all(&[&flags.to_le_bytes(), path].concat())?;
        ours.shutdown(std::net::Shutdown::Write)?;
        control::send(&self.0, b"+", Some(theirs.as_fd()))?;
        drop(theirs);
        control::take_answer(ours)
    }
}
