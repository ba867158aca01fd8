//! Makes a ghost's open files behave as the guest's own do, among the guest's other processes.
//!
//! The host reads from a copy of a file, so the proxy tells it when the file has changed. The proxy also makes each of
//! the ghost's writes at once, and holds its locks. `requests` calls all of this.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{self, Result, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, SystemTime};

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::retry_on_intr;

use crate::requests::status;
use louver_protocol::wire::{Position, RangeLock, Reply, Status};

/// File systems take a file's times from a clock that moves in steps: a tick of the kernel's, or else whole seconds.
const FINE_STEP: Duration = Duration::from_millis(20);
const COARSE_STEP: Duration = Duration::from_secs(2);

/// A file as the host last heard of it.
pub struct Version {
    status: Status,
    /// Of a file so new that another change could leave its times as they are.
    digest: Option<blake3::Hash>,
}

/// A POSIX lock belongs to a process, and the proxy is only one. So it opens a file anew for each ghost process that
/// locks it, and takes locks that belong to that open file.
#[derive(Default)]
pub struct Owners(HashMap<(i32, (u64, u64)), File>);

fn digest(file: &File) -> Result<blake3::Hash> {
    let (mut hasher, mut buffer) = (blake3::Hasher::new(), vec![0; 1 << 16]);
    while let count @ 1.. = file.read_at(&mut buffer, hasher.count())? {
        hasher.update(&buffer[..count]);
    }
    Ok(hasher.finalize())
}

fn is_recent((seconds, nanoseconds): (i64, u32)) -> bool {
    let changed = SystemTime::UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanoseconds);
    let age = changed.elapsed().unwrap_or_else(|ahead| ahead.duration());
    age < if nanoseconds == 0 {
        COARSE_STEP
    } else {
        FINE_STEP
    }
}

/// The file's status, unless it is still the version that is known.
pub fn changed(file: &File, known: &mut Option<Version>) -> Result<Option<Status>> {
    let now = status(file)?;
    let is_recent = is_recent(now.times[2]);
    let known_digest = known.as_ref().and_then(|it| it.digest);
    let digest = (is_recent || known_digest.is_some())
        .then(|| digest(file))
        .transpose()?;
    // Reading it changes only the first of its times.
    let is_same = known.as_ref().is_some_and(|it| {
        (it.status.size, &it.status.times[1..]) == (now.size, &now.times[1..])
            && known_digest.is_none_or(|it| Some(it) == digest)
    });
    *known = Some(Version {
        status: now,
        digest: digest.filter(|_| is_recent),
    });
    Ok((!is_same).then_some(now))
}

pub fn put(mut file: &File, position: Position, bytes: &[u8]) -> Result<Reply> {
    if position != Position::Own {
        let flags = fcntl_getfl(file)?;
        if flags.contains(OFlags::APPEND) != (position == Position::End) {
            fcntl_setfl(file, flags ^ OFlags::APPEND)?;
        }
    }
    let count = retry_on_intr(|| match position {
        Position::At(offset) => rustix::io::pwrite(file, bytes, offset),
        Position::End | Position::Own => rustix::io::write(file, bytes),
    })?;
    let end = if position == Position::End {
        file.stream_position()?
    } else {
        0
    };
    Ok(Reply::Written {
        count: count as u32,
        end,
    })
}

#[allow(unsafe_code)]
pub fn lock_file(file: &File, operation: i32) -> Result<()> {
    // SAFETY: `flock` takes two integers and no pointer, and `file` keeps the descriptor open.
    match unsafe { libc::flock(file.as_raw_fd(), operation | libc::LOCK_NB) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[allow(unsafe_code)]
fn lock_range(file: &File, is_test: bool, wanted: RangeLock) -> Result<Reply> {
    let mut lock = libc::flock {
        l_type: wanted.kind,
        l_whence: wanted.whence,
        l_start: wanted.start,
        l_len: wanted.length,
        l_pid: 0,
    };
    let command = if is_test {
        libc::F_OFD_GETLK
    } else {
        libc::F_OFD_SETLK
    };
    // SAFETY: F_OFD_GETLK and F_OFD_SETLK each read one `struct flock`, and the first also writes it. `lock` is one,
    // and nothing else refers to it.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } < 0 {
        return Err(io::Error::last_os_error());
    }
    let found = RangeLock {
        kind: lock.l_type,
        whence: lock.l_whence,
        start: lock.l_start,
        length: lock.l_len,
    };
    Ok(if is_test && i32::from(lock.l_type) != libc::F_UNLCK {
        Reply::Locked(found, lock.l_pid)
    } else {
        Reply::Done
    })
}

/// Opens the same file again, as a new open file description. It does so for both reading and writing if it may, since
/// the process may later lock the file through another of its descriptors.
fn open_anew(file: &File) -> Result<File> {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let mut attempts = [(true, true), (true, false), (false, true)].into_iter();
    (attempts.find_map(|(read, write)| File::options().read(read).write(write).open(&path).ok()))
        .ok_or(rustix::io::Errno::NOLCK.into())
}

impl Owners {
    pub fn lock_range(
        &mut self,
        file: &File,
        owner: Option<i32>,
        is_test: bool,
        lock: RangeLock,
    ) -> Result<Reply> {
        let Some(owner) = owner else {
            return lock_range(file, is_test, lock);
        };
        let about = file.metadata()?;
        let own = match self.0.entry((owner, (about.dev(), about.ino()))) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(open_anew(file)?),
        };
        lock_range(own, is_test, lock)
    }

    pub fn unlock(&mut self, owner: i32, file: (u64, u64)) {
        self.0.remove(&(owner, file));
    }
}
