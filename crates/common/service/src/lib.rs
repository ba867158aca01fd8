//! What Louver's daemons share: raising the limit on descriptors, giving up root, opening a lock file, and replacing a
//! file atomically. `journal` is their log, and `helper` starts their helper processes.

pub mod helper;
pub mod journal;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::process::{Gid, Resource, Rlimit, Uid, getrlimit, setrlimit};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

/// Raises the soft limit on open files to the hard one, since a daemon holds several descriptors for each VM.
pub fn allow_many_files() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
}

/// Changes to user `id` and the group of the same number, for good. The process must have one thread, since these calls
/// change only the calling thread's credentials.
pub fn become_user(id: u32) -> io::Result<()> {
    let (user, group) = (Uid::from_raw(id), Gid::from_raw(id));
    set_thread_groups(&[])?;
    set_thread_res_gid(group, group, group)?;
    Ok(set_thread_res_uid(user, user, user)?)
}

/// Opens a file to be locked, and makes it and its directory if need be. Whoever can open it can hold it, so only its
/// owner may.
pub fn open_lock(path: &Path) -> io::Result<File> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    (File::options().create(true).append(true).mode(0o600)).open(path)
}

pub fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

/// Replaces a file's contents whole or not at all, even over a power cut. A path must have one writer at a time, since
/// the temporary file's name is fixed.
pub fn replace(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let (partial, mut options) = (path.with_extension("part"), File::options());
    let mut file = (options.create(true).write(true).truncate(true).mode(mode)).open(&partial)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(partial, path)?;
    sync_parent(path)
}
