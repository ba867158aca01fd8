//! A directory that is reached by a descriptor, and so stays in reach once something is mounted over it. `fuse` and
//! `mirror`, which show the program the names in a library's data, read the real directory through one: only its names
//! and attributes, never what a file holds. `mirror` also writes its own tmpfs through one.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io::Result;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, Dir, Mode, OFlags, ResolveFlags, StatVfs};

pub struct Tree(OwnedFd);

/// Paths count from its top, which is the empty one.
impl Tree {
    /// Opens the directory, which must be done before anything is mounted over it.
    pub fn at(path: &Path) -> Result<Self> {
        Ok(Self(fs::open(
            path,
            OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )?))
    }

    pub fn of_mount(mount: OwnedFd) -> Self {
        Self(mount)
    }

    pub fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    /// It follows no link, so a directory that has just been replaced by one cannot lead out of the tree.
    pub fn open(&self, path: &Path, flags: OFlags) -> Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let within = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let path = if path.as_os_str().is_empty() {
            Path::new(".")
        } else {
            path
        };
        Ok(fs::openat2(&self.0, path, flags, Mode::empty(), within)?.into())
    }

    pub fn attributes(&self, path: &Path) -> Result<Metadata> {
        self.open(path, OFlags::PATH)?.metadata()
    }

    pub fn link_target(&self, path: &Path) -> Result<Vec<u8>> {
        Ok(fs::readlinkat(self.open(path, OFlags::PATH)?, "", Vec::new())?.into_bytes())
    }

    /// The names in a directory, with `.` and `..`.
    pub fn list(&self, path: &Path) -> Result<Vec<OsString>> {
        let entries = Dir::new(self.open(path, OFlags::DIRECTORY)?)?;
        let named = entries
            .map(|entry| entry.map(|it| OsStr::from_bytes(it.file_name().to_bytes()).into()));
        Ok(named.collect::<rustix::io::Result<_>>()?)
    }

    pub fn space(&self) -> Result<StatVfs> {
        Ok(fs::fstatvfs(&self.0)?)
    }
}
