//! A *worker*: the process that runs the ghosts of one enrolled group of programs, for one user of one VM.
//!
//! The daemon starts it as `louver ghost worker`, and it makes itself the unprivileged first process of new namespaces.
//! It traces the ghosts, with one thread for each launch (one run of a command), and turns their input and output into
//! requests to the proxy in the guest. It trusts the daemon, and not the proxy. This file takes the daemon's orders.
//! Read the rest in this order:
//!
//! - `jail` and `filter` confine the worker and its ghosts.
//! - `start`, `spawn`, `launch` and `farewell` are a launch from beginning to end, and `serving` is for one that listens.
//! - `calls` dispatches system calls to `paths`, `opening`, `descriptors`, `file_calls`, `closing`, `locks` and
//!   `sockets`.
//! - `guest`, `stand_ins` and `guest_file` keep the guest's files, and `vault` and `drafts` the sealed ones.
//! - `commit`, `reserve` and `swap` manage memory, and `seats` the cache, with the help of `daemon`, `pressure`,
//!   `pause` and `blocked`.

mod blocked;
mod calls;
mod closing;
mod commit;
mod daemon;
mod descriptors;
mod drafts;
mod farewell;
mod file_calls;
pub(crate) mod filter;
mod guest;
mod guest_file;
mod jail;
mod launch;
mod locks;
mod opening;
mod paths;
mod pause;
mod pressure;
mod reserve;
mod seats;
mod serving;
mod sockets;
mod spawn;
mod stand_ins;
mod start;
mod swap;
mod vault;

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::thread::{self, Scope};

use louver_protocol::line::Line;
use louver_protocol::wire::User;

use crate::Result;
use crate::error::Doing;
use crate::layout::{Layout, Tree};
use crate::manifest::Manifest;
use crate::orders::{self, Order, Readiness, Setup, TO_WORKER, Unseal};
use jail::Jail;
use pressure::Pressure;
use vault::Vault;

struct Worker {
    manifest: Manifest,
    tree: Tree,
    user: User,
    jail: Jail,
    vault: Option<Vault>,
}

impl Worker {
    fn layout(&self) -> Layout<'_> {
        Layout {
            tree: &self.tree,
            sealed: self.manifest.sealed_under(&self.user.home),
        }
    }

    fn obey<'a>(&'a self, door: &Line, scope: &'a Scope<'a, '_>) -> io::Result<()> {
        let mut pressures = HashMap::<u64, Weak<Pressure>>::new();
        loop {
            match door.receive()?.0 {
                Order::Start(start) => {
                    let [proxy, line, swap] = orders::receive_files(door)?;
                    // If there is no thread, the proxy sees its socket close.
                    let Ok(guest) = guest::Guest::greet(proxy) else {
                        continue;
                    };
                    let pressure = Arc::new(Pressure::new(guest.clone()));
                    pressures.retain(|_, it| it.strong_count() > 0);
                    pressures.insert(start.id, Arc::downgrade(&pressure));
                    let attend = || launch::attend(self, *start, [line, swap], pressure);
                    if let Err(error) = thread::Builder::new().spawn_scoped(scope, attend) {
                        guest.part(louver_protocol::wire::FromHost::Refused(format!(
                            "cannot start a thread: {error}"
                        )));
                    }
                }
                Order::Wish(id, wish) => {
                    _ = pressures
                        .get(&id)
                        .and_then(Weak::upgrade)
                        .map(|it| it.apply(wish))
                }
            }
        }
    }
}

fn answer<T>(door: &Line, outcome: Result<T>) -> Option<T> {
    let readiness: Readiness = outcome.as_ref().map(drop).map_err(ToString::to_string);
    door.send(&readiness).ok().and(outcome.ok())
}

fn set_up(door: &Line) -> Result<Worker> {
    let (
        Setup {
            manifest,
            tree,
            user,
        },
        _,
    ) = door.receive().doing("hear from the daemon")?;
    let [objects] = orders::receive_files(door).doing("hear from the daemon")?;
    let manifest = Manifest::parse(manifest.as_bytes())?;
    let jail = Jail::enter(&manifest, &tree, &user, objects)?;
    Ok(Worker {
        manifest,
        tree,
        user,
        jail,
        vault: None,
    })
}

fn unseal(door: &Line, mut worker: Worker) -> Result<Worker> {
    if let (Unseal(Some(key)), sealed) = door.receive().doing("hear from the daemon")? {
        worker.vault = Some(Vault::open(&worker, key, &sealed)?);
    }
    Ok(worker)
}

/// The daemon is at the other end of standard input, and ends the worker by closing it.
pub fn attend() -> Result<()> {
    let door: OwnedFd = io::stdin()
        .as_fd()
        .try_clone_to_owned()
        .doing("find the daemon")?;
    let door = Line::new(door, TO_WORKER);
    if let Some(worker) =
        answer(&door, set_up(&door)).and_then(|worker| answer(&door, unseal(&door, worker)))
    {
        thread::scope(|scope| {
            let _ = worker.obey(&door, scope);
            // Each launch then saves what has been sealed.
            spawn::kill_all();
        });
    }
    Ok(())
}
