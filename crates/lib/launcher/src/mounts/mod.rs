//! Gives a process its own picture of the files, in which each protected library is a *stub* that forwards its calls,
//! and its data cannot be opened. The launcher does this to itself before it becomes the program. If there are several
//! libraries, each one's helper does it too, for the others.
//!
//! It takes two mount namespaces. The outer one has the mounts, and the *keepers*, which are processes that keep those
//! true: one covers a library again after an upgrade, and one serves the *views*, which show the names in the data but
//! not the contents. The inner one receives the outer one's mounts, and has the isolated process and all that this
//! starts. When the last of those has gone, the keepers end.
//!
//! Start at `isolate`. `covers` mounts the stubs. A view is served by `fuse`, or else by `mirror`, and both read the
//! real directory through `tree`.

mod covers;
mod fuse;
mod mirror;
mod tree;

use std::fs;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use louver_crossing::say;
use louver_sys::process::{close_all_but, fork, leave};
use rustix::fs::CWD;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags};
use rustix::process::{DumpableBehavior, WaitOptions, getegid, geteuid, set_dumpable_behavior};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::error::{Doing, refuse};
use crate::plan::Plan;
use crate::{Backend, Error, Result, rights};
use covers::{Contents, Cover};
pub use fuse::is_available as has_fuse;
use louver_monitor::start::LOADER;
pub use mirror::{Barrier, Mirrors};

/// Our file systems lie here for a moment, or beneath it. It always exists, and holds no library.
const WORKSHOP: &str = "/proc";
const PLAIN: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

fn unshare(flags: UnshareFlags) -> io::Result<()> {
    // SAFETY: the flags must not include FILES, which would leave other threads with descriptors that mean something
    // else. Both callers pass only NEWNS and NEWUSER.
    #[allow(unsafe_code)]
    Ok(unsafe { unshare_unsafe(flags) }?)
}

/// Has the mounts that the outer namespace makes later arrive in this one, and keeps ours from leaving it.
fn follow_outer_namespace() -> io::Result<()> {
    Ok(mount::mount_change(
        "/",
        MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
    )?)
}

fn enter_namespace() -> io::Result<()> {
    let (uid, gid) = (geteuid(), getegid());
    let mut flags = UnshareFlags::NEWNS;
    flags.set(UnshareFlags::NEWUSER, !uid.is_root());
    unshare(flags)?;
    if !uid.is_root() {
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
        fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?;
    }
    follow_outer_namespace()?;
    mount::mount_change(
        "/",
        MountPropagationFlags::SHARED | MountPropagationFlags::REC,
    )?;
    Ok(mount::mount_change(
        WORKSHOP,
        MountPropagationFlags::PRIVATE,
    )?)
}

/// Both inotify instances get IN_UNMOUNT when the last process of the new namespace has gone. Returns the number of
/// that watch in the first.
fn enter_inner_namespace(changes: &OwnedFd, end: Option<&OwnedFd>) -> io::Result<i32> {
    unshare(UnshareFlags::NEWNS)?;
    follow_outer_namespace()?;
    // The watched file system is this namespace's alone. It lies beneath /proc, where nobody sees it.
    let whole = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE;
    let proc = mount::open_tree(CWD, WORKSHOP, whole)?;
    mount::mount(
        "louver",
        WORKSHOP,
        "tmpfs",
        PLAIN | MountFlags::RDONLY,
        None,
    )?;
    let watch = |instance| inotify::add_watch(instance, WORKSHOP, WatchFlags::DELETE_SELF);
    let number = end.map(watch).transpose().and_then(|_| watch(changes))?;
    mount::move_mount(
        proc,
        "",
        CWD,
        WORKSHOP,
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
    )?;
    Ok(number)
}

/// Runs `work` in a process that is not our child, and that has only these of our descriptors.
fn start_keeper(kept: &[RawFd], work: impl FnOnce() -> Result<()>) -> Result<()> {
    if !fork().doing("start a helper")? {
        // Its first process leaves at once. If SIGCHLD is ignored, the wait ends in an error.
        let _ = rustix::process::wait(WaitOptions::empty());
        return Ok(());
    }
    if fork().unwrap_or(false) {
        // A signal to the program's group must not reach it.
        let _ = rustix::process::setsid();
        louver_sys::process::outlast_program();
        close_all_but(kept);
        let detached = fs::File::open("/dev/null").and_then(|null| {
            rustix::stdio::dup2_stdin(&null)?;
            rustix::stdio::dup2_stdout(&null)?;
            set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
            std::env::set_current_dir("/")
        });
        if let Err(error) = detached.doing("detach a helper").and_then(|()| work()) {
            say(format_args!("{error}"));
        }
    }
    leave()
}

/// The devices of SCSI and RDMA. They follow pointers in what is written to them, but only for the process that has
/// opened them.
fn devices_that_follow_pointers() -> Vec<PathBuf> {
    let entries = |directory| fs::read_dir(directory).into_iter().flatten().flatten();
    let is_scsi = |name: &[u8]| matches!(name, [b's', b'g', b'0'..=b'9', ..]);
    (entries("/dev").filter(|entry| is_scsi(entry.file_name().as_encoded_bytes())))
        .chain(entries("/dev/infiniband"))
        .map(|entry| entry.path())
        .filter(|path| !path.is_dir())
        .collect()
}

fn covers_for(plan: &Plan, others: &[usize], is_program: bool) -> Result<Vec<Cover>> {
    let stubs = others.iter().map(|index| {
        let library = &plan.libraries[*index];
        Ok(Cover::new(
            &library.names,
            Contents::Stub(plan.stub(*index)?, library.soname.clone()),
        ))
    });
    let mut covers = stubs.collect::<Result<Vec<_>>>()?;
    // The kernel makes an image undumpable from its first moment if its file or its loader cannot be read.
    let unreadable = match plan.backend {
        Backend::Pku => Some(LOADER.into()),
        Backend::Process => None,
        Backend::Vmfunc | Backend::Pagetable => Some(plan.cell()),
    };
    covers.extend(
        unreadable
            .filter(|_| is_program)
            .map(|path| Cover::new(&[path], Contents::UnreadableCopy)),
    );
    if is_program && plan.backend.is_cell() {
        covers.extend(
            devices_that_follow_pointers()
                .into_iter()
                .map(|path| Cover::new(&[path], Contents::Nothing)),
        );
    }
    Ok(covers)
}

/// Mounts a view over each directory, and starts the process that serves them as the library's user. That ends when
/// `lifeline` is closed at its other end.
fn start_views(
    plan: &Plan,
    hidden: &[&PathBuf],
    mirrors: Option<Mirrors>,
    lifeline: UnixStream,
) -> Result<()> {
    let hide = |path| format!("hide {path:?}");
    let become_librarys = || {
        rights::drop_privileges(plan.library_user.as_ref())?;
        set_dumpable_behavior(DumpableBehavior::NotDumpable).doing("forbid core dumps")
    };
    if plan.has_fuse {
        let views = hidden
            .iter()
            .map(|path| fuse::View::mount(path).doing(hide(path)));
        let views = views.collect::<Result<Vec<_>>>()?;
        let kept = Vec::from_iter(
            views
                .iter()
                .flat_map(fuse::View::descriptors)
                .chain([lifeline.as_raw_fd()]),
        );
        return start_keeper(&kept, || {
            become_librarys()?;
            views
                .into_iter()
                .try_for_each(fuse::View::serve)
                .doing("serve a view of the data")?;
            (&lifeline)
                .read(&mut [0])
                .map(drop)
                .doing("wait for the program")
        });
    }
    let mut mirrors = mirrors
        .map_or_else(Mirrors::new, Ok)
        .doing("make an inotify instance")?;
    hidden.iter().try_for_each(|path| {
        mirrors
            .mount(path, plan.library_user.as_ref())
            .doing(hide(path))
    })?;
    let (barrier, mut kept) = (
        mirrors.barrier().doing("make an inotify instance")?,
        mirrors.descriptors(),
    );
    kept.push(lifeline.as_raw_fd());
    start_keeper(&kept, || {
        become_librarys()?;
        mirrors
            .serve(lifeline.as_fd())
            .doing("serve a view of the data")
    })?;
    barrier.pass().doing("show the names of the data")
}

/// For the program, or for the helper of the library `own`. `end` gets an event when this process and all that it
/// starts have gone. `mirrors` are for a machine without FUSE, if their barrier is already in use.
pub fn isolate(
    plan: &Plan,
    own: Option<usize>,
    end: Option<&OwnedFd>,
    mirrors: Option<Mirrors>,
) -> Result<()> {
    let others = Vec::from_iter((0..plan.libraries.len()).filter(|index| Some(*index) != own));
    let hidden = Vec::from_iter(
        others
            .iter()
            .flat_map(|index| plan.libraries[*index].hidden()),
    );
    let covers = covers_for(plan, &others, own.is_none())?;
    enter_namespace().map_err(|error| {
        let advice = "allow unprivileged user namespaces, or start it as root with --user";
        Error::Unsupported(
            plan.backend,
            format!("cannot make a mount namespace: {error}; {advice}"),
        )
    })?;
    close_ways_around(&hidden)?;
    let changes = inotify::init(CreateFlags::CLOEXEC).doing("make an inotify instance")?;
    covers.iter().try_for_each(|cover| cover.put_on(&changes))?;
    let (lifeline, viewers_end) = UnixStream::pair().doing("open a socket")?;
    if !hidden.is_empty() {
        start_views(plan, &hidden, mirrors, viewers_end)?;
    }
    let (mut ours, mut keepers) = UnixStream::pair().doing("open a socket")?;
    start_keeper(
        &[
            changes.as_raw_fd(),
            keepers.as_raw_fd(),
            lifeline.as_raw_fd(),
        ],
        || {
            // Without that number there is no inner namespace, whose end it could wait for.
            let mut number = [0; 4];
            keepers.read_exact(&mut number).map_or(Ok(()), |()| {
                covers::keep_on(&covers, &changes, i32::from_le_bytes(number))
            })
        },
    )?;
    (enter_inner_namespace(&changes, end).and_then(|number| ours.write_all(&number.to_le_bytes())))
        .doing("make a second mount namespace")
}

/// Closes the inherited descriptors that would lead past the mounts: those of hidden files, of directories, which lead
/// to the files as they were, and of /proc's files, which were opened with other rights.
fn close_ways_around(hidden: &[&PathBuf]) -> Result<()> {
    let listing = fs::read_dir("/proc/self/fd").and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let links = Vec::from_iter(
        listing
            .doing("list the open files")?
            .into_iter()
            .map(|entry| entry.path()),
    );
    for link in links {
        let number = link
            .file_name()
            .and_then(|name| name.to_str()?.parse::<RawFd>().ok());
        let (Some(number), Ok(target)) = (number, fs::read_link(&link)) else {
            continue;
        };
        if link.is_dir()
            || target.starts_with("/proc")
            || hidden.iter().any(|path| target.starts_with(path))
        {
            if number <= libc::STDERR_FILENO {
                refuse!("descriptor {number} is {target:?}, which would lead past the guards");
            }
            // SAFETY: nothing in this process may own the descriptor. It is of a directory, a file of /proc or a hidden
            // file, and we hold none of those now: the listing above is closed. So it was inherited.
            #[allow(unsafe_code)]
            unsafe {
                libc::close(number)
            };
        }
    }
    Ok(())
}
