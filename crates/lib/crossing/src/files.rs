//! The system calls on files that a library in its caller's address space may make. Its *broker*, a process of its own
//! user that holds its descriptors, makes them for it.
//!
//! Any such call can go through the monitor, which stops the thread and copies the buffers. The usual ones go by a
//! *hatch*: a channel straight to a thread of the broker's, in memory that the program cannot reach. A hatch has the
//! call's number and arguments, and then each buffer where `lay_out` says. The result replaces the number.

use libc::*;

use crate::channel::{DATA, ROOM};
use crate::keys::request;

/// A call's number, and its six arguments.
pub type Words = [u64; 7];
const PAGE: usize = louver_sys::PAGE as usize;
const SECTOR: usize = 512;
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
/// VFIO's ioctls are numbered from here, and their numbers hold no size.
const VFIO: u32 = (b';' as u32) << 8 | 100;
pub const VFIO_IOMMU_MAP_DMA: u32 = VFIO + 13;

/// What an argument points to.
#[derive(Clone, Copy)]
pub enum Shape {
    Number,
    Path,
    In(usize),
    Out(usize),
    InOut(usize),
    /// A struct that starts with its own size, in 32 bits. It comes back.
    Sized,
    /// The next argument is its length.
    Written,
    Read,
}

#[allow(non_upper_case_globals)]
pub fn shapes(number: i64, command: u64) -> Option<[Shape; 5]> {
    use Shape::{Number as N, *};
    let of = |first: &[Shape]| std::array::from_fn(|index| first.get(index).copied().unwrap_or(N));
    Some(match number {
        SYS_close | SYS_dup | SYS_lseek | SYS_fsync | SYS_fdatasync | SYS_ftruncate
        | SYS_fallocate | SYS_fadvise64 | SYS_flock | SYS_fchmod | SYS_fchown | SYS_fchdir
        | SYS_umask | SYS_epoll_create | SYS_epoll_create1 | SYS_timerfd_create | SYS_eventfd2 => {
            of(&[])
        }
        _ if (request::SHARE..=request::HATCH).contains(&(number as u64)) => of(&[]),
        SYS_pipe2 => of(&[Out(8)]),
        SYS_epoll_ctl => of(&[N, N, N, In(size_of::<epoll_event>())]),
        SYS_epoll_wait => of(&[N, Out(size_of::<epoll_event>())]),
        SYS_timerfd_settime => of(&[
            N,
            N,
            In(size_of::<itimerspec>()),
            Out(size_of::<itimerspec>()),
        ]),
        SYS_read | SYS_pread64 | SYS_getdents64 => of(&[N, Read]),
        SYS_write | SYS_pwrite64 => of(&[N, Written]),
        SYS_access | SYS_unlink | SYS_rmdir | SYS_mkdir | SYS_chdir | SYS_chmod | SYS_truncate
        | SYS_memfd_create => of(&[Path]),
        SYS_openat | SYS_faccessat | SYS_faccessat2 | SYS_unlinkat | SYS_mkdirat | SYS_fchmodat => {
            of(&[N, Path])
        }
        SYS_rename | SYS_link | SYS_symlink => of(&[Path, Path]),
        SYS_renameat | SYS_renameat2 => of(&[N, Path, N, Path]),
        SYS_stat | SYS_lstat => of(&[Path, STAT]),
        SYS_fstat => of(&[N, STAT]),
        SYS_newfstatat => of(&[N, Path, STAT]),
        SYS_statx => of(&[N, Path, N, N, Out(size_of::<statx>())]),
        SYS_statfs => of(&[Path, STATFS]),
        SYS_fstatfs => of(&[N, STATFS]),
        SYS_utimensat => of(&[N, Path, In(2 * size_of::<timespec>())]),
        SYS_getcwd => of(&[Read]),
        SYS_readlink => of(&[Path, Read]),
        SYS_readlinkat => of(&[N, Path, Read]),
        SYS_fcntl if LOCKS.contains(&(command as i32)) => of(&[N, N, InOut(size_of::<flock>())]),
        SYS_fcntl if PLAIN_FCNTLS.contains(&(command as i32)) => of(&[]),
        SYS_ioctl if (VFIO..VFIO + 15).contains(&(command as u32)) => match command as u32 - VFIO {
            // The version, an extension, the kind of IOMMU, leaving a container, and a reset.
            0..=2 | 5 | 11 => of(&[]),
            // A container's descriptor, and a device's name.
            4 => of(&[N, N, In(size_of::<c_int>())]),
            6 => of(&[N, N, Path]),
            // The broker changes the address in it.
            13 => of(&[N, N, In(4 * size_of::<u64>())]),
            _ => of(&[N, N, Sized]),
        },
        // An ioctl's number holds its buffer's size. A pointer within that buffer is not translated for the broker.
        SYS_ioctl if command as u32 >> 30 != 0 => {
            let (size, is_written_only) =
                ((command >> 16) as usize & 0x3fff, command as u32 >> 30 == 1);
            of(&[
                N,
                N,
                if is_written_only {
                    In(size)
                } else {
                    InOut(size)
                },
            ])
        }
        _ => return None,
    })
}

/// The broker serves one call at a time on each line, so it must not wait. Returns whether the caller would have.
#[allow(non_upper_case_globals)]
pub fn forbid_waiting(number: i64, arguments: &mut [u64; 6]) -> bool {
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

/// Where one of a call's buffers lies in a hatch's message.
#[derive(Clone, Copy)]
pub struct Parcel {
    pub shape: Shape,
    pub offset: usize,
    pub size: usize,
}

/// The parcel of each argument that has one. None if the call cannot go by a hatch.
pub fn lay_out([number, arguments @ ..]: Words) -> Option<[Option<Parcel>; 5]> {
    let (mut parcels, mut end) = ([None; 5], size_of::<Words>());
    let shapes = shapes(number as i64, arguments[1]).filter(|_| number < request::OPEN)?;
    for (index, shape) in shapes.into_iter().enumerate() {
        let size = match shape {
            _ if arguments[index] == 0 => continue,
            Shape::Number => continue,
            Shape::Sized => return None,
            Shape::Path => PATH_MAX as usize,
            Shape::In(size) | Shape::Out(size) | Shape::InOut(size) => size,
            Shape::Written | Shape::Read => arguments[index + 1] as usize,
        };
        // A file that was opened with O_DIRECT needs its bytes on a page.
        let is_direct =
            matches!(shape, Shape::Written | Shape::Read) && size.is_multiple_of(SECTOR);
        let offset = (DATA + end).next_multiple_of(if is_direct { PAGE } else { 8 }) - DATA;
        end = offset.checked_add(size).filter(|end| *end <= ROOM)?;
        parcels[index] = Some(Parcel {
            shape,
            offset,
            size,
        });
    }
    Some(parcels)
}
