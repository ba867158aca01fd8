//! A *tenant* is what the daemon holds in memory for one VM: its quota, its enrolled groups of programs, and which
//! worker has each user's sealed files open. A group is read from the store again whenever its enrolment's file has
//! changed, so enrolling needs no restart.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use louver_protocol::line::lock;

use super::cgroups::Cgroups;
use super::keeper::Keeper;
use super::permits::Permits;
use super::quota::Quota;
use crate::Result;
use crate::cache::Cache;
use crate::error::refuse;
use crate::manifest::Manifest;
use crate::store::{Enrolment, Shelf};

/// Tells one enrolment's file from any later one.
type Stamp = Option<(u64, i64, i64)>;
/// The worker that has a user's sealed files open. It is locked while one starts.
pub type Slot = Arc<Mutex<Weak<Keeper>>>;

pub struct Group {
    pub enrolment: Enrolment,
    pub manifest: Manifest,
    /// What could be variables that its programs read, if its manifest does not say.
    pub names_in_code: Option<HashSet<Vec<u8>>>,
    stamp: Stamp,
}

pub struct Tenant {
    pub shelf: Shelf,
    pub quota: Quota,
    pub permits: Permits,
    pub cache: Arc<Cache>,
    pub cgroups: Option<Arc<Cgroups>>,
    /// When one of its launches last had to be thrown out of its class.
    pub evicted: Mutex<Option<Instant>>,
    groups: Mutex<HashMap<String, Arc<Group>>>,
    slots: Mutex<HashMap<(String, u32), Slot>>,
}

impl Tenant {
    pub fn new(shelf: Shelf, cache: Arc<Cache>, cgroups: Option<Arc<Cgroups>>) -> Self {
        Self {
            shelf,
            cache,
            cgroups,
            evicted: Mutex::default(),
            quota: Quota::default(),
            permits: Permits::default(),
            groups: Mutex::default(),
            slots: Mutex::default(),
        }
    }

    fn stamp(&self, group: &str) -> Stamp {
        self.shelf
            .enrolment_path(group)
            .metadata()
            .ok()
            .map(|it| (it.ino(), it.ctime(), it.ctime_nsec()))
    }

    pub fn is_current(&self, group: &Group) -> bool {
        self.stamp(group.manifest.name()) == group.stamp
    }

    pub fn group(&self, name: &str) -> Result<Arc<Group>> {
        let (mut groups, stamp) = (lock(&self.groups), self.stamp(name));
        if groups.get(name).is_none_or(|group| group.stamp != stamp) {
            let (enrolment, manifest) = self.shelf.enrolment(name)?;
            let names_in_code = (manifest.refused_variables.is_none()).then(|| {
                super::environment::names_in(&enrolment.tree, &self.shelf.store.objects())
            });
            groups.insert(
                name.into(),
                Arc::new(Group {
                    enrolment,
                    manifest,
                    names_in_code,
                    stamp,
                }),
            );
        }
        Ok(groups[name].clone())
    }

    pub fn group_of(&self, program: &str) -> Result<Arc<Group>> {
        let mut problem = None;
        for name in self.shelf.groups() {
            match self.group(&name) {
                Ok(group) if group.manifest.programs.contains_key(program) => return Ok(group),
                other => problem = problem.or(other.err()),
            }
        }
        let problem = problem.map_or(
            "the host's operator can run `louver ghost enroll`".into(),
            |it| it.to_string(),
        );
        refuse!(
            "{:?} is not enrolled for this VM; {problem}",
            String::from_iter(program.chars().take(256))
        )
    }

    pub fn slot(&self, group: &str, uid: u32) -> Slot {
        let mut slots = lock(&self.slots);
        slots.retain(|_, slot| Arc::strong_count(slot) > 1 || lock(slot).strong_count() > 0);
        slots.entry((group.into(), uid)).or_default().clone()
    }
}
