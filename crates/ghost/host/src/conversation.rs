//! Checks each message from a proxy, the guest's end of a ghost, against what the host has asked of it.
//!
//! The guest is hostile, and nothing of it reaches a ghost except through these checks. The daemon applies them while
//! it admits a launch, and the worker from then on. An answer must fit its request in kind and in length, and a stream
//! may carry only as many bytes as were asked for. Anything else is a [`Lie`], which ends the launch. This module does
//! no I/O, so that it can be fuzzed. A write's count is bounded in `worker/guest_file.rs`, which knows what was sent.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use libc::*;
use louver_protocol::wire::*;

use crate::layout::is_system;

pub type Lie = &'static str;
type Checked<T = ()> = Result<T, Lie>;

pub const MAX_PATH: usize = PATH_MAX as usize - 1;
const MAX_OPEN: usize = 4096;
const KINDS: [mode_t; 7] = [
    S_IFREG, S_IFDIR, S_IFLNK, S_IFIFO, S_IFSOCK, S_IFCHR, S_IFBLK,
];
/// Any other error reaches the ghost as EIO.
const FILE_ERRORS: [Errno; 24] = [
    EOPNOTSUPP,
    EPERM,
    ENOENT,
    EINTR,
    ENXIO,
    EACCES,
    EBUSY,
    EEXIST,
    EXDEV,
    ENOTDIR,
    EISDIR,
    EINVAL,
    EMFILE,
    ENOTTY,
    ETXTBSY,
    EFBIG,
    ENOSPC,
    EROFS,
    EMLINK,
    EPIPE,
    ENAMETOOLONG,
    ENOTEMPTY,
    ELOOP,
    EDQUOT,
];
const NETWORK_ERRORS: [Errno; 9] = [
    EPERM,
    EINTR,
    EACCES,
    EAFNOSUPPORT,
    EADDRNOTAVAIL,
    ENETUNREACH,
    ETIMEDOUT,
    ECONNREFUSED,
    EHOSTUNREACH,
];
const LOCK_ERRORS: [Errno; 6] = [EAGAIN, EACCES, EINVAL, ENOLCK, EOVERFLOW, EOPNOTSUPP];
const LAST_ERRNO: Errno = EHWPOISON;

/// The counts of a handle's two streams.
#[derive(Default)]
pub struct Flow {
    /// What the guest may still send.
    pub credit: u32,
    pub received: u64,
    pub has_ended: bool,
    pub sent: u64,
    pub taken: u64,
    pub write_error: Option<Errno>,
}

#[derive(Default)]
pub struct Conversation {
    pub awaited: Option<Request>,
    /// The handle that the next client is to have.
    pub accepting: Option<Handle>,
    pub flows: HashMap<Handle, Flow>,
    next_handle: Handle,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Heard {
    Reply(Reply),
    Data(Handle),
    End(Handle, Option<Errno>),
    Taken(Handle),
    Signal(i32),
    Accepted,
    /// It was on its way when its handle was closed.
    Late,
}

fn require(holds: bool, lie: Lie) -> Checked {
    holds.then_some(()).ok_or(lie)
}

fn check_status(status: &Status) -> Checked {
    require(
        status.mode <= 0xffff && KINDS.iter().any(|kind| status.is(*kind)),
        "an impossible kind of file",
    )?;
    require(status.size <= i64::MAX as u64, "an impossible size")?;
    require(
        status
            .times
            .iter()
            .all(|(_, nanoseconds)| *nanoseconds < 1_000_000_000),
        "an impossible time",
    )
}

fn check_lock(lock: &RangeLock, holder: i32) -> Checked {
    let is_range = i32::from(lock.whence) == SEEK_SET && lock.start >= 0 && lock.length >= 0;
    require(
        is_range && matches!(lock.kind.into(), F_RDLCK | F_WRLCK) && holder >= -1,
        "an impossible lock",
    )
}

fn tame(errno: Errno, allowed: &[Errno]) -> Checked<Errno> {
    require(
        (1..=LAST_ERRNO).contains(&errno),
        "an impossible error number",
    )?;
    Ok(if allowed.contains(&errno) { errno } else { EIO })
}

/// Each name in a listing, with its `d_type`.
pub fn entries(mut listing: &[u8]) -> Checked<Vec<(u8, &[u8])>> {
    let mut entries = Vec::new();
    while let Some((kind, rest)) = listing.split_first() {
        let name = std::ffi::CStr::from_bytes_until_nul(rest).map_or(&[][..], |it| it.to_bytes());
        require(
            *kind < 16 && (1..256).contains(&name.len()) && !name.contains(&b'/'),
            "an impossible name in a directory",
        )?;
        entries.push((*kind, name));
        listing = &rest[name.len() + 1..];
    }
    Ok(entries)
}

pub fn check_reply(request: &Request, reply: Reply, payload: &[u8]) -> Checked<Reply> {
    use Request as R;
    let mut sizes = 0..=0;
    // A bare `Done` does not answer these requests.
    let needs_more = matches!(
        request,
        R::Open { .. }
            | R::Status(_)
            | R::Connect { .. }
            | R::Digest(_)
            | R::ReadLink(_)
            | R::Put { .. }
            | R::Inherit { .. }
    );
    match (request, &reply) {
        (_, Reply::Failed(errno)) if payload.is_empty() => {
            let allowed = match request {
                R::Connect { .. } => &NETWORK_ERRORS[..],
                R::LockFile { .. } | R::LockRange { .. } => &LOCK_ERRORS,
                _ => &FILE_ERRORS,
            };
            return tame(*errno, allowed).map(Reply::Failed);
        }
        (R::Open { .. } | R::Status(_) | R::Changed(_), Reply::Status(status)) => {
            check_status(status)?
        }
        (R::Inherit { .. }, Reply::Inherited { status, .. }) => check_status(status)?,
        (R::Put { .. }, Reply::Written { count, end }) => {
            require(*count > 0 && *end <= i64::MAX as u64, "an impossible write")?
        }
        (R::LockRange { is_test: true, .. }, Reply::Locked(lock, holder)) => {
            check_lock(lock, *holder)?
        }
        (R::Connect { address, .. }, Reply::Connected(own))
            if address.is_ipv4() == own.is_ipv4() => {}
        (R::Digest(_), Reply::Digest(_)) => sizes = 0..=HEAD,
        (R::Read { count, .. }, Reply::Done) => sizes = 0..=*count as usize,
        (R::ReadLink(_), Reply::Done) if !payload.contains(&0) => sizes = 1..=MAX_PATH,
        (R::List(_), Reply::Done) => sizes = entries(payload).map(|_| 0..=LIMITS.payload)?,
        (R::Terminal { control, .. }, Reply::Done) => {
            let known = TERMINAL_CONTROLS
                .iter()
                .find(|(it, ..)| *it == u64::from(*control));
            sizes = known.map_or(sizes, |(_, _, gives)| *gives..=*gives);
        }
        (_, Reply::Done) if !needs_more => {}
        _ => return Err("an answer of the wrong kind"),
    }
    require(
        sizes.contains(&payload.len()),
        "an answer of the wrong length",
    )
    .map(|()| reply)
}

fn is_plain_path(path: &[u8]) -> bool {
    let mut parts = Path::new(OsStr::from_bytes(path)).components();
    let is_sound =
        path.len() <= MAX_PATH && !path.contains(&0) && parts.next() == Some(Component::RootDir);
    is_sound && parts.all(|part| matches!(part, Component::Normal(_)))
}

/// Checks a proxy's description of its command and user. What ends up in the ghost's /etc/passwd and environment must
/// be plain text.
pub fn check_hello(hello: &Hello) -> Checked {
    let is_word = |text: &str, most| {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-+@$".contains(c);
        (1..=most).contains(&text.len()) && text.chars().all(is_plain)
    };
    let User {
        uid,
        gid,
        name,
        home,
        host_name,
    } = &hello.user;
    let size: usize = hello.command.iter().map(|word| word.len() + 1).sum();
    require(
        (1..=MAX_ARGUMENT_BYTES).contains(&size) && hello.command.len() <= 8192,
        "a ghost takes at most 8,192 arguments, of 128 KiB",
    )?;
    require(
        hello.command.iter().all(|word| !word.contains(&0)),
        "an argument has a zero byte",
    )?;
    require(
        is_plain_path(&hello.directory),
        "the working directory is not a plain, absolute path",
    )?;
    require(
        *uid != u32::MAX && *gid != u32::MAX,
        "the user's ids are impossible",
    )?;
    require(
        is_word(name, 64),
        "the user's name must have 1 to 64 letters, digits and ._-+@$",
    )?;
    require(
        host_name.len() <= 64 && !host_name.contains(char::is_control),
        "the guest's name is not plain text",
    )?;
    require(
        hello
            .terminal_type
            .as_ref()
            .is_none_or(|it| it.is_empty() || is_word(it, 64)),
        "TERM is not a plain word",
    )?;
    // ssh would expand the last two, and miss its known hosts.
    let is_sound = is_plain_path(home.as_bytes())
        && home.len() <= 1024
        && !home.contains(|c: char| ":%$".contains(c) || c.is_control());
    require(
        is_sound && !is_system(home.as_ref()),
        "HOME must be a plain, absolute path outside the system's directories",
    )?;
    require(
        hello
            .zone
            .iter()
            .chain(&hello.installed)
            .all(|it| it.len() <= 256),
        "the name of a zone or a locale is too long",
    )?;
    hello.standard.iter().try_for_each(check_status)
}

impl Conversation {
    /// Allots the handle for a file that the guest is to open. None if too many are open.
    pub fn open(&mut self) -> Option<Handle> {
        let handle = Some(self.next_handle).filter(|_| self.flows.len() < MAX_OPEN)?;
        self.next_handle = handle.checked_add(1)?;
        self.flows.insert(handle, Flow::default());
        Some(handle)
    }

    pub fn hear(&mut self, message: FromGuest, payload: &[u8]) -> Checked<Heard> {
        use FromGuest::*;
        require(
            payload.is_empty() || matches!(message, Reply(_) | Data(_)),
            "bytes that belong to nothing",
        )?;
        let handle = match message {
            Reply(reply) => {
                let request = self.awaited.take().ok_or("an answer to no request")?;
                return check_reply(&request, reply, payload).map(Heard::Reply);
            }
            Signal(signal) => {
                return require(SIGNALS.contains(&signal), "a forbidden signal")
                    .map(|()| Heard::Signal(signal));
            }
            Accepted(handle) => {
                require(
                    self.accepting.take() == Some(handle),
                    "a client that was not awaited",
                )?;
                self.flows.entry(handle).or_default().credit = CLIENTS_CREDIT;
                return Ok(Heard::Accepted);
            }
            Data(handle) | End(handle, _) | Taken(handle, ..) => handle,
        };
        require(handle < self.next_handle, "a handle that was never opened")?;
        let Some(flow) = self.flows.get_mut(&handle) else {
            return Ok(Heard::Late);
        };
        let tamed = |errno: Option<Errno>| errno.map(|it| tame(it, &FILE_ERRORS)).transpose();
        if let Taken(_, count, errno) = message {
            flow.taken += u64::from(count);
            flow.write_error = flow.write_error.or(tamed(errno)?);
            return require(flow.taken <= flow.sent, "more bytes written than were sent")
                .map(|()| Heard::Taken(handle));
        }
        require(!flow.has_ended, "more of a stream after its end")?;
        if let End(_, errno) = message {
            flow.has_ended = true;
            return Ok(Heard::End(handle, tamed(errno)?));
        }
        require(
            (1..=flow.credit as usize).contains(&payload.len()),
            "more bytes than were asked for",
        )?;
        flow.credit -= payload.len() as u32;
        flow.received += payload.len() as u64;
        Ok(Heard::Data(handle))
    }
}

#[cfg(test)]
mod tests {
    use louver_protocol::line::{read_frame, write_frame};
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_frame_comes_back_whole_or_not_at_all(path: Vec<u8>, payload: Vec<u8>, cut: usize, limit in 0..200usize) {
            let (message, mut bytes) = (FromHost::Request(Request::List(path)), Vec::new());
            write_frame(&mut bytes, &message, &payload).unwrap();
            let limits = louver_protocol::line::Limits { payload: limit, ..LIMITS };
            let expected = (payload.len() <= limit).then_some((message, payload));
            prop_assert_eq!(read_frame(&bytes[..], limits).ok(), expected);
            prop_assert!(read_frame::<FromHost>(&bytes[..cut % bytes.len()], LIMITS).is_err());
        }

        #[test]
        fn a_stream_brings_no_more_than_was_asked_for(credit in 0..500u32, sizes in prop::collection::vec(0..200usize, 1..9)) {
            let mut conversation = Conversation::default();
            let handle = conversation.open().unwrap();
            conversation.flows.get_mut(&handle).unwrap().credit = credit;
            let mut left = credit as usize;
            for size in sizes {
                let is_heard = conversation.hear(FromGuest::Data(handle), &vec![0; size]).is_ok();
                prop_assert_eq!(is_heard, (1..=left).contains(&size));
                left -= if is_heard { size } else { 0 };
            }
        }

        #[test]
        fn a_read_fits_its_buffer_and_an_error_is_a_listed_one(count in 0..99u32, size in 0..99usize, errno in -9..200) {
            let request = Request::Read { handle: 3, offset: 0, count };
            prop_assert_eq!(check_reply(&request, Reply::Done, &vec![0; size]).is_ok(), size <= count as usize);
            if let Ok(reply) = check_reply(&request, Reply::Failed(errno), &[]) {
                prop_assert!(matches!(reply, Reply::Failed(it) if it == EIO || FILE_ERRORS.contains(&it)));
            }
        }
    }
}
