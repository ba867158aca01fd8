//! The *view* that a program gets of a library's data directory: a FUSE file system, mounted over it, that shows names
//! and attributes but no contents. A helper process serves it, as the library's user.
//!
//! The kernel caches nothing and asks each time, so every name, size and time is the real one at that moment. Whatever
//! would read or change a file fails with EACCES.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io::Result;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use fuser::{
    AccessFlags, BsdFileFlags, Config, Errno, FileAttr, FileHandle, FileType, Filesystem,
    FopenFlags, Generation, INodeNo, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate,
    ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs, Request, Session,
    SessionACL, TimeOrNow,
};
use rustix::process::{getegid, geteuid};

use super::PLAIN;
use super::tree::Tree;

const DEVICE: &str = "/dev/fuse";
/// What libfuse lists for a file that has no number yet. libc would skip an entry with 0.
const UNKNOWN_NUMBER: INodeNo = INodeNo(0xffff_ffff);

pub struct View {
    device: File,
    tree: Tree,
}

/// What the kernel holds of the view. It knows a path by a number.
#[derive(Default)]
struct Known {
    /// Each with how often the kernel has looked it up, and not yet forgotten it.
    paths: HashMap<u64, (PathBuf, u64)>,
    numbers: HashMap<PathBuf, u64>,
    /// The entries of each open directory, as they were when it was last read from its start.
    listings: HashMap<u64, Vec<(OsString, FileType)>>,
    last_number: u64,
}

struct Server {
    tree: Tree,
    known: Mutex<Known>,
}

fn open_device() -> Result<File> {
    File::options().read(true).write(true).open(DEVICE)
}

pub fn is_available() -> bool {
    open_device().is_ok()
}

impl View {
    pub fn mount(path: &Path) -> Result<Self> {
        let view = Self {
            device: open_device()?,
            tree: Tree::at(path)?,
        };
        let (device, uid, gid) = (view.device.as_raw_fd(), geteuid(), getegid());
        let options =
            format!("fd={device},rootmode=40000,user_id={uid},group_id={gid},allow_other");
        rustix::mount::mount(
            "louver",
            path,
            "fuse",
            PLAIN,
            &*std::ffi::CString::new(options)?,
        )?;
        Ok(view)
    }

    pub fn descriptors(&self) -> [RawFd; 2] {
        [self.device.as_raw_fd(), self.tree.descriptor()]
    }

    /// Starts a thread that serves the view.
    pub fn serve(self) -> Result<()> {
        let known = Known {
            paths: [(INodeNo::ROOT.0, (PathBuf::new(), 1))].into(),
            last_number: INodeNo::ROOT.0,
            ..Known::default()
        };
        let server = Server {
            tree: self.tree,
            known: known.into(),
        };
        let session = Session::from_fd(
            server,
            self.device.into(),
            SessionACL::All,
            Config::default(),
        )?;
        std::thread::Builder::new()
            .spawn(|| session.run())
            .map(drop)
    }
}

fn attributes(ino: INodeNo, real: &Metadata) -> FileAttr {
    let time = |known: Result<SystemTime>| known.unwrap_or(SystemTime::UNIX_EPOCH);
    let changed = Duration::new(
        real.ctime().try_into().unwrap_or(0),
        real.ctime_nsec() as u32,
    );
    // A FIFO is shown as a regular file, since the kernel would open it by itself, without asking us.
    let kind = FileType::from_std(real.file_type()).filter(|it| *it != FileType::NamedPipe);
    FileAttr {
        ino,
        size: real.len(),
        blocks: real.blocks(),
        atime: time(real.accessed()),
        mtime: time(real.modified()),
        ctime: SystemTime::UNIX_EPOCH + changed,
        crtime: time(real.created()),
        kind: kind.unwrap_or(FileType::RegularFile),
        perm: real.mode() as u16 & 0o7777,
        nlink: real.nlink() as u32,
        uid: real.uid(),
        gid: real.gid(),
        rdev: 0,
        blksize: real.blksize() as u32,
        flags: 0,
    }
}

impl Server {
    fn known(&self) -> MutexGuard<'_, Known> {
        louver_sys::lock(&self.known)
    }

    fn path(&self, number: INodeNo) -> Result<PathBuf> {
        let path = self
            .known()
            .paths
            .get(&number.0)
            .map(|(path, _)| path.clone());
        path.ok_or_else(|| louver_sys::errno(libc::ESTALE))
    }

    fn real_attributes(&self, number: INodeNo) -> Result<Metadata> {
        self.tree.attributes(&self.path(number)?)
    }

    fn look_up(&self, parent: INodeNo, name: &OsStr) -> Result<FileAttr> {
        let path = self.path(parent)?.join(name);
        let (real, known) = (self.tree.attributes(&path)?, &mut *self.known());
        let number = *known.numbers.entry(path.clone()).or_insert_with(|| {
            known.last_number += 1;
            known.last_number
        });
        known.paths.entry(number).or_insert((path, 0)).1 += 1;
        Ok(attributes(INodeNo(number), &real))
    }

    fn list(&self, directory: INodeNo) -> Result<Vec<(OsString, FileType)>> {
        let path = self.path(directory)?;
        let typed = self.tree.list(&path)?.into_iter().filter_map(|name| {
            let own = if name == ".." {
                path.clone()
            } else {
                path.join(&name)
            };
            Some((
                name,
                attributes(UNKNOWN_NUMBER, &self.tree.attributes(&own).ok()?).kind,
            ))
        });
        Ok(typed.collect())
    }
}

/// Operations that fail with EACCES, each with the types of its arguments and of its reply.
macro_rules! deny {
($($name:ident($($argument:ty),*) -> $reply:ty;)*) => {$(
fn $name(&self, _: &Request, $(_: $argument,)* reply: $reply) {
reply.error(Errno::EACCES);
}
)*};
}

impl Filesystem for Server {
    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match self.look_up(parent, name) {
            Ok(found) => reply.entry(&Duration::ZERO, &found, Generation(0)),
            Err(error) => reply.error(error.into()),
        }
    }

    fn forget(&self, _: &Request, number: INodeNo, lookups: u64) {
        let known = &mut *self.known();
        if let Some((path, left)) = known.paths.get_mut(&number.0) {
            *left = left.saturating_sub(lookups);
            if *left == 0 {
                known.numbers.remove(path);
                known.paths.remove(&number.0);
            }
        }
    }

    fn getattr(&self, _: &Request, number: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.real_attributes(number) {
            Ok(real) => reply.attr(&Duration::ZERO, &attributes(number, &real)),
            Err(error) => reply.error(error.into()),
        }
    }

    fn readlink(&self, _: &Request, number: INodeNo, reply: ReplyData) {
        match self
            .path(number)
            .and_then(|path| self.tree.link_target(&path))
        {
            Ok(target) => reply.data(&target),
            Err(error) => reply.error(error.into()),
        }
    }

    /// Programs ask this of a path before they hand it to the library, which can read and write it.
    fn access(&self, _: &Request, number: INodeNo, wanted: AccessFlags, reply: ReplyEmpty) {
        match self.real_attributes(number) {
            Ok(real) if real.is_dir() || !wanted.contains(AccessFlags::X_OK) => reply.ok(),
            Ok(_) => reply.error(Errno::EACCES),
            Err(error) => reply.error(error.into()),
        }
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let mut known = self.known();
        known.last_number += 1;
        reply.opened(FileHandle(known.last_number), FopenFlags::empty());
    }

    fn readdir(
        &self,
        _: &Request,
        directory: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        if offset == 0 {
            match self.list(directory) {
                Ok(entries) => self.known().listings.insert(handle.0, entries),
                Err(error) => return reply.error(error.into()),
            };
        }
        let known = self.known();
        let rest = known
            .listings
            .get(&handle.0)
            .and_then(|all| all.get(offset as usize..));
        for ((name, kind), next) in rest.into_iter().flatten().zip(offset + 1..) {
            if reply.add(UNKNOWN_NUMBER, next, *kind, name) {
                break;
            }
        }
        reply.ok();
    }

    fn releasedir(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        self.known().listings.remove(&handle.0);
        reply.ok();
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        match self.tree.space() {
            Ok(it) => reply.statfs(
                it.f_blocks,
                it.f_bfree,
                it.f_bavail,
                it.f_files,
                it.f_ffree,
                it.f_bsize as u32,
                it.f_namemax as u32,
                it.f_frsize as u32,
            ),
            Err(error) => reply.error(error.into()),
        }
    }

    deny! {
        open(INodeNo, OpenFlags, bool) -> ReplyOpen;
        create(INodeNo, &OsStr, u32, u32, i32, bool, Owner) -> ReplyCreate;
        mknod(INodeNo, &OsStr, u32, u32, u32, Owner) -> ReplyEntry;
        mkdir(INodeNo, &OsStr, u32, u32, Owner) -> ReplyEntry;
        symlink(INodeNo, &OsStr, &Path, Owner) -> ReplyEntry;
        link(INodeNo, INodeNo, &OsStr) -> ReplyEntry;
        unlink(INodeNo, &OsStr) -> ReplyEmpty;
        rmdir(INodeNo, &OsStr) -> ReplyEmpty;
        rename(INodeNo, &OsStr, INodeNo, &OsStr, RenameFlags, Option<Owner>) -> ReplyEmpty;
        setattr(
            INodeNo, Option<u32>, Option<u32>, Option<u32>, Option<u64>, Option<TimeOrNow>, Option<TimeOrNow>,
            Option<SystemTime>, Option<FileHandle>, Option<SystemTime>, Option<SystemTime>, Option<SystemTime>,
            Option<BsdFileFlags>, bool
        ) -> ReplyAttr;
    }
}
