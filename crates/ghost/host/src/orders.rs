//! The messages between the ghost daemon and its workers, which go over Unix sockets.
//!
//! Each worker has one socket, its *door*. Through that the daemon sends a [`Setup`], an [`Unseal`], and then an
//! [`Order`] to start each launch or to pass it a [`Wish`]. Each launch has a further socket, its *line*, on which the
//! worker sends a [`Report`] and the daemon answers.

use std::io::{self, Result};
use std::os::fd::{BorrowedFd, OwnedFd};

use louver_protocol::line::{Limits, Line};
use louver_protocol::wire::{Bytes, Ending, Hello, User};
use louver_sys::passing;
use serde::{Deserialize, Serialize};

use crate::layout::Tree;
use crate::manifest::Descriptor;
use crate::sealed::{self, Key};

pub const TO_WORKER: Limits = Limits {
    message: 64 << 20,
    payload: sealed::MAX_BYTES,
};
pub const TO_DAEMON: Limits = Limits {
    message: 64 << 10,
    payload: sealed::MAX_BYTES,
};

/// Followed by the directory of enrolled files.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub manifest: String,
    pub tree: Tree,
    pub user: User,
}

/// How a worker answers a [`Setup`], and then an [`Unseal`].
pub type Readiness = std::result::Result<(), String>;

/// Sent only once the worker has verified its files. The payload is the sealed file, if there is one yet.
#[derive(Serialize, Deserialize)]
pub struct Unseal(pub Option<Key>);

#[derive(Serialize, Deserialize)]
pub struct Surroundings {
    /// The program's whole environment, each as `NAME=VALUE`.
    pub variables: Vec<Bytes>,
    /// The host's files of the zone and the locales that it names.
    pub files: Vec<(std::path::PathBuf, serde_bytes::ByteBuf)>,
}

#[derive(Serialize, Deserialize)]
pub struct Start {
    pub id: u64,
    /// With the command as the manifest has spelt it.
    pub hello: Hello,
    pub use_index: usize,
    pub descriptors: Vec<Descriptor>,
    pub is_guest_behind: bool,
    pub needs_seat: bool,
    pub surroundings: Surroundings,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Followed by the proxy's socket, the launch's line, and its swap file.
    Start(Box<Start>),
    /// For the launch of this id.
    Wish(u64, Wish),
}

#[derive(Serialize, Deserialize)]
pub enum Wish {
    /// The launch is to swap out so many pages. The daemon names a count, and never a page.
    Squeeze(u64),
    /// This party is to give up its class of the cache.
    Leave(u64),
    /// This party has not given up its class in time, so its launch is to end.
    Evict(u64),
}

/// Whether a party has its class, or else why it never will.
pub type Seating = std::result::Result<bool, String>;

#[derive(Serialize, Deserialize)]
pub enum Report {
    /// Answered by a [`Grant`].
    Charge(u64),
    Release(u64),
    /// How many pages its swap file is to hold. Answered by whether it may.
    Swap(u64),
    /// Answered by a [`Seating`].
    Seat {
        party: u64,
        threads: Vec<i32>,
    },
    Vacate {
        party: u64,
        will_return: bool,
    },
    /// The payload is the next sealed file. Answered by a [`Readiness`].
    Store,
    /// Answered by the sealed file, as a payload.
    Load,
    /// The guest has the sealed file of this digest.
    Delivered(blake3::Hash),
    /// A client of an agent's wants this. Answered by a [`Permission`].
    Use(Usage),
    /// Asks again for a permission that was `Pending`.
    Await(u64),
    Note(Note, String),
    /// None if the proxy has gone or lied.
    Ended(Option<Ending>),
}

/// One use of a group's secrets, which counts against its rate and may need its owner's approval.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Usage {
    pub action: String,
    /// As its protocol names it. For a launch, it is the program.
    pub key: String,
}

#[derive(Serialize, Deserialize)]
pub enum Permission {
    Decided(Readiness),
    /// The approver is being asked. Meanwhile the line is free for other reports.
    Pending(u64),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Note {
    Denied,
    Failed,
    Swapped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Grant {
    Granted,
    /// Others have been told to make room.
    Wait,
    Never,
}

pub fn send_files(line: &Line, files: &[BorrowedFd]) -> Result<()> {
    passing::send(line, &[0], files)
}

pub fn receive_files<const N: usize>(line: &Line) -> Result<[OwnedFd; N]> {
    let (_, files) = passing::receive(line, &mut [0])?;
    files
        .try_into()
        .map_err(|_| io::Error::other("the daemon's descriptors did not arrive"))
}

pub fn bytes_of(path: &std::path::Path) -> Bytes {
    path.as_os_str().as_encoded_bytes().into()
}
