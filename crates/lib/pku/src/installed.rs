//! Tells code that only root could change, whose pages need no private copy. That saves each process and each domain a
//! copy of libc and of every other library.
//!
//! A mapping's path and its file's owner prove nothing by themselves: the program can be handed a file from a FUSE
//! mount or from another namespace, or inherit root's log open for writing. So the monitor opens that path itself, only
//! where software is installed, and compares that file with the one that was mapped. The device and inode in a list of
//! mappings would not do for that, since they repeat on btrfs and on an overlay.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use louver_monitor::Briefing;
use louver_sys::maps;
use louver_sys::trace::tracee::Tracee;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags, fstatfs, openat2, statx};

const DIRECTORIES: [&str; 6] = ["/usr", "/lib", "/lib64", "/bin", "/sbin", "/opt"];
const WRITABLE_BY_OTHERS: u32 = 0o022;

/// A regular file that only root may write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RootsFile {
    device: (u32, u32),
    inode: u64,
    /// An inode's number can still repeat, as on a tmpfs that has run out of them.
    changed: (i64, u32),
    size: u64,
}

impl RootsFile {
    /// It asks no FUSE server, which could be one of the threads that are halted.
    pub fn of(file: impl AsFd) -> Option<Self> {
        let how = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let about = statx(file, "", how, StatxFlags::BASIC_STATS).ok()?;
        let mode = u32::from(about.stx_mode) & (libc::S_IFMT | WRITABLE_BY_OTHERS);
        (about.stx_uid == 0 && mode == libc::S_IFREG).then_some(Self {
            device: (about.stx_dev_major, about.stx_dev_minor),
            inode: about.stx_ino,
            changed: (about.stx_ctime.tv_sec, about.stx_ctime.tv_nsec),
            size: about.stx_size,
        })
    }
}

fn maps_of(tracee: Tracee) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(format!("/proc/{}/maps", tracee.0)).ok()?).into())
}

/// In a new image: the program's own file, if the mapping at `address` is of that. The only other file there is its
/// loader, so a name tells the two apart unless they have the same.
pub fn program_at(tracee: Tracee, address: u64) -> Option<RootsFile> {
    let (text, link) = (maps_of(tracee)?, format!("/proc/{}/exe", tracee.0));
    let all = maps::parse(&text).ok()?;
    let names = BTreeSet::from_iter(
        all.iter()
            .map(|it| it.name)
            .filter(|it| it.starts_with('/')),
    );
    let name = all.iter().find(|it| it.range.contains(&address))?.name;
    (names.len() == 2 && fs::read_link(&link).ok()?.as_os_str() == name).then_some(())?;
    RootsFile::of(rustix::fs::open(link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?)
}

/// The protected libraries and Louver's own files are trusted wherever they are.
fn is_where_software_is(path: &Path, briefing: &Briefing) -> bool {
    let mut own = briefing.libraries.iter().flat_map(|it| &it.command_line[0]);
    DIRECTORIES.iter().any(|it| path.starts_with(it))
        || own.any(|it| it == AsRef::<OsStr>::as_ref(path))
}

/// Whether this kernel keeps the file's owner and bytes, and no server.
fn is_local(file: &File) -> bool {
    const EROFS: i64 = 0xe0f5_e1e2;
    const SQUASHFS: i64 = 0x7371_7368;
    const ZFS: i64 = 0x2fc1_2fc1;
    fstatfs(file).is_ok_and(|it| {
        matches!(
            it.f_type,
            libc::EXT4_SUPER_MAGIC
                | libc::XFS_SUPER_MAGIC
                | libc::BTRFS_SUPER_MAGIC
                | libc::F2FS_SUPER_MAGIC
                | libc::OVERLAYFS_SUPER_MAGIC
                | libc::TMPFS_MAGIC
                | EROFS
                | SQUASHFS
                | ZFS
        )
    })
}

/// The bytes of a new private mapping of `mapped`, if that is such a file. They are read from the file, so that the
/// process gains no page that it does not use.
pub fn code_of(
    tracee: Tracee,
    range: &Range<u64>,
    mapped: RootsFile,
    briefing: &Briefing,
) -> Option<Vec<u8>> {
    let text = maps_of(tracee)?;
    let theirs = (maps::parse(&text).ok()?.into_iter())
        .find(|it| it.range.start <= range.start && range.end <= it.range.end)
        .filter(|it| is_where_software_is(it.name.as_ref(), briefing))?;
    let how = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let resolve = ResolveFlags::NO_SYMLINKS;
    let file = File::from(openat2(CWD, theirs.name, how, Mode::empty(), resolve).ok()?);

    let mut magic = [0; 4];
    (is_local(&file)
        && RootsFile::of(&file) == Some(mapped)
        && file.read_exact_at(&mut magic, 0).is_ok()
        && magic == *b"\x7fELF")
        .then_some(())?;

    let offset = theirs.offset + range.start - theirs.range.start;
    let mut code = vec![0; (range.end - range.start) as usize];
    let within = code.len().min(mapped.size.saturating_sub(offset) as usize);
    file.read_exact_at(&mut code[..within], offset)
        .ok()
        .map(|()| code)
}
