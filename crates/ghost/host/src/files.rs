//! Helpers for the store's files: directories and files that only their owner can open, atomic replacement, JSON that
//! carries a format number, and `flock` locks.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use louver_service::sync_parent;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::{Doing, refuse};

pub const FORMAT: u32 = 1;

pub fn private_file() -> fs::OpenOptions {
    let mut options = File::options();
    options.create(true).write(true).mode(0o600);
    options
}

pub fn make_directory(path: &Path) -> Result<()> {
    let made = || {
        for each in Vec::from_iter(path.ancestors().take_while(|it| !it.exists()))
            .into_iter()
            .rev()
        {
            DirBuilder::new().recursive(true).mode(0o700).create(each)?;
            sync_parent(each)?;
        }
        io::Result::Ok(())
    };
    made().doing(format_args!("make {path:?}"))
}

/// Replaces a private file atomically. The caller must hold a lock that keeps other writers of this path out.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    louver_service::replace(path, bytes, 0o600).doing(format_args!("write {path:?}"))
}

pub fn read_if_there(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => read.map(Some).doing(format_args!("read {path:?}")),
    }
}

pub fn from_json<T: DeserializeOwned>(path: &Path, bytes: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    match serde_json::from_slice(bytes).doing(format_args!("read {path:?}"))? {
        Versioned { format: FORMAT } => {
            serde_json::from_slice(bytes).doing(format_args!("read {path:?}"))
        }
        Versioned { format } => {
            refuse!("{path:?} is in format {format}, and this louver reads format {FORMAT}")
        }
    }
}

pub fn to_json(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).doing("write JSON")
}

/// The names in a directory, in order.
pub fn names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names =
        Vec::from_iter(entries.filter_map(|entry| entry.file_name().into_string().ok()));
    names.sort();
    names
}

/// Returns whether it got the lock, if it is not to wait.
pub fn flock(file: &File, operation: rustix::fs::FlockOperation) -> bool {
    rustix::fs::flock(file, operation).is_ok()
}

pub fn open_lock(path: &Path) -> Result<File> {
    private_file()
        .open(path)
        .doing(format_args!("open {path:?}"))
}

pub fn is_locked(path: &Path) -> bool {
    File::open(path)
        .is_ok_and(|file| !flock(&file, rustix::fs::FlockOperation::NonBlockingLockExclusive))
}
