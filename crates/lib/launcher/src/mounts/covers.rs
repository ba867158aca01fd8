//! A *cover* is a file of ours that is mounted over another: a stub, which forwards calls, over a protected library, or
//! an unreadable file over one that the program must not have. This module mounts covers, and keeps them there.
//!
//! An upgrade renames a new file over the old, and the kernel then drops every mount on the old one. So a helper
//! process, in `keep_on`, watches the directories and covers each new file: while it still has its temporary name, if
//! it can, since a mount moves along with a rename.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use louver_crossing::say;
use rustix::fs::inotify::{self, ReadFlags, WatchFlags};
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};
use rustix::mount::{self, MountFlags, UnmountFlags};

use super::{PLAIN, WORKSHOP};
use crate::error::Doing;
use crate::{Result, locate};

pub enum Contents {
    /// With the library's soname.
    Stub(Vec<u8>, Option<String>),
    /// The file itself, which can then be run and not read.
    UnreadableCopy,
    Nothing,
}

pub struct Cover {
    /// The paths by which the file is found. Each may be a link, and may come to lead to another file.
    names: Vec<PathBuf>,
    contents: Contents,
}

fn mount_file(over: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let path = Path::new(WORKSHOP).join("cover");
    mount::mount("louver", WORKSHOP, "tmpfs", PLAIN, None)?;
    let mounted = File::create_new(&path).and_then(|mut file| {
        file.write_all(bytes)?;
        rustix::fs::fchmod(file, mode.into())?;
        mount::mount_remount(WORKSHOP, PLAIN | MountFlags::RDONLY, "")?;
        Ok(mount::mount_bind(&path, over)?)
    });
    mount::unmount(WORKSHOP, UnmountFlags::DETACH)?;
    mounted
}

fn is_bare(path: &Path) -> bool {
    statx(CWD, path, AtFlags::empty(), StatxFlags::TYPE)
        .is_ok_and(|it| !it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// What the names of a library's versions, and of their temporary files, have in common.
fn stem(path: &Path) -> &[u8] {
    let name = path.file_name().unwrap_or_default().as_bytes();
    &name[..memchr::memmem::find(name, b".so").unwrap_or(name.len())]
}

impl Cover {
    pub fn new(names: &[PathBuf], contents: Contents) -> Self {
        Self {
            names: names.into(),
            contents,
        }
    }

    fn mount_over(&self, path: &Path) -> Result<()> {
        let mounted = match &self.contents {
            Contents::Stub(bytes, _) => mount_file(path, bytes, 0o555),
            Contents::UnreadableCopy => mount_file(path, &locate::read(path)?, 0o111),
            Contents::Nothing => mount_file(path, &[], 0),
        };
        mounted.doing(format_args!("mount a file over {path:?}"))
    }

    /// Its names, and the files that they lead to now.
    fn paths(&self) -> Vec<PathBuf> {
        let targets = self.names.iter().flat_map(|name| name.canonicalize());
        Vec::from_iter(targets.chain(self.names.iter().cloned()))
    }

    /// Watches each directory on the way to the file, since an upgrade may replace a whole tree.
    fn watch(&self, changes: &OwnedFd) {
        let events =
            WatchFlags::CREATE | WatchFlags::MOVED_TO | WatchFlags::ONLYDIR | WatchFlags::MASK_ADD;
        for path in self.paths() {
            for (depth, directory) in path.ancestors().skip(1).enumerate() {
                let written = if depth == 0 {
                    WatchFlags::CLOSE_WRITE
                } else {
                    WatchFlags::empty()
                };
                // It may be missing in the middle of an upgrade, and then its parent reports its return.
                let _ = inotify::add_watch(changes, directory, events | written);
            }
        }
    }

    pub fn put_on(&self, changes: &OwnedFd) -> Result<()> {
        self.watch(changes);
        let files = HashSet::<_>::from_iter(self.names.iter().flat_map(|name| name.canonicalize()));
        files.iter().try_for_each(|path| self.mount_over(path))
    }

    /// Whether a file of that name, beside the library's, is its next version.
    fn is_successor(&self, path: &Path) -> bool {
        let Contents::Stub(_, soname) = &self.contents else {
            return false;
        };
        let is_staged = |own: &PathBuf| path.with_extension("") == *own;
        path.is_file()
            && match soname {
                Some(_) => locate::read_library(path).is_ok_and(|it| it.soname == *soname),
                None => self.paths().iter().any(is_staged),
            }
    }

    /// Covers any new file, after one of that name has appeared in a watched directory. With no name, any may have.
    fn renew(&self, appeared: Option<&OsStr>, changes: &OwnedFd) -> Result<()> {
        let paths = self.paths();
        if let Some(name) = appeared {
            let related = paths
                .iter()
                .filter(|path| memchr::memmem::find(name.as_bytes(), stem(path)).is_some());
            for path in related.map(|path| path.with_file_name(name)) {
                if is_bare(&path) && self.is_successor(&path) {
                    // It may have its final name by now, of which an event follows.
                    let _ = self.mount_over(&path);
                }
            }
            if !paths
                .iter()
                .flat_map(|path| path.iter())
                .any(|part| part == name)
            {
                return Ok(());
            }
        }
        self.watch(changes);
        (self.names.iter().filter(|name| is_bare(name))).try_for_each(|name| self.mount_over(name))
    }
}

/// Renews the covers until the file system that marks the program's namespace is unmounted. `end` is that one's watch.
pub fn keep_on(covers: &[Cover], changes: &OwnedFd, end: i32) -> Result<()> {
    let mut room = [MaybeUninit::uninit(); 1 << 14];
    let mut events = inotify::Reader::new(changes, &mut room);
    loop {
        let event = events.next().doing("watch the libraries' files")?;
        if event.wd() == end && event.events().contains(ReadFlags::UNMOUNT) {
            return Ok(());
        }
        let name = event.file_name().map(|it| OsStr::from_bytes(it.to_bytes()));
        for cover in covers {
            if let Err(error) = cover.renew(name, changes) {
                say(format_args!(
                    "{error}; programs that start from now on may find it unprotected"
                ));
            }
        }
    }
}
