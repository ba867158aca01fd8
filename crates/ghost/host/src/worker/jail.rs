//! Confines a new worker, and with it all of its ghosts, before it is given a key.
//!
//! The worker gives up root, enters empty namespaces, and builds a root in tmpfs from copies of the enrolled files,
//! each checked against its digest. It then drops all capabilities but one, and installs its seccomp filter. [`Jail`]
//! keeps two directories that no ghost can name: a `/proc` through which the worker examines ghosts, and a writable way
//! to the enrolled files.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use louver_protocol::wire::User;
use louver_sys::bpf;
use louver_sys::trace::tracee::Tracee;
use rustix::fs::{AtFlags, Mode, OFlags, Stat, mkdirat, openat};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{self, DumpableBehavior, Resource, Rlimit, Signal};
use rustix::thread::{self, CapabilitiesSecureBits, CapabilitySet, CapabilitySets, UnshareFlags};

use super::filter;
use crate::error::{Doing, refuse};
use crate::layout::{DEVICES, ENROLLED, Entry, PRIVATE, Tree};
use crate::manifest::Manifest;
use crate::{Error, Result};

/// Debian assigns it to nobody. The VM daemon's readers have the next.
const UNUSED_ID: u32 = 65532;
/// The new root lies here for a moment. It always exists.
const WORKSHOP: &str = "/sys";
const MAX_INODES: u32 = 32768;

pub struct Jail {
    /// Of the worker's own process ids. It is mounted nowhere, so no ghost can name it.
    proc: OwnedFd,
    /// The enrolled files, which ghosts see read-only.
    code: OwnedFd,
}

fn in_workshop(path: impl AsRef<Path>) -> PathBuf {
    Path::new(WORKSHOP).join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
}

fn drop_root() -> io::Result<()> {
    if process::geteuid().is_root() {
        louver_service::become_user(UNUSED_ID)?;
        // Or it could neither write its own maps, nor trace its own child.
        process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    }
    // A limit of one byte also stops a dump to a pipe. A ghost that lowers it gets a dump without memory.
    let _ = process::setrlimit(
        Resource::Core,
        Rlimit {
            current: Some(1),
            maximum: Some(1),
        },
    );
    fs::write("/proc/self/coredump_filter", "0")
}

/// NUMA balancing would unmap committed pages to see them fault. It leaves a process that has a policy alone.
#[allow(unsafe_code)]
fn keep_pages_in_place() {
    // SAFETY: `set_mempolicy` takes one pointer, to a mask of nodes, and reads nothing when that is null and its size
    // 0. The result is ignored, since the call fails only where there is no NUMA.
    unsafe { libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_LOCAL, 0usize, 0usize) };
}

/// Enters new namespaces, and returns in a child that is their first process. The parent only waits for that child, and
/// exits. The process must have one thread.
#[allow(unsafe_code)]
fn enter_namespaces(user: &User) -> io::Result<()> {
    use UnshareFlags as F;
    let (uid, gid) = (process::geteuid(), process::getegid());
    // SAFETY: `unshare` is unsafe because with `FILES` threads would no longer agree on what a descriptor means. That
    // flag is not among these.
    unsafe {
        thread::unshare_unsafe(
            F::NEWUSER | F::NEWNS | F::NEWPID | F::NEWNET | F::NEWIPC | F::NEWUTS | F::NEWCGROUP,
        )
    }?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{} {uid} 1", user.uid))?;
    fs::write("/proc/self/gid_map", format!("{} {gid} 1", user.gid))?;
    rustix::system::sethostname(user.host_name.as_bytes())?;
    if !louver_sys::process::fork()? {
        let _ = process::wait(process::WaitOptions::empty());
        louver_sys::process::leave();
    }
    Ok(process::set_parent_process_death_signal(Some(
        Signal::KILL,
    ))?)
}

fn new_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o755)
        .open(path)?
        .write_all(bytes)
}

/// What is hashed is what is copied, so the store cannot change in between.
fn copy_enrolled(tree: &Tree, objects: &OwnedFd, code: &Path) -> Result<()> {
    let mut bytes = Vec::new();
    for (path, entry) in tree {
        let is_top = path.parent() == Some("/".as_ref());
        let place = code.join(path.strip_prefix("/").unwrap_or(path));
        match entry {
            Entry::Directory => fs::create_dir_all(place),
            Entry::Link(target) => symlink(target, if is_top { in_workshop(path) } else { place }),
            Entry::File { blake3, size } => {
                bytes.clear();
                bytes.reserve(*size as usize + 1);
                let object = openat(objects, blake3, OFlags::CLOEXEC, Mode::empty()).map(File::from);
                let is_read = object.is_ok_and(|it| it.take(size + 1).read_to_end(&mut bytes).is_ok());
                if !is_read || blake3::hash(&bytes).to_string() != *blake3 {
                    refuse!("{path:?} has been altered since it was enrolled; the host's operator must enrol it again");
                }
                new_file(&place, &bytes)
            }
        }
        .doing(format_args!("copy {path:?}"))?;
    }
    Ok(())
}

fn write_accounts(
    etc: &Path,
    User {
        uid,
        gid,
        name,
        home,
        ..
    }: &User,
) -> io::Result<()> {
    fs::write(
        etc.join("passwd"),
        format!("{name}:x:{uid}:{gid}::{home}:/bin/sh\n"),
    )?;
    fs::write(etc.join("group"), format!("{name}:x:{gid}:\n"))?;
    fs::write(
        etc.join("nsswitch.conf"),
        "passwd: files\ngroup: files\nhosts: files dns\n",
    )
}

/// Only the enrolled files' file system lets anything be executed.
fn mount_root(manifest: &Manifest, code: &Path) -> io::Result<()> {
    let plain = MountFlags::NOSUID | MountFlags::NODEV;
    let room = std::ffi::CString::new(format!(
        "size={}m,nr_inodes={MAX_INODES},mode=755",
        manifest.room_mib.0
    ))?;
    mount::mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )?;
    mount::mount(
        "ghost",
        WORKSHOP,
        "tmpfs",
        plain | MountFlags::NOEXEC,
        room.as_c_str(),
    )?;
    fs::create_dir(code)?;
    mount::mount("ghost", code, "tmpfs", plain, c"mode=755,nr_inodes=100000")?;
    ENROLLED
        .iter()
        .try_for_each(|top| fs::create_dir(code.join(&top[1..])))
}

fn move_in(user: &User, code: &Path) -> io::Result<Jail> {
    write_accounts(&code.join("etc"), user)?;
    for top in ENROLLED {
        fs::create_dir(in_workshop(top))?;
        mount::mount_bind(code.join(&top[1..]), in_workshop(top))?;
        mount::mount_remount(
            in_workshop(top),
            MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV,
            "",
        )?;
    }
    for directory in [
        "/dev".into(),
        format!("{PRIVATE}/tmp"),
        format!("/run/user/{}", user.uid),
    ] {
        fs::create_dir_all(in_workshop(directory))?;
    }
    for device in DEVICES {
        File::create(in_workshop(device))?;
        mount::mount_bind(device, in_workshop(device))?;
    }
    let proc = mount::fsopen("proc", mount::FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_create(&proc)?;
    let proc = mount::fsmount(
        proc,
        mount::FsMountFlags::FSMOUNT_CLOEXEC,
        mount::MountAttrFlags::empty(),
    )?;
    let jail = Jail {
        proc,
        code: File::open(code)?.into(),
    };
    mount::unmount(code, UnmountFlags::DETACH)?;
    fs::remove_dir(code)?;
    process::chdir(WORKSHOP)?;
    process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    Ok(process::chdir("/").map(|()| jail)?)
}

/// The worker keeps one right, over its own files, which no exec passes on.
#[allow(unsafe_code)]
fn drop_capabilities() -> io::Result<()> {
    let kept = CapabilitySet::DAC_OVERRIDE;
    thread::set_capabilities_secure_bits(
        CapabilitiesSecureBits::NO_ROOT | CapabilitiesSecureBits::NO_ROOT_LOCKED,
    )?;
    thread::set_capabilities(
        None,
        CapabilitySets {
            effective: kept,
            permitted: kept,
            inheritable: CapabilitySet::empty(),
        },
    )?;
    thread::set_no_new_privs(true)?;
    // An orphan is reaped by the kernel: a thread that waited for it would take another launch's events.
    // SAFETY: `SIG_IGN` installs no handler, so no code of ours comes to run in a signal's context.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    bpf::install(&filter::for_worker())
}

impl Jail {
    pub fn enter(manifest: &Manifest, tree: &Tree, user: &User, objects: OwnedFd) -> Result<Self> {
        process::umask(Mode::from_raw_mode(0o077));
        keep_pages_in_place();
        drop_root().and_then(|()| enter_namespaces(user)).map_err(|error| {
            Error::Unsupported(format!("the host cannot make a worker's namespaces: {error}; it must allow unprivileged user namespaces"))
        })?;
        let code = in_workshop("code");
        mount_root(manifest, &code).doing("mount a worker's root")?;
        copy_enrolled(tree, &objects, &code)?;
        let jail = move_in(user, &code).doing("enter a worker's root")?;
        drop_capabilities().doing("confine a worker").map(|()| jail)
    }

    /// A ghost can only be in a directory of its own root, so each of the guest's has an empty twin.
    pub fn make_twin(&self, directory: &Path) -> io::Result<()> {
        if !ENROLLED.iter().any(|top| directory.starts_with(top)) {
            return fs::create_dir_all(directory);
        }
        let inner = directory.strip_prefix("/").unwrap_or(directory);
        for each in Vec::from_iter(inner.ancestors()).into_iter().rev().skip(1) {
            let _ = mkdirat(&self.code, each, Mode::RWXU);
        }
        directory.metadata().map(drop)
    }

    /// Adds a file of the host's to the enrolled ones, unless they have one there. Other launches may be doing the
    /// same.
    pub fn supply(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        if path.exists() {
            return Ok(());
        }
        self.make_twin(path.parent().unwrap_or(path))?;
        let partial = format!("{:x}", rand::random::<u128>());
        let file = openat(
            &self.code,
            &partial,
            OFlags::CREATE | OFlags::WRONLY | OFlags::CLOEXEC,
            Mode::RUSR,
        )?;
        File::from(file).write_all(bytes)?;
        Ok(rustix::fs::renameat(
            &self.code,
            partial,
            &self.code,
            path.strip_prefix("/").unwrap_or(path),
        )?)
    }

    pub fn open(&self, tracee: Tracee, file: &str) -> io::Result<File> {
        Ok(openat(
            &self.proc,
            format!("{}/{file}", tracee.0),
            OFlags::CLOEXEC,
            Mode::empty(),
        )?
        .into())
    }

    pub fn read(&self, tracee: Tracee, file: &str) -> io::Result<String> {
        let mut bytes = Vec::with_capacity(2048);
        self.open(tracee, file)?
            .take(u64::MAX)
            .read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    /// The number that follows `label` in the tracee's /proc `status` file.
    pub fn status(&self, tracee: Tracee, label: &str, radix: u32) -> io::Result<u64> {
        let status = self.read(tracee, "status")?;
        let text = status.lines().find_map(|line| line.strip_prefix(label));
        u64::from_str_radix(text.unwrap_or_default().trim(), radix).map_err(io::Error::other)
    }

    /// The path under /proc of a tracee's descriptor, or for AT_FDCWD of its working directory.
    fn link(tracee: Tracee, descriptor: i32) -> String {
        match descriptor {
            libc::AT_FDCWD => format!("{}/cwd", tracee.0),
            number => format!("{}/fd/{number}", tracee.0),
        }
    }

    pub fn examine(&self, tracee: Tracee, descriptor: i32) -> io::Result<Stat> {
        let about =
            rustix::fs::statat(&self.proc, Self::link(tracee, descriptor), AtFlags::empty());
        Ok(about.or(Err(rustix::io::Errno::BADF))?)
    }

    pub fn path_of(&self, tracee: Tracee, descriptor: i32) -> io::Result<PathBuf> {
        use std::os::unix::ffi::OsStringExt;
        let path = rustix::fs::readlinkat(&self.proc, Self::link(tracee, descriptor), Vec::new());
        Ok(
            std::ffi::OsString::from_vec(path.or(Err(rustix::io::Errno::BADF))?.into_bytes())
                .into(),
        )
    }
}
