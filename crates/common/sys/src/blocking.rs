//! Finishes a blocking system call that Louver has cut short for reasons of its own.
//!
//! A monitor stops a program's thread with ptrace or with a signal, and Linux takes either for a signal to the
//! program: a `write` that is partly done comes back short, and `epoll_wait` fails, with no word of the time that is
//! left. Natively the program would have seen neither. [`Progress`] says which call does the rest, and until when.

use std::io::Result;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use libc::*;
use rustix::fs::{AtFlags, StatxFlags, statx};
use rustix::net::SocketType;
use rustix::net::sockopt::{Timeout, socket_timeout, socket_type};

use crate::errno;

/// The major number of /dev/zero and /dev/urandom.
const MEMORY_DEVICES: u32 = 1;
/// The kernel's own errors for a call that it would start anew.
const RESTARTS: std::ops::RangeInclusive<i32> = 512..=516;
/// How long a call whose time has run out gets for its last attempt.
const LAST_LOOK: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub number: i64,
    pub arguments: [u64; 6],
}

/// A file on which a signal can cut a transfer short.
pub enum File {
    /// A pipe or a terminal.
    Slow,
    /// A device that fills any buffer.
    Endless,
    Socket {
        is_stream: bool,
        to_receive: Option<Duration>,
        to_send: Option<Duration>,
    },
}

/// The thread that has made a call.
pub trait Caller {
    /// As many of these bytes as the thread itself could read. They may end up in its registers.
    fn own_bytes(&self, address: u64, count: usize) -> Vec<u8>;
    fn file(&self, descriptor: u64) -> Option<File>;
}

/// How far a call has come.
pub struct Progress {
    call: Call,
    done: u64,
    /// The size of the latest attempt, unless that is the call itself.
    piece: Option<u64>,
    /// When it began, or last moved a byte.
    since: Instant,
    /// The latest attempt began after the time had run out.
    is_last: bool,
}

pub enum Next {
    /// If that is still blocked at the deadline, interrupt it and ask again.
    Attempt(Call, Option<Instant>),
    Return(Result<u64>),
}

impl File {
    pub fn of(file: impl AsFd) -> Option<Self> {
        // A FUSE server could be one of the threads that are stopped.
        let how = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let about = statx(&file, "", how, StatxFlags::TYPE).ok()?;
        match u32::from(about.stx_mode) & S_IFMT {
            S_IFCHR if about.stx_rdev_major == MEMORY_DEVICES => Some(Self::Endless),
            S_IFCHR | S_IFIFO => Some(Self::Slow),
            S_IFSOCK => Some(Self::Socket {
                is_stream: socket_type(&file).ok()? == SocketType::STREAM,
                to_receive: socket_timeout(&file, Timeout::Recv).ok()?,
                to_send: socket_timeout(&file, Timeout::Send).ok()?,
            }),
            _ => None,
        }
    }
}

fn pairs(caller: &impl Caller, address: u64, count: u64) -> Vec<[u64; 2]> {
    let bytes = caller.own_bytes(address, 16 * count.min(UIO_MAXIOV as u64) as usize);
    let (pairs, _) = bytes.as_chunks().0.as_chunks();
    Vec::from_iter(pairs.iter().map(|pair| pair.map(u64::from_le_bytes)))
}

/// The two words at that offset of a `msghdr`.
fn member(caller: &impl Caller, message: u64, offset: usize) -> Option<[u64; 2]> {
    pairs(caller, message.wrapping_add(offset as u64), 1).pop()
}

#[allow(non_upper_case_globals)]
impl Call {
    /// The start and length of each buffer that it fills or sends. Another thread may change a list meanwhile, which
    /// harms only this call.
    pub fn buffers(&self, caller: &impl Caller) -> Vec<[u64; 2]> {
        let [first, start, count, ..] = self.arguments;
        let message = |index: u64| {
            let message = start.wrapping_add(index * size_of::<mmsghdr>() as u64);
            member(caller, message, std::mem::offset_of!(msghdr, msg_iov))
                .map_or(Vec::new(), |[list, count]| pairs(caller, list, count))
        };
        match self.number {
            SYS_getrandom => vec![[first, start]],
            SYS_read | SYS_write | SYS_pwrite64 | SYS_sendto | SYS_recvfrom => vec![[start, count]],
            SYS_readv | SYS_writev | SYS_pwritev | SYS_pwritev2 => pairs(caller, start, count),
            SYS_sendmsg | SYS_recvmsg => message(0),
            SYS_sendmmsg => Vec::from_iter((0..count.min(UIO_MAXIOV as u64)).flat_map(message)),
            _ => Vec::new(),
        }
    }

    /// The call that moves the next bytes after `done`, and how many. None if it has moved all, or may be short anyway.
    /// It takes one buffer at a time, so that no list has to be written into the thread's memory.
    fn rest(&self, done: u64, caller: &impl Caller) -> Option<(Self, u64)> {
        let [first, second, third, fourth, _, sixth] = self.arguments;
        // Natively a send that has moved any bytes raises no SIGPIPE.
        let to_send = |flags: u64| flags & !(MSG_FASTOPEN as u64) | MSG_NOSIGNAL as u64;
        let file = || caller.file(first);
        let is_stream = || matches!(file(), Some(File::Socket { is_stream, .. }) if is_stream);
        let awaits_all = |flags: u64| flags as i32 & (MSG_WAITALL | MSG_PEEK) == MSG_WAITALL;
        // A read with room for control messages ends at each of those.
        let has_no_control = || {
            member(caller, second, std::mem::offset_of!(msghdr, msg_control))
                .is_some_and(|[address, _]| address == 0)
        };
        let (number, flags) = match self.number {
            SYS_sendfile if fourth > done && is_stream() => {
                let arguments = [first, second, third, fourth - done, 0, 0];
                return Some((Self { arguments, ..*self }, fourth - done));
            }
            SYS_getrandom => (SYS_getrandom, third),
            SYS_read | SYS_readv if matches!(file()?, File::Endless) => (SYS_read, 0),
            SYS_pwritev2 if sixth != 0 => return None,
            SYS_write | SYS_writev | SYS_pwritev2 => match file()? {
                File::Socket { .. } => (SYS_sendto, to_send(0)),
                _ => (SYS_write, 0),
            },
            SYS_sendto => (SYS_sendto, to_send(fourth)),
            SYS_sendmsg => (SYS_sendto, to_send(third)),
            SYS_recvfrom if awaits_all(fourth) && is_stream() => (SYS_recvfrom, fourth),
            SYS_recvmsg if awaits_all(third) && has_no_control() && is_stream() => {
                (SYS_recvfrom, third)
            }
            _ => return None,
        };
        let mut to_skip = done;
        let [start, size] = self.buffers(caller).into_iter().find_map(|[start, size]| {
            let skipped = to_skip.min(size);
            to_skip -= skipped;
            (skipped < size).then_some([start.wrapping_add(skipped), size - skipped])
        })?;
        let arguments = match number {
            SYS_getrandom => [start, size, flags, 0, 0, 0],
            _ => [first, start, size, flags, 0, 0],
        };
        Some((Self { number, arguments }, size))
    }

    /// Which argument is its timeout, if that is a count of milliseconds.
    fn milliseconds(&self) -> Option<usize> {
        match self.number {
            SYS_poll => Some(2),
            SYS_epoll_wait | SYS_epoll_pwait => Some(3),
            _ => None,
        }
    }

    /// How long it waits at most, if it would start that time anew, and the errno after that, or 0.
    fn timeout(&self, caller: &impl Caller) -> Option<(Duration, i32)> {
        let [first, second, third, fourth, ..] = self.arguments;
        let time = |address: u64| {
            let [seconds, nanoseconds] = pairs(caller, address, 1).pop()?;
            Duration::from_secs(seconds).checked_add(Duration::from_nanos(nanoseconds))
        };
        let of_socket = |is_sending: bool| match caller.file(first)? {
            File::Socket { to_send, .. } if is_sending => to_send,
            File::Socket { to_receive, .. } => to_receive,
            _ => None,
        };
        Some(match self.number {
            _ if self.milliseconds().is_some() => {
                let count = self.arguments[self.milliseconds()?] as i32;
                (Duration::from_millis(count.try_into().ok()?), 0)
            }
            SYS_epoll_pwait2 => (time(fourth)?, 0),
            // A sleep that has written what is left over its own argument needs no help.
            SYS_nanosleep if first != second => (time(first)?, 0),
            SYS_clock_nanosleep
                if [CLOCK_REALTIME, CLOCK_MONOTONIC].contains(&(first as i32))
                    && second as i32 & TIMER_ABSTIME == 0
                    && third != fourth =>
            {
                (time(third)?, 0)
            }
            SYS_futex if second as i32 & FUTEX_CMD_MASK == FUTEX_WAIT => (time(fourth)?, ETIMEDOUT),
            SYS_rt_sigtimedwait => (time(third)?, EAGAIN),
            SYS_semtimedop => (time(fourth)?, EAGAIN),
            SYS_read | SYS_readv | SYS_recvfrom | SYS_recvmsg | SYS_recvmmsg | SYS_accept
            | SYS_accept4 => (of_socket(false)?, EAGAIN),
            SYS_write | SYS_writev | SYS_pwritev2 | SYS_sendto | SYS_sendmsg | SYS_sendmmsg
            | SYS_sendfile => (of_socket(true)?, EAGAIN),
            SYS_connect if caller.own_bytes(second, 2) == (AF_UNIX as u16).to_le_bytes() => {
                (of_socket(true)?, EAGAIN)
            }
            SYS_connect => (of_socket(true)?, EINPROGRESS),
            _ => return None,
        })
    }
}

impl Progress {
    pub fn new(call: Call, since: Instant) -> Self {
        Self {
            call,
            done: 0,
            piece: None,
            since,
            is_last: false,
        }
    }

    /// What the call returns if its latest attempt, which has had this outcome, is the last.
    pub fn total(&self, outcome: Result<u64>) -> Result<u64> {
        match (self.done, outcome) {
            (0, outcome) => outcome,
            // A socket tells of these only once, and the next read would find a clean end.
            (_, Err(error)) if matches!(error.raw_os_error(), Some(ECONNRESET | ETIMEDOUT)) => {
                Err(error)
            }
            (done, outcome) => Ok(done + outcome.unwrap_or(0)),
        }
    }

    /// Takes note of an attempt's outcome. A short count is final unless the thread `was_disturbed` meanwhile.
    pub fn after(
        &mut self,
        outcome: Result<u64>,
        was_disturbed: bool,
        caller: &impl Caller,
    ) -> Next {
        let is_interruption = |number: i32| number == EINTR || RESTARTS.contains(&number);
        match outcome {
            Ok(count @ 1..) if was_disturbed || self.piece == Some(count) => {
                (self.done, self.since, self.is_last) = (self.done + count, Instant::now(), false);
            }
            // Linux has freed the descriptor whatever `close` returns.
            Err(error)
                if error.raw_os_error().is_some_and(is_interruption)
                    && self.call.number != SYS_close => {}
            other => return Next::Return(self.total(other)),
        }
        let mut attempt = self.call;
        if self.done > 0 {
            let Some((rest, size)) = self.call.rest(self.done, caller) else {
                return Next::Return(Ok(self.done));
            };
            (attempt, self.piece) = (rest, Some(size));
        }
        let timeout = self.call.timeout(caller);
        let Some((deadline, error)) =
            timeout.and_then(|(time, error)| Some((self.since.checked_add(time)?, error)))
        else {
            return Next::Attempt(attempt, None);
        };
        let left = deadline.duration_since(Instant::now());
        if let Some(index) = self.call.milliseconds() {
            attempt.arguments[index] = left.as_micros().div_ceil(1000) as u64;
            return Next::Attempt(attempt, None);
        }
        match (left.is_zero(), self.is_last, error) {
            (false, ..) => Next::Attempt(attempt, Some(deadline)),
            // What it waits for may have come while it was stopped.
            (true, false, _) => {
                self.is_last = true;
                Next::Attempt(attempt, Some(Instant::now() + LAST_LOOK))
            }
            (true, true, 0) => Next::Return(Ok(0)),
            (true, true, _) => Next::Return(self.total(Err(errno(error)))),
        }
    }
}
