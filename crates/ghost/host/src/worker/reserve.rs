//! A launch's share of its VM's quota of memory, which the worker gets from the daemon and gives back.
//!
//! A guest can measure what is left of the quota by running another ghost, and so could follow this one's allocations.
//! To hide them, a need is rounded up to a coarse step, and the share changes only by batches of random size. A
//! manifest with `demand_paging` does without that, and is charged exactly.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::daemon::Daemon;
use crate::PAGES_IN_MIB;
use crate::orders::{Grant, Report};

const BATCH: RangeInclusive<u64> = 4 * PAGES_IN_MIB..=12 * PAGES_IN_MIB;
const MAX_SPARE: u64 = 2 * *BATCH.end();
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Reserve<'a> {
    daemon: &'a Daemon,
    is_exact: bool,
    held: u64,
    /// What is being asked for, and since when. Drawing anew for each try would let small batches win.
    asked: Option<(u64, Instant)>,
}

pub fn batch() -> u64 {
    rand::random_range(BATCH)
}

/// Rounds a need up to its step. Random batches alone would give a size away on average, but sizes within one step
/// cannot be told apart at all.
fn round_up(pages: u64) -> u64 {
    pages.next_multiple_of((pages.next_power_of_two() / 8).max(*BATCH.start()))
}

impl<'a> Reserve<'a> {
    pub fn new(daemon: &'a Daemon, is_exact: bool) -> Self {
        Self {
            daemon,
            is_exact,
            held: 0,
            asked: None,
        }
    }

    pub fn held(&self) -> u64 {
        self.held
    }

    pub fn charge(&mut self, pages: u64) -> Grant {
        let grant = self
            .daemon
            .ask(Report::Charge(pages), &[])
            .map_or(Grant::Never, |(grant, _)| grant);
        self.held += if grant == Grant::Granted { pages } else { 0 };
        grant
    }

    pub fn release(&mut self, pages: u64) {
        self.held -= pages;
        self.daemon.tell(Report::Release(pages));
    }

    fn goal(&self, needed: u64) -> u64 {
        if self.is_exact {
            needed
        } else {
            round_up(needed)
        }
    }

    pub fn cover(&mut self, needed: u64) -> Grant {
        let needed = self.goal(needed);
        // No quota is as large, and counting up to it would take long.
        const TOO_MANY: u64 = 1 << 28;
        if needed <= self.held || needed >= TOO_MANY {
            return if needed <= self.held {
                Grant::Granted
            } else {
                Grant::Never
            };
        }
        let (mut pages, since) = self.asked.take().unwrap_or((0, Instant::now()));
        while self.held + pages < needed {
            pages += if self.is_exact {
                needed - self.held - pages
            } else {
                batch()
            };
        }
        match self.charge(pages) {
            Grant::Wait if since.elapsed() > PATIENCE => Grant::Never,
            Grant::Wait => {
                self.asked = Some((pages, since));
                Grant::Wait
            }
            grant => grant,
        }
    }

    /// Time spent swapped out is not time spent waiting.
    pub fn renew_patience(&mut self) {
        self.asked = self.asked.map(|(pages, _)| (pages, Instant::now()));
    }

    pub fn trim(&mut self, needed: u64) {
        let (spare, mut pages) = (self.held.saturating_sub(self.goal(needed)), 0);
        while !self.is_exact && spare - pages > MAX_SPARE {
            pages += batch();
        }
        pages = if self.is_exact { spare } else { pages };
        if pages > 0 {
            self.release(pages);
        }
    }
}

#[test]
fn sizes_are_known_only_in_steps() {
    let steps = |mib: RangeInclusive<u64>| {
        let mut all = Vec::from_iter(
            (mib.start() * PAGES_IN_MIB + 1..=mib.end() * PAGES_IN_MIB)
                .map(|it| round_up(it) / PAGES_IN_MIB),
        );
        all.dedup();
        all
    };
    assert_eq!(steps(0..=48), [4, 8, 12, 16, 20, 24, 28, 32, 40, 48]);
    assert_eq!(steps(512..=1024), [640, 768, 896, 1024]);
}
