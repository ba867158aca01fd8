//! Tells code that only root could change, whose pages need no private copy. That saves each process and each domain a
//! copy of libc and of every other library.
//!
//! A mapping's path and its file's owner prove nothing by themselves: the program can be handed a file from a FUSE
//! mount or from another namespace, or inherit root's log open for writing. So the monitor opens that path itself, only
//! where software is installed, and compares what the kernel says of the two mappings.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use louver_monitor::Briefing;
use louver_sys::PAGE;
use louver_sys::mapping::Mapping;
use louver_sys::maps;
use louver_sys::trace::tracee::Tracee;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, fstatfs, major, minor, openat2};
use rustix::mm::ProtFlags;

const DIRECTORIES: [&str; 6] = ["/usr", "/lib", "/lib64", "/bin", "/sbin", "/opt"];
const WRITABLE_BY_OTHERS: u32 = 0o022;

fn mapping_at<'a>(all: &'a str, range: &Range<u64>) -> Option<maps::Mapping<'a>> {
    (maps::parse(all).ok()?.into_iter())
        .find(|it| it.range.start <= range.start && range.end <= it.range.end)
}

fn maps_of(process: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(format!("/proc/{process}/maps")).ok()?).into())
}

/// The protected libraries and Louver's own files are trusted wherever they are.
fn is_where_software_is(path: &Path, briefing: &Briefing) -> bool {
    let mut own = briefing.libraries.iter().flat_map(|it| &it.command_line[0]);
    DIRECTORIES.iter().any(|it| path.starts_with(it))
        || own.any(|it| it == AsRef::<OsStr>::as_ref(path))
}

/// Whether a device and an inode, as a list of mappings has them, can only be this file's. They are not on FUSE, whose
/// server chooses them, nor on btrfs or an overlay, where they repeat. A tmpfs may run out and start again.
fn has_unique_inodes(file: &File) -> Option<bool> {
    const EROFS: i64 = 0xe0f5_e1e2;
    const SQUASHFS: i64 = 0x7371_7368;
    Some(match fstatfs(file).ok()?.f_type {
        libc::EXT4_SUPER_MAGIC
        | libc::XFS_SUPER_MAGIC
        | libc::F2FS_SUPER_MAGIC
        | EROFS
        | SQUASHFS => true,
        libc::TMPFS_MAGIC => {
            let device = file.metadata().ok()?.dev();
            let device = format!("{}:{}", major(device), minor(device));
            let mounts = fs::read("/proc/self/mountinfo").ok()?;
            let mounts = String::from_utf8_lossy(&mounts);
            let mount = mounts
                .lines()
                .find(|it| it.split(' ').nth(2) == Some(&device))?;
            mount
                .rsplit(' ')
                .next()?
                .split(',')
                .any(|it| it == "inode64")
        }
        _ => false,
    })
}

/// The bytes of a new private mapping, if it is of such a file. They are read from the file, so that the process gains
/// no page that it does not use.
pub fn code_of(tracee: Tracee, range: &Range<u64>, briefing: &Briefing) -> Option<Vec<u8>> {
    let theirs = maps_of(&tracee.0.to_string())?;
    let theirs =
        mapping_at(&theirs, range).filter(|it| is_where_software_is(it.name.as_ref(), briefing))?;
    let is_roots = |about: fs::Metadata| {
        about.is_file() && about.uid() == 0 && about.mode() & WRITABLE_BY_OTHERS == 0
    };
    let how = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(
        openat2(
            CWD,
            theirs.name,
            how,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        )
        .ok()?,
    );
    has_unique_inodes(&file)?.then_some(())?;

    let mut magic = [0; 4];
    (file.metadata().is_ok_and(is_roots)
        && file.read_exact_at(&mut magic, 0).is_ok()
        && magic == *b"\x7fELF")
        .then_some(())?;

    let own = Mapping::of_file(&file, 0, PAGE as usize, ProtFlags::READ).ok()?;
    let start = own.start().addr() as u64;
    (mapping_at(&maps_of("self")?, &(start..start + PAGE))?.file == theirs.file).then_some(())?;

    let (offset, size) = (
        theirs.offset + range.start - theirs.range.start,
        range.end - range.start,
    );
    let mut code = vec![0; size as usize];
    let within = size.min(file.metadata().ok()?.len().saturating_sub(offset));
    file.read_exact_at(&mut code[..within as usize], offset)
        .ok()
        .map(|()| code)
}
