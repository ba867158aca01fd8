//! The library's end of each *hatch*, by which a system call on files goes to its *broker* without a stop in the
//! monitor. `louver_crossing::files` explains both. A call that finds no hatch free, or does not fit in one, goes to
//! the monitor.

use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::Mutex;

use libc::{EIO, MAP_SHARED, PROT_READ, PROT_WRITE, UIO_MAXIOV, c_int, iovec, syscall};
use louver_crossing::channel::{Channel, Party, SIZE};
use louver_crossing::files::{Parcel, Shape, Words, forbid_waiting, lay_out};
use louver_crossing::keys::request;
use louver_domain::probe;
use louver_marshal::frame::{errno, set_errno};

/// A library that makes fewer calls than this is not worth a thread of the broker's.
const CALLS_BEFORE_A_HATCH: u32 = 16;
const MAX_HATCHES: usize = 16;

#[derive(Default)]
struct Hatch {
    start: usize,
    channel: Option<ManuallyDrop<Channel>>,
    calls_without: u32,
}

static HATCHES: [Mutex<Hatch>; MAX_HATCHES] = [const {
    Mutex::new(Hatch {
        start: 0,
        channel: None,
        calls_without: 0,
    })
}; MAX_HATCHES];

/// # Safety
/// As for the system call.
unsafe fn through_monitor([number, a, b, c, d, e, f]: Words) -> i64 {
    // SAFETY: this function's contract says that the arguments are fit for the call.
    unsafe { syscall(number as i64, a, b, c, d, e, f) }
}

/// The monitor ends a domain whose broker has gone, at its next call.
fn is_broker_alive() -> bool {
    let before = errno();
    // SAFETY: no descriptor has this number, so the call does nothing.
    unsafe { through_monitor([libc::SYS_close as u64, u64::MAX, 0, 0, 0, 0, 0]) };
    set_errno(before);
    true
}

impl Hatch {
    fn open(&mut self) {
        let (before, access) = (errno(), PROT_READ | PROT_WRITE);
        // SAFETY: the request takes no argument, and gives a descriptor that nothing else has. The monitor chooses the
        // address, where `SIZE` bytes then stay mapped until `forget_hatches`.
        unsafe {
            let file = syscall(request::HATCH as i64);
            if file >= 0 {
                let start = syscall(
                    libc::SYS_mmap,
                    0usize,
                    SIZE,
                    access as usize,
                    MAP_SHARED as usize,
                    file,
                    0usize,
                );
                syscall(libc::SYS_close, file);
                self.start = start as usize;
                self.channel = NonNull::new(ptr::with_exposed_provenance_mut(self.start))
                    .filter(|_| start != -1)
                    .map(|it| Channel::mapped_at(it));
            }
        }
        set_errno(before);
    }

    fn channel(&mut self) -> Option<&Channel> {
        if self.channel.is_none() {
            self.calls_without += 1;
            if self.calls_without.is_power_of_two() && self.calls_without >= CALLS_BEFORE_A_HATCH {
                self.open();
            }
        }
        self.channel.as_deref()
    }
}

/// In the child of a fork, whose broker is another. No call was under way.
pub extern "C" fn forget_hatches() {
    for mut hatch in HATCHES.iter().flat_map(Mutex::try_lock) {
        if let Hatch {
            start,
            channel: Some(_),
            ..
        } = std::mem::take(&mut *hatch)
        {
            // SAFETY: this is the mapping of a channel that nothing has any more.
            unsafe { syscall(libc::SYS_munmap, start, SIZE) };
        }
    }
}

/// Returns the call's result or its negative errno, or None if it has not been made. `fill` takes the place of copying
/// the bytes that are written.
///
/// # Safety
/// As for the system call.
unsafe fn through_hatch(
    [number, mut arguments @ ..]: Words,
    fill: Option<&dyn Fn(*mut u8)>,
) -> Option<i64> {
    let would_wait = forbid_waiting(number as i64, &mut arguments);
    let mut words = [number; 7];
    words[1..].copy_from_slice(&arguments);
    let mut parcels = lay_out(words)?;
    // The monitor turns a pointer that the library cannot follow into EFAULT.
    for (parcel, address) in parcels.iter_mut().zip(arguments) {
        match parcel {
            Some(Parcel {
                shape: Shape::Path,
                size,
                ..
            }) => *size = probe::size_of_string(address, *size)?,
            Some(Parcel { shape, size, .. }) if fill.is_none() => {
                let is_written = !matches!(shape, Shape::In(_) | Shape::Written);
                probe::is_usable(address, *size, is_written).then_some(())?
            }
            _ => {}
        }
    }
    let parcels = || {
        (parcels.into_iter().zip(arguments)).filter_map(|(parcel, address)| {
            Some((
                parcel?,
                ptr::with_exposed_provenance_mut::<u8>(address as usize),
            ))
        })
    };
    let mut hatch = HATCHES.iter().find_map(|it| it.try_lock().ok())?;
    let (channel, message) = hatch.channel().map(|it| (it, it.data()))?;
    // SAFETY: each pointer has been found to have the bytes that its call needs, and `lay_out` has kept
    // each parcel within the channel. A result that counts bytes is limited to its parcel's.
    unsafe {
        message.cast::<Words>().write(words);
        for (parcel, own) in parcels() {
            let there = message.add(parcel.offset);
            match (parcel.shape, fill) {
                (Shape::Written, Some(fill)) => fill(there),
                (Shape::Path | Shape::In(_) | Shape::InOut(_) | Shape::Written, _) => {
                    there.copy_from(own, parcel.size)
                }
                _ => {}
            }
        }
        channel.pass(Party::Program, 0).ok()?;
        if channel
            .wait(Party::Program, Some(&is_broker_alive))
            .is_err()
        {
            return Some(-i64::from(EIO));
        }
        let result = message.cast::<i64>().read();
        for (parcel, own) in parcels().filter(|_| result >= 0) {
            match parcel.shape {
                Shape::Read => {
                    own.copy_from(message.add(parcel.offset), parcel.size.min(result as usize))
                }
                Shape::Out(_) | Shape::InOut(_) => {
                    own.copy_from(message.add(parcel.offset), parcel.size)
                }
                _ => {}
            }
        }
        // Only the monitor can make a call again until it succeeds.
        Some(result).filter(|it| !would_wait || *it != -i64::from(libc::EAGAIN))
    }
}

fn with_errno(result: i64) -> i64 {
    if result < 0 {
        set_errno(-result as i32);
    }
    result.max(-1)
}

/// # Safety
/// As for the system call.
pub unsafe fn call(number: i64, arguments: &[u64]) -> i64 {
    let words = std::array::from_fn(|index| {
        index
            .checked_sub(1)
            .map_or(number as u64, |it| arguments.get(it).copied().unwrap_or(0))
    });
    // SAFETY: both have this function's contract.
    unsafe { through_hatch(words, None).map_or_else(|| through_monitor(words), with_errno) }
}

/// # Safety
/// As for libc's `writev`: `parts` must describe so many readable ranges.
pub unsafe extern "C" fn writev(file: u64, parts: *const iovec, count: c_int) -> i64 {
    let address = parts.expose_provenance() as u64;
    // SAFETY: the parts are read only once they are found to be readable, and `fill` gets room for their sum.
    unsafe {
        let all = if (1..=UIO_MAXIOV).contains(&count)
            && probe::is_usable(address, count as usize * size_of::<iovec>(), false)
        {
            std::slice::from_raw_parts(parts, count as usize)
        } else {
            &[]
        };
        let size = all
            .iter()
            .fold(0u64, |sum, it| sum.saturating_add(it.iov_len as u64));
        let fill = |to: *mut u8| {
            all.iter().fold(to, |to, part| {
                to.copy_from(part.iov_base.cast(), part.iov_len);
                to.add(part.iov_len)
            });
        };
        let are_own = (1..SIZE as u64).contains(&size)
            && all
                .iter()
                .all(|it| probe::is_usable(it.iov_base.addr() as u64, it.iov_len, false));
        (are_own
            .then(|| {
                through_hatch(
                    [libc::SYS_write as u64, file, address, size, 0, 0, 0],
                    Some(&fill),
                )
            })
            .flatten())
        .map_or_else(
            || {
                through_monitor([
                    libc::SYS_writev as u64,
                    file,
                    address,
                    count as u64,
                    0,
                    0,
                    0,
                ])
            },
            with_errno,
        )
    }
}
