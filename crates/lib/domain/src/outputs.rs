//! A descriptor that a caller passes for the library to write to. The library has none of its caller's descriptors, so
//! it gets a nameless file among its own temporary ones. When the call has returned, that goes to the caller in parts.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use louver_marshal::wire::{Put, Reader, Result, tag};

use crate::instance::Instance;
use crate::worker::{self, Worker};
use crate::{call, stdio};

const PART: u64 = 1 << 20;

pub struct Output(File);

impl Output {
    pub fn new() -> Result<Self> {
        // A domain inside its program has files only through the C library, so this may not be a bare system call.
        (File::options()
            .read(true)
            .write(true)
            .mode(0o600)
            .custom_flags(libc::O_TMPFILE))
        .open(std::env::temp_dir())
        .map(Self)
        .map_err(|error| format!("cannot make a temporary file for it: {error}"))
    }

    pub fn descriptor(&self) -> u64 {
        self.0.as_raw_fd() as u64
    }

    /// It is the call's `index`th. The caller answers each part with an errno.
    pub fn send(
        mut self,
        index: usize,
        instance: &'static Instance,
        worker: &Worker,
    ) -> Result<()> {
        let unreadable = |error| format!("cannot read its output: {error}");
        self.0.rewind().map_err(unreadable)?;
        stdio::flush(worker)?;
        loop {
            let mut message = Vec::new();
            call::start(&mut message, tag::OUTPUT, worker);
            message.word(index as u64);
            let count = (&self.0)
                .take(PART)
                .read_to_end(&mut message)
                .map_err(unreadable)?;
            worker::within_call(|| worker.exchange(instance, &mut message))
                .or(Err("its caller has ended"))?;
            let mut from = Reader(&message);
            match from.byte().and_then(|_| from.word())? as i32 {
                0 if (count as u64) < PART => return Ok(()),
                0 => {}
                error => {
                    return Err(format!(
                        "cannot write its output: {}",
                        louver_sys::errno(error)
                    ));
                }
            }
        }
    }
}
