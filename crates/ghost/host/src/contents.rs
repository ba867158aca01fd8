//! Packs a sealed directory into one string of bytes, and unpacks it. `sealed` encrypts that string.
//!
//! A sealed directory holds a user's secret files, such as `~/.ssh`, which ghosts can read and the guest cannot. A
//! worker packs it at each save, and `import` and `export` do so for the operator. It holds only directories and
//! regular files, and no path in it may lead out of it.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use walkdir::WalkDir;

use crate::error::{Doing, refuse};
use crate::manifest::{SealedPaths, is_inner};
use crate::sealed::MAX_CONTENTS;
use crate::{PAGE, Result};

pub const MAX_ITEMS: usize = 10_000;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Item {
    pub path: ByteBuf,
    pub mode: u32,
    /// In seconds. A directory has 0.
    pub modified: u64,
    /// A directory has none.
    pub bytes: Option<ByteBuf>,
}

/// A file's bytes and time as they were, or None if it was not there.
pub type Earlier = Option<(Vec<u8>, i64)>;

/// What `gather` is to take.
pub struct Selection<'a> {
    pub left_out: &'a SealedPaths,
    pub max_items: usize,
    /// By inode, what stands for each file that is being written.
    pub earlier: HashMap<u64, &'a Earlier>,
}

/// Reads the tree under `top`, with each directory before what it holds. It refuses a link, and passes over sockets.
pub fn gather(top: &Path, selection: &Selection) -> Result<Vec<Item>> {
    let (mut items, mut total) = (Vec::new(), 0);
    for entry in WalkDir::new(top).min_depth(1).sort_by_file_name() {
        let entry = entry.doing(format_args!("read {top:?}"))?;
        let (path, about) = (entry.path(), entry.metadata().doing("examine a file")?);
        let inner = path.strip_prefix(top).unwrap_or(path);
        if about.is_symlink() {
            refuse!("{path:?} is a link, which a sealed directory cannot hold");
        }
        let earlier = selection.earlier.get(&about.ino()).map(|it| it.as_ref());
        if !about.is_dir()
            && (!about.is_file() || selection.left_out.has_path(inner) || earlier == Some(None))
        {
            continue;
        }
        let earlier = earlier.flatten();
        total += earlier.map_or(about.len(), |(bytes, _)| bytes.len() as u64);
        if total > MAX_CONTENTS as u64 || items.len() == selection.max_items {
            refuse!("a sealed directory holds at most 256 MiB, in {MAX_ITEMS} files");
        }
        let bytes = about
            .is_file()
            .then(|| earlier.map_or_else(|| fs::read(path), |(bytes, _)| Ok(bytes.clone())))
            .transpose();
        items.push(Item {
            path: inner.as_os_str().as_bytes().to_vec().into(),
            mode: about.mode() & 0o777,
            modified: if about.is_dir() {
                0
            } else {
                earlier.map_or(about.mtime(), |(_, time)| *time).max(0) as u64
            },
            bytes: bytes.doing(format_args!("read {path:?}"))?.map(Into::into),
        });
    }
    Ok(items)
}

/// Packs the items, padded so that the guest learns their size only in pages.
pub fn encode(items: &[Item]) -> Result<Vec<u8>> {
    let mut bytes = postcard::to_stdvec(items).doing("pack a sealed directory")?;
    bytes.resize(bytes.len().next_multiple_of(PAGE as usize), 0);
    Ok(bytes)
}

pub fn decode(bytes: &[u8]) -> Result<Vec<Item>> {
    postcard::from_bytes(bytes).doing("unpack a sealed directory")
}

impl Item {
    fn lay_out(&self, top: &Path) -> io::Result<()> {
        let inner = Path::new(OsStr::from_bytes(&self.path));
        if !is_inner(inner) {
            return Err(io::Error::other("a path leads out of it"));
        }
        let (path, mode) = (top.join(inner), self.mode & 0o777);
        let Some(bytes) = &self.bytes else {
            return fs::DirBuilder::new()
                .recursive(true)
                .mode(mode | 0o700)
                .create(path);
        };
        let mut file = File::create_new(path)?;
        file.set_permissions(PermissionsExt::from_mode(mode))?;
        file.write_all(bytes)?;
        file.set_modified(UNIX_EPOCH + Duration::from_secs(self.modified.min(u32::MAX.into())))
    }
}

/// Creates the directory `top`, which must not exist, and writes the items into it.
pub fn lay_out(items: &[Item], top: &Path) -> Result<()> {
    (fs::DirBuilder::new().mode(0o700).create(top))
        .and_then(|()| items.iter().try_for_each(|item| item.lay_out(top)))
        .doing(format_args!("make {top:?}"))
}
