//! What `louver ghost list` reports: each VM in the store, with its quota, its enrolled groups of programs, and the
//! version and size of each user's sealed file. Nothing is decrypted for it.

use serde::Serialize;

use super::{Enrolment, Shelf, Store};
use crate::Result;
use crate::files::{is_locked, names};
use crate::layout::Entry;

#[derive(Serialize)]
pub struct Guest {
    pub vm: String,
    pub quota_mib: u64,
    /// Whether a migration would end one of its ghosts.
    pub running: bool,
    pub groups: Vec<Group>,
}

#[derive(Default, Serialize)]
pub struct Group {
    pub name: String,
    /// Why it cannot run.
    pub problem: Option<String>,
    pub enrolled: Option<String>,
    pub programs: Vec<String>,
    pub bytes: u64,
    pub sealed: Vec<Sealed>,
}

#[derive(Serialize)]
pub struct Sealed {
    pub uid: u32,
    pub version: u64,
    pub bytes: u64,
}

impl Enrolment {
    /// The size of its files in bytes, with each rounded up to whole pages.
    pub fn bytes(&self) -> u64 {
        let size = |entry: &Entry| match entry {
            Entry::File { size, .. } => size.next_multiple_of(crate::PAGE),
            _ => 0,
        };
        self.tree.values().map(size).sum()
    }
}

impl Shelf {
    pub fn describe(&self, name: &str) -> Group {
        let sealed = self.safes(name).into_iter().filter_map(|safe| {
            Some(Sealed {
                uid: safe.uid,
                version: safe.header()?.version,
                bytes: safe.size(),
            })
        });
        let group = Group {
            name: name.into(),
            sealed: sealed.collect(),
            ..Group::default()
        };
        match self.enrolment(name) {
            Err(error) => Group {
                problem: Some(error.to_string()),
                ..group
            },
            Ok((enrolment, manifest)) => Group {
                programs: manifest.programs.into_keys().collect(),
                bytes: enrolment.bytes(),
                enrolled: Some(enrolment.enrolled),
                ..group
            },
        }
    }
}

impl Store {
    pub(super) fn shelves(&self) -> impl Iterator<Item = Shelf> {
        names(&self.top.join("vms"))
            .into_iter()
            .filter_map(|vm| self.shelf(&vm).ok())
    }

    pub fn list(&self) -> Result<Vec<Guest>> {
        let describe = |shelf: Shelf| {
            Ok(Guest {
                quota_mib: shelf.quota_mib()?,
                running: is_locked(&shelf.top.join("running")),
                groups: names(&shelf.top.join("groups"))
                    .iter()
                    .map(|name| shelf.describe(name))
                    .collect(),
                vm: shelf.vm,
            })
        };
        self.shelves().map(describe).collect()
    }
}
