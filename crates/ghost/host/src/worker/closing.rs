//! The worker's handling of the calls and events that close a ghost's descriptors: `close`, `dup2`, `close_range`, an
//! `exec` and an exit.
//!
//! Three things hang on a close. A file of the guest's is closed there with the last of its descriptors. A process's
//! POSIX locks on a file go with the first. And a sealed file that was being written then counts as whole (`drafts`).

use std::io::Result;

use louver_sys::trace::tracee::Tracee;

use super::calls::{Call, DONE, Verdict};
use super::launch::Launch;
use super::stand_ins::inode;

impl Call<'_, '_> {
    /// The id of the calling thread's process.
    pub fn process(&self) -> Result<i32> {
        Ok(self.launch.worker.jail.status(self.tracee(), "Tgid:", 10)? as i32)
    }

    /// Runs a call that closes this descriptor if it succeeds. None if the kernel can be left to that.
    fn close_by_call(&mut self, descriptor: u64) -> Result<Option<u64>> {
        let worker = self.launch.worker;
        let Ok(own) = self.examine(descriptor).map(|it| inode(&it)) else {
            return Ok(None);
        };
        let vault = worker
            .vault
            .as_ref()
            .filter(|vault| vault.hold_still().drafts.has(own));
        if self.guests_file(descriptor)?.is_none() && vault.is_none() {
            return Ok(None);
        }
        let owner = (self.launch.stand_ins.has_owners() || vault.is_some())
            .then(|| self.process())
            .transpose()?;
        let result = self.complete()?;
        self.launch
            .stand_ins
            .note_close(&self.launch.guest, own, owner);
        if let Some((vault, process)) = vault.zip(owner) {
            vault.hold_still().drafts.note_close(own, process);
        }
        Ok(Some(result))
    }

    pub fn close(&mut self, descriptor: u64) -> Result<Verdict> {
        let flushed = self.drain(descriptor);
        match (self.close_by_call(descriptor)?, flushed) {
            (_, Err(error)) => {
                self.launch.has_heard_of_loss = true;
                self.complete().and(Err(error))
            }
            (Some(_), _) => Ok(DONE),
            (None, _) => Ok(Verdict::Run),
        }
    }

    pub fn duplicate_onto(&mut self, descriptor: u64, target: u64) -> Result<Verdict> {
        self.lose_sight_of(descriptor)?;
        let closed = if descriptor as i32 == target as i32 {
            None
        } else {
            self.close_by_call(target)?
        };
        Ok(closed.map_or(Verdict::Run, Verdict::Answer))
    }

    pub fn close_many(&mut self) -> Result<Verdict> {
        let result = self.complete();
        self.launch.settle_files();
        result.map(Verdict::Answer)
    }
}

impl Launch<'_> {
    /// After an event that may have closed any descriptor.
    pub fn settle_files(&mut self) {
        let (jail, threads) = (&self.worker.jail, &self.threads);
        let is_alive = |owner| {
            threads.keys().any(|thread| {
                jail.open(Tracee(owner), &format!("task/{}/stat", thread.0))
                    .is_ok()
            })
        };
        self.stand_ins.settle(&self.guest, is_alive);
        if let Some(vault) = &self.worker.vault {
            vault.hold_still().drafts.settle(self.id, jail);
        }
    }
}
