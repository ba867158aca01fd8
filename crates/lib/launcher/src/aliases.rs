//! Finds the other paths that lead to a library's data. The data is hidden from the program by a mount over its
//! directory, which does nothing for another mount of the same files, or for a hard link from outside. So `plan` has
//! such mounts hidden too, and refuses the launch for such a link.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use walkdir::WalkDir;

use crate::Result;
use crate::error::{Doing, refuse};

const MAX_FILES: usize = 1 << 20;

/// A line of /proc/self/mountinfo.
struct Mount<'a> {
    id: u64,
    device: &'a [u8],
    /// The directory or file of its file system that it shows.
    root: PathBuf,
    point: PathBuf,
}

/// The kernel writes a space, a tab, a line's end and a backslash as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        bytes.push(digits.iter().fold(0, |value, digit| value << 3 | digit & 7));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

fn parse_mount(line: &[u8]) -> Option<Mount<'_>> {
    let [id, _, device, root, point, ..] = Vec::from_iter(line.split(|byte| *byte == b' '))[..]
    else {
        return None;
    };
    Some(Mount {
        id: str::from_utf8(id).ok()?.parse().ok()?,
        device,
        root: unescape(root),
        point: unescape(point),
    })
}

fn mount_id(path: &Path) -> Option<u64> {
    let flags = AtFlags::NO_AUTOMOUNT | AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC;
    statx(CWD, path, flags, StatxFlags::MNT_ID)
        .ok()
        .map(|it| it.stx_mnt_id)
}

/// Where a path of a mount's file system shows through that mount, if any of it does.
fn shown_by(mount: &Mount, inner: &Path) -> Option<PathBuf> {
    let below = inner
        .strip_prefix(&mount.root)
        .ok()
        .or(mount.root.starts_with(inner).then_some(Path::new("")))?;
    Some(PathBuf::from_iter(mount.point.iter().chain(below)))
        .filter(|path| mount_id(path) == Some(mount.id))
}

/// The directories at which other mounts show some of the data. None lies in another, or in the data.
pub fn other_mounts(data: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let table = std::fs::read("/proc/self/mountinfo").doing("list the mounts")?;
    let mounts = Vec::from_iter(table.split(|byte| *byte == b'\n').filter_map(parse_mount));
    let mut found = Vec::new();
    for directory in data {
        let own_id = mount_id(directory);
        for source in &mounts {
            let inner = match directory.strip_prefix(&source.point) {
                Ok(below) if own_id == Some(source.id) => source.root.join(below),
                _ if source.point.starts_with(directory) => source.root.clone(),
                _ => continue,
            };
            found.extend(
                mounts
                    .iter()
                    .filter(|it| it.device == source.device)
                    .filter_map(|it| shown_by(it, &inner)),
            );
        }
    }
    found.retain(|path| !data.iter().any(|directory| path.starts_with(directory)));
    found.sort();
    found.dedup_by(|inner, outer| inner.starts_with(outer));
    match found.iter().find(|path| !path.is_dir()) {
        Some(file) => refuse!(
            "{file:?} is a file of the library's data, mounted where the program can open it; unmount it"
        ),
        None => Ok(found),
    }
}

/// Refuses data in which a file has a hard link outside it. Such a link cannot be found from its file, and so cannot be
/// hidden.
pub fn refuse_outside_links(data: &[PathBuf]) -> Result<()> {
    let (mut unseen, mut count) = (HashMap::new(), 0);
    // What the launcher may not list is out of the library's reach too.
    for entry in data.iter().flat_map(WalkDir::new).flatten() {
        count += 1;
        if count > MAX_FILES {
            refuse!("the data in {data:?} has more than {MAX_FILES} files to check");
        }
        if let Some(about) = entry
            .metadata()
            .ok()
            .filter(|it| it.is_file() && it.nlink() > 1)
        {
            unseen
                .entry((about.dev(), about.ino()))
                .or_insert((entry.into_path(), about.nlink() as i64))
                .1 -= 1;
        }
    }
    match unseen.into_values().filter(|(_, links)| *links > 0).min() {
        Some((path, _)) => refuse!(
            "{path:?} has a hard link outside the library's data, by which it could be opened; `find -samefile` shows where"
        ),
        None => Ok(()),
    }
}

#[test]
fn a_mount_point_may_have_any_name() {
    let mount = parse_mount(br"36 35 98:0 /a\040b /c\134d\012 rw - ext4 /dev/x rw").unwrap();
    assert_eq!(
        (mount.id, mount.root, mount.point),
        (36, "/a b".into(), "/c\\d\n".into())
    );
}
