//! The daemon's end of a launch's *line*: the socket on which the worker reports on that launch.
//!
//! It grants memory, cache classes and uses of an agent's keys, stores new versions of the sealed file, and writes the audit log, until the
//! launch's last process has ended. It runs on the thread that admitted the launch. `orders` has the messages.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use louver_protocol::line::{Line, lock};
use louver_protocol::wire::Ending;

use super::keeper::{Keeper, Visit};
use super::quota::Account;
use super::tenant::Tenant;
use crate::Result;
use crate::cache::Holder;
use crate::error::{Doing, refuse};
use crate::orders::{Note, Permission, Readiness, Report, Seating, Usage, Wish};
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

/// The uses of an agent's keys that wait for the approver, by their tickets.
#[derive(Default)]
struct Pending {
    questions: HashMap<u64, (Usage, JoinHandle<Result<()>>)>,
    last_ticket: u64,
}

impl Launch {
    /// A use that cannot be logged is refused.
    fn conclude(&self, usage: &Usage, outcome: Result<()>) -> Permission {
        let Self(keeper, id, tenant) = self;
        let reason = outcome.as_ref().err().map(ToString::to_string);
        let mut fields = vec![
            ("launch", id as _),
            ("uid", &keeper.user.uid as _),
            ("action", &usage.action as _),
            ("key", &usage.key as _),
        ];
        fields.extend(reason.as_ref().map(|it| ("reason", it as _)));
        let logged = tenant
            .shelf
            .audit(if outcome.is_ok() { "used" } else { "denied" }, &fields);
        Permission::Decided(outcome.and(logged).map_err(|error| error.to_string()))
    }

    fn permit(&self, usage: Usage, pending: &mut Pending) -> Permission {
        let (keeper, tenant) = (&self.0, self.2.clone());
        let question = tenant.count_use(keeper.group.manifest.name(), keeper.user.uid, &usage);
        let ask = |question| {
            thread::Builder::new()
                .spawn(move || tenant.ask_approver(question))
                .doing("start a thread")
        };
        match question.and_then(|it| it.map(ask).transpose()) {
            Ok(Some(asking)) => {
                pending.last_ticket += 1;
                pending
                    .questions
                    .insert(pending.last_ticket, (usage, asking));
                Permission::Pending(pending.last_ticket)
            }
            other => self.conclude(&usage, other.map(drop)),
        }
    }

    fn look_again(&self, ticket: u64, pending: &mut Pending) -> Permission {
        match pending
            .questions
            .extract_if(|each, (_, asking)| *each == ticket && asking.is_finished())
            .next()
        {
            Some((_, (usage, asking))) => self.conclude(
                &usage,
                asking
                    .join()
                    .unwrap_or_else(|_| refuse!("the host's approver has failed")),
            ),
            None => Permission::Pending(ticket),
        }
    }
}

pub fn serve(
    tenant: &Arc<Tenant>,
    mut visit: Visit,
    account: &Account,
    line: &Line,
    may_linger: bool,
) {
    let launch = Arc::new(Launch(visit.keeper.clone(), account.id, tenant.clone()));
    let (holder, mut pending): (Arc<dyn Holder>, _) = (launch.clone(), Pending::default());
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
            Report::Use(usage) => drop(line.send(&launch.permit(usage, &mut pending))),
            Report::Await(ticket) => drop(line.send(&launch.look_again(ticket, &mut pending))),
            Report::Note(Note::Denied, text) => audit("denied", "reason", &text),
            Report::Note(Note::Failed, text) => audit("failed", "reason", &text),
            Report::Note(Note::Swapped, text) => audit("swapped", "size", &text),
            Report::Ended(ending) => {
                match ending {
                    Some(Ending::Exited(status)) => audit("exited", "status", &status),
                    Some(Ending::Killed(signal)) => audit("killed", "signal", &signal),
                    None => {}
                }
                visit.end(ending.is_some() && may_linger);
                let _ = line.send(&());
            }
        }
    }
    cache.vacate(&holder, None, false);
}
