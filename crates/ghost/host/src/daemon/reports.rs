//! The daemon's end of a launch's *line*: the socket on which the worker reports on that launch.
//!
//! It grants memory and cache classes, stores new versions of the sealed file, and writes the audit log, until the
//! launch's last process has ended. It runs on the thread that admitted the launch. `orders` has the messages.

use std::sync::Arc;

use louver_protocol::line::{Line, lock};
use louver_protocol::wire::Ending;

use super::keeper::{Keeper, Visit};
use super::quota::Account;
use super::tenant::Tenant;
use crate::Result;
use crate::cache::Holder;
use crate::error::refuse;
use crate::orders::{Note, Readiness, Report, Seating, Wish};
use crate::sealed::Header;
use crate::store::safe::Safe;

fn with_safe<T>(visit: &Visit, work: impl FnOnce(&Safe) -> Result<T>) -> Result<T> {
    match &visit.keeper.safe {
        Some(safe) => work(&lock(safe)),
        None => refuse!("this worker has no sealed files"),
    }
}

fn store(safe: &Safe, sealed: &[u8]) -> Result<u64> {
    let header = Header::parse(sealed)?;
    if header.uid != safe.uid
        || safe
            .header()
            .is_some_and(|kept| header.version < kept.version)
    {
        refuse!("the host has a later version");
    }
    safe.store(sealed).map(|()| header.version)
}

struct Launch(Arc<Keeper>, u64, Arc<Tenant>);

impl Holder for Launch {
    fn ancestor(&self) -> i32 {
        self.0.process.get().copied().unwrap_or(0)
    }

    fn tell(&self, wish: Wish) {
        if matches!(wish, Wish::Evict(_)) {
            *lock(&self.2.evicted) = Some(std::time::Instant::now());
        }
        self.0.tell(self.1, wish);
    }
}

pub fn serve(tenant: &Arc<Tenant>, mut visit: Visit, account: &Account, line: &Line) {
    let holder: Arc<dyn Holder> =
        Arc::new(Launch(visit.keeper.clone(), account.id, tenant.clone()));
    let Tenant { shelf, cache, .. } = &**tenant;
    let audit = |event, key, value: &dyn std::fmt::Debug| {
        drop(shelf.audit(event, &[("launch", &account.id), (key, value)]))
    };
    // A worker that has gone ends the loop.
    while let Ok((report, payload)) = line.receive() {
        match report {
            Report::Charge(pages) => drop(line.send(&account.charge(pages))),
            Report::Swap(pages) => drop(line.send(&account.set_swapped(pages))),
            Report::Release(pages) => account.release(pages),
            Report::Seat { party, threads } => {
                let seating: Seating = cache
                    .seat(&holder, party, &threads)
                    .map_err(|error| error.to_string());
                let _ = line.send(&seating);
            }
            Report::Vacate { party, will_return } => {
                cache.vacate(&holder, Some(party), will_return)
            }
            Report::Store => {
                let stored = with_safe(&visit, |safe| store(safe, &payload))
                    .map(|version| audit("sealed", "version", &version));
                let answer: Readiness = stored.map_err(|error| error.to_string());
                let _ = line.send(&answer);
            }
            Report::Load => match with_safe(&visit, Safe::load) {
                Ok(Some(sealed)) => drop(line.send_with(&(), &sealed)),
                _ => break,
            },
            Report::Delivered(digest) => {
                let _ = with_safe(&visit, |safe| safe.confirm(digest));
                let _ = line.send(&());
            }
            Report::Note(Note::Denied, text) => audit("denied", "reason", &text),
            Report::Note(Note::Failed, text) => audit("failed", "reason", &text),
            Report::Note(Note::Swapped, text) => audit("swapped", "size", &text),
            Report::Ended(ending) => {
                match ending {
                    Some(Ending::Exited(status)) => audit("exited", "status", &status),
                    Some(Ending::Killed(signal)) => audit("killed", "signal", &signal),
                    None => {}
                }
                visit.end(ending.is_some());
                let _ = line.send(&());
            }
        }
    }
    cache.vacate(&holder, None, false);
}
