//! `louver ghost import` and `export`: the operator's ways to put files into a user's sealed directory, to take them
//! out, and to back it up and restore it.
//!
//! These run in the operator's command, on the host's copy. A backup holds the key too, so it is as secret as the plain
//! files. An import that would replace or remove a file backs the present version up first.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use louver_service::sync_parent;
use serde::{Deserialize, Serialize};

use super::Shelf;
use super::safe::Safe;
use crate::Result;
use crate::contents::{self, Item, MAX_ITEMS, Selection};
use crate::error::{Doing, refuse};
use crate::files::{names, private_file};
use crate::manifest::SealedPaths;
use crate::sealed::{self, Key};

const BACKUP_MAGIC: &[u8; 12] = b"LOUVBACK\x01\0\0\0";

pub enum Import {
    /// Its files are added to those that are there.
    Directory(PathBuf),
    /// The sealed file, if one is given, takes the place of the backup's own.
    Restore {
        backup: Option<PathBuf>,
        sealed: Option<PathBuf>,
    },
    Resend,
}

/// What the operator must know after an import.
#[derive(Serialize)]
pub struct Imported {
    /// The code with which the user claims the files.
    pub claim: Option<String>,
    /// A backup of the version before, if the import has replaced or removed a file.
    pub replaced: Option<PathBuf>,
    /// Those files, from the sealed directory. It is empty if the version before was damaged.
    pub replaced_files: Vec<String>,
}

pub enum Export {
    Directory(PathBuf),
    Backup(PathBuf),
}

#[derive(Serialize, Deserialize)]
struct Backup {
    key: Key,
    accepted: Vec<String>,
    #[serde(with = "serde_bytes")]
    sealed: Vec<u8>,
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let about = path.metadata().doing(format_args!("read {path:?}"))?;
    if !about.is_file() || about.len() > sealed::MAX_BYTES as u64 {
        refuse!("{path:?} is not a file of at most 257 MiB");
    }
    std::fs::read(path).doing(format_args!("read {path:?}"))
}

/// Reads a backup, with the name of its group, which follows it in all but the earliest backups.
fn read_backup(path: &Path) -> Result<(Backup, Option<String>)> {
    let whole = read(path)?;
    let parts = whole.strip_prefix(BACKUP_MAGIC).and_then(|bytes| {
        let (backup, rest) = postcard::take_from_bytes(bytes).ok()?;
        Some((
            backup,
            (!rest.is_empty())
                .then(|| postcard::from_bytes(rest))
                .transpose()
                .ok()?,
        ))
    });
    parts.map_or_else(|| refuse!("{path:?} is not a whole backup in format 1"), Ok)
}

fn files(items: &[Item]) -> HashMap<&[u8], &[u8]> {
    HashMap::from_iter(
        items
            .iter()
            .filter_map(|it| Some((&it.path[..], &it.bytes.as_ref()?[..]))),
    )
}

/// The files among `old` that `new` lack or change.
pub(super) fn lost(old: &[Item], new: &[Item]) -> Vec<String> {
    let new = files(new);
    let lost = files(old)
        .into_iter()
        .filter(|(path, bytes)| new.get(path) != Some(bytes));
    let mut lost = Vec::from_iter(lost.map(|(path, _)| String::from_utf8_lossy(path).into_owned()));
    lost.sort();
    lost
}

impl Safe {
    fn key(&self) -> Key {
        self.shelf.key(&self.group)
    }

    pub(super) fn items(&self) -> Result<Option<Vec<Item>>> {
        let opened = self
            .load()?
            .map(|bytes| sealed::open(&self.key(), &bytes))
            .transpose();
        opened
            .doing("open the host's copy")?
            .map(|(_, bytes)| contents::decode(&bytes))
            .transpose()
    }

    fn write_backup(&self, sealed: Vec<u8>, path: &Path) -> Result<()> {
        let backup = Backup {
            key: self.key(),
            accepted: self.record()?.proving().into(),
            sealed,
        };
        let bytes = postcard::to_extend(&(backup, &self.group), BACKUP_MAGIC.to_vec())
            .doing("pack a backup")?;
        let mut file = private_file()
            .create_new(true)
            .open(path)
            .doing(format_args!("write {path:?}"))?;
        let written = (file.write_all(&bytes).and_then(|()| file.sync_all()))
            .and_then(|()| sync_parent(&std::path::absolute(path)?));
        written
            .inspect_err(|_| _ = std::fs::remove_file(path))
            .doing(format_args!("write {path:?}"))
    }

    /// The present version's files that `items` lack or change. None if that version cannot be read.
    fn lost_to(&self, items: &[Item]) -> Option<Vec<String>> {
        Some(lost(&self.items().ok()??, items))
    }

    /// A file that is `lost` may be the only copy of a key. So the present version is backed up first, even if it is
    /// damaged.
    pub(super) fn keep_what_is_lost(&self, lost: Option<&[String]>) -> Result<Option<PathBuf>> {
        let Some(sealed) = self.load()?.filter(|_| lost != Some(&[])) else {
            return Ok(None);
        };
        let path = self.replaced_path(self.header().map_or(0, |it| it.version));
        // An import that has failed may have left one of this very version.
        if !read_backup(&path).is_ok_and(|(kept, _)| kept.sealed == sealed) {
            let _ = std::fs::rename(
                &path,
                path.with_extension(format!("{:x}.backup", rand::random::<u32>())),
            );
            self.write_backup(sealed, &path)?;
        }
        Ok(Some(path))
    }

    /// Seals and stores `items`, as a version later than both `after` and the host's.
    pub(super) fn store_items(
        &self,
        items: &[Item],
        after: u64,
        room_mib: u64,
    ) -> Result<Imported> {
        let pages = |item: &Item| {
            item.bytes
                .as_ref()
                .map_or(0, |it| it.len() as u64)
                .div_ceil(crate::PAGE)
        };
        if items.iter().map(pages).sum::<u64>() >= room_mib * crate::PAGES_IN_MIB {
            refuse!("these files would not fit the manifest's `room_mib` of {room_mib}");
        }
        let version = self.header().map_or(0, |it| it.version).max(after) + 1;
        let sealed = sealed::seal(&self.key(), self.uid, version, &contents::encode(items)?)?;
        self.check_quota(&sealed)?;
        let lost = self.lost_to(items);
        let imported = Imported {
            replaced: self.keep_what_is_lost(lost.as_deref())?,
            replaced_files: lost.unwrap_or_default(),
            claim: self.demand_claim(false)?,
        };
        self.store(&sealed).map(|()| imported)
    }

    fn add(&self, directory: &Path, left_out: &SealedPaths, room_mib: u64) -> Result<Imported> {
        if !directory.is_dir() {
            refuse!("{directory:?} is not a directory");
        }
        let (mut all, mut added) = (
            BTreeMap::new(),
            contents::gather(
                directory,
                &Selection {
                    left_out: &SealedPaths::default(),
                    max_items: MAX_ITEMS,
                    earlier: HashMap::new(),
                },
            )?,
        );
        let is_transient = |item: &mut Item| {
            item.bytes.is_some() && left_out.has_path(OsStr::from_bytes(&item.path).as_ref())
        };
        for item in added.extract_if(.., is_transient) {
            eprintln!(
                "louver: {:?} is left out, since the manifest has it as `transient`",
                OsStr::from_bytes(&item.path)
            );
        }
        let present = self.items()?.unwrap_or_default();
        let max_items = present.len().max(MAX_ITEMS);
        for item in present.into_iter().chain(added) {
            let (parts, is_file) = (
                Vec::from_iter(item.path.split(|it| *it == b'/').map(Vec::from)),
                item.bytes.is_some(),
            );
            if let Some(old) = all
                .insert(parts, item)
                .filter(|old| old.bytes.is_some() != is_file)
            {
                refuse!(
                    "{:?} is a file in one place and a directory in the other",
                    String::from_utf8_lossy(&old.path)
                );
            }
        }
        if all.len() > max_items {
            refuse!(
                "a sealed directory holds at most {MAX_ITEMS} files, and with these it would have {}",
                all.len()
            );
        }
        self.store_items(&Vec::from_iter(all.into_values()), 0, room_mib)
    }

    /// The group that a key of this host's belongs to, which tells whose a backup is that names none.
    fn group_with_key(&self, key: &Key) -> Option<String> {
        (self.shelf.store.shelves()).find_map(|shelf| {
            names(&shelf.top.join("groups"))
                .into_iter()
                .find(|group| shelf.key(group) == *key)
        })
    }

    fn check_group(&self, group: Option<String>, items: &[Item]) -> Result<()> {
        let (own, present) = (&self.group, self.items().ok().flatten().unwrap_or_default());
        let (old, new) = (files(&present), files(items));
        match group {
            Some(group) if group != *own => refuse!(
                "this is a backup of {group:?}, and not of {own}; `export --to` and `import --from` move files between groups"
            ),
            None if !old.is_empty() && !old.keys().any(|path| new.contains_key(path)) => refuse!(
                "this backup names no group, and has none of the files that {own} has now, so it seems to be another group's; import it into an empty --store, and export it from there anew"
            ),
            _ => Ok(()),
        }
    }

    fn restore(
        &self,
        backup: Option<&Path>,
        sealed: Option<&Path>,
        room_mib: u64,
    ) -> Result<Imported> {
        let own = || {
            Ok((
                Backup {
                    key: self.key(),
                    accepted: Vec::new(),
                    sealed: Vec::new(),
                },
                None,
            ))
        };
        let (mut backup, group) = backup.map_or_else(own, read_backup)?;
        if let Some(path) = sealed {
            backup.sealed = read(path)?;
            backup.accepted = vec![blake3::hash(&backup.sealed).to_string()];
        }
        let (header, bytes) =
            sealed::open(&backup.key, &backup.sealed).doing("open the sealed file")?;
        if header.uid != self.uid {
            refuse!("the sealed file belongs to user {}", header.uid);
        }
        let items = contents::decode(&bytes)?;
        self.check_group(group.or_else(|| self.group_with_key(&backup.key)), &items)?;
        let imported = self.store_items(&items, header.version, room_mib)?;
        self.change_record(|record| {
            record.from_backup = backup.accepted.clone();
            backup.accepted.retain(|it| !record.accepted.contains(it));
            record.accepted.splice(..0, backup.accepted);
            record.restored = Some(header.version);
        })?;
        Ok(imported)
    }

    fn resend(&self) -> Result<Imported> {
        let claim = self.demand_claim(true)?;
        self.change_record(|record| record.accepts_any = true)?;
        Ok(Imported {
            claim,
            replaced: None,
            replaced_files: Vec::new(),
        })
    }
}

impl Shelf {
    /// The guest gets its new copy at that user's next launch.
    pub fn import(&self, group: &str, uid: u32, import: &Import) -> Result<Imported> {
        let (manifest, safe) = (self.enrolment(group)?.1, self.safe(group, uid));
        if manifest.sealed_under("/").is_none() {
            refuse!("the manifest of {group} has no sealed directory");
        }
        let (_lock, room) = (safe.lock()?, manifest.room_mib.0);
        let imported = match import {
            Import::Directory(directory) => safe.add(directory, &manifest.transient, room)?,
            Import::Restore { backup, sealed } => {
                safe.restore(backup.as_deref(), sealed.as_deref(), room)?
            }
            Import::Resend if safe.header().is_none() => {
                refuse!("user {uid} has no sealed files of {group}")
            }
            Import::Resend => safe.resend()?,
        };
        self.audit("imported", &[("group", &group), ("uid", &uid)])
            .map(|()| imported)
    }

    /// It overwrites nothing, and needs to write nothing in the store.
    pub fn export(&self, group: &str, uid: u32, export: &Export) -> Result<()> {
        let safe = self.safe(group, uid);
        let kept = crate::manifest::is_name(group)
            .then(|| safe.load())
            .transpose()?
            .flatten();
        let Some(sealed) = kept else {
            refuse!("user {uid} has no sealed files of {group:?}");
        };
        let (_, bytes) = sealed::open(&safe.key(), &sealed).doing("open the host's copy")?;
        let (Export::Directory(path) | Export::Backup(path)) = export;
        if path.symlink_metadata().is_ok() {
            refuse!("{path:?} already exists");
        }
        if let Err(error) = self.audit("exported", &[("group", &group), ("uid", &uid)]) {
            eprintln!("louver: {error}; the line above is this export's only record");
        }
        match export {
            Export::Directory(top) => contents::lay_out(&contents::decode(&bytes)?, top),
            Export::Backup(path) => safe.write_backup(sealed, path),
        }
    }
}
