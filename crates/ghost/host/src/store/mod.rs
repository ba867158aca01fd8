//! The *store*: the directory in which the host keeps all that ghosts need, by default `/var/lib/louver-ghost`.
//!
//! It holds the host's secret, from which the keys of sealed files are derived, and the enrolled files. Each VM has a
//! *shelf* in it, with its enrolments and its audit log. On a shelf, each user of a group of programs has a *safe*,
//! with the host's copy of that user's sealed file. The daemon and the operator's commands use the store at the same
//! time, under file locks. A worker is given only the directory of enrolled files.

mod audit;
mod enrol;
mod limits;
mod list;
pub(crate) mod safe;
mod transfer;
mod upkeep;

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

pub use enrol::Source;
pub use limits::Limits;
pub use list::{Group, Guest};
pub use transfer::{Export, Import, Imported};
pub use upkeep::{Change, SealedFile};

use crate::Result;
use crate::error::{Doing, refuse};
use crate::files::*;
use crate::layout::Tree;
use crate::manifest::{self, Manifest, is_name};
use crate::sealed::Key;

const USUAL_QUOTA_MIB: u64 = 4096;

#[derive(Clone)]
pub struct Store {
    top: PathBuf,
    secret: Key,
}

/// One VM's part of the store.
#[derive(Clone)]
pub struct Shelf {
    pub store: Store,
    pub vm: String,
    top: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct Settings {
    format: u32,
    quota_mib: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Enrolment {
    format: u32,
    vm: String,
    pub enrolled: String,
    pub manifest: String,
    pub tree: Tree,
}

pub fn is_uuid(name: &str) -> bool {
    name.len() == 36 && name.chars().all(|c| c == '-' || c.is_ascii_hexdigit())
}

fn now() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}

impl Store {
    /// It makes the store, and the host's secret, if there is none.
    pub fn open(top: &Path) -> Result<Self> {
        let top = std::path::absolute(top).doing("find the store")?;
        let (mut store, path) = (
            Self {
                top,
                secret: rand::random(),
            },
            |top: &Path| top.join("secret"),
        );
        // A store that exists may be full or read-only, and its keys must still come out.
        let is_new = !path(&store.top).exists();
        let _lock = is_new
            .then(|| make_directory(&store.top).and_then(|()| store.lock()))
            .transpose()?;
        match read_if_there(&path(&store.top))?.map(Key::try_from) {
            Some(Ok(secret)) => store.secret = secret,
            None if !store.top.join("vms").exists() => replace(&path(&store.top), &store.secret)?,
            _ => refuse!(
                "{:?} is missing or damaged; restore it from a backup",
                path(&store.top)
            ),
        }
        Ok(store)
    }

    fn lock(&self) -> Result<File> {
        let file = open_lock(&self.top.join("lock"))?;
        flock(&file, rustix::fs::FlockOperation::LockExclusive);
        Ok(file)
    }

    /// Takes the lock that keeps a second daemon off this store. Two would each grant the whole quota.
    pub fn be_the_only_daemon(&self) -> Result<File> {
        let file = open_lock(&self.top.join("daemon.lock"))?;
        if !flock(&file, rustix::fs::FlockOperation::NonBlockingLockExclusive) {
            refuse!("another daemon serves {:?}", self.top);
        }
        Ok(file)
    }

    /// The file that records which cache ways the daemon has taken from resctrl's default group.
    pub fn loan(&self) -> PathBuf {
        self.top.join("cache.json")
    }

    pub fn objects(&self) -> PathBuf {
        self.top.join("objects")
    }

    /// A new file for a launch's swapped pages. It has no name, so a crash leaves nothing.
    pub fn swap_file(&self) -> Result<File> {
        let mut options = File::options();
        (options
            .read(true)
            .write(true)
            .mode(0o600)
            .custom_flags(libc::O_TMPFILE)
            .open(&self.top))
        .doing("make a swap file")
    }

    pub fn shelf(&self, vm: &str) -> Result<Shelf> {
        if !is_name(vm) {
            refuse!(
                "{vm:?} cannot name a VM here; give its UUID, or a name of up to 64 letters, digits and ._-+"
            );
        }
        let vm = if is_uuid(vm) {
            vm.to_lowercase()
        } else {
            vm.into()
        };
        Ok(Shelf {
            store: self.clone(),
            top: self.top.join("vms").join(&vm),
            vm,
        })
    }
}

impl Shelf {
    /// The key of a group's sealed files. It does not depend on the programs' digests, so that an upgrade keeps its
    /// data.
    pub(crate) fn key(&self, group: &str) -> Key {
        let material = [
            &self.store.secret,
            self.vm.as_bytes(),
            &[0],
            group.as_bytes(),
        ]
        .concat();
        blake3::derive_key("Louver ghost application key 1", &material)
    }

    fn signature(&self, record: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(
            &blake3::derive_key("Louver ghost enrolment 1", &self.store.secret),
            record,
        )
    }

    pub fn quota_mib(&self) -> Result<u64> {
        let path = self.top.join("settings.json");
        let settings = read_if_there(&path)?.map(|bytes| from_json::<Settings>(&path, &bytes));
        Ok(settings
            .transpose()?
            .map_or(USUAL_QUOTA_MIB, |it| it.quota_mib))
    }

    pub fn groups(&self) -> Vec<String> {
        let mut groups = names(&self.top.join("groups"));
        groups.retain(|group| self.enrolment_path(group).exists());
        groups
    }

    fn group_path(&self, group: &str) -> PathBuf {
        self.top.join("groups").join(group)
    }

    pub fn enrolment_path(&self, group: &str) -> PathBuf {
        self.group_path(group).join("enrolment")
    }

    pub fn enrolment(&self, group: &str) -> Result<(Enrolment, Manifest)> {
        let path = self.enrolment_path(group);
        let Some(bytes) = is_name(group)
            .then(|| read_if_there(&path))
            .transpose()?
            .flatten()
        else {
            refuse!("{group:?} is not enrolled for {}", self.vm);
        };
        let (claimed, record) = bytes
            .split_at_checked(2 * blake3::OUT_LEN + 1)
            .unwrap_or_default();
        if blake3::Hash::from_hex(claimed.trim_ascii_end())
            .is_ok_and(|it| it == self.signature(record))
        {
            let mut enrolment: Enrolment = from_json(&path, record)?;
            enrolment.manifest = manifest::migrate(enrolment.manifest);
            let manifest = Manifest::parse(enrolment.manifest.as_bytes())?;
            if enrolment.vm == self.vm && manifest.name() == group {
                return Ok((enrolment, manifest));
            }
        }
        refuse!(
            "the enrolment of {group} has been altered; the host's operator must enrol it again"
        )
    }

    /// Held for as long as a ghost of this VM runs.
    pub fn mark_running(&self) -> Result<File> {
        let file = open_lock(&self.top.join("running"))?;
        flock(&file, rustix::fs::FlockOperation::LockShared);
        Ok(file)
    }
}
