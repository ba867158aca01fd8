//! A launch's table of *stand-ins*: the sockets, pipes and private files that its ghosts hold in place of the guest's
//! files.
//!
//! The table is keyed by the stand-in's inode, so the worker need not follow descriptor numbers through `dup` and
//! `fork`. It also tracks which private files are mapped and which processes hold locks, and closes a file in the guest
//! when no ghost has it any more.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs::File;
use std::io::Result;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use louver_protocol::wire::{Handle, Request, Status};
use rustix::fs::Stat;

use super::guest::Guest;
use super::guest_file::GuestFile;

/// The closes of streams and snapshots go unseen, so beyond this the oldest are forgotten, and look like the host's
/// files.
const MAX_KNOWN: usize = 16384;
const MAX_LISTINGS: usize = 8;

pub type Inode = (u64, u64);

pub enum StandIn {
    Stream(Handle, Status),
    File(GuestFile),
    /// One of the `guest_paths`, as it was when it was opened, in a use that has no channel for files.
    Snapshot(Status),
    Socket(Socket),
}

#[derive(Clone)]
pub struct Socket {
    pub is_v6: bool,
    pub is_datagram: bool,
    /// With its own address, and its peer's.
    pub connection: Option<(Handle, SocketAddr, SocketAddr)>,
    /// Set before it was connected.
    pub options: HashMap<(i32, i32), i32>,
}

#[derive(Default)]
pub struct StandIns {
    known: HashMap<Inode, StandIn>,
    order: VecDeque<Inode>,
    /// Those that are a `StandIn::File`.
    files: HashSet<Inode>,
    /// Those of them that are mapped with MAP_SHARED.
    shared: HashSet<Inode>,
    /// A mapped file has been closed, and lasts until it is unmapped.
    pub awaits_unmapping: bool,
    /// For each process that may have POSIX locks on a file of the guest's: the stand-in through which it last asked.
    owners: HashMap<(i32, (u64, u64)), Inode>,
    /// The guest's listings of the directories that were last read.
    pub listings: HashMap<PathBuf, Vec<u8>>,
}

pub fn inode(about: &Stat) -> Inode {
    (about.st_dev, about.st_ino)
}

/// Takes or gives up a lease on `file`, and returns whether the kernel agreed.
#[allow(unsafe_code)]
pub fn set_lease(file: &File, kind: libc::c_int) -> bool {
    // SAFETY: `fcntl` with F_SETLEASE takes an integer and no pointer, and `file` keeps the descriptor open.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, kind) == 0 }
}

/// The kernel grants a write lease only to a file's last holder, which is then the worker.
fn is_closed(file: &GuestFile) -> bool {
    set_lease(&file.private, libc::F_WRLCK)
}

impl StandIns {
    pub fn get(&mut self, inode: Inode) -> Option<&mut StandIn> {
        self.known.get_mut(&inode)
    }

    pub fn insert(&mut self, inode: Inode, stand_in: StandIn) {
        match stand_in {
            StandIn::Stream(0..3, _) => {}
            StandIn::File(_) => _ = self.files.insert(inode),
            _ => self.order.push_back(inode),
        }
        self.known.insert(inode, stand_in);
        if self.order.len() > MAX_KNOWN {
            self.order
                .pop_front()
                .map(|oldest| self.known.remove(&oldest));
        }
    }

    pub fn keep_listing(&mut self, directory: PathBuf, listing: Vec<u8>) {
        if self.listings.len() >= MAX_LISTINGS {
            self.listings.retain(|each, _| {
                directory.starts_with(each)
                    && directory.iter().count() < each.iter().count() + MAX_LISTINGS
            });
        }
        self.listings.insert(directory, listing);
    }

    fn file(&self, inode: Inode) -> Option<&GuestFile> {
        match self.known.get(&inode) {
            Some(StandIn::File(file)) => Some(file),
            _ => None,
        }
    }

    pub fn note_mapping(&mut self, inode: Inode, is_shared: bool) {
        if let Some(StandIn::File(file)) = self.known.get_mut(&inode) {
            file.is_mapped = true;
            self.shared.extend(is_shared.then_some(inode));
        }
    }

    /// Brings up to date what other processes have changed under the shared mappings.
    pub fn refresh_shared(&mut self, guest: &Guest) -> Result<()> {
        self.shared
            .iter()
            .try_for_each(|inode| match self.known.get_mut(inode) {
                Some(StandIn::File(file)) => file.refresh(guest),
                _ => Ok(()),
            })
    }

    /// Applies a change that the ghost has made to a file of the guest's to each mapped copy of that.
    pub fn show_in_mappings(
        &self,
        identity: (u64, u64),
        change: impl Fn(&File) -> Result<()>,
    ) -> Result<()> {
        let files = self.files.iter().filter_map(|inode| self.file(*inode));
        files
            .filter(|it| it.is_mapped && !it.is_blind && it.identity() == identity)
            .try_for_each(|it| change(&it.private))
    }

    pub fn has_owners(&self) -> bool {
        !self.owners.is_empty()
    }

    pub fn note_owner(&mut self, owner: i32, inode: Inode) {
        if let Some(identity) = self.file(inode).map(GuestFile::identity) {
            self.owners.insert((owner, identity), inode);
        }
    }

    fn unlock(&mut self, guest: &Guest, is_over: impl Fn(i32, (u64, u64), Inode) -> bool) {
        for ((owner, file), _) in self
            .owners
            .extract_if(|(owner, file), through| is_over(*owner, *file, *through))
        {
            // If this fails, the proxy has gone, and its locks with it.
            let _ = guest.ask(Request::Unlock { owner, file });
        }
    }

    /// A descriptor of this stand-in has been closed, by this process if that is known.
    pub fn note_close(&mut self, guest: &Guest, inode: Inode, closer: Option<i32>) {
        let Some((handle, identity, is_last)) = self
            .file(inode)
            .map(|it| (it.handle, it.identity(), is_closed(it)))
        else {
            return;
        };
        self.unlock(guest, |owner, file, through| {
            (Some(owner) == closer && file == identity) || (is_last && through == inode)
        });
        if is_last {
            self.files.remove(&inode);
            self.shared.remove(&inode);
            self.known.remove(&inode);
            guest.close(handle);
        } else {
            self.awaits_unmapping |= self.file(inode).is_some_and(|it| it.is_mapped);
        }
    }

    /// Closes each file that no ghost holds any more, and ends the locks of processes that have gone.
    pub fn settle(&mut self, guest: &Guest, is_alive: impl Fn(i32) -> bool) {
        self.awaits_unmapping = false;
        self.unlock(guest, |owner, _, _| !is_alive(owner));
        Vec::from_iter(self.files.iter().copied())
            .into_iter()
            .for_each(|inode| self.note_close(guest, inode, None));
    }
}
