//! The *vault*: a user's sealed directory while a worker has it open, as plain files in the worker's private root.
//!
//! The worker decrypts the host's copy as it starts. To *save* is to encrypt the directory as a new version, which the
//! daemon stores. To *deliver* is to write that stored copy into the guest too, where it is the user's proof of
//! identity at the next launch (`store::safe`).

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use libc::{O_CREAT, O_DIRECTORY, O_RDONLY, O_TRUNC, O_WRONLY};
use louver_protocol::line::lock;
use louver_protocol::wire::Request;

use super::Worker;
use super::daemon::Daemon;
use super::drafts::Drafts;
use super::guest::Guest;
use crate::contents::{MAX_ITEMS, Selection};
use crate::error::Doing;
use crate::orders::{Readiness, Report, bytes_of};
use crate::sealed::{self, Key};
use crate::{Result, contents};

pub struct Saved {
    version: u64,
    contents: Option<blake3::Hash>,
    /// A directory that an import once took past the limit may stay as large.
    max_items: usize,
    pub drafts: Drafts,
}

pub struct Vault {
    key: Key,
    pub top: PathBuf,
    saved: Mutex<Saved>,
    /// The version that the guest was last given.
    delivered: Mutex<u64>,
}

fn write_whole(guest: &Guest, path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let with_file = |path: &Path, flags, bytes: &[u8]| {
        let (handle, _) = guest.open_file(bytes_of(path), flags, 0o600)?;
        let written = guest
            .write(handle, 0, bytes)
            .and_then(|()| guest.ask(Request::Sync(handle)));
        guest.close(handle);
        written.map(drop)
    };
    let partial = path.with_extension("part");
    with_file(&partial, O_WRONLY | O_CREAT | O_TRUNC, bytes)?;
    guest.ask(Request::Rename {
        from: bytes_of(&partial),
        to: bytes_of(path),
        replaces: true,
    })?;
    with_file(path.parent().unwrap_or(path), O_RDONLY | O_DIRECTORY, &[])
}

impl Vault {
    pub fn open(worker: &Worker, key: Key, sealed: &[u8]) -> Result<Self> {
        let top = worker.layout().sealed.unwrap_or_default();
        let (mut saved, mut items) = (
            Saved {
                version: 0,
                contents: None,
                max_items: MAX_ITEMS,
                drafts: Drafts::default(),
            },
            Vec::new(),
        );
        if !sealed.is_empty() {
            let (header, bytes) =
                sealed::open(&key, sealed).doing("open the host's copy of the sealed file")?;
            if header.uid != worker.user.uid {
                crate::error::refuse!(
                    "the host's copy of the sealed file belongs to user {}",
                    header.uid
                );
            }
            items = contents::decode(&bytes)?;
            (saved.version, saved.contents) = (header.version, Some(blake3::hash(&bytes)));
            saved.max_items = items.len().max(MAX_ITEMS);
        }
        worker
            .jail
            .make_twin(top.parent().unwrap_or(&top))
            .doing("make the home directory")?;
        contents::lay_out(&items, &top)?;
        Ok(Self {
            key,
            top,
            delivered: Mutex::new(saved.version),
            saved: Mutex::new(saved),
        })
    }

    pub fn is_new(&self) -> bool {
        self.hold_still().version == 0
    }

    /// Locks the vault. While the guard is held, no save reads the directory.
    pub fn hold_still(&self) -> MutexGuard<'_, Saved> {
        lock(&self.saved)
    }

    /// Has the daemon store the directory as a new version, if it has changed. Once this returns, a crash loses
    /// nothing.
    pub fn save(&self, worker: &Worker, daemon: &Daemon) -> Result<()> {
        let mut saved = self.hold_still();
        let selection = Selection {
            left_out: &worker.manifest.transient,
            max_items: saved.max_items,
            earlier: saved.drafts.earlier(),
        };
        let bytes = contents::encode(&contents::gather(&self.top, &selection)?)?;
        let next = (saved.version + 1, Some(blake3::hash(&bytes)));
        if next.1 != saved.contents {
            let sealed = sealed::seal(&self.key, worker.user.uid, next.0, &bytes)?;
            daemon
                .ask::<Readiness>(Report::Store, &sealed)?
                .0
                .map_err(crate::Error::Refused)?;
            (saved.version, saved.contents) = next;
        }
        Ok(())
    }

    /// Gives the guest the host's copy, whole, if it may have an older one.
    pub fn deliver(
        &self,
        worker: &Worker,
        daemon: &Daemon,
        guest: &Guest,
        is_known_behind: bool,
    ) -> Result<()> {
        let (mut delivered, version) = (lock(&self.delivered), self.hold_still().version);
        if is_known_behind || *delivered != version {
            let ((), sealed) = daemon.ask(Report::Load, &[])?;
            let path = worker.manifest.sealed_file_under(&worker.user.home);
            write_whole(guest, &path, &sealed).doing(format_args!("write {path:?}"))?;
            daemon.ask::<()>(Report::Delivered(blake3::hash(&sealed)), &[])?;
            *delivered = version;
        }
        Ok(())
    }
}
