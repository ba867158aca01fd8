//! Serves a protected library's system calls on files, in the monitor. Each call's buffers are copied out of the
//! library's memory and sent to its *broker*, the process that holds its descriptors, and the results are copied back.
//! So the program has none of those descriptors. A call that `shapes` does not list fails.

use std::io::Result;

use libc::*;
use louver_crossing::keys::request;
use louver_sys::errno;
use louver_sys::memory::Memory;

use crate::broker::{Broker, Buffer, Request};
use crate::life::Served;
use crate::memory::Reach;

/// A request for more bytes becomes a short read or write.
const MAX_TRANSFER: u64 = 1 << 26;
const STAT: Shape = Shape::Out(size_of::<stat>());
const STATFS: Shape = Shape::Out(size_of::<statfs>());
const LOCKS: [i32; 6] = [
    F_GETLK,
    F_SETLK,
    F_SETLKW,
    F_OFD_GETLK,
    F_OFD_SETLK,
    F_OFD_SETLKW,
];
const PLAIN_FCNTLS: [i32; 6] = [F_DUPFD, F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_SETFL];

/// What an argument points to.
#[derive(Clone, Copy)]
enum Shape {
    Number,
    Path,
    In(usize),
    Out(usize),
    InOut(usize),
    /// The next argument is its length.
    Written,
    Read,
}

#[allow(non_upper_case_globals)]
fn shapes(number: i64, command: u64) -> Option<Vec<Shape>> {
    use Shape::{Number as N, *};
    Some(match number {
        SYS_close | SYS_dup | SYS_lseek | SYS_fsync | SYS_fdatasync | SYS_ftruncate
        | SYS_fallocate | SYS_fadvise64 | SYS_flock | SYS_fchmod | SYS_fchown | SYS_fchdir
        | SYS_umask | SYS_epoll_create | SYS_epoll_create1 | SYS_timerfd_create | SYS_eventfd2 => {
            vec![]
        }
        _ if (request::SHARE..=request::END_THREAD).contains(&(number as u64)) => vec![],
        SYS_pipe2 => vec![Out(8)],
        SYS_epoll_ctl => vec![N, N, N, In(size_of::<epoll_event>())],
        SYS_epoll_wait => vec![N, Out(size_of::<epoll_event>())],
        SYS_timerfd_settime => vec![
            N,
            N,
            In(size_of::<itimerspec>()),
            Out(size_of::<itimerspec>()),
        ],
        SYS_read | SYS_pread64 | SYS_getdents64 => vec![N, Read],
        SYS_write | SYS_pwrite64 => vec![N, Written],
        SYS_access | SYS_unlink | SYS_rmdir | SYS_mkdir | SYS_chdir | SYS_chmod | SYS_truncate
        | SYS_memfd_create => vec![Path],
        SYS_openat | SYS_faccessat | SYS_faccessat2 | SYS_unlinkat | SYS_mkdirat | SYS_fchmodat => {
            vec![N, Path]
        }
        SYS_rename | SYS_link | SYS_symlink => vec![Path, Path],
        SYS_renameat | SYS_renameat2 => vec![N, Path, N, Path],
        SYS_stat | SYS_lstat => vec![Path, STAT],
        SYS_fstat => vec![N, STAT],
        SYS_newfstatat => vec![N, Path, STAT],
        SYS_statx => vec![N, Path, N, N, Out(size_of::<statx>())],
        SYS_statfs => vec![Path, STATFS],
        SYS_fstatfs => vec![N, STATFS],
        SYS_utimensat => vec![N, Path, In(2 * size_of::<timespec>())],
        SYS_getcwd => vec![Read],
        SYS_readlink => vec![Path, Read],
        SYS_readlinkat => vec![N, Path, Read],
        SYS_fcntl if LOCKS.contains(&(command as i32)) => vec![N, N, InOut(size_of::<flock>())],
        SYS_fcntl if PLAIN_FCNTLS.contains(&(command as i32)) => vec![],
        // An ioctl's number holds its buffer's size. A pointer within that buffer is not translated for the broker.
        SYS_ioctl if command as u32 >> 30 != 0 => {
            let (size, is_written_only) =
                ((command >> 16) as usize & 0x3fff, command as u32 >> 30 == 1);
            vec![
                N,
                N,
                if is_written_only {
                    In(size)
                } else {
                    InOut(size)
                },
            ]
        }
        _ => return None,
    })
}

/// The broker serves one call at a time, so it must not wait. Returns whether the caller would have.
#[allow(non_upper_case_globals)]
fn forbid_waiting(number: i64, arguments: &mut [u64; 6]) -> bool {
    let asked = arguments[1];
    match (number, asked as i32) {
        (SYS_fcntl, F_SETLKW) => arguments[1] = F_SETLK as u64,
        (SYS_fcntl, F_OFD_SETLKW) => arguments[1] = F_OFD_SETLK as u64,
        (SYS_flock, _) => arguments[1] |= LOCK_NB as u64,
        (SYS_openat, _) => arguments[2] |= O_NONBLOCK as u64,
        (SYS_pipe2 | SYS_eventfd2 | SYS_timerfd_create, _) => {
            arguments[1] |= O_NONBLOCK as u64;
            return false;
        }
        // One event at a time.
        (SYS_epoll_wait, _) => {
            (arguments[2], arguments[3]) = (u64::from(arguments[2] as i32 > 0), 0)
        }
        _ => {}
    }
    arguments[1] != asked
}

fn buffer(reach: Reach, shape: Shape, address: u64, length: u64) -> Result<Option<Buffer>> {
    let (bytes, room) = match shape {
        _ if address == 0 => return Ok(None),
        Shape::Number => return Ok(None),
        Shape::Path => {
            reach.check(address, PATH_MAX as u64)?;
            let mut text = reach.read_some(address, PATH_MAX as usize);
            text.truncate(1 + memchr::memchr(0, &text).ok_or(errno(ENAMETOOLONG))?);
            (text, 0)
        }
        Shape::In(size) => (reach.checked_read(address, size)?, 0),
        Shape::InOut(size) => (reach.checked_read(address, size)?, size),
        Shape::Out(size) => (Vec::new(), size),
        Shape::Written => (reach.checked_read(address, length as usize)?, 0),
        Shape::Read => (Vec::new(), length as usize),
    };
    Ok(Some(Buffer { bytes, room }))
}

fn gather(reach: Reach, broker: &mut Broker, number: i64, mut arguments: [u64; 6]) -> Result<u64> {
    let vectors = reach.checked_read(arguments[1], 16 * arguments[2].min(1024) as usize)?;
    let mut bytes = Vec::new();
    for [start, length] in vectors.as_chunks::<8>().0.as_chunks::<2>().0 {
        let length = u64::from_le_bytes(*length).min(MAX_TRANSFER - bytes.len() as u64);
        bytes.extend(reach.checked_read(u64::from_le_bytes(*start), length as usize)?);
    }
    arguments[2] = bytes.len() as u64;
    let request = Request {
        number: if number == SYS_writev {
            SYS_write
        } else {
            SYS_pwrite64
        },
        arguments,
        buffers: vec![None, Some(Buffer { bytes, room: 0 })],
    };
    Ok(broker.call(&request)?.0)
}

fn forward(reach: Reach, broker: &mut Broker, number: i64, mut arguments: [u64; 6]) -> Result<u64> {
    let unknown = if number == SYS_ioctl { ENOTTY } else { ENOSYS };
    let shapes = shapes(number, arguments[1]).ok_or(errno(unknown))?;
    let mut buffers = Vec::new();
    for (index, shape) in shapes.iter().enumerate() {
        if matches!(shape, Shape::Read | Shape::Written) {
            arguments[index + 1] = arguments[index + 1].min(MAX_TRANSFER);
        }
        buffers.push(buffer(
            reach,
            *shape,
            arguments[index],
            arguments[index + 1],
        )?);
    }
    let request = Request {
        number,
        arguments,
        buffers,
    };
    let (result, mut bytes) = broker.call(&request)?;
    if let Some(index) = request.returned() {
        if matches!(shapes[index], Shape::Read) {
            bytes.truncate(result as usize);
        }
        reach.checked_write(arguments[index], &bytes)?;
    }
    Ok(result)
}

pub fn serve(
    reach: Reach,
    broker: Option<&mut Broker>,
    number: i64,
    mut arguments: [u64; 6],
) -> Served {
    let Some(broker) = broker else {
        return Served::Crashed;
    };
    let would_wait = forbid_waiting(number, &mut arguments);
    let outcome = match [SYS_writev, SYS_pwritev].contains(&number) {
        true => gather(reach, broker, number, arguments),
        false => forward(reach, broker, number, arguments),
    };
    match outcome.as_ref().map_err(|error| error.raw_os_error()) {
        Err(Some(EAGAIN)) if would_wait => Served::Later,
        Err(None) => Served::Crashed,
        _ => Served::Answer(outcome),
    }
}
