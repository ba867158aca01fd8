//! The messages between a ghost's proxy, in the guest, and the host.
//!
//! The proxy sends [`GREETING`] and a [`Hello`] with its command. From then on the host leads: it sends each
//! [`Request`] and gets a [`Reply`], and stream data flows both ways within a window. The host chooses every
//! [`Handle`], so the guest never names a descriptor. Postcard numbers variants by their order, so new ones go last.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::line::Limits;

/// A proxy's first message. Over a Unix socket a descriptor comes with it, which no relay of bytes passes on. So the
/// host can tell that the socket's credentials are the proxy's own.
pub const GREETING: (u32, u32) = (u32::from_le_bytes(*b"LGHO"), 3);
/// Holds the codes, apart by commas, with which a user claims what the host's operator has imported.
pub const CLAIM_VARIABLE: &str = "LOUVER_GHOST_CLAIM";
/// Below 1024, or any user of the host could answer guests while the daemon is down.
pub const VSOCK_PORT: u32 = 976;
pub const LIMITS: Limits = Limits {
    message: 256 << 10,
    payload: 1 << 20,
};
/// Of all arguments together.
pub const MAX_ARGUMENT_BYTES: usize = 128 << 10;
/// How much of a stream may be on its way.
pub const WINDOW: u32 = 1 << 20;
pub const CHUNK: usize = 256 << 10;
/// What a proxy may send of a new client's requests before it is asked for more.
pub const CLIENTS_CREDIT: u32 = 2 * CHUNK as u32;
/// The numbers of the descriptors, beside the standard three, that a ghost can have from its proxy's parent.
pub const INHERITABLE: std::ops::Range<i32> = 3..256;
/// How much of a sealed file's start a [`Reply::Digest`] carries.
pub const HEAD: usize = 64;

pub const SIGNALS: [i32; 7] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTERM,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGWINCH,
];

/// Each ioctl, and the bytes that it takes and gives. None of these structs has padding or a pointer.
pub const TERMINAL_CONTROLS: [(libc::Ioctl, usize, usize); 10] = [
    (libc::TCGETS, 0, 36),
    (libc::TCSETS, 36, 0),
    (libc::TCSETSW, 36, 0),
    (libc::TCSETSF, 36, 0),
    (libc::TCGETS2, 0, 44),
    (libc::TCSETS2, 44, 0),
    (libc::TCSETSW2, 44, 0),
    (libc::TCSETSF2, 44, 0),
    (libc::TIOCGWINSZ, 0, 8),
    (libc::TIOCSWINSZ, 8, 0),
];

/// The host's number for a file that the proxy holds open. 0 to 2 are the proxy's standard streams.
pub type Handle = u32;
pub type Bytes = Vec<u8>;
pub type Errno = i32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    pub device: u64,
    pub inode: u64,
    pub mode: u32,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    /// Of access, modification and change, in seconds and nanoseconds.
    pub times: [(i64, u32); 3],
    pub is_terminal: bool,
}

impl Status {
    pub fn is(&self, kind: libc::mode_t) -> bool {
        self.mode & libc::S_IFMT == kind
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub name: String,
    pub home: String,
    pub host_name: String,
}

/// Its payload is the environment, in which each `NAME=VALUE` ends in a NUL.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    pub command: Vec<Bytes>,
    pub terminal_type: Option<String>,
    pub directory: Bytes,
    pub user: User,
    pub umask: u32,
    pub standard: [Status; 3],
    /// The zone that /etc/localtime stands for, unless that is UTC or unknown.
    pub zone: Option<String>,
    /// The zones and locales, of those that are named, for which the guest has files.
    pub installed: Vec<String>,
    /// The proxy has a socket, whose clients the ghost is to serve.
    pub listens: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    Handle(Handle),
    Path { path: Bytes, follows: bool },
}

/// Where in a file a write goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Position {
    At(u64),
    End,
    /// That of a standard stream, which its shell shares.
    Own,
}

/// The part of a `struct flock` that means the same on both sides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RangeLock {
    pub kind: i16,
    /// SEEK_SET or SEEK_END.
    pub whence: i16,
    pub start: i64,
    pub length: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    Open {
        handle: Handle,
        path: Bytes,
        flags: u32,
        mode: u32,
    },
    Status(Target),
    Access {
        path: Bytes,
        mode: u32,
    },
    /// The payload of the answer has each name after its `d_type`, and before a zero.
    List(Bytes),
    ReadLink(Bytes),
    Read {
        handle: Handle,
        offset: u64,
        count: u32,
    },
    /// All of the payload.
    Write {
        handle: Handle,
        offset: u64,
    },
    Truncate {
        handle: Handle,
        size: u64,
    },
    Sync(Handle),
    Remove {
        path: Bytes,
        is_directory: bool,
    },
    Rename {
        from: Bytes,
        to: Bytes,
        replaces: bool,
    },
    Link {
        from: Bytes,
        to: Bytes,
    },
    MakeDirectory {
        path: Bytes,
        mode: u32,
    },
    ChangeMode(Target, u32),
    ChangeOwner(Target, u32, u32),
    /// As `utimensat` takes them.
    ChangeTimes(Target, [(i64, u32); 2]),
    Connect {
        handle: Handle,
        address: SocketAddr,
        is_datagram: bool,
    },
    SetOption {
        handle: Handle,
        level: i32,
        name: i32,
        value: i32,
    },
    Terminal {
        handle: Handle,
        control: u32,
    },
    /// Of a sealed file. The answer's payload is its start.
    Digest(Bytes),
    /// Answered by `Done` if the file is as it was when this was last asked, and otherwise by its `Status`.
    Changed(Handle),
    /// One write of the payload, which may fall short. Answered by `Written`.
    Put {
        handle: Handle,
        position: Position,
    },
    Allocate {
        handle: Handle,
        mode: u32,
        offset: u64,
        length: u64,
    },
    /// `flock`. No request for a lock waits.
    LockFile {
        handle: Handle,
        operation: i32,
    },
    /// With an owner, it is that ghost process's POSIX lock, and otherwise the handle's own. A test is answered by
    /// `Locked`, or by `Done` if nothing stands in the way.
    LockRange {
        handle: Handle,
        owner: Option<i32>,
        is_test: bool,
        lock: RangeLock,
    },
    /// Ends a process's POSIX locks on the file of that device and inode.
    Unlock {
        owner: i32,
        file: (u64, u64),
    },
    /// Makes a handle of a descriptor that the proxy was started with.
    Inherit {
        handle: Handle,
        number: i32,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Failed(Errno),
    Status(Status),
    /// With the socket's own address.
    Connected(SocketAddr),
    Digest([u8; 32]),
    /// So many bytes. `end` is where they end, after a write at the file's end.
    Written {
        count: u32,
        end: u64,
    },
    /// With its holder's process, or -1.
    Locked(RangeLock, i32),
    Inherited {
        status: Status,
        reads: bool,
        writes: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FromGuest {
    Reply(Reply),
    /// A payload that has been read from the stream.
    Data(Handle),
    End(Handle, Option<Errno>),
    /// So many bytes have been written to the stream, or lost to an error.
    Taken(Handle, u32, Option<Errno>),
    Signal(i32),
    /// A client has connected.
    Accepted(Handle),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Exited(u8),
    Killed(i32),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FromHost {
    Request(Request),
    /// A payload to write to the stream.
    Data(Handle),
    End(Handle),
    /// So many more bytes may be read from the stream.
    Want(Handle, u32),
    Close(Handle),
    /// What is protected.
    Started(String),
    Warning(String),
    /// With how much of its standard input the program has read.
    Ended(Ending, u64),
    Refused(String),
    /// Only a guest that has rebooted answers, with a reset.
    Ping,
    /// The ghost has read all that it was sent of this pipe. The proxy takes that out of the pipe, and sends up to
    /// `CHUNK` more without taking it out, so that what the ghost never reads is left for the pipe's next reader.
    Peek(Handle),
    /// The VM has as many launches as it may. The proxy connects again.
    Busy,
    /// One read of a pipe, of up to so many bytes.
    Take(Handle, u32),
    /// The ghost is ready for one more client, who gets this handle.
    Accept(Handle),
}
