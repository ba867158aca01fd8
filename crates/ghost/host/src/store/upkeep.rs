//! `louver ghost files`, which lists a user's sealed files, and adds, replaces or removes one, without any reaching the
//! host's disk in plain. Also the store's part in `louver ghost upkeep`. Both keep what they replace as an import does.

use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use serde::Serialize;

use super::safe::{Record, Safe};
use super::transfer::lost;
use super::{Imported, Shelf};
use crate::Result;
use crate::contents::{Item, MAX_ITEMS};
use crate::error::{Doing, refuse};
use crate::manifest::is_inner;
use crate::sealed::MAX_CONTENTS;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Add,
    Replace,
    Remove,
}

#[derive(Serialize)]
pub struct SealedFile {
    pub path: String,
    pub bytes: usize,
}

/// The sealed files as an upkeep has found them.
pub struct Before {
    items: Vec<Item>,
    backup: Option<PathBuf>,
    record: Record,
    claim: Option<String>,
}

fn item(path: &Path, bytes: Option<Vec<u8>>) -> Item {
    let now = UNIX_EPOCH.elapsed().map_or(0, |it| it.as_secs());
    let (mode, modified) = if bytes.is_some() {
        (0o600, now)
    } else {
        (0o700, 0)
    };
    Item {
        path: path.as_os_str().as_bytes().to_vec().into(),
        mode,
        modified,
        bytes: bytes.map(Into::into),
    }
}

/// Adds a file, after each directory above it that is missing.
fn add(items: &mut Vec<Item>, path: &Path, bytes: Vec<u8>) -> Result<()> {
    for above in Vec::from_iter(path.ancestors().skip(1))
        .into_iter()
        .rev()
        .skip(1)
    {
        match items
            .iter()
            .find(|it| *it.path == above.as_os_str().as_bytes())
        {
            Some(Item { bytes: Some(_), .. }) => refuse!("{above:?} is a file"),
            Some(_) => {}
            None => items.push(item(above, None)),
        }
    }
    items.push(item(path, Some(bytes)));
    if items.len() > MAX_ITEMS {
        refuse!("a sealed directory holds at most {MAX_ITEMS} files");
    }
    Ok(())
}

impl Shelf {
    pub fn sealed_files(&self, group: &str, uid: u32) -> Result<Vec<SealedFile>> {
        self.enrolment(group)?;
        let describe = |it: Item| {
            Some(SealedFile {
                path: String::from_utf8_lossy(&it.path).into(),
                bytes: it.bytes?.len(),
            })
        };
        let Some(items) = self.safe(group, uid).items()? else {
            refuse!("the user {uid} has no sealed files of {group}");
        };
        Ok(items.into_iter().filter_map(describe).collect())
    }

    /// `path` is from the sealed directory. `source` has the new contents, and is not read for a removal.
    pub fn change_file(
        &self,
        group: &str,
        uid: u32,
        (change, path): (Change, &Path),
        source: impl Read,
    ) -> Result<Imported> {
        let (manifest, safe) = (self.enrolment(group)?.1, self.safe(group, uid));
        let path = &PathBuf::from_iter(path.strip_prefix(".").unwrap_or(path).components());
        if manifest.sealed_under("/").is_none() {
            refuse!("the manifest of {group} has no sealed directory");
        }
        if !is_inner(path)
            || path.iter().any(|it| it.len() > 255)
            || manifest.transient.has_path(path)
        {
            refuse!("{path:?} is not the path of a file that is saved, from the sealed directory");
        }
        let mut bytes = Vec::new();
        if change != Change::Remove {
            source
                .take(MAX_CONTENTS as u64 + 1)
                .read_to_end(&mut bytes)
                .doing("read standard input")?;
            // A command before it in a pipeline has probably failed.
            if bytes.is_empty() || bytes.len() > MAX_CONTENTS {
                refuse!("standard input must have the file's contents, of 1 byte to 256 MiB");
            }
        }
        let _lock = safe.lock()?;
        let mut items = safe.items()?.unwrap_or_default();
        match (
            change,
            items
                .iter()
                .position(|it| *it.path == path.as_os_str().as_bytes()),
        ) {
            (Change::Add, None) => add(&mut items, path, bytes)?,
            (_, None) => refuse!("there is no sealed file {path:?}"),
            (_, Some(index)) if items[index].bytes.is_none() => refuse!("{path:?} is a directory"),
            (Change::Add, Some(_)) => refuse!("{path:?} is there already; give --replace"),
            (Change::Replace, Some(index)) => items[index] = item(path, Some(bytes)),
            (Change::Remove, Some(index)) => _ = items.remove(index),
        }
        let imported = safe.store_items(&items, 0, manifest.room_mib.0)?;
        let event = if change == Change::Remove {
            "removed"
        } else {
            "imported"
        };
        self.audit(event, &[("group", &group), ("uid", &uid), ("file", &path)])
            .map(|()| imported)
    }
}

impl Safe {
    /// With the safe locked. The program may bring a key in or destroy one, so both are provided for before it runs.
    pub(crate) fn prepare_for_upkeep(&self) -> Result<Before> {
        Ok(Before {
            items: self.items()?.unwrap_or_default(),
            backup: self.keep_what_is_lost(None)?,
            record: self.record()?,
            claim: self.demand_claim(false)?,
        })
    }

    pub(crate) fn conclude_upkeep(
        &self,
        Before {
            items,
            mut backup,
            record,
            mut claim,
        }: Before,
    ) -> Result<Imported> {
        let now = self.items()?.unwrap_or_default();
        // Nothing has come in that needs a claim, so what has let the user in before still does.
        if now == items {
            self.change_record(|it| {
                (it.claim, it.is_self_made) = (record.claim, record.is_self_made)
            })?;
            claim = None;
        }
        let replaced_files = lost(&items, &now);
        if let Some(needless) = backup.take_if(|_| replaced_files.is_empty()) {
            std::fs::remove_file(needless).doing("remove a backup")?;
        }
        Ok(Imported {
            claim,
            replaced: backup,
            replaced_files,
        })
    }
}
