//! The daemon's count of a VM's ghost memory, in pages, against the VM's quota.
//!
//! Each worker has an [`Account`] for its files, and each launch one for its processes. When a request does not fit, an
//! idle worker is ended, or else a random launch is told to swap pages out, and the requester asks again.
//! `worker::reserve` is the side that asks.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, Weak};

use louver_protocol::line::lock;
use rand::seq::IndexedRandom;

use super::keeper::Keeper;
use crate::PAGES_IN_MIB;
use crate::orders::{Grant, Wish};

/// How many times its quota a VM's swap files may hold. Two programs that take turns are both out for a moment.
const SWAP_FACTOR: u64 = 4;
/// What a small program needs to start.
const LEAST_FOR_LAUNCHES: u64 = 32 * PAGES_IN_MIB;

struct Share {
    pages: u64,
    swapped: u64,
    worker: Weak<Keeper>,
    /// A launch's memory can be swapped out, and a worker's files cannot.
    is_launch: bool,
}

#[derive(Default)]
struct Shares {
    limit: u64,
    last_id: u64,
    by_id: HashMap<u64, Share>,
}

#[derive(Default)]
pub struct Quota(Mutex<Shares>);

/// One worker's or one launch's part of the quota. It gives back all that it holds when it is dropped.
pub struct Account<'a> {
    quota: &'a Quota,
    pub id: u64,
}

impl Quota {
    pub fn set_limit(&self, pages: u64) {
        lock(&self.0).limit = pages;
    }

    pub fn open(&self, worker: Weak<Keeper>, is_launch: bool) -> Account<'_> {
        let mut shares = lock(&self.0);
        shares.last_id += 1;
        let id = shares.last_id;
        shares.by_id.insert(
            id,
            Share {
                pages: 0,
                swapped: 0,
                worker,
                is_launch,
            },
        );
        Account { quota: self, id }
    }
}

impl Account<'_> {
    /// For a new worker's files. They cannot be swapped out, so workers take at most three quarters of the quota, and
    /// leave the rest to their launches. A further one waits for its turn, unless `are_others_idle`.
    pub fn charge_worker(&self, pages: u64, are_others_idle: bool) -> Grant {
        let shares = lock(&self.quota.0);
        let workers = Vec::from_iter(
            shares
                .by_id
                .values()
                .filter(|it| !it.is_launch && it.pages > 0),
        );
        let total = workers.iter().map(|it| it.pages).sum::<u64>() + pages;
        let is_stalled = are_others_idle && total + LEAST_FOR_LAUNCHES <= shares.limit;
        if pages > shares.limit {
            return Grant::Never;
        }
        if workers.is_empty() || total <= shares.limit / 4 * 3 || is_stalled {
            return self.charge_from(shares, pages);
        }
        let keepers = Vec::from_iter(workers.iter().filter_map(|it| it.worker.upgrade()));
        drop(shares);
        let _ = keepers.iter().any(|keeper| keeper.retire_if_idle());
        Grant::Wait
    }

    /// The processes of all the VM's workers.
    pub fn workers(&self) -> Vec<i32> {
        let shares = lock(&self.quota.0);
        let keepers = shares
            .by_id
            .values()
            .filter(|it| !it.is_launch)
            .filter_map(|it| it.worker.upgrade());
        keepers.filter_map(|it| it.process.get().copied()).collect()
    }

    pub fn charge(&self, pages: u64) -> Grant {
        self.charge_from(lock(&self.quota.0), pages)
    }

    /// Charges `pages` to this account. If they do not fit, an idle worker is ended, or else a random launch is told to
    /// swap.
    fn charge_from(&self, mut shares: MutexGuard<Shares>, pages: u64) -> Grant {
        let total = shares
            .by_id
            .values()
            .fold(pages, |sum, it| sum.saturating_add(it.pages));
        let Some(lack @ 1..) = total.checked_sub(shares.limit) else {
            shares
                .by_id
                .entry(self.id)
                .and_modify(|it| it.pages += pages);
            return Grant::Granted;
        };
        let others = shares
            .by_id
            .iter()
            .filter(|(id, it)| **id != self.id && it.pages > 0);
        let others = Vec::from_iter(
            others.filter_map(|(id, it)| Some((*id, it.pages, it.is_launch, it.worker.upgrade()?))),
        );
        drop(shares);
        if others.iter().any(|(.., worker)| worker.retire_if_idle()) {
            return Grant::Wait;
        }
        let launches = Vec::from_iter(others.iter().filter(|(_, _, is_launch, _)| *is_launch));
        match launches.choose(&mut rand::rng()) {
            Some((id, _, _, worker)) if launches.iter().map(|it| it.1).sum::<u64>() >= lack => {
                worker.tell(*id, Wish::Squeeze(lack))
            }
            _ => return Grant::Never,
        }
        Grant::Wait
    }

    pub fn set_swapped(&self, pages: u64) -> bool {
        let mut shares = lock(&self.quota.0);
        let others = shares.by_id.iter().filter(|(id, _)| **id != self.id);
        let fits = pages == 0
            || others.fold(pages, |sum, (_, it)| sum.saturating_add(it.swapped))
                <= SWAP_FACTOR * shares.limit;
        shares
            .by_id
            .entry(self.id)
            .and_modify(|it| it.swapped = if fits { pages } else { it.swapped });
        fits
    }

    pub fn release(&self, pages: u64) {
        lock(&self.quota.0)
            .by_id
            .entry(self.id)
            .and_modify(|it| it.pages = it.pages.saturating_sub(pages));
    }
}

impl Drop for Account<'_> {
    fn drop(&mut self) {
        lock(&self.quota.0).by_id.remove(&self.id);
    }
}
