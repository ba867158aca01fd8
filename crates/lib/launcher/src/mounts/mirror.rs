//! The view that a program gets of a library's data directory where the launcher may not use FUSE: a read-only tmpfs,
//! mounted over it, in which each file has a *twin* with its name, size and times, no contents and no permissions.
//!
//! A helper process, the *server*, keeps the twins true by inotify, and so lags behind. The library's side therefore
//! waits at a `Barrier` before it returns to its caller, who then sees all that the call has changed.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Read, Result, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use louver_crossing::{control, say};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{self, AtFlags, CWD, Mode, OFlags, Timespec, Timestamps};
use rustix::io::{Errno, retry_on_intr};
use rustix::mount::{self, MountFlags, OpenTreeFlags};

use super::PLAIN;
use super::tree::Tree;
use crate::rights::User;

const EVENTS: WatchFlags = (WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE))
.union(
    WatchFlags::MODIFY
        .union(WatchFlags::ATTRIB)
        .union(WatchFlags::CLOSE_WRITE),
);
/// The server's answer at a barrier, unless it has a problem to tell.
const UP_TO_DATE: &str = "+";
/// The most events that one round takes, which is all that the kernel queues by default.
const MAX_EVENTS: usize = 1 << 14;

/// The server's inotify instance, a counter that is readable while the server applies what it has read from that,
/// and a socket to the server.
pub struct Barrier(pub [OwnedFd; 3]);

struct Mirror {
    real: Tree,
    /// A mount of the tmpfs that is not read-only, and that no path leads to.
    twins: Tree,
}

pub struct Mirrors {
    all: Vec<Mirror>,
    barrier: Barrier,
    requests: OwnedFd,
    /// For each watch, the directories that it stands for: a mirror's number, and a path in that.
    watched: HashMap<i32, BTreeSet<(usize, PathBuf)>>,
}

impl Barrier {
    /// Returns when the twins show every change that was made before.
    pub fn pass(&self) -> Result<()> {
        let (mut ours, theirs) = io::pipe()?;
        control::send(&self.0[2], b"+", Some(theirs.as_fd()))?;
        drop(theirs);
        let mut answer = String::new();
        ours.read_to_string(&mut answer)?;
        match &answer[..] {
            UP_TO_DATE => Ok(()),
            "" => Err(io::Error::other("its helper has ended")),
            _ => Err(io::Error::other(answer)),
        }
    }

    /// The same, for one system call if nothing has changed. The server itself reports what it cannot show.
    pub fn pass_if_behind(&self) {
        // In this order: the server sets the counter before it takes events off the queue.
        let mut signs = [&self.0[0], &self.0[1]].map(|it| PollFd::new(it, PollFlags::IN));
        if poll(&mut signs, Some(&Timespec::default())) != Ok(0) {
            let _ = self.pass();
        }
    }
}

/// None if the work has failed because its file is no longer there.
fn unless_gone<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome.as_ref().map_err(io::Error::raw_os_error) {
        Err(Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP)) => Ok(None),
        _ => outcome.map(Some),
    }
}

fn names(tree: &Tree, directory: &Path) -> Result<Vec<PathBuf>> {
    let all = tree
        .list(directory)?
        .into_iter()
        .filter(|name| name != "." && name != "..");
    Ok(all.map(|name| directory.join(name)).collect())
}

impl Mirror {
    /// A twin's directory, and its name in that.
    fn place<'a>(&self, path: &'a Path) -> Result<(File, &'a OsStr)> {
        let directory = self.twins.open(
            path.parent().unwrap_or(path),
            OFlags::PATH | OFlags::DIRECTORY,
        )?;
        Ok((directory, path.file_name().unwrap_or(".".as_ref())))
    }

    fn remove(&self, path: &Path, twin: &Metadata) -> Result<()> {
        let (directory, name) = self.place(path)?;
        if twin.is_dir() {
            fs::chmodat(&directory, name, Mode::RWXU, AtFlags::empty())?;
            names(&self.twins, path)?
                .iter()
                .try_for_each(|inner| self.remove(inner, &self.twins.attributes(inner)?))?;
        }
        Ok(fs::unlinkat(
            directory,
            name,
            if twin.is_dir() {
                AtFlags::REMOVEDIR
            } else {
                AtFlags::empty()
            },
        )?)
    }

    fn fits(&self, path: &Path, real: &Metadata, twin: &Metadata) -> bool {
        let target = |tree: &Tree| tree.link_target(path).ok();
        (real.is_dir(), real.is_symlink()) == (twin.is_dir(), twin.is_symlink())
            && (!real.is_symlink() || target(&self.real) == target(&self.twins))
    }

    /// Makes one twin as its file is now. Returns whether that is a directory.
    fn copy(&self, path: &Path) -> Result<bool> {
        let real = unless_gone(self.real.attributes(path))?;
        let mut twin = self.twins.attributes(path).ok();
        if let Some(stale) = twin.take_if(|twin| {
            real.as_ref()
                .is_none_or(|real| !self.fits(path, real, twin))
        }) {
            self.remove(path, &stale)?;
        }
        let Some(real) = real else { return Ok(false) };
        let (directory, name) = self.place(path)?;
        match twin {
            None if real.is_dir() => fs::mkdirat(&directory, name, Mode::RWXU)?,
            None if real.is_symlink() => {
                fs::symlinkat(self.real.link_target(path)?, &directory, name)?
            }
            None => fs::mknodat(
                &directory,
                name,
                fs::FileType::RegularFile,
                Mode::empty(),
                0,
            )?,
            Some(_) => {}
        }
        if real.is_file() && twin.map_or(0, |it| it.len()) != real.len() {
            // The program's mount is read-only, so this moment's permission gives it nothing.
            fs::chmodat(&directory, name, Mode::WUSR, AtFlags::empty())?;
            let file = self.twins.open(path, OFlags::WRONLY)?;
            fs::fchmod(&file, Mode::empty())?;
            file.set_len(real.len())?;
        }
        let times = Timestamps {
            last_access: Timespec {
                tv_sec: real.atime(),
                tv_nsec: real.atime_nsec(),
            },
            last_modification: Timespec {
                tv_sec: real.mtime(),
                tv_nsec: real.mtime_nsec(),
            },
        };
        fs::utimensat(directory, name, &times, AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(real.is_dir())
    }
}

impl Mirrors {
    pub fn new() -> Result<Self> {
        let (line, requests) = control::pair()?;
        let changes = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let barrier = Barrier([changes, eventfd(0, EventfdFlags::CLOEXEC)?, line]);
        Ok(Self {
            all: Vec::new(),
            barrier,
            requests,
            watched: HashMap::new(),
        })
    }

    pub fn barrier(&self) -> Result<Barrier> {
        let [changes, is_busy, line] = &self.barrier.0;
        Ok(Barrier([
            changes.try_clone()?,
            is_busy.try_clone()?,
            line.try_clone()?,
        ]))
    }

    pub fn descriptors(&self) -> Vec<RawFd> {
        let trees = self
            .all
            .iter()
            .flat_map(|it| [it.real.descriptor(), it.twins.descriptor()]);
        trees
            .chain(
                self.barrier
                    .0
                    .iter()
                    .chain([&self.requests])
                    .map(AsRawFd::as_raw_fd),
            )
            .collect()
    }

    /// `server` is whom the server will run as, if not as this process.
    pub fn mount(&mut self, path: &Path, server: Option<&User>) -> Result<()> {
        let real = Tree::at(path)?;
        let owner = server.map_or(String::new(), |user| format!(",uid={}", user.uid));
        mount::mount(
            "louver",
            path,
            "tmpfs",
            PLAIN,
            &*std::ffi::CString::new(format!("mode=0755{owner}"))?,
        )?;
        let twins = mount::open_tree(
            CWD,
            path,
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
        )?;
        mount::mount_remount(path, PLAIN | MountFlags::BIND | MountFlags::RDONLY, "")?;
        self.all.push(Mirror {
            real,
            twins: Tree::of_mount(twins),
        });
        Ok(())
    }

    /// Watches a real directory, and then lists it: in that order, so that no change falls between the two.
    fn watch(&mut self, index: usize, path: &Path) -> Result<Vec<PathBuf>> {
        rustix::process::fchdir(self.all[index].real.open(path, OFlags::DIRECTORY)?)?;
        let number =
            inotify::add_watch(&self.barrier.0[0], ".", EVENTS).map_err(|error| match error {
                Errno::NOSPC => io::Error::other(
                    "it has more directories than fs.inotify.max_user_watches allows",
                ),
                other => other.into(),
            })?;
        self.watched
            .entry(number)
            .or_default()
            .insert((index, path.into()));
        names(&self.all[index].real, path)
    }

    /// Makes a twin, and all below it, as the real ones are now.
    fn copy_tree(&mut self, index: usize, path: &Path) -> Result<()> {
        if !self.all[index].copy(path)? {
            return Ok(());
        }
        let (real, mode) = match self.watch(index, path) {
            // What the library may not list must not pass for empty.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => (Vec::new(), 0),
            listed => (listed?, 0o755),
        };
        let (directory, name) = self.all[index].place(path)?;
        fs::chmodat(&directory, name, 0o755.into(), AtFlags::empty())?;
        for inner in
            BTreeSet::from_iter(names(&self.all[index].twins, path)?.into_iter().chain(real))
        {
            unless_gone(self.copy_tree(index, &inner))?;
        }
        // Those twins have changed its times.
        self.all[index].copy(path)?;
        Ok(fs::chmodat(directory, name, mode.into(), AtFlags::empty())?)
    }

    fn copy_all(&mut self) -> Result<()> {
        self.watched.clear();
        (0..self.all.len()).try_for_each(|index| self.copy_tree(index, Path::new("")))
    }

    /// The paths of which events have come, or None if some were lost.
    fn take_events(&mut self) -> Option<BTreeSet<(usize, PathBuf)>> {
        let (mut room, mut changed) = ([MaybeUninit::uninit(); 1 << 14], BTreeSet::new());
        let mut events = inotify::Reader::new(&self.barrier.0[0], &mut room);
        for _ in 0..MAX_EVENTS {
            let Ok(event) = events.next() else {
                return Some(changed);
            };
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                break;
            }
            if event.events().contains(ReadFlags::IGNORED) {
                self.watched.remove(&event.wd());
            }
            let directories = self.watched.get(&event.wd()).into_iter().flatten();
            if let Some(name) = event.file_name() {
                changed.extend(
                    directories.map(|(index, path)| {
                        (*index, path.join(OsStr::from_bytes(name.to_bytes())))
                    }),
                );
            }
        }
        None
    }

    fn catch_up(&mut self) -> Result<()> {
        let Some(changed) = self.take_events() else {
            return self.copy_all();
        };
        changed.into_iter().try_for_each(|(index, path)| {
            let copied = (self.copy_tree(index, &path))
                .and_then(|()| self.all[index].copy(path.parent().unwrap_or(&path)));
            // If it has gone meanwhile, an event follows.
            unless_gone(copied).map(drop)
        })
    }

    /// Keeps the twins true, and answers at the barrier, until `lifeline` is closed at its other end.
    pub fn serve(mut self, lifeline: BorrowedFd) -> Result<()> {
        let mut outcome = self.copy_all();
        loop {
            let mut watched = [lifeline, self.requests.as_fd(), self.barrier.0[0].as_fd()]
                .map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
            retry_on_intr(|| poll(&mut watched, None))?;
            let [has_ended, is_asked, _] = watched.map(|it| !it.revents().is_empty());
            if has_ended {
                return Ok(());
            }
            let asker = is_asked
                .then(|| control::take_answer(&self.requests).ok())
                .flatten();
            rustix::io::write(&self.barrier.0[1], &1u64.to_ne_bytes())?;
            let caught_up = self.catch_up();
            rustix::io::read(&self.barrier.0[1], &mut [0; 8])?;
            if let (Err(error), Ok(())) = (caught_up, &outcome) {
                say(format_args!(
                    "the program no longer sees all names in the library's data: {error}"
                ));
                outcome = Err(error);
            }
            if let Some(asker) = asker {
                let answer = outcome
                    .as_ref()
                    .map_or_else(ToString::to_string, |()| UP_TO_DATE.into());
                let _ = File::from(asker).write_all(answer.as_bytes());
            }
        }
    }
}
