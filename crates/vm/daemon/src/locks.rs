//! The file locks under `/run/louver` by which the daemon, libvirt's hook and the operator's commands keep from undoing
//! each other's work. They are separate processes, and any may die, so each lock lasts only until its file is dropped.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

use rustix::fs::{FlockOperation, fcntl_lock, flock};
use rustix::io::Errno;
use rustix::process::{Flock, FlockType, fcntl_getlk};

use crate::{Error, Result};

pub const RUNTIME: &str = "/run/louver";
const DAEMON: &str = "daemon.lock";
const TURNS: &str = "turns.lock";

fn open(name: &str) -> Result<File> {
    let opened = louver_service::open_lock(&Path::new(RUNTIME).join(name));
    opened.map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => louver_vm::Error::Privilege.into(),
        _ => Error::at(RUNTIME)(error),
    })
}

fn lock(name: &str, operation: FlockOperation) -> Result<File> {
    let file = open(name)?;
    flock(&file, operation).map_err(|error| Error::at(RUNTIME)(error.into()))?;
    Ok(file)
}

/// Takes the lock that shows that a daemon runs. It is a POSIX lock, since others can test for those without taking
/// them.
pub fn be_the_only_daemon() -> Result<File> {
    let file = open(DAEMON)?;
    match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
        Ok(()) => Ok(file),
        Err(Errno::AGAIN | Errno::ACCESS) => Err(Error::Running),
        Err(error) => Err(Error::at(RUNTIME)(error.into())),
    }
}

/// The daemon itself must not ask: closing the file would end its lock. Only root can see it.
pub fn is_daemon_running() -> bool {
    let holder =
        |file| -> io::Result<_> { Ok(fcntl_getlk(file, &Flock::from(FlockType::WriteLock))?) };
    (File::open(Path::new(RUNTIME).join(DAEMON)).and_then(holder)).is_ok_and(|lock| lock.is_some())
}

/// Keeps the daemon from turning arming off between a hook's wish and its own turning it on,
/// and either from turning it on again after a stand-down.
pub fn lock_arming() -> Result<File> {
    lock("arming.lock", FlockOperation::LockExclusive)
}

/// A keeper (the daemon's thread for a VM) holds this from before it reads its VM's rule until it has acted on it.
pub fn take_turn() -> Result<File> {
    lock(TURNS, FlockOperation::LockShared)
}

/// Waits until no keeper is still acting on an earlier rule.
pub fn await_turns() -> Result<File> {
    lock(TURNS, FlockOperation::LockExclusive)
}
