//! Swaps a launch's memory out, when the daemon needs room in the VM's quota for another launch.
//!
//! Ordinary paging would show which pages a program uses. Here the worker pauses the whole launch, picks pages at
//! random, and brings all of them back before any thread runs, so nothing depends on what the program touches. Each
//! page is encrypted into a file on the host, bound to its address and to this turn, so that it cannot be altered,
//! exchanged or replayed.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Result};
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::{Duration, Instant};

use chacha20poly1305::aead::{Aead, KeyInit, Payload};
use chacha20poly1305::{ChaCha20Poly1305, Nonce};
use louver_sys::memory::Memory;
use louver_sys::trace::events::Events;
use louver_sys::trace::tracee::Tracee;
use rand::seq::SliceRandom;

use super::launch::Launch;
use super::{reserve, spawn};
use crate::PAGE;
use crate::orders::{Grant, Note, Report};

const SLOT: u64 = PAGE + 16;
/// For how long a launch stays out, and then in, at least.
const TURN: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(300);
/// Each run of victims costs a call, so a large program's are drawn several pages at a time.
const RUNS: usize = 16384;
const LEAST_PAGES: usize = 4 * crate::PAGES_IN_MIB as usize;
const TICK: Duration = Duration::from_millis(20);

struct Seals {
    cipher: ChaCha20Poly1305,
    /// Counts the times that the launch has been swapped out.
    version: u64,
}

pub struct Swap {
    file: File,
    seals: Seals,
    safe_until: Instant,
}

/// A page of the process that this thread is in.
type Page = (Tracee, u64);

impl Seals {
    fn new() -> Self {
        Self {
            cipher: ChaCha20Poly1305::new(&rand::random::<[u8; 32]>().into()),
            version: 0,
        }
    }

    /// The nonce and the associated data for a page. The key is this launch's alone, so a version and a slot never
    /// repeat under it.
    fn binding(&self, slot: usize, (tracee, address): Page) -> (Nonce, Vec<u8>) {
        let mut nonce = Nonce::default();
        nonce[..8].copy_from_slice(&self.version.to_le_bytes());
        nonce[8..].copy_from_slice(&(slot as u32).to_le_bytes());
        (
            nonce,
            [&tracee.0.to_le_bytes()[..], &address.to_le_bytes()].concat(),
        )
    }

    fn seal(&self, slot: usize, page: Page, msg: &[u8]) -> Result<Vec<u8>> {
        let (nonce, aad) = self.binding(slot, page);
        self.cipher
            .encrypt(&nonce, Payload { msg, aad: &aad })
            .map_err(io::Error::other)
    }

    fn open(&self, slot: usize, page: Page, msg: &[u8]) -> Result<Vec<u8>> {
        let (nonce, aad) = self.binding(slot, page);
        let opened = self.cipher.decrypt(&nonce, Payload { msg, aad: &aad });
        opened.map_err(|_| io::Error::other("a page has been altered, exchanged or replayed"))
    }
}

impl Swap {
    pub fn new(file: File) -> Self {
        Self {
            file,
            seals: Seals::new(),
            safe_until: Instant::now(),
        }
    }

    fn write(&self, slot: usize, page: Page) -> Result<()> {
        self.file.write_all_at(
            &self
                .seals
                .seal(slot, page, &page.0.read(page.1, PAGE as usize)?)?,
            slot as u64 * SLOT,
        )
    }

    fn restore(&self, slot: usize, page: Page) -> Result<()> {
        let mut sealed = [0; SLOT as usize];
        self.file.read_exact_at(&mut sealed, slot as u64 * SLOT)?;
        page.0.write(page.1, &self.seals.open(slot, page, &sealed)?)
    }
}

impl Launch<'_> {
    fn swap_out(&mut self, events: &mut Events, victims: &[Page], first_slot: usize) -> Result<()> {
        (first_slot..)
            .zip(victims)
            .try_for_each(|(slot, page)| self.swap.write(slot, *page))?;
        let mut sorted = victims.to_vec();
        sorted.sort_by_key(|(tracee, address)| (tracee.0, *address));
        for pages in sorted.chunk_by(|a, b| a.0 == b.0) {
            self.borrow(events, pages[0].0, |stop| {
                pages
                    .chunk_by(|a, b| a.1 + PAGE == b.1)
                    .try_for_each(|run| {
                        stop.call(
                            libc::SYS_madvise,
                            &[
                                run[0].1,
                                run.len() as u64 * PAGE,
                                libc::MADV_DONTNEED as u64,
                            ],
                        )
                        .map(drop)
                    })
            })?;
        }
        Ok(())
    }

    fn may_swap(&self, pages: usize) -> bool {
        self.daemon
            .ask(Report::Swap(pages as u64), &[])
            .is_ok_and(|(may, _)| may)
    }

    /// Gives up to `most` of its share back as others ask, the first pages first and then what is spare, until
    /// the quota has room again. Returns how much.
    fn stay_out(&mut self, events: &mut Events, pages: &[Page], most: usize) -> Result<usize> {
        let (mut out, mut since, mut last_hope) = (0, Instant::now(), Instant::now());
        loop {
            // In batches, or the guest would learn the program's size by asking for everything.
            let (wanted, mut end) = (self.pressure.pages.swap(0, SeqCst) as usize, out);
            while end < most.min(out + wanted) {
                end = most.min(end + reserve::batch() as usize);
            }
            let gives = end > out && self.may_swap(end);
            if gives {
                self.swap_out(
                    events,
                    &pages[out.min(pages.len())..end.min(pages.len())],
                    out,
                )?;
                self.reserve.release((end - out) as u64);
                self.daemon
                    .note(Note::Swapped, &format!("{} pages", end - out));
                (out, since) = (end, Instant::now());
            }
            match (out > 0 && since.elapsed() > TURN).then(|| self.reserve.charge(out as u64)) {
                _ if spawn::is_ending() || self.is_abandoned() => {
                    return Err(io::Error::other("the launch has ended"));
                }
                Some(Grant::Granted) => return Ok(out),
                None if out == 0 => return Ok(0),
                Some(Grant::Never) if last_hope.elapsed() > PATIENCE => {
                    return Err(io::Error::other("it no longer fits this VM's quota"));
                }
                Some(Grant::Never) => {}
                _ => last_hope = Instant::now(),
            }
            sleep(TICK);
            if gives {
                // What was asked meanwhile may have been met. Whoever still lacks room asks again.
                self.pressure.pages.store(0, SeqCst);
            }
        }
    }

    fn take_turn(&mut self, events: &mut Events) -> Result<()> {
        let lenders = self.pause(events)?;
        // It could not leave its class while it is out.
        self.leave_seats(events, &lenders, None)?;
        if self.seats.has_any() {
            self.pressure.pages.store(0, SeqCst);
            return Ok(());
        }
        let mut pages = Vec::new();
        for tracee in &lenders {
            let areas = self
                .worker
                .jail
                .resident(*tracee)?
                .into_iter()
                .filter(|it| it.is_writable);
            pages.extend(
                areas
                    .flat_map(|it| it.range.step_by(PAGE as usize))
                    .map(|address| (*tracee, address)),
            );
        }
        let mut runs = Vec::from_iter(pages.chunks((pages.len() / RUNS).max(1)));
        runs.shuffle(&mut rand::rng());
        let pages = runs.concat();
        // A small program is not worth stopping, and one that cannot lend a thread keeps its pages.
        let spaces = HashSet::<_>::from_iter(self.threads.values().map(|it| Rc::as_ptr(&it.space)));
        if lenders.len() < spaces.len() || pages.len() < LEAST_PAGES {
            self.pressure.pages.store(0, SeqCst);
            return Ok(());
        }
        self.swap.seals.version += 1;
        let out = self.stay_out(events, &pages, self.reserve.held() as usize)?;
        if out > 0 {
            pages
                .iter()
                .take(out)
                .enumerate()
                .try_for_each(|(slot, page)| self.swap.restore(slot, *page))?;
            self.swap.file.set_len(0)?;
            self.may_swap(0);
            // They have been written in the workers' ways.
            lenders
                .iter()
                .try_for_each(|tracee| self.flush(events, *tracee))?;
            self.reserve.renew_patience();
            self.swap.safe_until = Instant::now() + TURN;
        }
        Ok(())
    }

    /// Swaps out if the daemon has asked for that. The launch calls this between any two events.
    pub fn relieve(&mut self, events: &mut Events) -> Result<()> {
        if self.pressure.pages.load(SeqCst) == 0 || !events.is_drained() {
            return Ok(());
        }
        if Instant::now() < self.swap.safe_until {
            self.pressure.pages.store(0, SeqCst);
            return Ok(());
        }
        self.take_turn(events)
            .map_err(|error| io::Error::other(format!("after being swapped out, {error}")))
    }
}

#[test]
fn a_page_opens_only_in_its_own_place_and_turn() {
    let (mut seals, page) = (Seals::new(), (Tracee(2), 0x1000));
    let sealed = seals.seal(0, page, b"page").unwrap();
    assert_eq!(seals.open(0, page, &sealed).unwrap(), b"page");
    for (slot, other) in [
        (1, page),
        (0, (Tracee(3), 0x1000)),
        (0, (Tracee(2), 0x2000)),
    ] {
        assert!(seals.open(slot, other, &sealed).is_err());
    }
    seals.version += 1;
    assert!(seals.open(0, page, &sealed).is_err());
}
