//! The worker's handlers for the calls on a descriptor that its stand-in cannot serve alone.
//!
//! A *stand-in* is the socket, pipe or private file that a ghost holds in place of a file of the guest's. For `fstat`,
//! `fsync`, `getdents64` and a terminal's ioctls, the host's kernel would answer for the stand-in, so the worker asks
//! the guest. `poll`, `select` and `dup` tell the worker that a stream's input is wanted. A directory of the guest's is
//! stood in for by its *twin*, an empty directory at the same path in the worker's root.

use std::io::Result;

use libc::*;
use louver_protocol::wire::{CHUNK, Handle, Request, Status, TERMINAL_CONTROLS};
use louver_sys::errno;
use louver_sys::memory::Memory;

use super::calls::{Call, DONE, Verdict};
use super::filter::FIRST_LAZY;
use super::guest::Kind;
use super::paths::{GuestPath, Intent};
use super::stand_ins::{StandIn, inode};
use crate::conversation;
use crate::layout::Place;
use crate::manifest::Channel;

const MAX_WAITED_FOR: u64 = 512;

impl Call<'_, '_> {
    pub fn stream(&mut self, descriptor: u64) -> Option<(Handle, Status)> {
        match self.stand_in(descriptor) {
            Ok(Some(StandIn::Stream(handle, status))) => Some((*handle, *status)),
            _ => None,
        }
    }

    pub fn await_input(&mut self, descriptors: impl IntoIterator<Item = u64>) -> Result<Verdict> {
        let may_be_anywhere = self.launch.rules.follows_files();
        for descriptor in descriptors
            .into_iter()
            .filter(|it| may_be_anywhere || matches!(*it as u32, 0 | FIRST_LAZY..))
        {
            self.stream(descriptor)
                .into_iter()
                .for_each(|(handle, _)| self.launch.guest.demand(handle, CHUNK));
        }
        Ok(Verdict::Run)
    }

    /// For a call that copies a descriptor. The worker hears of reads of the copy only in a use that follows files.
    pub fn lose_sight_of(&mut self, descriptor: u64) -> Result<Verdict> {
        let rules = self.launch.rules;
        self.let_flow(descriptor, !rules.follows_files() || rules.duplicates_stdin)
    }

    /// Has a stream read ahead. A pipe that others may read too is, only if `is_unseen`.
    pub fn let_flow(&mut self, descriptor: u64, is_unseen: bool) -> Result<Verdict> {
        if let Some((handle, _)) = self.stream(descriptor)
            && (is_unseen || self.launch.guest.kind(handle) != Some(Kind::Measured))
        {
            self.launch.guest.let_flow(handle);
        }
        Ok(Verdict::Run)
    }

    pub fn poll(&mut self, address: u64, count: u64) -> Result<Verdict> {
        let list = self.tracee().read_some(
            address,
            size_of::<pollfd>() * count.min(MAX_WAITED_FOR) as usize,
        );
        let words = list.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it));
        self.await_input(words.filter(|it| it >> 32 & POLLIN as u64 != 0 && *it as i32 >= 0))
    }

    pub fn select(&mut self, count: u64, address: u64) -> Result<Verdict> {
        let count = u64::from(count as u32).min(MAX_WAITED_FOR);
        let set = self.tracee().read_some(address, count.div_ceil(8) as usize);
        self.await_input((0..count).filter(|it| {
            set.get(*it as usize / 8)
                .is_some_and(|byte| byte >> (it % 8) & 1 != 0)
        }))
    }

    /// Waits until the guest has what was written to a file that the ghost has as a stream.
    pub fn drain(&mut self, descriptor: u64) -> Result<()> {
        let file = self
            .stream(descriptor)
            .filter(|(handle, _)| self.launch.guest.kind(*handle) == Some(Kind::File));
        file.map_or(Ok(()), |(handle, _)| self.launch.guest.drain(handle))
    }

    /// The guest's handle, once the guest has what was written to the file. None for a file of the ghost's own.
    pub fn flush(&mut self, descriptor: u64) -> Result<Option<Handle>> {
        self.drain(descriptor)
            .inspect_err(|_| self.launch.has_heard_of_loss = true)?;
        match self.stand_in(descriptor)? {
            Some(StandIn::Stream(handle, _)) => Ok(Some(*handle)),
            Some(StandIn::File(file)) => Ok(Some(file.handle)),
            Some(StandIn::Snapshot(_)) => Err(errno(EPERM)),
            _ => Ok(None),
        }
    }

    pub fn sync(&mut self, descriptor: u64) -> Result<Verdict> {
        let (worker, guest) = (self.launch.worker, self.launch.guest.clone());
        if let Some(handle) = self.flush(descriptor)? {
            return guest.ask(Request::Sync(handle)).map(|_| DONE);
        }
        let path = self.path_of(descriptor)?;
        if let Some(vault) = worker
            .vault
            .as_ref()
            .filter(|vault| path.starts_with(&vault.top))
        {
            let own = inode(&self.examine(descriptor)?);
            vault
                .hold_still()
                .drafts
                .checkpoint(self.launch.id, Some(own))?;
            return vault
                .save(worker, self.launch.daemon)
                .map(|()| DONE)
                .map_err(|error| self.launch.deny(error.to_string(), EIO));
        }
        let Some(directory) = self.guests_directory(descriptor)? else {
            return Ok(Verdict::Run);
        };
        let (handle, _) = guest.open_file(directory.spelt, O_RDONLY | O_DIRECTORY, 0)?;
        let synced = guest.ask(Request::Sync(handle));
        guest.close(handle);
        synced.map(|_| DONE)
    }

    /// Whether a descriptor is the empty twin of a directory of the guest's, which its use may not be able to look
    /// into.
    pub fn is_twin(&mut self, descriptor: u64) -> Result<bool> {
        let path = self.path_of(descriptor)?;
        Ok(path.is_absolute()
            && path.is_dir()
            && self
                .launch
                .layout
                .place(&path, &self.launch.rules.guest_paths)
                == Place::Guest)
    }

    pub fn guests_directory(&mut self, descriptor: u64) -> Result<Option<GuestPath>> {
        if !self.is_twin(descriptor)? {
            return Ok(None);
        }
        let path = self.path_of(descriptor)?;
        self.locate(&path, Intent::Look)
    }

    pub fn status_of_descriptor(&mut self, descriptor: u64, out: u64) -> Result<Verdict> {
        let own = self.examine(descriptor)?;
        let status = match self.launch.stand_ins.get(inode(&own)) {
            Some(StandIn::Stream(_, status)) => *status,
            Some(StandIn::File(file)) => {
                let current = file.current_status(&self.launch.guest);
                self.explain(current)?
            }
            Some(StandIn::Snapshot(status)) => Status {
                size: own.st_size as u64,
                ..*status
            },
            None if own.st_mode & S_IFMT == S_IFDIR => match self.guests_directory(descriptor)? {
                Some(path) => self.launch.guest.status_at(path.spelt, true)?,
                None => return Ok(Verdict::Run),
            },
            _ => return Ok(Verdict::Run),
        };
        self.write_status(out, &status)
    }

    /// The twin's own offset counts the entries that have been given.
    pub fn list(&mut self, descriptor: u64, out: u64, room: u64) -> Result<Verdict> {
        const HEADER: usize = 19;
        if self.examine(descriptor)?.st_mode & S_IFMT != S_IFDIR {
            return Err(errno(ENOTDIR));
        }
        let Some(path) = self.guests_directory(descriptor)? else {
            return match self.is_twin(descriptor)? {
                true => Err(self.launch.deny(
                    "refused: this command may not list the guest's directories".into(),
                    EACCES,
                )),
                false => Ok(Verdict::Run),
            };
        };
        let mut position = self
            .stop
            .call(SYS_lseek, &[descriptor, 0, SEEK_CUR as u64])?;
        // A program that removes what it lists must not see the rest move up.
        if position == 0 || !self.launch.stand_ins.listings.contains_key(&path.resolved) {
            let listing = self.launch.guest.ask(Request::List(path.spelt))?;
            self.launch
                .stand_ins
                .keep_listing(path.resolved.clone(), listing);
        }
        let (listing, mut bytes) = (&self.launch.stand_ins.listings[&path.resolved], Vec::new());
        for (kind, name) in conversation::entries(listing)
            .unwrap_or_default()
            .into_iter()
            .skip(position as usize)
        {
            let (start, size) = (bytes.len(), (HEADER + name.len() + 1).next_multiple_of(8));
            match start + size > room as u32 as usize {
                true if start == 0 => return Err(errno(EINVAL)),
                true => break,
                false => position += 1,
            }
            bytes.extend(
                [
                    &position.to_le_bytes()[..],
                    &position.to_le_bytes(),
                    &(size as u16).to_le_bytes(),
                    &[kind],
                    name,
                ]
                .concat(),
            );
            bytes.resize(start + size, 0);
        }
        self.tracee().write(out, &bytes)?;
        self.stop
            .call(SYS_lseek, &[descriptor, position, SEEK_SET as u64])?;
        Ok(Verdict::Answer(bytes.len() as u64))
    }

    pub fn control(&mut self, descriptor: u64, request: u64, address: u64) -> Result<Verdict> {
        self.stand_in(descriptor)?;
        let terminal = self
            .stream(descriptor)
            .filter(|(_, status)| status.is_terminal);
        let known = TERMINAL_CONTROLS
            .iter()
            .find(|(it, ..)| *it == request & u64::from(u32::MAX));
        let ((handle, _), (control, takes, _)) = terminal.zip(known).ok_or(errno(ENOTTY))?;
        let given = self.tracee().read(address, *takes)?;
        if !given.is_empty() {
            if !self.launch.rules.allows(Channel::Terminal) {
                return Err(errno(EPERM));
            }
            self.launch.guest.drain_all(|kind| kind == Kind::Terminal)?;
        }
        let (_, bytes) = self.launch.guest.ask_with(
            Request::Terminal {
                handle,
                control: *control as u32,
            },
            &given,
        )?;
        self.tracee().write(address, &bytes).map(|()| DONE)
    }
}
