//! Bytes that are `reserved`: room in the library that its caller fills after the call, as with LMDB's MDB_RESERVE.
//!
//! The caller fills a copy, and sends that along with each later call. What it has changed is written in place before each
//! call on the same tree of handles, up to the first that does not only read, after which the room may have moved. Meanwhile no
//! call is compiled, since such a call would bring nothing along.

use louver_marshal::handles::{Release, Use};
use louver_marshal::memory::At;
use louver_marshal::wire::{Reader, Result};

use crate::instance::Instance;
use crate::worker::Worker;

/// A reservation's number ends its copy as a handle's token ends a loan's, so it has a mark that no token has.
const MARK: u64 = 0x4d << 56;

struct Reservation {
    number: u64,
    /// The token of the handle at the top of its tree.
    root: u64,
    at: At,
    /// What the caller's copy last held.
    last: Vec<u8>,
}

#[derive(Default)]
pub struct Reservations {
    open: Vec<Reservation>,
    count: u64,
}

/// What the caller has in its copies, by their numbers.
#[derive(Default)]
pub struct Fills(Vec<(u64, Vec<u8>)>);

impl Reservations {
    pub fn end_all(&mut self, instance: &Instance) {
        instance
            .board
            .hinder(-(std::mem::take(self).open.len() as i32));
    }
}

impl Fills {
    /// They end a call's message. One that is cut is left out, as one of the wrong size is later.
    pub fn read(from: &mut Reader) -> Self {
        let next = || {
            from.flag().ok().filter(|is_there| *is_there)?;
            Some((from.word().ok()?, from.run().ok()?.into()))
        };
        Self(std::iter::from_fn(next).collect())
    }
}

/// Returns its number, and the handle at whose end the caller may free its copy. `token` is the call's first handle.
pub fn add(instance: &Instance, token: u64, at: At, bytes: &[u8]) -> Result<[u64; 2]> {
    let shared = &mut *instance.lock();
    let root = shared
        .handles
        .root_of(token)
        .ok_or("it reserves room, but has no handle")?;
    let Reservations { open, count } = &mut shared.reservations;
    *count += 1;
    let number = MARK | *count;
    open.push(Reservation {
        number,
        root,
        at,
        last: bytes.into(),
    });
    instance.board.hinder(1);
    Ok([number, shared.handles.lender(root)])
}

/// Before the library runs a call that has these handles, and so their turns.
pub fn settle(instance: &Instance, worker: &Worker, uses: &[Use], fills: &Fills, only_reads: bool) {
    let shared = &mut *instance.lock();
    let handles = &shared.handles;
    shared.reservations.open.retain_mut(|it| {
        let is_used = uses
            .iter()
            .any(|used| handles.root_of(used.token) == Some(it.root));
        let fill = (fills.0.iter())
            .find(|(number, bytes)| *number == it.number && bytes.len() == it.last.len());
        if let Some((_, bytes)) = fill.filter(|(_, bytes)| is_used && *bytes != it.last) {
            it.at.write(bytes);
            it.last.clone_from(bytes);
        }
        let lasts = handles.root_of(it.root).is_some() && (only_reads || !is_used);
        if !lasts {
            instance.board.hinder(-1);
            worker.releases.borrow_mut().push(Release {
                token: it.number,
                is_final: true,
            });
        }
        lasts
    });
}
