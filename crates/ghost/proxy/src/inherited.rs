//! The descriptors that the proxy was started with, beside the standard three. A ghost gets those that its command names,
//! and systemd passes an agent's socket so.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::os::fd::{FromRawFd, OwnedFd};

use louver_protocol::wire::INHERITABLE;

pub type Inherited = BTreeMap<i32, OwnedFd>;

/// Takes those that are open and have no FD_CLOEXEC, and gives them that.
pub fn take() -> Inherited {
    // SAFETY: `fcntl` with these commands takes no pointer. This program opens all its own descriptors with FD_CLOEXEC,
    // so one without it is inherited, and has no owner yet. It then has that flag, and so is not taken twice.
    let take_one = |number| unsafe {
        let is_inherited = libc::fcntl(number, libc::F_GETFD) == 0
            && libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) == 0;
        is_inherited.then(|| (number, OwnedFd::from_raw_fd(number)))
    };
    INHERITABLE.filter_map(take_one).collect()
}
