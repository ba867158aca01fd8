//! The files that the proxy holds open for the ghost, each under the handle that the host has given it.
//!
//! A file that is used as a stream gets a thread for each direction, so that one which blocks holds up no other. The
//! proxy reads only as much as the host has asked for, and reports each write, so that the host can limit what is on
//! its way.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Result, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;

use louver_protocol::line::{Line, lock};
use louver_protocol::wire::{CHUNK, Errno, FromGuest, Handle};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use crate::files::Version;
use crate::peeking::Peeked;
use crate::signals;

/// What the host's requests for one stream mean.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// Credit, which adds up.
    Window,
    OneRead,
    OnePeek,
}

struct Held {
    file: Arc<File>,
    /// Of a file that the host keeps a copy of.
    version: Arc<Mutex<Option<Version>>>,
    /// Of a stream that is only peeked at.
    peeked: Arc<Mutex<Peeked>>,
    /// With what wakes the reader when the file is closed.
    credit: Option<(Sender<u32>, Arc<OwnedFd>)>,
    /// None in the queue is the stream's end.
    output: Option<Sender<Option<Vec<u8>>>>,
}

pub struct Streams {
    line: Arc<Line>,
    held: Mutex<BTreeMap<Handle, Held>>,
    /// The first error in writing standard output, which the program may never hear of.
    pub lost_output: Arc<Mutex<Option<io::Error>>>,
    /// Why the proxy has hung up, if another process has read what it had sent of standard input.
    pub shared_input: Arc<Mutex<Option<io::Error>>>,
}

pub fn errno(error: &io::Error) -> Errno {
    error.raw_os_error().unwrap_or(libc::EIO)
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

fn pump_in(
    line: &Line,
    handle: Handle,
    mut file: &File,
    credits: &Receiver<u32>,
    closed: &OwnedFd,
    pace: Pace,
    peeked: &Mutex<Peeked>,
) -> Result<()> {
    // Reading ahead must not move an offset that the shell shares.
    let mut offset = file
        .metadata()?
        .is_file()
        .then(|| file.stream_position())
        .transpose()?;
    let (mut buffer, mut credit) = (vec![0; CHUNK], 0);
    loop {
        credit += credits.try_iter().sum::<u32>() as usize;
        // A datagram must fit whole.
        while credit < if pace == Pace::Window { CHUNK } else { 1 } {
            let Ok(more) = credits.recv() else {
                return Ok(());
            };
            credit += more as usize;
        }
        lock(peeked).take_up_to(file, u64::MAX)?;
        let mut both = [
            PollFd::new(&file, PollFlags::IN),
            PollFd::new(closed, PollFlags::IN),
        ];
        if poll(&mut both, None).is_err() {
            continue;
        }
        if !both[1].revents().is_empty() {
            return Ok(());
        }
        let read = match offset {
            Some(offset) => file.read_at(&mut buffer, offset),
            None if pace == Pace::OnePeek => lock(peeked).next(file, &mut buffer),
            None => file.read(&mut buffer[..credit.min(CHUNK)]),
        };
        let count = match read {
            Err(error) if is_transient(&error) => continue,
            Ok(0) => {
                return signals::flush().and_then(|()| line.send(&FromGuest::End(handle, None)));
            }
            read => read?,
        };

        line.send_with(&FromGuest::Data(handle), &buffer[..count])?;
        (credit, offset) = (
            if pace == Pace::Window {
                credit - count
            } else {
                0
            },
            offset.map(|it| it + count as u64),
        );
    }
}

/// An inherited file may be non-blocking.
fn write_patiently(mut file: &File, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        match file.write(bytes) {
            Err(error) if is_transient(&error) => {
                _ = poll(&mut [PollFd::new(&file, PollFlags::OUT)], None);
            }
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let unsignalled = || {
        signals::block();
        work();
    };
    thread::Builder::new().spawn(unsignalled).map(drop)
}

impl Streams {
    pub fn new(line: Arc<Line>) -> Self {
        Self {
            line,
            held: Mutex::default(),
            lost_output: Arc::default(),
            shared_input: Arc::default(),
        }
    }

    pub fn hold(&self, handle: Handle, file: impl Into<OwnedFd>) {
        let file = Arc::new(File::from(file.into()));
        lock(&self.held).insert(
            handle,
            Held {
                file,
                version: Arc::default(),
                peeked: Arc::default(),
                credit: None,
                output: None,
            },
        );
    }

    fn with<T>(&self, handle: Handle, work: impl FnOnce(&mut Held) -> Result<T>) -> Result<T> {
        work(
            lock(&self.held)
                .get_mut(&handle)
                .ok_or(rustix::io::Errno::BADF)?,
        )
    }

    pub fn file(&self, handle: Handle) -> Result<Arc<File>> {
        self.with(handle, |held| Ok(held.file.clone()))
    }

    pub fn version(&self, handle: Handle) -> Result<Arc<Mutex<Option<Version>>>> {
        self.with(handle, |held| Ok(held.version.clone()))
    }

    /// At the end, when the ghost has read so much of its standard input.
    pub fn leave_rest_of_input(&self, consumed: u64) -> Result<()> {
        self.with(0, |held| match held.file.metadata()?.is_file() {
            true => (&*held.file).seek_relative(consumed as i64),
            false if consumed > 0 => lock(&held.peeked).take_up_to(&held.file, consumed),
            false => Ok(()),
        })
    }

    /// A stream keeps the pace of its first request.
    pub fn want(&self, handle: Handle, pace: Pace, count: u32) -> Result<()> {
        self.with(handle, |held| {
            if held.credit.is_none() {
                let (sender, credits) = mpsc::channel();
                let closed = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
                held.credit = Some((sender, closed.clone()));
                let (line, file) = (self.line.clone(), held.file.clone());
                let (peeked, shared_input) = (held.peeked.clone(), self.shared_input.clone());
                spawn(move || {
                    match pump_in(&line, handle, &file, &credits, &closed, pace, &peeked) {
                        // The ghost must not take this for the end of its input.
                        Err(error) if error.kind() == ErrorKind::Other => {
                            *lock(&shared_input) = Some(error);
                            line.hang_up();
                        }
                        Err(error) => _ = line.send(&FromGuest::End(handle, Some(errno(&error)))),
                        Ok(()) => {}
                    }
                })?;
            }
            held.credit
                .iter()
                .for_each(|(sender, _)| _ = sender.send(count));
            Ok(())
        })
    }

    pub fn write(&self, handle: Handle, bytes: Option<Vec<u8>>) -> Result<()> {
        self.with(handle, |held| {
            if held.output.is_none() {
                let (sender, queue) = mpsc::channel::<Option<Vec<u8>>>();
                held.output = Some(sender);
                let (line, file, lost) = (
                    self.line.clone(),
                    held.file.clone(),
                    self.lost_output.clone(),
                );
                spawn(move || {
                    while let Ok(Some(bytes)) = queue.recv() {
                        let error = write_patiently(&file, &bytes).err();
                        let number = error.as_ref().map(errno);
                        if handle == 1 && number.is_some_and(|it| it != libc::EPIPE) {
                            *lock(&lost) = error;
                        }
                        let _ = line.send(&FromGuest::Taken(handle, bytes.len() as u32, number));
                    }
                    // Others may share a standard stream's socket.
                    if handle > 2 {
                        let _ = rustix::net::shutdown(&file, rustix::net::Shutdown::Write);
                    }
                })?;
            }
            held.output
                .iter()
                .zip([bytes])
                .for_each(|(sender, bytes)| _ = sender.send(bytes));
            Ok(())
        })
    }

    /// Ends all the connections of an agent that has gone.
    pub fn close_all(&self) {
        let held = std::mem::take(&mut *lock(&self.held));
        for (_, closed) in held.into_values().filter_map(|it| it.credit) {
            let _ = rustix::io::write(&closed, &1u64.to_ne_bytes());
        }
    }

    pub fn close(&self, handle: Handle) -> Result<()> {
        if let Some((_, closed)) = lock(&self.held)
            .remove(&handle)
            .and_then(|held| held.credit)
        {
            rustix::io::write(&closed, &1u64.to_ne_bytes())?;
        }
        // The next program in a pipeline waits for its end.
        if handle == 1 {
            rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
        }
        Ok(())
    }
}
