//! A *broker* is the process that makes a protected library's system calls on files. It runs as the library's user and
//! holds the library's descriptors, which the program could use if they were in its own table.
//!
//! Both ends of the socket are here: the monitor holds a `Broker`, and the broker's process runs `serve`. The broker
//! trusts the monitor, whose `files` module chooses the calls and copies their buffers.

use std::fs::File;
use std::io::{self, Read, Result, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use louver_crossing::files::VFIO_IOMMU_MAP_DMA;
use louver_crossing::keys::request;
use louver_crossing::{Address, control};
use louver_sys::process::fork;
use louver_sys::{PAGE, errno};

pub use crate::hatch::BeforeAnswer;
use crate::hatch::Hatches;
use crate::locks::Locks;
use crate::opener::Opener;

/// In place of a system call's number.
const FORK: i64 = -1;
const LEND: i64 = -2;
const END_START: i64 = -3;
const NO_BUFFER: u64 = u64::MAX;
/// Out of the way of the library's own.
const LINE_DESCRIPTOR: i32 = 1000;

pub struct Buffer {
    pub bytes: Vec<u8>,
    /// How many bytes come back.
    pub room: usize,
}

pub struct Request {
    pub number: i64,
    pub arguments: [u64; 6],
    /// By argument.
    pub buffers: Vec<Option<Buffer>>,
}

pub struct Broker(pub UnixStream);

/// The library's file as it was at the launch. Each process loads the library anew, and must get the version that the
/// stub was made from, whatever an upgrade has left at its path.
pub struct Original {
    path: PathBuf,
    file: OwnedFd,
}

impl Original {
    pub fn hold(path: &Path) -> Result<Self> {
        Ok(Self {
            path: path.into(),
            file: moved_away(File::open(path)?.into()),
        })
    }

    /// With an offset of its own, which a duplicate would not have.
    fn open_if_named(&self, path: &[u8]) -> Option<OwnedFd> {
        let is_named = path == self.path.as_os_str().as_bytes();
        is_named
            .then(|| File::open(format!("/proc/self/fd/{}", self.file.as_raw_fd())).ok())
            .flatten()
            .map(Into::into)
    }
}

fn read_words<const N: usize>(line: &mut UnixStream) -> Result<[u64; N]> {
    let mut bytes = [[0; 8]; N];
    line.read_exact(bytes.as_flattened_mut())
        .map(|()| bytes.map(u64::from_le_bytes))
}

fn read_bytes(line: &mut UnixStream, count: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; count];
    line.read_exact(&mut bytes).map(|()| bytes)
}

/// A failure of the socket must not pass for the errno of the library's call.
fn lost(error: io::Error) -> io::Error {
    io::Error::other(format!("a library's broker has gone: {error}"))
}

impl Buffer {
    /// Makes room for the answer, and returns where its bytes now start: on a page, as O_DIRECT needs.
    fn lay_out(&mut self) -> usize {
        let sent = self.bytes.len();
        self.bytes.resize(sent.max(self.room) + PAGE as usize, 0);
        let start = self.bytes.as_ptr().addr().wrapping_neg() % PAGE as usize;
        self.bytes.copy_within(..sent, start);
        start
    }
}

impl Request {
    fn plain(number: i64, argument: u64) -> Self {
        Self {
            number,
            arguments: [argument; 6],
            buffers: Vec::new(),
        }
    }

    /// The one buffer that comes back, if the call succeeds.
    pub fn returned(&self) -> Option<usize> {
        self.buffers
            .iter()
            .position(|buffer| buffer.as_ref().is_some_and(|it| it.room > 0))
    }

    fn room(&self) -> usize {
        self.buffers
            .iter()
            .flatten()
            .map(|buffer| buffer.room)
            .sum()
    }

    fn write(&self, line: &mut UnixStream) -> Result<()> {
        let sizes = (0..6).flat_map(|index| match self.buffers.get(index) {
            Some(Some(buffer)) => [buffer.bytes.len() as u64, buffer.room as u64],
            _ => [NO_BUFFER, 0],
        });
        let words = [self.number as u64]
            .into_iter()
            .chain(self.arguments)
            .chain(sizes);
        let mut message = Vec::from_iter(words.flat_map(u64::to_le_bytes));
        self.buffers
            .iter()
            .flatten()
            .for_each(|buffer| message.extend(&buffer.bytes));
        line.write_all(&message)
    }

    fn read(line: &mut UnixStream) -> Result<Self> {
        let [number, a, b, c, d, e, f, sizes @ ..] = read_words::<19>(line)?;
        let buffers = sizes
            .as_chunks()
            .0
            .iter()
            .map(|[length, room]| match *length {
                NO_BUFFER => Ok(None),
                length => read_bytes(line, length as usize).map(|bytes| {
                    Some(Buffer {
                        bytes,
                        room: *room as usize,
                    })
                }),
            });
        Ok(Self {
            number: number as i64,
            arguments: [a, b, c, d, e, f],
            buffers: buffers.collect::<Result<_>>()?,
        })
    }

    /// None if it is a system call.
    fn tell(&self, locks: &mut Locks) -> Option<Result<()>> {
        let [first, second, ..] = self.arguments;
        Some(match self.number as u64 {
            request::SHARE => locks.share(self.arguments),
            request::UNSHARE => locks.unshare(first, second),
            request::WATCH => locks.watch(first, second as u32),
            request::END_THREAD => {
                locks.end_thread(first as u32);
                Ok(())
            }
            _ => return None,
        })
    }

    /// VFIO gives a device the pages of the process that asks. So the library's address for them becomes the broker's.
    fn translate_dma(&mut self, locks: &Locks) {
        if self.number == libc::SYS_ioctl
            && self.arguments[1] as u32 == VFIO_IOMMU_MAP_DMA
            && let Some(Buffer { bytes, .. }) = &mut self.buffers[2]
            && let [_, address, _, size, ..] = bytes.as_chunks_mut().0
        {
            let own = locks.own_address(u64::from_le_bytes(*address), u64::from_le_bytes(*size));
            if own.is_none() {
                louver_crossing::say(format_args!(
                    "a library can give a device only a shared mapping of one file"
                ));
            }
            // No page is at the other address.
            *address = own.unwrap_or(1 << 63).to_le_bytes();
        }
    }

    /// As `perform`, but the library's own file is the original, and the opener gets what this process may not open.
    fn perform_with(self, opener: Option<&Opener>, original: &Original) -> Vec<u8> {
        let give = |file: OwnedFd| i64::from(file.into_raw_fd()).to_le_bytes().into();
        let path = (self.number == libc::SYS_openat)
            .then(|| Some(self.buffers[1].as_ref()?.bytes.strip_suffix(&[0])?.to_vec()))
            .flatten();
        let flags = self.arguments[2] as u32;
        if let Some(file) = path
            .as_ref()
            .filter(|_| opener.is_some())
            .and_then(|path| original.open_if_named(path))
        {
            return give(file);
        }
        let answer = self.perform();
        let is_denied = answer == i64::from(-libc::EACCES).to_le_bytes();
        let opened = (opener.zip(path).filter(|_| is_denied))
            .and_then(|(opener, path)| opener.open(&path, flags).ok());
        opened.map_or(answer, give)
    }

    /// Returns the answer's bytes.
    #[allow(unsafe_code)]
    fn perform(mut self) -> Vec<u8> {
        let mut starts = [0; 6];
        for (index, buffer) in self.buffers.iter_mut().enumerate() {
            if let Some(buffer) = buffer {
                starts[index] = buffer.lay_out();
                let start = buffer.bytes[starts[index]..].as_mut_ptr();
                self.arguments[index] = start.expose_provenance() as u64;
            }
        }
        let [a, b, c, d, e, g] = self.arguments;
        // SAFETY: the call must write only to memory that is meant for it. The monitor sends only calls that
        // `shapes` knows, with a large enough buffer for each pointer that is not null, and those arguments now
        // point to the buffers. Pointers within an ioctl's buffer are not checked: there the library is trusted.
        match unsafe { libc::syscall(self.number, a, b, c, d, e, g) } {
            -1 => (-i64::from(
                io::Error::last_os_error()
                    .raw_os_error()
                    .unwrap_or(libc::EIO),
            ))
            .to_le_bytes()
            .into(),
            result => {
                let returned = self.returned().and_then(|index| {
                    let buffer = self.buffers[index].as_ref()?;
                    Some(&buffer.bytes[starts[index]..][..buffer.room])
                });
                [&result.to_le_bytes(), returned.unwrap_or_default()].concat()
            }
        }
    }
}

impl Broker {
    pub fn connect(address: &Address) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        control::answer(address.connect()?, Ok(theirs.into())).map(|()| Self(ours))
    }

    fn result(&mut self) -> Result<u64> {
        match read_words(&mut self.0).map_err(lost)? {
            [result] if result.cast_signed() < 0 => {
                Err(errno(result.cast_signed().wrapping_neg() as i32))
            }
            [result] => Ok(result),
        }
    }

    pub fn call(&mut self, request: &Request) -> Result<(u64, Vec<u8>)> {
        request.write(&mut self.0).map_err(lost)?;
        Ok((
            self.result()?,
            read_bytes(&mut self.0, request.room()).map_err(lost)?,
        ))
    }

    /// Has the broker fork, for a child of the program's. The new broker shares the open files, as a child does.
    pub fn fork(&mut self) -> Result<Self> {
        Request::plain(FORK, 0).write(&mut self.0)?;
        control::take_answer(&self.0).map(|line| Self(line.into()))
    }

    pub fn lend(&mut self, descriptor: u64) -> Result<OwnedFd> {
        Request::plain(LEND, descriptor).write(&mut self.0)?;
        control::take_answer(&self.0).map_err(|_| errno(libc::EBADF))
    }

    /// From now on the library has only its own user's files.
    pub fn end_start(&mut self) -> Result<u64> {
        Request::plain(END_START, 0).write(&mut self.0).map(|()| 0)
    }
}

pub fn moved_away(line: OwnedFd) -> OwnedFd {
    rustix::io::fcntl_dupfd_cloexec(&line, LINE_DESCRIPTOR).unwrap_or(line)
}

/// Returns whether this is the child, and a line for that.
fn fork_between_calls(hatches: &Hatches) -> Result<(bool, (UnixStream, UnixStream))> {
    let (pair, _paused) = (UnixStream::pair()?, hatches.pause());
    Ok((fork()?, pair))
}

/// Serves requests until the monitor hangs up, which it does only when nothing runs in the domain any more.
#[allow(unsafe_code)]
pub fn serve(
    monitor: OwnedFd,
    mut opener: Option<Opener>,
    original: &Original,
    before_answer: BeforeAnswer,
) -> Result<()> {
    let mut line = moved_away(control::take_answer(monitor)?).into();
    let mut locks = Locks::default();
    // It comes second, so that it is dropped first.
    let mut hatches = Hatches::new(before_answer.clone());
    loop {
        let mut request = Request::read(&mut line)?;
        match request.number {
            FORK => match fork_between_calls(&hatches) {
                Ok((true, (ours, _))) => {
                    line = moved_away(ours.into()).into();
                    locks.after_fork();
                    // The parent has their threads.
                    std::mem::forget(std::mem::replace(
                        &mut hatches,
                        Hatches::new(before_answer.clone()),
                    ));
                }
                forked => control::answer(&line, forked.map(|(_, (_, theirs))| theirs.into()))?,
            },
            // The descriptor is sent without a duplicate, since closing one would drop the library's locks on that
            // file.
            LEND => {
                // SAFETY: the number must not be -1, which the mask rules out, and should stay open while it is
                // borrowed. This thread closes nothing meanwhile, and a number that was never open only makes the send
                // fail.
                let file =
                    unsafe { BorrowedFd::borrow_raw(request.arguments[0] as i32 & i32::MAX) };
                control::send(&line, b"+", Some(file.as_fd()))
                    .or_else(|_| control::send(&line, b"-", None))?;
            }
            END_START => opener = None,
            // A hatch knows nothing of the opener, so the library must ask again when that has gone.
            number if number == request::HATCH as i64 => {
                let hatch = opener.is_none().then(|| hatches.open().ok()).flatten();
                line.write_all(&hatch.unwrap_or(-libc::EAGAIN as u64).to_le_bytes())?
            }
            _ => match request.tell(&mut locks) {
                Some(done) => {
                    line.write_all(&done.map_or(-i64::from(libc::EINVAL), |()| 0).to_le_bytes())?
                }
                None => {
                    request.translate_dma(&locks);
                    let answer = request.perform_with(opener.as_ref(), original);
                    before_answer();
                    line.write_all(&answer)?;
                }
            },
        }
    }
}
