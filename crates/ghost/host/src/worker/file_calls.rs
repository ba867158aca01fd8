//! The worker's handlers for a ghost's reads, writes, seeks and truncations.
//!
//! The filter stops all of these only if the manifest's use *follows* the guest's files: it has a channel for files and
//! is not `sequential`, so the ghost must see and make changes in step with the guest's other processes. `guest_file`
//! says how such a file is kept. A read of a stream only tells the worker that input is wanted.

use std::io::Result;
use std::os::unix::fs::FileExt;

use libc::*;
use louver_protocol::wire::{LIMITS, Position, Request};
use louver_sys::errno;
use louver_sys::memory::Memory;

use super::calls::{Call, DONE, HERE, Verdict};
use super::guest_file::{self, GuestFile};
use super::paths::Intent;
use super::stand_ins::StandIn;

const MAX_VECTORS: u64 = 1024;
/// As in Linux.
const MAX_TRANSFER: u64 = 0x7fff_f000;

/// The ghost's memory that a call reads or fills: an address and a size, or those of a list of such.
pub enum Transfer {
    Plain(u64, u64),
    Vectors(u64, u64),
}

fn offset_of(number: u64) -> Result<u64> {
    i64::try_from(number).map(|_| number).or(Err(errno(EINVAL)))
}

impl Call<'_, '_> {
    pub fn guests_file(&mut self, descriptor: u64) -> Result<Option<&mut GuestFile>> {
        Ok(match self.stand_in(descriptor)? {
            Some(StandIn::File(file)) => Some(file),
            _ => None,
        })
    }

    /// Says why, if a copy has failed for lack of room.
    pub fn explain<T>(&mut self, fetched: Result<T>) -> Result<T> {
        fetched.map_err(|error| match error.raw_os_error() {
            Some(EFBIG) => {
                let room = self.launch.worker.manifest.room_mib.0;
                self.launch.deny(
                    format!("a file does not fit the manifest's `room_mib` of {room}"),
                    EFBIG,
                )
            }
            _ => error,
        })
    }

    /// Before the kernel reads or maps a descriptor's private file.
    pub fn refresh(&mut self, descriptor: u64) -> Result<()> {
        let guest = self.launch.guest.clone();
        let refreshed = self
            .guests_file(descriptor)?
            .filter(|it| it.is_read())
            .map_or(Ok(()), |file| file.refresh(&guest));
        self.explain(refreshed)
    }

    /// In batches of at most a payload's size, each of which is one read or write in the guest. So a small append stays
    /// whole.
    fn batches(&self, transfer: Transfer) -> Result<Vec<Vec<(u64, usize)>>> {
        let pieces = match transfer {
            Transfer::Plain(address, size) => vec![[address, size]],
            Transfer::Vectors(_, count) if count > MAX_VECTORS => return Err(errno(EINVAL)),
            Transfer::Vectors(list, count) => (0..count)
                .map(|index| self.tracee().words(list.wrapping_add(16 * index)))
                .collect::<Result<_>>()?,
        };
        let (mut batches, mut total) = (Vec::<Vec<_>>::new(), 0);
        for [mut address, size] in pieces {
            let mut left = size.min(MAX_TRANSFER - total);
            while left > 0 {
                let used = total % LIMITS.payload as u64;
                let part = left.min(LIMITS.payload as u64 - used);
                batches.extend((used == 0).then(Vec::new));
                batches
                    .last_mut()
                    .into_iter()
                    .for_each(|batch| batch.push((address, part as usize)));
                (address, left, total) = (address.wrapping_add(part), left - part, total + part);
            }
        }
        Ok(batches)
    }

    /// `step` moves one batch, and returns how much of it. As in Linux, an error after some progress only cuts the call
    /// short.
    fn transfer(
        &mut self,
        transfer: Transfer,
        mut step: impl FnMut(&mut Self, &[(u64, usize)], u64) -> Result<usize>,
    ) -> Result<Verdict> {
        let mut done = 0;
        for batch in self.batches(transfer)? {
            match step(self, &batch, done) {
                Err(error) if done == 0 => return Err(error),
                Ok(count) if count == LIMITS.payload => done += count as u64,
                last => return Ok(Verdict::Answer(done + last.unwrap_or(0) as u64)),
            }
        }
        Ok(Verdict::Answer(done))
    }

    fn gather(&self, batch: &[(u64, usize)]) -> Result<Vec<u8>> {
        let pieces = batch
            .iter()
            .map(|(address, size)| self.tracee().read(*address, *size));
        Ok(pieces.collect::<Result<Vec<_>>>()?.concat())
    }

    fn await_read(&mut self, descriptor: u64, transfer: Transfer) -> Result<Verdict> {
        if let Some((handle, _)) = self.stream(descriptor) {
            let first = self
                .batches(transfer)?
                .into_iter()
                .next()
                .unwrap_or_default();
            self.launch
                .guest
                .demand(handle, first.iter().map(|it| it.1).sum());
        }
        Ok(Verdict::Run)
    }

    pub fn read(
        &mut self,
        descriptor: u64,
        transfer: Transfer,
        offset: Option<u64>,
    ) -> Result<Verdict> {
        match self.guests_file(descriptor)? {
            None if offset.is_none() => return self.await_read(descriptor, transfer),
            Some(file) if file.is_read() && file.is_written() => {}
            _ => return self.refresh(descriptor).map(|()| Verdict::Run),
        }
        let (guest, tracee, offset) = (
            self.launch.guest.clone(),
            self.tracee(),
            offset.map(offset_of).transpose()?,
        );
        self.transfer(transfer, |call, batch, done| {
            let file = call.guests_file(descriptor)?.ok_or(errno(EBADF))?;
            let bytes = file.read_at(
                &guest,
                offset.map_or(file.offset, |it| it + done),
                batch.iter().map(|it| it.1).sum(),
            )?;
            let mut rest = &bytes[..];
            for (address, size) in batch {
                tracee.write(
                    *address,
                    rest.split_off(..rest.len().min(*size)).unwrap_or_default(),
                )?;
            }
            file.offset += if offset.is_none() {
                bytes.len() as u64
            } else {
                0
            };
            Ok(bytes.len())
        })
    }

    pub fn write(
        &mut self,
        descriptor: u64,
        transfer: Transfer,
        offset: Option<u64>,
    ) -> Result<Verdict> {
        let guest = self.launch.guest.clone();
        match self.stand_in(descriptor)? {
            Some(StandIn::File(file)) if file.is_written() => {}
            // Output that is redirected to a file, or to a device such as /dev/full, never has to wait for a reader.
            Some(&mut StandIn::Stream(handle @ (1 | 2), status))
                if offset.is_none()
                    && (status.is(S_IFREG) || (status.is(S_IFCHR) && !status.is_terminal)) =>
            {
                return self.transfer(transfer, |call, batch, _| {
                    Ok(guest_file::put(&guest, handle, Position::Own, &call.gather(batch)?)?.0)
                });
            }
            _ => return Ok(Verdict::Run),
        }
        let offset = offset.map(offset_of).transpose()?;
        self.transfer(transfer, |call, batch, done| {
            let bytes = call.gather(batch)?;
            let file = call.guests_file(descriptor)?.ok_or(errno(EBADF))?;
            let (count, end) =
                file.write_at(&guest, offset.map_or(file.offset, |it| it + done), &bytes)?;
            file.offset = if offset.is_none() { end } else { file.offset };
            let (identity, start) = (file.identity(), end.saturating_sub(count as u64));
            let shown = call.launch.stand_ins.show_in_mappings(identity, |copy| {
                copy.write_all_at(&bytes[..count], start)
                    .or(Err(errno(EFBIG)))
            });
            call.explain(shown).map(|()| count)
        })
    }

    pub fn seek(&mut self, descriptor: u64, distance: i64, whence: c_int) -> Result<Verdict> {
        let guest = self.launch.guest.clone();
        let Some(file) = self.guests_file(descriptor)?.filter(|it| it.is_written()) else {
            if !matches!(whence, SEEK_SET | SEEK_CUR) {
                self.refresh(descriptor)?;
            }
            return Ok(Verdict::Run);
        };
        let target = match whence {
            SEEK_SET => Some(distance),
            SEEK_CUR => distance.checked_add_unsigned(file.offset),
            SEEK_END => distance.checked_add_unsigned(file.current_status(&guest)?.size),
            // A file system may say that a file has no holes.
            SEEK_DATA | SEEK_HOLE => match file.current_status(&guest)?.size as i64 {
                size if !(0..size).contains(&distance) => return Err(errno(ENXIO)),
                size => Some(if whence == SEEK_DATA { distance } else { size }),
            },
            _ => None,
        };
        file.offset = target
            .and_then(|it| it.try_into().ok())
            .ok_or(errno(EINVAL))?;
        Ok(Verdict::Answer(file.offset))
    }

    pub fn truncate(&mut self, descriptor: u64, size: u64) -> Result<Verdict> {
        let guest = self.launch.guest.clone();
        let Some(file) = self.guests_file(descriptor)?.filter(|it| it.is_written()) else {
            return Ok(Verdict::Run);
        };
        file.truncate(&guest, offset_of(size)?)?;
        let identity = file.identity();
        self.launch
            .stand_ins
            .show_in_mappings(identity, |copy| copy.set_len(size))
            .map(|()| DONE)
    }

    pub fn allocate(
        &mut self,
        descriptor: u64,
        mode: u32,
        offset: u64,
        length: u64,
    ) -> Result<Verdict> {
        match self.guests_file(descriptor)?.filter(|it| it.is_written()) {
            Some(file) if file.is_blind => Err(errno(EOPNOTSUPP)),
            Some(&mut GuestFile { handle, .. }) => self.forward(Request::Allocate {
                handle,
                mode,
                offset,
                length,
            }),
            None => Ok(Verdict::Run),
        }
    }

    pub fn set_flags(&mut self, descriptor: u64, flags: c_int) -> Result<Verdict> {
        if let Some(file) = self.guests_file(descriptor)? {
            file.flags = file.flags & !O_APPEND | flags & O_APPEND;
        }
        Ok(Verdict::Run)
    }

    /// `statfs` of a path, or else of a descriptor. The worker's own file system would pass for the guest's.
    pub fn file_system_of(&mut self, path: Option<u64>, descriptor: u64) -> Result<Verdict> {
        let is_guests = match path {
            Some(path) => self.name(HERE, path, Intent::Look)?.is_some(),
            None => {
                self.stand_in(descriptor)?.is_some() || self.guests_directory(descriptor)?.is_some()
            }
        };
        match is_guests {
            true => Err(self.launch.deny(
                "a ghost cannot ask about the guest's file systems".into(),
                ENOSYS,
            )),
            false => Ok(Verdict::Run),
        }
    }
}
