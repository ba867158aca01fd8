//! A *wish* is the level of protection that a libvirt domain's own metadata asks for. It can only strengthen the
//! policy.
//!
//! Only libvirt's hook sees a domain's XML. So it leaves each wish in a file that is named by the domain's UUID, where
//! the daemon finds it.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::Result;
use crate::policy::{self, Level};
use crate::store::{remove, replace};

/// Has a file for each libvirt domain whose metadata asks for protection, named by its UUID.
const WISHES: &str = "/run/louver/wishes";

fn wish_file(uuid: &str) -> Option<PathBuf> {
    Some(Path::new(WISHES).join(policy::uuid(uuid)?))
}

/// A wish that cannot be read counts as `required`, since it may have been.
fn read_wish(file: &Path) -> Option<Level> {
    match fs::read_to_string(file) {
        Ok(text) => Level::named(text.trim()),
        Err(error) => (error.kind() != ErrorKind::NotFound).then_some(Level::Required),
    }
}

pub fn wish(uuid: &str) -> Option<Level> {
    read_wish(&wish_file(uuid)?)
}

pub fn any_wish_requires() -> bool {
    let mut files = fs::read_dir(WISHES).into_iter().flatten().flatten();
    files.any(|file| read_wish(&file.path()) == Some(Level::Required))
}

pub fn set_wish(uuid: &str, wish: Option<Level>) -> Result<()> {
    let Some(file) = wish_file(uuid) else {
        return Ok(());
    };
    match wish {
        Some(level) => replace(&file, level.into_str().as_bytes()),
        None => remove(&file),
    }
}
